"""Pending goldens, and `regress accept`."""

import json
import shutil

import pytest

from regression.cli import main
from tests.project import fails, goldens, run

CASE = """
def test_case(golden):
    assert [golden.seed(4), 9] == golden
"""
CHANGED = CASE.replace("9]", "8]")
PENDING = ".regress/pending/golden/test_it/test_case.pending.json"


def refused(capsys, *arguments):
    capsys.readouterr()
    assert main(["accept", *map(str, arguments)]) == 1
    return capsys.readouterr().out


def test_a_failure_is_accepted_with_no_rerun(project, monkeypatch, capsys):
    fails(run(project, source=CASE), "no golden", "takes 1 of 1")
    assert main(["accept", "--dry-run"]) == 0
    monkeypatch.setenv("CI", "true")
    assert main(["accept"]) == 2 and not goldens(project)
    monkeypatch.delenv("CI")
    project.makepyfile(test_it="raise SystemExit")
    assert main(["accept"]) == 0
    assert not list(project.path.glob(".regress/pending/**/*.*"))
    assert run(project, source=CASE)[0] == 0
    fails(run(project, "--golden-no-recheck", source=CHANGED), "takes 0 of 1")
    assert "not run again in a fresh process" in refused(capsys)
    assert run(project, source=CASE)[0] == 0  # Undoing the change withdraws what it left.
    assert main(["accept"]) == 0 and "no golden is pending" in capsys.readouterr().out


def test_artifacts(project, tmp_path, capsys):
    run(project, "--snapshot-update", source=CASE)
    golden = project.path / "golden/test_it/test_case.json"
    before = golden.read_text()
    for name, source in (("x86", CHANGED), ("arm", CASE.replace("9]", "7]"))):
        fails(run(project, source=source), "code changed")
        shutil.move(project.path / ".regress", tmp_path / name)
    archive = shutil.make_archive(str(tmp_path / "artifact"), "zip", tmp_path / "x86/pending")
    assert "the sources disagree" in refused(capsys, archive, tmp_path / "arm")
    assert golden.read_text() == before
    assert main(["accept", archive]) == 0 == run(project, source=CHANGED)[0]
    assert "the golden has changed since" in refused(capsys, tmp_path / "arm")
    for source in (tmp_path / "absent", golden, golden.parent):
        assert main(["accept", str(source)]) == 2


def test_what_could_not_be_recorded_cannot_be_accepted(project, capsys):
    values = {"nan": "[1.0, float('nan')]", "flat": "[2, 2]", "wild": "random.random()", "deaf": "golden.seed() * 0"}
    source = "import random\n" + "".join(
        f"def test_{n}(golden):\n    assert {x} == golden\n" for n, x in values.items()
    )
    fails(run(project, source=source), "not repeatable\n  cause: the global RNG was used", "takes 0 of 4")
    output = refused(capsys)
    assert all(
        text in output for text in ("is NaN", "is constant", "not repeatable", "does not reach them", "4 refused")
    )
    assert not goldens(project)


def test_a_download_writes_only_goldens(project, capsys):
    run(project, source=CASE)
    path = project.path / PENDING
    stored = json.loads(path.read_text())
    for place in ("../golden/test_it/a.json", "package.json", "golden/test_it/a.py", "golden/test_other/a.json"):
        path.write_text(json.dumps(stored | {"golden": place}))
        assert "not the golden of a test" in refused(capsys)
    assert not goldens(project)


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 1}'])
def test_a_damaged_one_is_named(tmp_path, capsys, text):
    (tmp_path / "a.pending.json").write_text(text)
    assert main(["accept", "--dry-run", str(tmp_path)]) == 2
    assert "a.pending.json is a damaged pending golden" in capsys.readouterr().err
