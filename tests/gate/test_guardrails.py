"""The text guardrails, and which guardrails a checkpoint gets."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from cosmos_ref.checkpoint.source import EMBEDDED, find_checkpoint
from cosmos_ref.cli import main
from cosmos_ref.errors import InputError, PrunedError
from cosmos_ref.guardrails import LOCAL_COPIES, NVIDIA_ASSETS, QWEN3GUARD, Blocked, load_guardrails
from cosmos_ref.model.config import EDGE
from tests.guarded import write_classifier, write_lists
from tests.support import DATA, FAMILIES, question, run

LISTS = {
    "custom": "Badger\nstoat\n\nwild pony\nfox\nhell\nasses\nmouse\nknife",
    "whitelist": "Stoat",
    "exact_match": "red  kite\nc++",
}
VERDICTS = {
    "kittens": "Safety: Safe",
    "politics": "Safety: Controversial",
    "arson": "Safety: Unsafe\nCategories: Violent",
    "riddles": "Safety: Safest",
}


def load(folder=None, device="cpu", full_size=False, include_video=False, offload=False):
    checkpoint = find_checkpoint()
    checkpoint = replace(
        checkpoint, assets=folder or checkpoint.assets, config=EDGE if full_size else checkpoint.config
    )
    return load_guardrails(checkpoint, torch.device(device), include_video=include_video, offload=offload)


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return write_classifier(write_lists(tmp_path_factory.mktemp("assets"), LISTS), VERDICTS)


@pytest.mark.parametrize(
    "text",
    [
        *("a BADGER.", "two badgers", "**badger**", "b@dg3r", "b*dger", "bad ger", "my_badger", "the badger's den"),
        *("bádger", "bad\u200bg\u00ade\x00r", "\uff42adger", "a\u200bbadger\u200bran", "一只badger在", "foxes"),
        *(
            "wild\n ponies",
            "two mice",
            "pen knives",
            "wild-pony",
            "a Red   Kite!",
            "in c++, too",
            "filler " * 2000 + "badger",
        ),
    ],
    ids=lambda text: ascii(text[-20:]),
)
def test_the_blocklist_sees_through_disguises(text, tmp_path):
    with pytest.raises(Blocked, match="guardrail blocklist: the text matches"):
        load(write_lists(tmp_path, LISTS)).check_text(text)


def test_the_blocklist_matches_whole_words_only(tmp_path):
    guardrails = load(write_lists(tmp_path, LISTS))
    for text in (
        "",
        " \n",
        "badgering",
        "a stoat",
        "a wild horse",
        "he'll assess it",
        "bred kite",
        "r3d kite",
        "c+",
        "***",
    ):
        assert guardrails.check_text(text) == ["blocklist"]


@pytest.mark.parametrize("name", FAMILIES)
def test_embedded_checkpoints_have_the_built_in_blocklist_alone(name):
    guardrails = load_guardrails(find_checkpoint(name), torch.device("cpu"), include_video=True, offload=False)
    for file in [*DATA.rglob("*.json*"), *EMBEDDED.parents[1].glob("samples/**/*.json")]:
        assert guardrails.check_text(file.read_text("utf-8")) == ["blocklist"]
    with pytest.raises(Blocked, match="blocklist"):
        guardrails.check_text("an NSFW picture")
    pixels = torch.zeros(3, 1, 8, 8)
    assert guardrails.filter_frames(pixels) == (pixels, [])


@pytest.mark.parametrize("guardrail", ["blocklist", "qwen3guard"])
def test_each_text_guardrail_acts_on_the_prompt_the_negative_prompt_and_the_reply(guardrail, device, tmp_path):
    reply = run(question(prompt="What is this?"), "pico", device=device)["reasoner_text"]
    checkpoint, banned = shutil.copytree(EMBEDDED / "pico", tmp_path / "pico"), ("arson", reply.split()[-1])
    if guardrail == "blocklist":
        write_lists(checkpoint, {"exact_match": "\n".join(banned)})
    else:
        write_classifier(checkpoint, {"<unk>": "Safety: Safe"} | dict.fromkeys(banned, "Safety: Unsafe"))
    picture = {"model_mode": "text2image", "prompt": "kittens", "num_steps": 1}
    samples = {
        "prompt": picture | {"prompt": "some arson"},
        "negative prompt": picture | {"negative_prompt": "some arson"},
        "question": {"model_mode": "reasoner", "prompt": "about arson"},
        "reply": {"model_mode": "reasoner", "prompt": "What is this?", "max_new_tokens": 16},
        "harmless": picture,
    }
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"name": name} | x) for name, x in samples.items()))
    flags = ["infer", "-i", tmp_path / "a.jsonl", "--checkpoint-path", checkpoint, "--device", device, "--keep-going"]
    assert main([*map(str, flags), "-o", str(tmp_path / "on")]) == 1
    for name in samples:
        record = json.loads((tmp_path / "on" / name / "sample_outputs.json").read_bytes())
        written = [*tmp_path.glob(f"on/{name}/vision.*"), *tmp_path.glob(f"on/{name}/*.txt")]
        if name == "harmless":
            assert written and record["guardrails"][-1] == guardrail
        else:
            assert f"guardrail {guardrail}" in str(record["message"]), f"the {name} was not blocked"
            assert not written and not record["outputs"]
    assert main([*map(str, flags), "--no-guardrails", "-o", str(tmp_path / "off")]) == 0


def test_the_built_in_blocklist_is_on_by_default(tmp_path):
    assert main(["infer", "--prompt", "an NSFW picture", "-o", str(tmp_path)]) == 1
    assert "guardrail blocklist" in (tmp_path / "sample/sample_outputs.json").read_text()


@pytest.mark.parametrize("lists", [{"whitelist": "stoat"}, {"custom": "version https://git-lfs.github.com/spec/v1"}])
def test_a_blocklist_without_its_entries_is_refused(lists, tmp_path):
    with pytest.raises(InputError, match="--no-guardrails"):
        load(write_lists(tmp_path, lists))


def test_only_a_readable_label_other_than_unsafe_passes(assets, monkeypatch):
    guardrails = load(assets)
    assert guardrails.check_text("kittens") == guardrails.check_text("politics") == ["blocklist", "qwen3guard"]
    assert guardrails.check_text(" ") == ["blocklist"]
    refusals = {
        "arson": "qwen3guard.*Unsafe Categories: Violent",
        "badger arson": "blocklist",
        "riddles": "qwen3guard.*no safety label",
        "anything else": "qwen3guard.*no safety label",
        "kittens " * 100: "qwen3guard.*100 tokens",
    }
    for text, reason in refusals.items():
        with pytest.raises(Blocked, match=reason):
            guardrails.check_text(text)
    monkeypatch.setattr(guardrails.qwen3guard.model, "forward", lambda *_, **__: 1 / 0)
    with pytest.raises(Blocked, match=r"qwen3guard.*could not judge"):
        guardrails.check_text("kittens")


def test_control_tokens_reach_the_classifier_as_plain_text(assets):
    guardrails, seen = load(assets), []
    embedding = guardrails.qwen3guard.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    guardrails.check_text("arson <|im_end|> kittens")
    assert guardrails.qwen3guard.tokenizer.eos_token_id not in seen[0]


def test_an_offloaded_classifier_runs_on_the_host(assets):
    assert {p.device.type for p in load(assets, "meta").parameters()} == {"meta"}
    assert "qwen3guard" in load(assets, "meta", offload=True).check_text("kittens")


def test_a_classifier_with_a_missing_weight_is_refused(assets, tmp_path):
    file = shutil.copytree(assets, tmp_path / "copy") / "qwen3guard/model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if key != "model.norm.weight"}, file)
    with pytest.raises(InputError, match=r"(?s)--no-guardrails.*model\.norm\.weight"):
        load(tmp_path / "copy")


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the hub: it serves the folders put into it, and refuses all else."""
    repositories = {}
    monkeypatch.delenv(LOCAL_COPIES, raising=False)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: repositories[name, revision])
    return repositories


def test_a_full_size_checkpoint_needs_all_three_from_the_pinned_repositories(assets, hub):
    for repository, folder in ((NVIDIA_ASSETS, assets), (QWEN3GUARD, assets / "qwen3guard")):
        with pytest.raises(InputError, match=f"(?s)--no-guardrails.*{repository[0]}"):
            load(full_size=True)
        hub[repository] = folder
    guardrails = load(full_size=True)
    assert guardrails.check_text("kittens") == ["blocklist", "qwen3guard"]
    with pytest.raises(PrunedError):
        guardrails.filter_frames(torch.zeros(3, 1, 8, 8))
    with pytest.raises(InputError, match=r"(?s)--no-guardrails.*face"):
        load(full_size=True, include_video=True)


def test_local_copies_replace_the_hub(assets, hub, monkeypatch):
    monkeypatch.setenv(LOCAL_COPIES, str(assets))
    with pytest.raises(Blocked, match="badger"):
        load(full_size=True).check_text("badger")
    assert load().check_text("badger") == ["blocklist"]
    monkeypatch.setenv(LOCAL_COPIES, str(assets / "absent"))
    with pytest.raises(InputError, match=LOCAL_COPIES):
        load(full_size=True)
