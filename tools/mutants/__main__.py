"""Each mutant meets the gate, and then the other tests. Those that survive are printed, to be read one by one."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory

from tests.support import ROOT
from tools.faults.runs import run_pytest

from . import selection
from .draw import SCOPES, draw

PLUGIN = ("-p", selection.__name__)
TIMEOUT = 600


def _copy(folder):
    """The files that git does not ignore, as they are now."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    return folder


def _record(root, folder, workers, tests):
    """Run every test once with no mutant. All must pass, and each one's lines are noted."""
    folder.mkdir()
    command = [sys.executable, "-m", "pytest", "-q", f"-n{workers}", "--dist=worksteal", *PLUGIN, tests]
    variables = os.environ | {selection.RECORD: str(folder), "PYTHONPATH": str(root)}
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"the tests do not pass with no mutant:\n{done.stdout[-4000:]}")
    return selection.Selection(root, folder)


def _fails(root, tests):
    """Whether one of these tests fails, crashes or hangs."""
    if not tests:
        return False
    (root / "chosen.json").write_text(json.dumps(tests))
    modules = sorted({test.partition("::")[0] for test in tests})
    variables = {selection.CHOSEN: str(root / "chosen.json")}
    return run_pytest(root, [*modules, *PLUGIN, "-x", "--golden-no-recheck"], variables, TIMEOUT)[0] != 0


def _judge(mutant, tests, copies):
    root = copies.get()
    original = (path := root / mutant.file).read_text("utf-8")
    try:
        path.write_text(mutant.apply(original), "utf-8")
        in_gate = [test for test in tests if test.startswith("tests/gate/")]
        others = [test for test in tests if not test.startswith("tests/gate/")]
        outcome = "gate" if _fails(root, in_gate) else "tests" if _fails(root, others) else "SURVIVED"
    finally:
        path.write_text(original, "utf-8")
        copies.put(root)
    print(f"{outcome} {mutant.describe(original)}", flush=True)
    return mutant.scope, outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="take a new one for a figure that is to be published")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 4))
    parser.add_argument("--gate-only", action="store_true", help="leave out the other tests, which are slower")
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        folder, copies = Path(name).resolve(), Queue()
        roots = [_copy(folder / str(number)) for number in range(options.workers)]
        chosen = _record(roots[0], folder / "record", options.workers, "tests/gate" if options.gate_only else "tests")
        jobs = [(x, chosen.tests(x.file, x.line)) for x in draw(roots[0], options.count, options.seed)]
        # A cached module is taken for current if its source has the same size and second, as a mutant's may.
        os.environ.update(OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="1")
        for root in roots:
            for cache in [*root.glob("cosmos_ref/**/__pycache__"), *root.glob("regression/**/__pycache__")]:
                shutil.rmtree(cache)
            copies.put(root)
        if _fails(
            roots[0], [test for test in chosen.tests("regression/digest.py", 1) if test.startswith("tests/gate/")]
        ):
            sys.exit(f"the gate fails with no mutant:\n{(roots[0] / 'output.txt').read_text()[-4000:]}")
        with ThreadPoolExecutor(options.workers) as pool:
            counts = Counter(pool.map(lambda job: _judge(*job, copies), jobs))
    print("\n| Code | Caught by the gate | By the other tests | Survived |\n|---|---|---|---|")
    for scope in SCOPES:
        print(f"| {scope} | {' | '.join(str(counts[scope, x]) for x in ('gate', 'tests', 'SURVIVED'))} |")


if __name__ == "__main__":
    main()
