"""Reproducing an output folder, resuming into one, and being interrupted while writing one."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save, save_file

from cosmos_ref import Engine, Settings, infer
from cosmos_ref.checkpoint.source import EMBEDDED
from cosmos_ref.cli import main
from cosmos_ref.generate.guidance import Guidance
from cosmos_ref.guardrails.blocklist import BUILT_IN
from cosmos_ref.outputs.encode import mp4
from cosmos_ref.outputs.folder import PREVIOUS, RECORD, altered_files, read_record, write_folder
from cosmos_ref.runtime import provenance, replay
from regression.outputs.decoding import file_md5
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
    changed = provenance.code_identity() | {"cosmos_ref": "new"}
    monkeypatch.setattr(provenance, "code_identity", lambda: changed)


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


def rewrite(folder, name, data):
    """As a faulty writer would have left it: the record vouches for the file."""
    (folder / name).write_bytes(data)
    edit(folder, file_md5=read_record(folder)["file_md5"] | {name: file_md5(folder / name)})


def flip(folder):
    ImageOps.flip(Image.open(folder / "vision.jpg")).save(buffer := io.BytesIO(), "JPEG", quality=95)
    rewrite(folder, "vision.jpg", buffer.getvalue())


def edit_outputs(folder, change):
    edit(folder, outputs=change(read_record(folder)["outputs"]))


@pytest.fixture(scope="module")
def written(tmp_path_factory, sample_of):
    samples = [image(num_steps=4), question(max_new_tokens=4), sample_of("wam", num_steps=1)]
    folder = tmp_path_factory.mktemp("written")
    assert infer(samples, folder, Settings(device="cpu", debug=True))
    return folder


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("sample", flip, "vision.jpg: PSNR"),
        ("sample", lambda x: rewrite(x, "vision.jpg", b"no picture"), "cannot read"),
        ("sample", lambda x: rewrite(x, "output.safetensors", save({"latents": torch.ones(1)})), "latents: shape"),
        ("sample", lambda x: (x / "reasoner_text.txt").write_text("a"), "only in the folder"),
        ("sample", lambda x: [(x / "vision.jpg").unlink(), edit(x, file_md5={}, outputs=[])], "only in the new run"),
        ("question", lambda x: rewrite(x, "reasoner_text.txt", b"other"), "reasoner_text.txt: from character"),
        ("question", lambda x: edit_outputs(x, lambda o: [*o, {"content": {"reasoner_text": "b"}}]), "of output 2"),
        ("wam", lambda x: edit_outputs(x, lambda o: [o[0] | {"content": {"action": [[1.0]]}}]), "record: action"),
        ("wam", lambda x: rewrite(x, "vision.mp4", mp4(torch.zeros(3, 9, 64, 96), 5, 10)), "vision.mp4"),
    ],
)
def test_reproduce_checks_the_files_and_the_record_too(written, tmp_path, capsys, name, damage, message):
    damage(shutil.copytree(written / name, tmp_path / name))
    assert main(["reproduce", str(tmp_path)]) == 1
    assert "files altered" in (output := capsys.readouterr().out) and message in output


def test_reproduce_follows_links_notices_a_lost_record_and_allows_another_encoder(written, tmp_path, capsys):
    folder = shutil.copytree(written / "sample", tmp_path / "sample")
    Image.open(folder / "vision.jpg").save(buffer := io.BytesIO(), "JPEG", quality=100, subsampling=0)
    rewrite(folder, "vision.jpg", buffer.getvalue())
    (tmp_path / "linked").symlink_to(written / "question")
    assert main(["reproduce", str(tmp_path)]) == 0 and "2 of 2 identical" in capsys.readouterr().out
    (folder / RECORD).unlink()
    assert main(["reproduce", str(tmp_path)]) == 1 and f"it has no {RECORD}" in capsys.readouterr().out


@pytest.mark.parametrize("has_cuda", [False, True])
def test_reproduce_replays_cuda_graphs_or_at_least_compiles(written, tmp_path, monkeypatch, has_cuda):
    def plan_run(_, settings):
        raise KeyError(settings.use_cuda_graphs, settings.compiles)

    folder = shutil.copytree(written / "sample", tmp_path / "sample")
    edit(folder, settings=read_record(folder)["settings"] | {"use_cuda_graphs": True, "device": "cuda"})
    monkeypatch.setattr(replay, "pick_device", lambda _: torch.device("cuda" if has_cuda else "cpu"))
    monkeypatch.setattr(replay, "plan_run", plan_run)
    with pytest.raises(KeyError, match=f"{has_cuda}, True"):
        main(["reproduce", str(folder)])
