"""Input past a limit is refused under a memory cap, and nothing in a checkpoint can run code."""

import json
import shutil
import sys

import pytest
import torch

from cosmos_ref import InputError, Sample
from cosmos_ref.checkpoint.names import Layout, stored_state
from cosmos_ref.checkpoint.source import EMBEDDED
from cosmos_ref.cli import main
from cosmos_ref.samples import media as reading
from regression import digest
from tests import media
from tests.support import engine_for, image, python, question, run, save_dcp

ALIASES = "a0: &a0 {x: x}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(30))
TOO_MUCH = {
    "aliases.yaml": (ALIASES, "aliases expand"),
    "itself.yaml": ("extra: &a {b: *a}", "aliases expand"),
    "long.yaml": ("extra: [" + "1, " * 2**19 + "]", "longer than the limit"),
    "wide.json": ('{"extra": {"a": [' + "[]," * 6_000_000 + "[]]}}", "longer than the limit"),
    "deep.json": ('{"extra": {"a": ' + "[" * 300 + "]" * 300 + "}}", "nested more deeply"),
    "many.jsonl": ("{}\n" * 5_000_000, "more lines than the limit"),
    "prompt.json": (json.dumps({"prompt": "a " * 2**21}), "at most 2097152 characters"),
    "frames.json": ('{"num_frames": 1000000000}', "less than or equal to 2001"),
    "endless.json": ('{"prompt_path": "/dev/zero"}', "not a file"),
    "huge.json": ("", "larger than the limit of 256 MiB"),
}
CAPPED = """
import contextlib, resource, sys
from cosmos_ref.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (1 << 29, 1 << 29))
for path in sys.argv[2:]:
    with contextlib.redirect_stderr(sys.stdout):
        assert main(["infer", "-i", path, "-o", sys.argv[1]]) == 2
assert "torch" not in sys.modules
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux")
def test_oversized_files_are_refused_in_half_a_gigabyte(tmp_path):
    for name, (text, _) in TOO_MUCH.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "huge.json").open("wb") as sparse:
        sparse.truncate(1 << 33)
    lines = python("-c", CAPPED, tmp_path / "out", *(tmp_path / name for name in TOO_MUCH), OMP_NUM_THREADS="1")
    for line, (name, (_, message)) in zip(lines.splitlines(), TOO_MUCH.items(), strict=True):
        assert name in line and message in line and len(line) < 400


def test_oversized_work_is_refused_before_a_weight_is_read(sample_of, monkeypatch):
    monkeypatch.setattr("cosmos_ref.checkpoint.load.read_tensor", None)
    monkeypatch.setattr(reading, "MAX_CLIP_PIXELS", 3 * 44 * 70)
    for samples, message in (
        ([Sample(num_frames=2001, resolution="720")], "2001 frames come to"),
        ([image(num_outputs=10_000)] * 11, "110000 outputs"),
        ([question(prompt="a " * 140_000)], "tokens; the limit is 131072"),
        ([sample_of("inverse_dynamics")], "9 frames of .* more than the limit"),
        ([sample_of("reasoner_video")], "4 frames of .* more than the limit"),
        ([sample_of("forward_dynamics", domain_name="av")], r"actions\.json: step 0 has 2 values, .* width is 9"),
        ([sample_of("reasoner_image", prompt="<|image_pad|>")], "marks the place"),
    ):
        with pytest.raises(InputError, match=message):
            engine_for(samples)


@pytest.fixture
def checkpoint(tmp_path):
    """A copy that holds a module which leaves a mark if it is ever imported."""
    folder = shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "checkpoint")
    for place in (folder, folder / "text_tokenizer", folder / "vae"):
        (place / "mark.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Thing: ...\n")
    yield folder
    assert not (tmp_path / "ran").exists()


def edit(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def test_classes_that_configs_name_are_never_imported(checkpoint, sample_of, monkeypatch):
    samples = (image(resolution="64", num_steps=1), sample_of("reasoner_image", max_new_tokens=2))
    monkeypatch.syspath_prepend(checkpoint)
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoImageProcessor"), "mark.Thing")
    named = {"_target_": "mark.Thing", "_class_name": "mark.Thing", "auto_map": classes}
    for name in (
        "config",
        "transformer/config",
        "vae/config",
        "preprocessor_config",
        "text_tokenizer/tokenizer_config",
    ):
        edit(checkpoint / f"{name}.json", **named)
    assert [digest(run(sample, checkpoint)) for sample in samples] == [digest(run(sample)) for sample in samples]


def test_a_chat_template_cannot_reach_python(checkpoint, tmp_path):
    attempt = f"cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'ran')!r})"
    (checkpoint / "text_tokenizer/chat_template.jinja").write_text("{{ " + attempt + " }}")
    with pytest.raises(InputError, match=r"chat template failed.*unsafe"):
        run(question(), checkpoint)


def test_an_object_in_a_dcp_is_never_unpickled(checkpoint, tmp_path):
    class Mark:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    state = stored_state(engine_for([image()]).model, Layout.DCP)
    for name, extra in (("beside", "net.note"), ("instead", "net.llm2vae.bias")):
        folder = save_dcp(state | {extra: Mark()}, tmp_path / name)
        with pytest.raises(InputError, match=extra):
            run(image(), folder, config_file=checkpoint)


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("vae/config.json", {"base_dim": "wide"}),
        ("config.json", {"vision_config": {"hidden_size": None}}),
        ("sample_defaults.json", {"all": 3}),
        ("sample_defaults.json", {"all": {"fsp": 3}}),
        ("transformer/config.json", {"head_dim": -1}),
    ],
)
def test_a_bad_config_exits_2(checkpoint, tmp_path, file, fields, capsys):
    edit(checkpoint / file, **fields)
    flags = ["--model-mode", "reasoner", "--prompt", "a", "--vision-path", media.write_image(tmp_path / "a.png")]
    assert main([*map(str, ["infer", "--no-prune", "--checkpoint-path", checkpoint, "-o", tmp_path, *flags])]) == 2
    assert capsys.readouterr().err.strip() and not (tmp_path / "sample").exists()


def test_a_record_holds_no_secret(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "TORCH_SECRET", "GITHUB_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    assert main(["infer", "--prompt", "a", "--num-steps", "1", "--resolution", "64", "-o", str(tmp_path)]) == 0
    assert torch.__version__ in (tmp_path / "sample/sample_outputs.json").read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
