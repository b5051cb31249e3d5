"""`regress diff`, and gating a command."""

import itertools
import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from cosmos_ref.cli import main as cosmos_ref
from regression import digest
from regression.cli import main
from regression.values.metrics import measure
from tests.project import fails, run
from tests.support import python

PIXELS = (np.arange(32 * 32 * 3).reshape(32, 32, 3) * 7 % 200).astype(np.uint8)


def upstream_sample(folder, brighter=0, action=0.5, text="a cat", status="success"):
    """In upstream's layout: no digests, and paths from another machine."""
    folder.mkdir(parents=True)
    with av.open(folder / "vision.mp4", "w") as container:
        stream = container.add_stream("libx264rgb", 8, {"qp": "0"}, width=32, height=32, pix_fmt="rgb24")
        for i in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(PIXELS + brighter * (i >= 2), "rgb24")))
        container.mux(stream.encode())
    (folder / "reasoner_text.txt").write_text(text)
    (folder / "sample_args.json").write_text(json.dumps(str(folder)))
    (folder.parent / "console.log").write_text(str(folder))
    outputs = [{"content": {"action": [[0.0, 1.0], [action, 2.0]]}, "files": ["/elsewhere/vision.mp4"]}]
    record = {"args": {"guidance": 6 + brighter, "output_dir": str(folder)}, "status": status, "outputs": outputs}
    (folder / "sample_outputs.json").write_text(json.dumps(record))
    return folder


@pytest.fixture
def diff(capsys):
    def call(*arguments):
        capsys.readouterr()
        return main(["diff", *map(str, arguments)]), "".join(capsys.readouterr())

    return call


def test_upstream_folders(tmp_path, diff):
    a, same = upstream_sample(tmp_path / "a/s"), upstream_sample(tmp_path / "same/s")
    save_file({"latents": torch.ones(2)}, same / "output.safetensors")
    status, output = diff(a.parent, same.parent)
    assert status == 0 and "ok: 3 identical, 1 not compared" in output
    moved = upstream_sample(tmp_path / "moved/s", brighter=10, action=0.75, text="a cap")
    psnr = 10 * np.log10(255**2 / 50)
    expected = (f"PSNR {psnr:.1f} dB", "from frame 2", "the first at [1, 0]", "from character 4", "guidance: 6 -> 16")
    fails(diff(a, moved), *expected)
    loose = ("--ignore", "*.txt", "--tolerance", 0.13)
    assert diff(a, moved, *loose)[0] == 0 and diff(a, moved, *loose[:3], 0.12)[0] == 1
    brighter = upstream_sample(tmp_path / "brighter/s", brighter=10)
    assert diff(a, brighter, "--min-psnr", 31)[0] == 0 and diff(a, brighter, "--min-psnr", 32)[0] == 1


def test_nothing_missing_or_failed_passes(tmp_path, diff):
    a, b = upstream_sample(tmp_path / "a/s"), upstream_sample(tmp_path / "b/s")
    upstream_sample(tmp_path / "b/more")
    fails(diff(a.parent, b.parent), "more/record: only in B")
    failed = upstream_sample(tmp_path / "failed/s", status="error")
    fails(diff(failed, failed), "error -> error")
    (b / "vision.mp4").write_bytes(b"not a video")
    status, output = diff(a, b)
    assert status == 2 and "cannot read" in output
    (b / "vision.mp4").unlink()
    fails(diff(b, b), "in the record of A, but not there")
    (empty := tmp_path / "empty").mkdir()
    assert diff(empty, empty)[0] == diff(a, tmp_path / "absent")[0] == 2


