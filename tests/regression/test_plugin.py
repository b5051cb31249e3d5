"""The `golden` fixture, where it needs fresh processes or workers. The gate has its other tests."""

import pytest
import torch

from tests.gate.judges.test_fixture import MANY
from tests.project import fails, goldens, run


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("os.getpid()", "neither the global RNG"),
        ("hash('salted')", "not repeatable"),
        ("random.random()", "the global RNG was used"),
        ("os.urandom(8)", "state that the test does not reset"),
        ("[golden.seed() * 0, 1]", "the seed does not reach them"),
        ("[1, 1 // (1 - golden.seed()) + 1]", "did not finish in a fresh process with another seed"),
    ],
)
def test_recording_is_refused(project, value, message):
    fails(
        run(
            project,
            "--snapshot-update",
            source=f"import os, random\ndef test_case(golden):\n    assert {value} == golden",
        ),
        message,
    )
    assert not goldens(project)


def test_a_result_that_depends_on_an_earlier_test_is_refused(project):
    source = "seen = []\n" + "".join(
        f"def test_{name}(golden):\n    seen.append(1)\n    assert len(seen) == golden\n" for name in "ab"
    )
    fails(run(project, "--snapshot-update", source=source), "not repeatable", "2 failed")


def test_parallel_workers_lose_nothing(project):
    fails(run(project, "-n2", source=MANY), "takes 21 of 21")
    assert run(project, "-n2", "--snapshot-update")[0] == run(project)[0] == 0
    assert len(goldens(project)) == 23
    fails(run(project, "-n2", source=MANY.replace('"ab", ', "")), "unused goldens", "test_each[ab].json")


DEPENDENT = """
import concurrent.futures, numpy, torch
from regression import portable

def test_case(golden):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(256, 8), torch.randn(8, 256)
    with portable():
        assert VALUE == golden
"""
on_x86 = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="NOT RUN: needs AVX kernels")
IN_A_THREAD = (
    "concurrent.futures.ThreadPoolExecutor().submit(lambda x: [y.sum() for y in x], torch.randn(8, 100_003)).result()"
)


@pytest.mark.parametrize(
    "value",
    [pytest.param("model(x)", marks=on_x86), IN_A_THREAD],
    ids=["drawn before the block", "in a thread"],
)
def test_a_portable_golden_that_depends_on_the_machine_is_refused(torch_project, value):
    torch_project.makeconftest(f"import torch; torch.set_num_threads({torch.get_num_threads()})")
    outcome = run(torch_project, "--snapshot-update", source=DEPENDENT.replace("VALUE", value))
    fails(outcome, "not recorded: not portable", "computed outside portable()")
    assert not goldens(torch_project)


def test_such_a_golden_that_was_recorded_earlier_is_not_blamed_on_the_code(torch_project, monkeypatch):
    source = DEPENDENT.replace("VALUE", "[torch.get_num_threads(), 0]")
    with monkeypatch.context() as patch:
        patch.setattr("regression.rerun.repeat.Repeater.check", lambda *_: None)
        assert run(torch_project, "--snapshot-update", source=source.replace("torch.get_num_threads()", "99"))[0] == 0
    threads = torch.get_num_threads()
    torch_project.makeconftest(f"import torch; torch.set_num_threads({threads})")
    fails(outcome := run(torch_project, source=source), "not portable", "takes 0 of 1")
    assert "code changed" not in outcome[1].partition("short test summary")[0]


def test_a_golden_that_is_fetched_by_name_survives_workers(project):
    source = "def test_case(request):\n    assert [1, 2] == request.getfixturevalue('golden')"
    assert run(project, "-n2", "--snapshot-update", source=source)[0] == run(project, "-n2")[0] == 0
    fails(run(project, "-n2", source="def test_case(request): ..."), "unused goldens")
