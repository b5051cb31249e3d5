"""What users stored with release 0.1.0 still opens. That release wrote the archive, which must never be replaced."""

import json
import shutil

import pytest

from cosmos_ref.cli import main as cosmos_ref
from regression.cli import main as regress
from tests.project import fails, run
from tests.support import ROOT


@pytest.fixture
def stored(torch_project):
    shutil.unpack_archive(ROOT / "tests/data/written_by_0.1.0.tar.xz", torch_project.path, filter="data")
    shutil.copytree("project", ".", dirs_exist_ok=True)
    shutil.rmtree("project")
    return torch_project


def test_goldens_pass_and_still_trace_a_change(stored, monkeypatch):
    fails(run(stored, "--golden-no-recheck"), "1 failed, 2 passed", "code changed", "TransformerEncoderLayer.norm1")
    monkeypatch.setenv("EPS", "1e-5")
    assert run(stored)[0] == 0


def test_a_pending_golden_is_reported_and_accepted(stored):
    assert json.loads(next(stored.path.glob(".regress/**/*.pending.json")).read_text())["format"] == 1
    assert regress(["report"]) == 0 and "test_changed" in (stored.path / ".regress/report.html").read_text("utf-8")
    assert regress(["accept"]) == 0
    assert run(stored)[0] == 0


def test_an_output_folder_is_reproduced_and_compared(stored, capsys):
    assert cosmos_ref(["reproduce", "out"]) == 0 and "1 of 1 identical" in capsys.readouterr().out
    flags = "--checkpoint-path tiny-edge --prompt a --model-mode text2image --resolution 64 --num-steps 2 --seed 0"
    assert cosmos_ref(f"infer {flags} --numerics portable --dtype float32 --device cpu -o again".split()) == 0
    assert regress(["diff", "out", "again"]) == 0


def test_a_converted_checkpoint_matches_its_saved_digests_and_runs(stored):
    assert regress(["keys", "converted/model", "--digests", "digests.json"]) == 0
    assert regress(["keys", "converted/model", "--digests", "after_step_2.json"]) == 1
    assert cosmos_ref("infer --checkpoint-path converted --prompt a --resolution 64 --num-steps 1 -o new".split()) == 0


def test_a_training_run_resumes_to_the_same_weights(stored):
    first = next(stored.path.glob("run/checkpoints/iter_000000001/model/*.distcp"))
    written = first.stat().st_mtime_ns
    flags = "--steps 2 --warmup-steps 1 --scenes 4 --numerics portable --dtype float32 --device cpu"
    assert cosmos_ref(f"train --checkpoint-path converted {flags} -o run".split()) == 0
    assert first.stat().st_mtime_ns == written
    assert regress(["keys", "run/checkpoints/iter_000000002/model", "--digests", "after_step_2.json"]) == 0
