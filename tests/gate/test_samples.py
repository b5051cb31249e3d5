import json

import pytest

from cosmos_ref.errors import InputError
from cosmos_ref.samples.files import load_samples
from cosmos_ref.samples.prompts import canvas_of, negative_prompt, positive_prompt
from tests.support import image

T2I = '{"model_mode": "text2image", "prompt": "café"'
WAM = '{"model_mode": "wam", "vision_path": "https://example.invalid/a.mp4"'


def load(tmp_path, text, name="one.json", **flags):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_samples([tmp_path / name], flags)[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("one.json", T2I + ', "resolution": "256"}'),
        ("one.JSON", "\ufeff" + T2I + ',\r\n"resolution": 256, "seed": null, "enable_sound": false}\r\n'),
        ("one.json", '{"num_frames": 1.0, "prompt": "café", "resolution": 256}'),
        ("one.yml", "num_frames: 1\nprompt: café\nresolution: 256\n"),
    ],
)
def test_ordinary_files_give_the_same_sample(tmp_path, name, text):
    assert load(tmp_path, text, name) == [image(name="one", prompt="café", resolution="256", seed=None, num_steps=50)]


def test_names_order_globs_and_precedence(tmp_path):
    folder = tmp_path / "in [1]"
    folder.mkdir()
    (folder / "b.jsonl").write_text(f'{T2I}}}\n\n{T2I}, "name": "own"}}\n{T2I}, "seed": 1, "shift": 2}}\n', "utf-8")
    (folder / "a.json").write_text('{"model_mode": "reasoner", "prompt_path": "words.txt"}')
    (folder / "words.txt").write_text(" hello \n")
    samples, _ = load_samples([folder / "b.jsonl", folder / "*.json*"], {"seed": "7"})
    assert [(s.name, s.seed) for s in samples] == [("a", 7), ("b_0", 7), ("own", 7), ("b_2", 7)]
    assert (samples[0].prompt, samples[3].shift) == ("hello", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (T2I + ', "num_step": 3}', "did you mean num_steps"),
        (T2I + ', "name": "../up"}', "cannot name a folder"),
        (T2I + ', "name": ".hidden"}', "cannot name a folder"),
        (T2I + ', "seed": -1}', "seed"),
        (T2I + ', "seed": 4294967295, "num_outputs": 2}', "num_outputs"),
        (T2I + ', "guidance": NaN}', "guidance"),
        (T2I + ', "guidance_interval": [9, 2]}', "low < high"),
        (T2I + ', "num_frames": 5}', "one frame"),
        (T2I + ', "prompt": "again"}', "prompt is given twice"),
        (T2I + ', "pickle_file": "x.pkl"}', "pickle_file is not supported"),
        (T2I + ', "resolution_template": "{height.__class__}"}', "resolution_template"),
        (T2I + ', "edge": {}}', "transfer is not implemented"),
        (T2I + ', "prompt_upsampling": true}', "upsampling is not implemented"),
        (T2I + ', "enable_sound": true}', "several frames"),
        (T2I + ', "vision_path": "https://example.invalid/a.png"}', "takes no vision_path"),
        ('{"vision_path": "https://example.invalid/a.mp4", "num_frames": 1}', "video2image' is not supported"),
        ('{"vision_path": "https://example.invalid/a.mp4", "num_frames": 5}', "makes 2 latent frames"),
        ('{"vision_path": "https://example.invalid/a.gif"}', "must end in"),
        ('{"vision_path": "s3://bucket/a.png"}', "s3:// is not supported"),
        ('{"sound_path": "https://example.invalid/a.wav"}', "needs enable_sound"),
        ('{"resolution": 768}', "images only"),
        ('{"num_frames": 99999}', "num_frames"),
        (WAM + "}", "needs a domain_name"),
        (WAM + ', "domain_name": "push"}', "did you mean pusht"),
        (WAM + ', "domain_name": "no_action"}', "is not one of"),
        (WAM + ', "domain_name": "libero"}', "forward_dynamics only"),
        (WAM + ', "domain_name": " AV", "raw_action_dim": 3}', "av has width 9"),
        (WAM + ', "domain_name": "av", "view_point": "ego"}', "view_point"),
        ('{"model_mode": "reasoner", "prompt": " "}', "not blank"),
        ('{"model_mode": "reasoner", "prompt": "a", "vision_path": "a.png"}', r"no file .*a\.png"),
        ("[1]", "expected an object"),
        ("{", "line 1"),
        pytest.param("[" * 100_000, "nested more deeply", id="nested"),
        (b"\xff\xfe{\x00", "not UTF-8"),
    ],
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"one\.json.*{message}"):
        load(tmp_path, text)