def test_our_folders(tmp_path, diff, project, monkeypatch):
    def infer(name, *flags):
        assert (
            cosmos_ref(["infer", "--prompt", "a", "--num-steps", "1", "--debug", "-o", str(tmp_path / name), *flags])
            == 0
        )
        return tmp_path / name

    a, coarse = infer("a", "--seed", "0"), infer("coarse", "--seed", "0", "--image-save-quality", "20")
    status, output = diff(a, coarse)
    assert status == 0 and "before encoding" in output
    fails(diff(a, other := infer("other", "--seed", "1")), "md5 of vision", "SSIM", "latents: ", "seed: 0 -> 1")
    script = "import shutil, sys; shutil.copytree('kept', sys.argv[1], dirs_exist_ok=True)"
    project.makefile(".toml", regress=f'[cases.a]\ncommand = ["{{python}}", "-c", "{script}", "{{out}}"]')
    monkeypatch.setattr("regression.rerun.repeat.Repeater.check", lambda *_: None)
    for folder, flags, status in ((a, ["--snapshot-update"], 0), (coarse, [], 0), (other, [], 1)):
        shutil.copytree(folder, project.path / "kept", dirs_exist_ok=True)
        assert run(project, *flags)[0] == status
    written = json.loads(next(a.rglob("sample_outputs.json")).read_text())["md5"]
    assert written["vision"] in (project.path / "golden/regress.toml/a.json").read_text()
    shutil.copy(next(other.rglob("vision.jpg")), next(coarse.rglob("vision.jpg")))
    fails(diff(a, coarse), "vision.jpg: PSNR")


def test_measures():
    assert measure(PIXELS, PIXELS + 1).psnr == pytest.approx(20 * np.log10(255))
    assert "equal numbers" in measure(np.ones(3, np.float32), np.ones(3)).summary


def test_a_command_that_writes_a_picture_is_judged_by_its_pixels(project, monkeypatch):
    monkeypatch.setattr("regression.rerun.repeat.Repeater.check", lambda *_: None)
    copy = "import shutil, sys; shutil.copy('a.png', sys.argv[1])"
    project.makefile(".toml", regress=f'[cases.a]\ncommand = ["{{python}}", "-c", "{copy}", "{{out}}"]')
    for pixels, level, flags, status in (
        (PIXELS, 0, ["--snapshot-update"], 0),
        (PIXELS, 9, [], 0),
        (PIXELS + 1, 9, [], 1),
    ):
        Image.fromarray(pixels).save(project.path / "a.png", compress_level=level)
        assert run(project, *flags)[0] == status


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "one or more [cases.NAME]"),
        ("[cases.a", "regress.toml: "),
        ("format = 2", "format 2"),
        ("[cases.a]", "needs a command"),
        ("[cases.a]\ncommand = 'ls {out}'", "command must be of type list[str]"),
        ("[cases.a]\ncommand = ['ls']", "must write to {out}"),
        ("[cases.a]\ncommand = ['{out}']\nsead = 1", "no option 'sead'"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, capsys, config, message):
    (tmp_path / "regress.toml").write_text(config)
    assert main(["gate", str(tmp_path / "regress.toml")]) == 2
    assert message in capsys.readouterr().err


def test_arrays_are_identical_just_when_their_digests_are(tmp_path, diff):
    numbers = np.array([0, 1, np.nan], "f4")
    arrays = [numbers, numbers.astype(">f4"), numbers.astype("f8"), numbers[None], np.array([0, 1, -np.nan], "f4")]
    arrays += [np.array([-0.0, 1, np.nan], "f4"), np.array([0, 1, 2], "f4"), np.array(0.0), np.array(-0.0)]
    arrays += [np.array([0, 1], kind) for kind in ("?", "u1", "<i4", ">i4", "c8")]
    for i, array in enumerate(arrays):
        (tmp_path / str(i)).mkdir()
        np.save(tmp_path / f"{i}/x.npy", array)
    for i, j in itertools.combinations(range(len(arrays)), 2):
        assert diff(tmp_path / str(i), tmp_path / str(j))[0] == (digest(arrays[i]) != digest(arrays[j])), (i, j)


def test_pictures_and_videos_are_compared_without_torch(tmp_path):
    a, b = upstream_sample(tmp_path / "a/s"), upstream_sample(tmp_path / "b/s", brighter=10)
    program = "import sys, regression.cli; print(regression.cli.main(), 'torch' in sys.modules)"
    assert python("-c", program, "diff", a, b).endswith("1 False\n")
