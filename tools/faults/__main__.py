"""Exit status: 0 if every fault is caught, 90% are traced and nothing harmless raises an alarm; 2 if one is stale."""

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
from .runs import copy, gate, outcome

TRACED_SHARE = 0.9


def _results(root):
    from regression.golden.record import Record

    return {path.name: Record.loads(path.read_text("utf-8")).results for path in root.glob(LOST)}


def _control(base, trials):
    """The cases that are to catch faults must pass without them. This machine gets a native golden first."""
    tests = list(dict.fromkeys(test for trial in trials if trial.says for test in trial.tests))
    steps = [([NATIVE], (*PINNED, "--snapshot-update-new-only"))] * (NATIVE in tests)
    for cases, options in steps + [(tests, ("--golden-no-recheck",))] * bool(tests):
        status, output = gate(base, cases, options)
        if outcome(Trial("control", [], cases), status, output) != "no alarm":
            raise Stale(f"the gate does not pass with no fault planted:\n{output[-4000:]}")


def _run(trials, folder, options):
    base, work, counts = copy(ROOT, folder / "base"), folder / "work", Counter()
    for trial in trials:  # So that a stale one is found at once.
        trial.apply(copy(base, work))
        shutil.rmtree(work)
    _control(base, trials)
    print("| Change | Outcome |\n|---|---|")
    for trial in trials:
        trial.apply(copy(base, work))
        status, output = gate(work, [""] if options.whole and trial.says else trial.tests, trial.options)
        result = outcome(trial, status, output)
        if trial is PARALLEL and _results(work) != _results(base):
            result = "ALARM"
        print(f"| {trial.name} | {result} |", flush=True)
        if options.verbose or result not in ("traced", "no alarm"):
            print(output[-5000:], file=sys.stderr, flush=True)
        counts[result] += 1
        shutil.rmtree(work)
    return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.faults", description=__doc__)
    parser.add_argument("-k", default=[""], nargs="+", help="only the changes whose name holds one of these")
    parser.add_argument("--whole", action="store_true", help="run the whole gate on each fault, not only its cases")
    parser.add_argument("-v", "--verbose", action="store_true", help="print what the gate said each time")
    options = parser.parse_args()
    trials = [x for x in (*FAULTS, *HARMLESS, TOGETHER, PARALLEL) if any(part in x.name for part in options.k)]
    if not trials:
        parser.error("no change has such a name")
    try:
        with TemporaryDirectory() as folder:
            counts = _run(trials, Path(folder).resolve(), options)
    except Stale as error:
        print(error, file=sys.stderr)
        return 2
    faults = sum(bool(trial.says) for trial in trials)
    caught, harmless = counts["traced"] + counts["caught"], len(trials) - faults
    print(f"\n{caught} of {faults} faults were caught, and {counts['traced']} traced to the right place.")
    print(f"{counts['no alarm']} of {harmless} harmless runs raised no alarm.")
    return 0 if (caught, counts["no alarm"]) == (faults, harmless) and counts["traced"] >= TRACED_SHARE * faults else 1


if __name__ == "__main__":
    sys.exit(main())