def test_other_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"many\.jsonl:3: guidance"):
        load(tmp_path, f'{T2I}}}\n\n{T2I}, "guidance": 8}}', "many.jsonl")
    with pytest.raises(InputError, match=r"one\.json:5: seed"):
        load(tmp_path, json.dumps({"extra": {"seed": 1}, "seed": -1}, indent=2))
    with pytest.raises(InputError, match=r"one\.yaml:2: sead is not a supported field; did you mean seed"):
        load(tmp_path, "prompt: a\nsead: 1", "one.yaml")
    with pytest.raises(InputError, match=r"twice\.jsonl:2: name: .* is also the name at .*twice\.jsonl:1"):
        load(tmp_path, '{"name": "caf\\u00e9"}\n{"name": "CAFE\\u0301"}', "twice.jsonl")
    with pytest.raises(InputError, match="double each backslash"):
        load(tmp_path, '{"vision_path": "C:\\new.png"}')
    with pytest.raises(InputError, match="python/object"):
        load(tmp_path, "prompt: !!python/object/apply:os.getcwd []", "tag.yaml")
    with pytest.raises(InputError, match="no file matches"):
        load_samples([tmp_path / "*.none"])


@pytest.mark.parametrize(
    ("resolution", "aspect_ratio", "size"),
    [("480", "1,1", (640, 640)), ("480", "16,9", (480, 832)), ("768", "3,4", (1184, 880)), ("256", "9,16", (320, 192))],
)
def test_sizes(resolution, aspect_ratio, size):
    assert canvas_of(image(resolution=resolution, aspect_ratio=aspect_ratio)).size == size


def test_prompts():
    def sample(**fields):
        made = image(resolution="480", aspect_ratio="16,9", **fields)
        return made, canvas_of(made)

    size = "This image is of 480x832 resolution."
    assert positive_prompt(*sample(prompt=" a cat... ")) == f"a cat. {size}"
    assert positive_prompt(*sample(prompt="")) == f". {size}"
    assert positive_prompt(*sample(prompt='{"resolution": 1, "fps": 3, "a": "é"}')) == json.dumps(
        {"resolution": {"H": 480, "W": 832}, "a": "é", "aspect_ratio": "16,9"}
    )
    assert negative_prompt(*sample()) == size
    assert negative_prompt(*sample(negative_prompt="dull", negative_prompt_keep_metadata=False)) == "dull"
    assert negative_prompt(*sample(negative_metadata_mode="inverse")) == (
        "The video is not 0.0 seconds long and is not of 24 FPS. This video is not of 480x832 resolution."
    )


def test_a_defaults_file_lies_between_the_built_in_defaults_and_the_sample(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/avoid.txt").write_text("blur\n")
    (tmp_path / "d/own.json").write_text('{"shift": 2, "fps": 8, "negative_prompt_file": "avoid.txt"}')
    (sample,) = load(tmp_path, '{"defaults_file": "d/own.json", "fps": 9}')
    assert (sample.shift, sample.fps, sample.negative_prompt, sample.num_steps) == (2, 9, "blur", 35)
    (tmp_path / "d/own.json").write_text('{"negative_prompt": null, "negative_prompt_file": "neg_prompts.json"}')
    assert load(tmp_path, '{"defaults_file": "d/own.json"}') == load(tmp_path, "{}")
