"""Before a result may become a golden, its test runs again in a fresh process and, if seeded, with another seed.

For a portable result, that process has other kernels and another thread count.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from ..environment import Environment
from ..golden.record import Record
from ..golden.store import is_native
from ..golden.verdict import Kind, Verdict, changes, media_changes
from . import diagnosis, kernels
from .launch import run_pytest
from .probe import Probe, ProbeResult, Variant, read_results

# The rerun, and the run with another seed. Both are untraced, which also shows that tracing did not change the result.
_CHECKS = (Variant(traced=False), Variant(traced=False, seed_shift=1))
MAX_DIAGNOSES = 3


class Cause(StrEnum):
    NOT_REPEATABLE = "not repeatable"
    NOT_PORTABLE = "not portable"
    UNFINISHED = "unfinished"
    SEED_IGNORED = "independent of its seed"


@dataclass(frozen=True)
class Rejection:
    """Why a result must not become a golden."""

    cause: Cause
    message: str

    @property
    def explains_a_failure(self) -> bool:
        """Whether this cause, and not a change in the code, may be why the result differs from its golden."""
        return self.cause in (Cause.NOT_REPEATABLE, Cause.NOT_PORTABLE)


@dataclass
class _Run:
    """The results of one fresh process, for each variant by node id, and the end of its log."""

    variants: list[dict[str, ProbeResult]]
    log: str

    def record(self, variant: int, test: str, golden: str) -> Record | None:
        return self.variants[variant].get(test, ProbeResult()).records.get(golden)

    def repeats(self, test: str, golden: str, record: Record) -> bool:
        return (other := self.record(0, test, golden)) is not None and _agree(record, other)


def _agree(record: Record, other: Record) -> bool:
    return record.results == other.results and not media_changes(record, other)


@dataclass
class Repeater:
    """Checks results by running their tests again in fresh processes, and reuses those runs within a session."""

    config: pytest.Config
    _runs: dict[tuple[str, bool], _Run] = field(default_factory=dict)
    """The finished runs, by test and by whether the process had other kernels and another thread count."""
    _diagnoses: int = 0

    def check(self, test: str, golden: str, record: Record, sibling_tests: Iterable[str]) -> Rejection | None:
        """Return why `record` must not become the golden, or None if it may.

        `sibling_tests` run in the same process, so that checking them later needs no new one.
        """
        tests = [test, *sibling_tests]
        is_portable = record.portable is not None and not is_native(Path(golden))
        elsewhere = self._run(tests, record.environment) if is_portable else None
        if elsewhere and elsewhere.repeats(test, golden, record):
            return self._check_seed(elsewhere, test, golden, record)
        here = self._run(tests, None)
        if (other := here.record(0, test, golden)) is None:
            return Rejection(Cause.UNFINISHED, f"the case did not finish in a fresh process:\n{here.log}")
        if not _agree(record, other):
            details = (*self._diagnose(test, golden), "a fresh process gave another result", *changes(record, other))
            return Rejection(Cause.NOT_REPEATABLE, str(Verdict(Kind.NOT_REPEATABLE, details)))
        if elsewhere and (other := elsewhere.record(0, test, golden)):
            details = tuple(self._why_not_portable(test, golden, record, other))
            return Rejection(Cause.NOT_PORTABLE, str(Verdict(Kind.NOT_PORTABLE, details)))
        if elsewhere and elsewhere.variants[0].get(test, ProbeResult()).outcome != "skipped":
            message = f"the case did not finish with other kernels and another thread count:\n{elsewhere.log}"
            return Rejection(Cause.UNFINISHED, message)
        return self._check_seed(here, test, golden, record)

    @staticmethod
    def _check_seed(run: _Run, test: str, golden: str, record: Record) -> Rejection | None:
        """Reject a seeded result unless the run with another seed gave other outputs."""
        if record.seed is None:
            return None
        if (other := run.record(1, test, golden)) is None:
            message = f"the case did not finish in a fresh process with another seed:\n{run.log}"
            return Rejection(Cause.UNFINISHED, message)
        if other.outputs == record.outputs:
            message = f"seeds {record.seed} and {other.seed} give the same outputs, so the seed does not reach them"
            return Rejection(Cause.SEED_IGNORED, message)
        return None

    def _run(self, tests: list[str], unlike: Environment | None) -> _Run:
        """Return the run that holds the first of `tests`. If there is none yet, start one for all of them."""
        has_other_kernels = unlike is not None
        if (tests[0], has_other_kernels) not in self._runs:
            run = self._launch(tests, _CHECKS, unlike)
            self._runs |= {(test, has_other_kernels): run for test in tests}
        return self._runs[tests[0], has_other_kernels]

    def _why_not_portable(self, test: str, golden: str, record: Record, other: Record) -> list[str]:
        self._diagnoses += 1
        if self._diagnoses <= MAX_DIAGNOSES:  # Run once more with tracing, to name the module that differs.
            other = self._launch([test], [Variant()], record.environment).record(0, test, golden) or other
        return diagnosis.portability_cause(record, other)

    def _diagnose(self, test: str, golden: str) -> list[str]:
        self._diagnoses += 1
        if self._diagnoses > MAX_DIAGNOSES:
            return [f"only {MAX_DIAGNOSES} cases are diagnosed in one run; run this one alone to find the cause"]
        run = self._launch([test], list(diagnosis.TRIALS.values()))
        return diagnosis.causes({name: run.record(i, test, golden) for i, name in enumerate(diagnosis.TRIALS)})

    def _launch(self, tests: list[str], variants: Sequence[Variant], unlike: Environment | None = None) -> _Run:
        """Run the tests in a fresh process, once for each variant.

        With `unlike`, the process has other kernels and another thread count than that environment.
        """
        changed = {} if unlike is None else kernels.other_kernels(unlike)
        if unlike is not None:
            variants = [replace(variant, threads=kernels.other_threads(unlike)) for variant in variants]
        invocation = self.config.invocation_params
        with TemporaryDirectory() as name:
            folder = Path(name)
            results = folder / "results.jsonl"
            # In reverse, so that a result which depends on an earlier test does not repeat by luck.
            probe = Probe(tests, str(results), reverse=True, variants=[asdict(variant) for variant in variants])
            # The user's own options still apply; these later ones keep the run serial and out of the user's files.
            options = ["-q", "--tb=short", "--maxfail=0", f"--basetemp={folder / 'tmp'}", "--snapshot-disable-unused"]
            if self.config.pluginmanager.hasplugin("cacheprovider"):
                options += [f"--override-ini=cache_dir={folder / 'cache'}", "--last-failed-no-failures=all"]
            if self.config.pluginmanager.hasplugin("xdist"):
                options.append("-n0")
            if getattr(self.config.option, "xmlpath", None):
                options.append(f"--junitxml={folder / 'junit.xml'}")
            arguments = [str(arg) for arg in invocation.args if not str(arg).startswith("--snapshot-update")]
            variables = {key: value for key, value in {**os.environ, **changed}.items() if value is not None}
            finished = run_pytest([*arguments, *options], cwd=invocation.dir, variables=variables, probe=probe)
            return _Run([read_results(results, i) for i in range(len(variants))], finished.log)
