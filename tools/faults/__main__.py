"""Plants faults and harmless changes in copies of the project, and runs the gate on each.

The exit status is 0 if every fault is caught, 90% are traced to their place and no harmless change raises an alarm.
It is 2 if a change no longer applies or the gate fails with nothing planted, and 1 otherwise.
"""

import argparse
import shutil
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import ROOT

from .catalogue import FAULTS, NATIVE, PINNED
from .changes import Stale, Trial
from .harmless import HARMLESS, LOST, PARALLEL, TOGETHER
from .runs import Outcome, copy, gate, outcome

TRACED_SHARE = 0.9


def _results(root: Path) -> dict[str, tuple[dict[str, str], ...]]:
    """Return the digests in the goldens that the `PARALLEL` trial deletes and records again."""
    from regression.golden.record import Record

    return {path.name: Record.loads(path.read_text("utf-8")).results for path in root.glob(LOST)}


def _control(base: Path, trials: list[Trial]) -> None:
    """Check that the cases that are to catch the faults pass when none is planted."""

    def must_pass(cases: list[str], options: tuple[str, ...]) -> None:
        status, output = gate(base, cases, options)
        if outcome(Trial("control", [], cases), status, output) is not Outcome.NO_ALARM:
            raise Stale(f"the gate does not pass with no fault planted:\n{output[-4000:]}")

    tests = list(dict.fromkeys(test for trial in trials if trial.says for test in trial.tests))
    if NATIVE in tests:  # A native golden belongs to one environment, so record one for this environment first.
        must_pass([NATIVE], (*PINNED, "--snapshot-update-new-only"))
    if tests:
        must_pass(tests, ("--golden-no-recheck",))


def _run(trials: list[Trial], folder: Path, options: argparse.Namespace) -> Counter[Outcome]:
    """Run the gate on each trial in a fresh copy, print a table row for it, and count the outcomes."""
    base, work = copy(ROOT, folder / "base"), folder / "work"
    counts: Counter[Outcome] = Counter()
    for trial in trials:  # Apply each one first, so that a stale trial is found before the slow runs.
        trial.apply(copy(base, work))
        shutil.rmtree(work)
    _control(base, trials)
    print("| Change | Outcome |\n|---|---|")
    for trial in trials:
        trial.apply(copy(base, work))
        status, output = gate(work, [""] if options.whole and trial.says else trial.tests, trial.options)
        result = outcome(trial, status, output)
        if trial is PARALLEL and _results(work) != _results(base):
            result = Outcome.ALARM
        print(f"| {trial.name} | {result} |", flush=True)
        if options.verbose or result not in (Outcome.TRACED, Outcome.NO_ALARM):
            print(output[-5000:], file=sys.stderr, flush=True)
        counts[result] += 1
        shutil.rmtree(work)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.faults", description=__doc__)
    parser.add_argument("-k", default=[""], nargs="+", help="only the changes whose name contains one of these")
    parser.add_argument("--whole", action="store_true", help="run the whole gate on each fault, not only its cases")
    parser.add_argument("-v", "--verbose", action="store_true", help="print what the gate said each time")
    options = parser.parse_args()
    every_trial = (*FAULTS, *HARMLESS, TOGETHER, PARALLEL)
    trials = [trial for trial in every_trial if any(part in trial.name for part in options.k)]
    if not trials:
        parser.error("no change has such a name")
    try:
        with TemporaryDirectory() as folder:
            counts = _run(trials, Path(folder).resolve(), options)
    except Stale as error:
        print(error, file=sys.stderr)
        return 2
    faults = sum(bool(trial.says) for trial in trials)
    harmless = len(trials) - faults
    traced, quiet = counts[Outcome.TRACED], counts[Outcome.NO_ALARM]
    caught = traced + counts[Outcome.CAUGHT]
    print(f"\n{caught} of {faults} faults were caught, and {traced} traced to the right place.")
    print(f"{quiet} of {harmless} harmless runs raised no alarm.")
    return 0 if caught == faults and quiet == harmless and traced >= TRACED_SHARE * faults else 1


if __name__ == "__main__":
    sys.exit(main())
