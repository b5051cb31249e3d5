"""Runs the gate in a copy of the project. Each run is forked from a process that has the libraries loaded."""

import multiprocessing
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path

from tests.support import ROOT

from .changes import Trial

_OURS = ("cosmos_ref", "regression", "tests", "tools", "benchmarks")
_LIBRARIES = [
    "torch._dynamo",
    "av",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.cosmos3_edge.modeling_cosmos3_edge",
    "diffusers.models.autoencoders",
]
_BROKEN = re.compile(r"\b(Name|Syntax|Indentation|Import|ModuleNotFound|Attribute|Type|Key|Index|UnboundLocal)Error\b")
TIMEOUT = 1800


class Outcome(StrEnum):
    """What the gate made of a trial. The outcomes that fail the tool's run are printed in capitals."""

    TRACED = "traced"
    """The gate failed on a fault, and said where it is."""
    CAUGHT = "caught"
    """The gate failed on a fault, but did not say all that the trial expects."""
    MISSED = "MISSED"
    """The gate passed with a fault planted."""
    NO_ALARM = "no alarm"
    """The gate passed on a harmless change."""
    ALARM = "ALARM"
    """The gate failed on a harmless change."""
    ERROR = "ERROR"
    """The change only broke the code, or its cases did not run, so the trial shows nothing."""


def copy(source: Path, target: Path) -> Path:
    """Copy the parts of the project that the gate needs, and return `target`."""
    for name in (*_OURS, "golden"):
        shutil.copytree(source / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(source / "pyproject.toml", target)
    return target


def _child(root: Path, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    """Run pytest on the copy at `root`, and exit with its status. It is an error if the original was imported."""
    with (root / "output.txt").open("w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.chdir(root)
    os.environ.update(PYTHONPATH=str(root), COLUMNS="200", PYTEST_ADDOPTS="", **variables)
    sys.path[:] = [str(root), *(path for path in sys.path if path != str(ROOT))]
    for name in [name for name in sys.modules if name.partition(".")[0] in _OURS]:
        del sys.modules[name]
    import pytest

    status = pytest.main(
        ["-q", "--color=no", "--tb=short", "--disable-warnings", f"--basetemp={root / 'tmp'}", *arguments]
    )
    loaded = (str(sys.modules[name].__file__) for name in _OURS if name in sys.modules)
    ran_the_copy = all(file.startswith(str(root)) for file in loaded)
    sys.exit(int(status) if ran_the_copy else pytest.ExitCode.INTERNAL_ERROR)


def run_pytest(
    root: Path, arguments: Sequence[str], variables: Mapping[str, str] | None = None, timeout: float = TIMEOUT
) -> tuple[int, str]:
    """Run pytest in a child process, and return its exit status and output. It is killed after `timeout` seconds."""
    context = multiprocessing.get_context("spawn") if os.name == "nt" else multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    process = context.Process(target=_child, args=(root, arguments, variables or {}))
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    assert process.exitcode is not None
    return process.exitcode, (root / "output.txt").read_text("utf-8", errors="replace")


def gate(root: Path, tests: Sequence[str], options: Sequence[str]) -> tuple[int, str]:
    """Run cases of the gate, given as paths under tests/gate, and return pytest's exit status and output."""
    return run_pytest(root, [*(f"tests/gate/{test}" for test in tests), *options])


def outcome(trial: Trial, status: int, output: str) -> Outcome:
    """Judge a trial from the gate's exit status and output."""
    if status not in (0, 1) or _BROKEN.search(output) or not re.search(r"\d+ (passed|failed)", output):
        return Outcome.ERROR
    if not trial.says:
        return Outcome.ALARM if status else Outcome.NO_ALARM
    if not status:
        return Outcome.MISSED
    return Outcome.TRACED if all(re.search(pattern, output) for pattern in trial.says) else Outcome.CAUGHT
