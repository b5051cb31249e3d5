"""Runs the gate in a copy of the project. Each run is forked from a process that has the libraries loaded."""

import multiprocessing
import os
import re
import shutil
import sys

from tests.support import ROOT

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


def copy(source, target):
    for name in (*_OURS, "golden"):
        shutil.copytree(source / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(source / "pyproject.toml", target)
    return target


def _child(root, arguments, variables):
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
    loaded = (sys.modules[name].__file__ for name in _OURS if name in sys.modules)
    sys.exit(int(status) if all(file.startswith(str(root)) for file in loaded) else pytest.ExitCode.INTERNAL_ERROR)


def run_pytest(root, arguments, variables=None, timeout=TIMEOUT):
    """pytest's exit status and output."""
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    process = context.Process(target=_child, args=(root, arguments, variables or {}))
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    return process.exitcode, (root / "output.txt").read_text("utf-8", errors="replace")


def gate(root, tests, options):
    return run_pytest(root, [*(f"tests/gate/{test}" for test in tests), *options])


def outcome(trial, status, output):
    """A fault that only breaks the code, or whose cases did not run, has shown nothing."""
    if status not in (0, 1) or _BROKEN.search(output) or not re.search(r"\d+ (passed|failed)", output):
        return "ERROR"
    if not trial.says:
        return "ALARM" if status else "no alarm"
    if not status:
        return "MISSED"
    return "traced" if all(re.search(pattern, output) for pattern in trial.says) else "caught"
