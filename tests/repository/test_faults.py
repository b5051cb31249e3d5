"""Tests of `tools.faults`, which must never count a fault as caught when the gate did not catch it."""

import shutil

import pytest

from tests.support import ROOT, python
from tools.faults.catalogue import FAULTS, at
from tools.faults.changes import Stale, Trial, delete, edit, rename, weights
from tools.faults.harmless import HARMLESS, PARALLEL, TOGETHER
from tools.faults.runs import Outcome, copy, outcome


def test_there_are_enough_and_each_fault_says_where_it_is():
    assert len(FAULTS) >= 30 and len(HARMLESS) >= 10
    assert all(trial.says for trial in FAULTS) and not any(trial.says for trial in HARMLESS)


def test_every_planted_change_still_applies_and_names_cases_that_exist(tmp_path):
    trials, base = [*FAULTS, *HARMLESS, TOGETHER, PARALLEL], copy(ROOT, tmp_path / "base")
    for trial in trials:
        trial.apply(work := copy(base, tmp_path / "work"))
        shutil.rmtree(work)
    cases = {f"tests/gate/{test}" for trial in trials for test in trial.tests if "::" in test}
    assert f"{len(cases)} tests collected" in python("-m", "pytest", "--collect-only", "-q", *cases)


@pytest.mark.parametrize(
    "change",
    [
        edit("a.py", "z", "y"),
        edit("a.py", "x", "y"),
        edit("b.py", "x", "y"),
        rename("z", "y"),
        delete("*.json"),
        weights(len),
    ],
)
def test_a_change_that_does_not_apply_is_an_error(tmp_path, change):
    (tmp_path / "cosmos_ref").mkdir()
    (tmp_path / "cosmos_ref/a.py").write_text("x = x")
    with pytest.raises(Stale, match="no longer applies"):
        Trial("any", [change], []).apply(tmp_path)


@pytest.mark.parametrize(
    ("status", "output", "expected"),
    [
        (1, "code changed\nfirst stage that differs: 'noise'\n1 failed", Outcome.TRACED),
        (1, "code changed\nfirst stage that differs: 'velocity'\n1 failed", Outcome.CAUGHT),
        (0, "1 passed", Outcome.MISSED),
        (0, "1 skipped", Outcome.ERROR),
        (1, "NameError: name 'x' is not defined\n1 failed", Outcome.ERROR),
        (4, "ERROR: not found", Outcome.ERROR),
    ],
)
def test_outcomes(status, output, expected):
    assert outcome(Trial("any", [], [], at("noise")), status, output) is expected
