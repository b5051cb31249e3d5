"""What the runs in fresh processes make of a result. Here they are scripted; tests/regression starts real ones."""

from dataclasses import replace

import pytest

from regression.golden.record import Record
from regression.rerun import kernels
from regression.rerun.probe import ProbeResult
from regression.rerun.repeat import Repeater, _Run

RECORD = Record(1, 0, {"weights": "w"}, {}, {"x": "a"}, environment={"threads": 4})
OTHER = replace(RECORD, outputs={"x": "b"})
SKIPPED, FAILED = ProbeResult("skipped"), ProbeResult("failed")


def rejection(monkeypatch, here, elsewhere, record=RECORD, reseeded=OTHER, golden="g.json"):
    def launch(_, tests, variants, unlike=None):
        outcomes = (reseeded if variant.seed_shift else here if unlike is None else elsewhere for variant in variants)
        results = (x if isinstance(x, ProbeResult) else ProbeResult(records={golden: x}) for x in outcomes)
        return _Run([dict.fromkeys(tests, result) for result in results], "the log")

    monkeypatch.setattr(Repeater, "_launch", launch)
    found = Repeater(None).check("t", golden, record, [])
    if found is None:
        return ""
    assert found.explains_a_failure == found.message.startswith(("not portable", "not repeatable"))
    return found.message


@pytest.mark.parametrize(
    ("here", "elsewhere", "options", "start"),
    [
        (None, RECORD, {}, ""),
        (RECORD, SKIPPED, {}, ""),
        (
            RECORD,
            OTHER,
            {},
            "not portable\n  other kernels and another thread count gave another result\n  cause: some",
        ),
        (RECORD, replace(RECORD, inputs={"weights": "v"}), {}, "not portable"),
        (RECORD, replace(RECORD, stages={"s": "a"}), {}, "not portable"),
        (RECORD, FAILED, {}, "the case did not finish with other kernels"),
        (OTHER, OTHER, {}, "not repeatable"),
        (FAILED, FAILED, {}, "the case did not finish in a fresh process:\nthe log"),
        (RECORD, OTHER, {"record": replace(RECORD, portable=None)}, ""),
        (RECORD, OTHER, {"golden": "g@native@1.json"}, ""),
        (RECORD, RECORD, {"reseeded": replace(RECORD, seed=1)}, "seeds 0 and 1 give the same outputs"),
        (RECORD, SKIPPED, {"reseeded": FAILED}, "the case did not finish in a fresh process with another seed"),
        (RECORD, RECORD, {"reseeded": FAILED, "record": replace(RECORD, seed=None)}, ""),
    ],
)
def test_rejections(monkeypatch, here, elsewhere, options, start):
    found = rejection(monkeypatch, here, elsewhere, **options)
    assert found.startswith(start) and bool(found) == bool(start)


def test_an_input_that_depends_on_the_machine_is_named(monkeypatch):
    found = rejection(monkeypatch, RECORD, replace(OTHER, inputs={"weights": "v"}))
    assert "cause: the input 'weights' depends on the machine" in found


@pytest.mark.parametrize(("threads", "other"), [(1, "2"), (2, "1"), (8, "1")])
def test_the_other_machine_is_never_this_one(monkeypatch, threads, other):
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    variables = kernels.other_kernels({"threads": threads})
    assert (variables["ATEN_CPU_CAPABILITY"], variables["OMP_NUM_THREADS"]) == ("default", other)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert kernels.other_kernels({"threads": threads})["ATEN_CPU_CAPABILITY"] is None
