"""Runs the gate on each mutant, then the other tests if it passes. Each is printed, so that survivors can be read."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from functools import partial
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory

from tests.support import ROOT
from tools.faults.runs import run_pytest

from . import selection
from .draw import SCOPES, Mutant, draw

PLUGIN = ("-p", selection.__name__)
TIMEOUT = 900
"""A run that takes longer has hung. All the tests together need about 600 seconds of one core."""
_CHECKS_SOURCE_TEXT = "tests/repository/test_faults.py"


class Outcome(StrEnum):
    """What caught a mutant. The members are in the order of the summary table's columns."""

    GATE = "gate"
    TESTS = "tests"
    SURVIVED = "SURVIVED"


def _copy(folder: Path) -> Path:
    """Copy the working tree into `folder`, without the files that git ignores."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    return folder


def _record(root: Path, folder: Path, workers: int, tests: str) -> selection.Selection:
    """Run the tests once with no mutant, and record which lines each one runs. They must all pass."""
    folder.mkdir()
    command = [sys.executable, "-m", "pytest", "-q", f"-n{workers}", "--dist=worksteal", *PLUGIN, tests]
    variables = os.environ | {selection.RECORD: str(folder), "PYTHONPATH": str(root)}
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"the tests do not pass with no mutant:\n{done.stdout[-4000:]}")
    return selection.Selection(root, folder)


def _in_gate(test: str) -> bool:
    return test.startswith("tests/gate/")


def _fails(root: Path, tests: list[str]) -> bool:
    """Return whether one of these tests fails, crashes or hangs."""
    if not tests:
        return False
    (root / "chosen.json").write_text(json.dumps(tests))
    modules = sorted({test.partition("::")[0] for test in tests})
    variables = {selection.CHOSEN: str(root / "chosen.json")}
    status, _ = run_pytest(root, [*modules, *PLUGIN, "-x", "--golden-no-recheck"], variables, TIMEOUT)
    return status != 0


def _failed_tests(root: Path) -> list[str]:
    """Return the tests that the last run names as failed. After a crash or a hang there are none."""
    output = (root / "output.txt").read_text("utf-8", errors="replace")
    tests = json.loads((root / "chosen.json").read_text())
    return [test for test in tests if re.search(rf"(?m)^(FAILED|ERROR) {re.escape(test)}( |$)", output)]


def _judge(mutant: Mutant, tests: list[str], copies: Queue[Path]) -> tuple[str, Outcome]:
    """Plant a mutant in a free copy of the project, run its tests, and return its scope and outcome."""
    root = copies.get()
    path = root / mutant.file
    original = path.read_text("utf-8")
    try:
        path.write_text(mutant.apply(original), "utf-8")
        if _fails(root, [test for test in tests if _in_gate(test)]):
            outcome = Outcome.GATE
        elif _fails(root, [test for test in tests if not (_in_gate(test) or test.startswith(_CHECKS_SOURCE_TEXT))]):
            outcome = Outcome.TESTS
        else:
            outcome = Outcome.SURVIVED
        catchers = [] if outcome is Outcome.SURVIVED else _failed_tests(root)
        path.write_text(original, "utf-8")
        if outcome is Outcome.TESTS and _fails(root, catchers):
            raise RuntimeError(f"{catchers[0]} fails with no mutant too")
    finally:
        path.write_text(original, "utf-8")
        copies.put(root)
    print(f"{outcome} {mutant.describe(original)}", *(f"  by {test}" for test in catchers), sep="\n", flush=True)
    return mutant.scope, outcome


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="use a new seed for a figure that is to be published")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 4))
    parser.add_argument("--gate-only", action="store_true", help="leave out the other tests, which are slower")
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name).resolve()
        copies: Queue[Path] = Queue()
        roots = [_copy(folder / str(number)) for number in range(options.workers)]
        chosen = _record(roots[0], folder / "record", options.workers, "tests/gate" if options.gate_only else "tests")
        mutants = draw(roots[0], options.count, options.seed)
        tests = [chosen.tests(mutant.file, mutant.line) for mutant in mutants]
        # Python reuses bytecode if the source's size and mtime in seconds are unchanged, and a mutant's may be.
        os.environ.update(OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="1")
        for root in roots:
            for cache in [*root.glob("cosmos_ref/**/__pycache__"), *root.glob("regression/**/__pycache__")]:
                shutil.rmtree(cache)
            copies.put(root)
        # As a control, run the gate's tests that compute a digest in the way that a mutant's tests are run.
        control = [test for test in chosen.tests("regression/digest.py", 1) if _in_gate(test)]
        if _fails(roots[0], control):
            sys.exit(f"the gate fails with no mutant:\n{(roots[0] / 'output.txt').read_text()[-4000:]}")
        with ThreadPoolExecutor(options.workers) as pool:
            counts = Counter(pool.map(partial(_judge, copies=copies), mutants, tests))
    print("\n| Code | Caught by the gate | By the other tests | Survived |\n|---|---|---|---|")
    for scope in SCOPES:
        print(f"| {scope} | {' | '.join(str(counts[scope, outcome]) for outcome in Outcome)} |")


if __name__ == "__main__":
    main()
