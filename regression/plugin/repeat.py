"""Before a result may become a golden, its test runs again in a fresh process and, if seeded, with another seed."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from ..record import Record
from ..verdict import Kind, Verdict, changes
from . import diagnosis
from .probe import VARIABLE, Probe, Result, Variant, read_results

_INHERITED = ("PYTEST_XDIST_", "PYTEST_CURRENT_TEST", "PYTHONHASHSEED")
# Untraced, which also shows that tracing did not change the result.
_CHECKS = (Variant(traced=False), Variant(traced=False, seed_shift=1))
MAX_DIAGNOSES = 3


@dataclass
class _Run:
    variants: list[dict[str, Result]]
    log: str

    def record(self, variant: int, test: str, golden: str) -> Record | None:
        return self.variants[variant].get(test, Result()).records.get(golden)


@dataclass
class Repeater:
    config: pytest.Config
    _runs: dict[str, _Run] = field(default_factory=dict)
    _diagnoses: int = 0

    def objection(self, test: str, golden: str, record: Record, company: Iterable[str]) -> str:
        """Why `record` must not become the golden; empty if it may. One fresh process serves all of `company`."""
        if test not in self._runs:
            tests = [test, *company]
            self._runs |= dict.fromkeys(tests, self._launch(tests, _CHECKS))
        run = self._runs[test]
        for shifted in (0,) if record.seed is None else (0, 1):
            if (other := run.record(shifted, test, golden)) is None:
                return f"the case did not finish in a fresh process{' with another seed' * shifted}:\n{run.log}"
            if not shifted and other.results != record.results:
                details = ("a fresh process gave another result", *changes(record, other))
                return str(Verdict(Kind.NOT_REPEATABLE, (*self._diagnose(test, golden), *details)))
            if shifted and other.outputs == record.outputs:
                return f"seeds {record.seed} and {other.seed} give the same outputs, so the seed does not reach them"
        return ""

    def _diagnose(self, test: str, golden: str) -> list[str]:
        self._diagnoses += 1
        if self._diagnoses > MAX_DIAGNOSES:
            return [f"only {MAX_DIAGNOSES} cases are diagnosed in one run; run this one alone to find the cause"]
        run = self._launch([test], list(diagnosis.TRIALS.values()))
        return diagnosis.causes({name: run.record(i, test, golden) for i, name in enumerate(diagnosis.TRIALS)})

    def _launch(self, tests: list[str], variants: Sequence[Variant]) -> _Run:
        invocation = self.config.invocation_params
        with TemporaryDirectory() as name:
            folder = Path(name)
            results, request = folder / "results.jsonl", folder / "request.json"
            # In reverse, so that a result which depends on an earlier test does not repeat by luck.
            probe = Probe(tests, str(results), reverse=True, variants=[asdict(variant) for variant in variants])
            request.write_text(json.dumps(asdict(probe)), encoding="utf-8")
            # The user's own options still apply; these later ones keep the run serial and out of the user's files.
            options = ["-q", "--tb=short", "--maxfail=0", f"--basetemp={folder / 'tmp'}", "--snapshot-disable-unused"]
            if self.config.pluginmanager.hasplugin("cacheprovider"):
                options += [f"--override-ini=cache_dir={folder / 'cache'}", "--last-failed-no-failures=all"]
            if self.config.pluginmanager.hasplugin("xdist"):
                options.append("-n0")
            if getattr(self.config.option, "xmlpath", None):
                options.append(f"--junitxml={folder / 'junit.xml'}")
            arguments = [str(arg) for arg in invocation.args if not str(arg).startswith("--snapshot-update")]
            variables = {key: value for key, value in os.environ.items() if not key.startswith(_INHERITED)}
            done = subprocess.run(
                [sys.executable, "-m", "pytest", *arguments, *options],
                cwd=invocation.dir,
                env=variables | {VARIABLE: str(request)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            return _Run([read_results(results, i) for i in range(len(variants))], done.stdout[-3000:])
