"""A checkpoint that is damaged or inconsistent gives an error that names the cause, never a result."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from cosmos_ref import InputError, Sample, Settings, infer
from cosmos_ref.checkpoint.source import EMBEDDED, find_checkpoint
from cosmos_ref.cli import main
from cosmos_ref.generate.prompting import Prompter
from cosmos_ref.model.config import ModelConfig
from cosmos_ref.model.tokenizer import Tokenizer
from cosmos_ref.plan import resolve
from tests.support import image, question, run

TEMPLATE = "text_tokenizer/chat_template.jinja"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EMBEDDED / "tiny-nano", tmp_path / "checkpoint")


def rewrite(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "text_tokenizer/tokenizer_config.json").unlink(), "has no tokenizer"),
        (lambda x: (x / "text_tokenizer/tokenizer.json").write_text("{"), "cannot load the tokenizer"),
        (lambda x: (x / TEMPLATE).unlink(), "needs a chat template"),
        (lambda x: rewrite(x / "text_tokenizer/tokenizer_config.json", "eos_token", "other"), "an eos token"),
        (lambda x: (x / TEMPLATE).write_text("{{ 1 / 0 }}"), "chat template failed"),
        (lambda x: rewrite(x / "text_tokenizer/tokenizer.json", "vision_start", "other"), "has no <.vision_start"),
    ],
)
def test_a_damaged_tokenizer(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        Tokenizer(folder).generation_prompt("a")


def test_an_unknown_token_never_stands_in_for_the_vision_start(folder):
    tokenizer = Tokenizer(folder)
    tokenizer.inner.unk_token = "<|vision_start|>"
    with pytest.raises(InputError, match=r"has no <.vision_start"):
        tokenizer.generation_prompt("a")


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json"])
def test_a_template_at_the_root_counts_only_if_the_tokenizer_has_none(folder, name):
    own = Tokenizer(folder).render("a")
    (folder / name).write_text("root" if name.endswith("jinja") else json.dumps({"chat_template": "root"}))
    assert Tokenizer(folder).render("a") == own
    (folder / TEMPLATE).unlink()
    assert Tokenizer(folder).render("a") == "root"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_key_value_heads": 3}, "3 KV heads do not divide 4"),
        ({"head_dim": 31}, "must be even"),
        ({"action_dim": None}, "action_gen needs"),
        ({"sound_dim": None}, "sound_gen needs"),
        ({"rope_scaling": {"type": "yarn"}}, "RoPE settings"),
    ],
)
def test_an_inconsistent_config(fields, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig(**find_checkpoint("tiny-nano").config.model_dump() | fields)


def prompt(sample, **fields):
    checkpoint = find_checkpoint("tiny-nano")
    checkpoint = replace(checkpoint, config=checkpoint.config.model_copy(update=fields))
    return Prompter(checkpoint)(resolve(sample, checkpoint))


@pytest.mark.parametrize(("sample", "reply"), [(image(), 0), (question(max_new_tokens=5), 5)])
def test_the_context_and_the_vocabulary_must_be_just_large_enough(sample, reply):
    ids = prompt(sample).ids
    enough = {"max_position_embeddings": max(map(len, ids)) + reply, "vocab_size": max(map(max, ids)) + 1}
    assert prompt(sample, **enough).ids == ids
    for name, message in (("max_position_embeddings", "the limit is"), ("vocab_size", "the tokenizer gave id")):
        with pytest.raises(InputError, match=message):
            prompt(sample, **enough | {name: enough[name] - 1})


def test_the_limit_on_pixels():
    assert prompt(Sample(prompt="a", num_frames=581, resolution="720")).canvas.size == (720, 1280)
    with pytest.raises(InputError, match=f"the limit is {2**29}"):
        prompt(Sample(prompt="a", num_frames=585, resolution="720"))


@pytest.mark.parametrize(("key", "sample"), [("proj_out.bias", image(resolution="64")), ("lm_head.weight", question())])
def test_nan_in_the_weights_fails_a_run_and_its_reproduction(folder, tmp_path, capsys, key, sample):
    assert infer([sample], tmp_path / "out", Settings(checkpoint_path=str(folder), device="cpu"))
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    state = {name: x.clone() for name, x in load_file(path).items()}
    state[key][0] = float("nan")
    save_file(state, path)
    with pytest.raises(FloatingPointError, match="weights may be damaged"):
        run(sample, folder)
    assert main(["reproduce", str(tmp_path / "out")]) == 1
    output = capsys.readouterr().out
    assert "failed: " in output and "0 of 1 identical" in output


@pytest.mark.parametrize(
    ("part", "mode", "message"),
    [("vision_encoder", "reasoner_image", "no vision encoder"), ("sound_tokenizer", "sound", "no sound_tokenizer")],
)
def test_a_missing_part(folder, sample_of, part, mode, message):
    shutil.rmtree(folder / part)
    with pytest.raises(InputError, match=message):
        run(sample_of(mode), folder)
