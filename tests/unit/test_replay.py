"""Reproducing an output folder, resuming into one, and being interrupted while writing one."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cosmos_ref import Engine, Settings, infer
from cosmos_ref.checkpoint.source import EMBEDDED
from cosmos_ref.cli import main
from cosmos_ref.generate.guidance import Guidance
from cosmos_ref.guardrails.blocklist import BUILT_IN
from cosmos_ref.outputs import results
from cosmos_ref.outputs.folder import PREVIOUS, RECORD, altered_files, read_record, write_folder
from tests import media
from tests.support import image, question

SMALL = {"resolution": "64", "num_steps": 2}


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "checkpoint")


def change_a_weight(checkpoint):
    path = checkpoint / "transformer/diffusion_pytorch_model.safetensors"
    state = {key: value.clone() for key, value in load_file(path).items()}
    state["proj_out.bias"][0] += 1
    save_file(state, path)


def change_the_template(checkpoint):
    with (checkpoint / "text_tokenizer/chat_template.jinja").open("a") as file:
        file.write("so")


def change_the_code(monkeypatch):
    changed = results.code_identity() | {"cosmos_ref": "new"}
    monkeypatch.setattr(results, "code_identity", lambda: changed)


def edit(folder, **fields):
    (folder / RECORD).write_text(json.dumps(read_record(folder) | fields))


def test_a_moved_folder_with_batches_and_downloads_reproduces(tmp_path, sample_of, capsys):
    media.write_image(tmp_path / "a.png")
    with media.serving(tmp_path) as url:
        samples = [sample_of("image2video", vision_path=f"{url}/a.png", num_outputs=2), question(), image(**SMALL)]
        assert infer(samples, tmp_path / "out", Settings(checkpoint_path="tiny-nano", max_num_seqs=3, device="cpu"))
    moved = (tmp_path / "out").rename(tmp_path / "else where")
    assert main(["reproduce", str(moved)]) == 0
    assert "4 of 4 identical" in capsys.readouterr().out


def test_reproduce_says_why_not(tmp_path, checkpoint, monkeypatch, capsys):
    def verdict(*flags, status=1):
        assert main(["reproduce", str(tmp_path / "out"), *flags]) == status
        return "".join(capsys.readouterr())

    folder = tmp_path / "out/sample"
    infer([image(**SMALL)], tmp_path / "out", Settings(checkpoint_path=checkpoint, device="cpu"))
    change_a_weight(checkpoint)
    assert "inputs or weights changed\n  input 'weights of vision'" in verdict()
    here = ("--checkpoint-path", "tiny-edge")
    assert "1 of 1 identical" in verdict(*here, status=0)
    with monkeypatch.context() as patch:
        patch.setattr(Guidance, "combine", lambda _, conditional, __: conditional)
        assert "not repeatable\n  output 'latents'" in verdict(*here)
        change_the_code(patch)
        assert "code changed" in verdict(*here)
        edit(folder, environment=read_record(folder)["environment"] | {"torch": "2.0"})
        assert f"environment changed\n  torch: 2.0 -> {torch.__version__}" in verdict(*here)
    (folder / "vision.jpg").write_bytes(b"")
    assert "files altered\n  vision.jpg" in verdict(*here)
    edit(folder, weights=None)
    assert "weights" in verdict(status=2)
    edit(folder, format=2)
    assert "upgrade" in verdict(status=2)
    (folder / RECORD).write_text('{"status": "success"}')
    assert "regress diff" in verdict(status=2)
    edit(folder, status="error")
    assert "not run" in verdict()
    shutil.rmtree(folder)
    assert "holds no" in verdict(status=2)


def test_a_rerun_keeps_a_result_only_if_nothing_changed(tmp_path, checkpoint, sample_of, monkeypatch):
    runs, run_batch, picture = [], Engine.run_batch, media.write_image(tmp_path / "a.png")
    monkeypatch.setattr(Engine, "run_batch", lambda *arguments: runs.append(1) or run_batch(*arguments))
    fields, settings = {"vision_path": picture, "num_steps": 1}, {"checkpoint_path": checkpoint, "device": "cpu"}

    def ran(**once):
        runs.clear()
        assert infer([sample_of("image2image", **fields)], tmp_path / "out", Settings(**settings | once))
        return bool(runs)

    for change in (
        lambda: None,
        lambda: fields.update(seed=1),
        lambda: settings.update(dtype="float32"),
        lambda: media.write_image(picture, 50),
        lambda: change_a_weight(checkpoint),
        lambda: change_the_template(checkpoint),
        lambda: shutil.copytree(BUILT_IN / "custom", checkpoint / "blocklist/exact_match"),
        lambda: change_the_code(monkeypatch),
        lambda: (tmp_path / "out/image2image/vision.jpg").write_bytes(b""),
        lambda: (tmp_path / "out/image2image" / RECORD).write_bytes(b"{"),
    ):
        change()
        assert (ran(), ran()) == (True, False)
    assert ran(resume=False) and ran(benchmark=True)


def write(folder, word):
    write_folder(folder, {"prompt": word}, {"vision.jpg": word.encode(), "output.safetensors": word.encode()})


def whole_results(folder):
    """Every record that can be seen must be true."""
    places = [place for place in (folder, folder / PREVIOUS) if (place / RECORD).exists()]
    assert not any(altered_files(place, read_record(place)) for place in places)
    return {(place / "vision.jpg").read_text() for place in places}


def test_a_kill_at_any_moment_leaves_the_old_result_or_the_new(tmp_path, monkeypatch):
    """The folder is copied before each change to it, which is the state that a kill there would leave."""
    write(tmp_path / "live", "old")
    states = []

    def watched(change):
        def call(*arguments, **options):
            states.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(states))))
            return change(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("write_bytes", "unlink", "replace", "rename"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        write(tmp_path / "live", "new")
    assert len(states) > 10 and whole_results(tmp_path / "live") == {"new"}
    for state in states:
        assert whole_results(state)
        write(state, "next")
        assert whole_results(state) == {"next"} and not [*state.glob(".partial-*")]


def test_two_runs_at_once_do_not_mix_their_files(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [tmp_path] * 12, map(str, range(12))))
    assert len(whole_results(tmp_path)) == 1
