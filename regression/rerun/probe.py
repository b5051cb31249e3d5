"""A pytest run that writes down each test's records and outcome, and touches no golden."""

import json
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest

from ..golden.record import Record

VARIABLE = "REGRESSION_PROBE"


@dataclass(frozen=True)
class Variant:
    """One way to run the tests."""

    seed_shift: int = 0
    """Added to what `golden.seed` returns. If it is not 0, only the tests that call `golden.seed` run."""
    traced: bool = True
    global_seed: int | None = None
    deterministic: bool = False
    fill_memory: bool = False
    threads: int | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Seed the global RNGs, and apply the thread count and the determinism settings for the block."""
        torch = sys.modules.get("torch")
        if self.global_seed is not None:
            random.seed(self.global_seed)
            np.random.seed(self.global_seed)
            if torch:
                torch.manual_seed(self.global_seed)
        with ExitStack() as stack:
            if torch and self.threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            if torch and self.deterministic:
                settings = torch.utils.deterministic
                warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
                before = torch.are_deterministic_algorithms_enabled()
                stack.callback(torch.use_deterministic_algorithms, before, warn_only=warn_only)
                stack.callback(setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory)
                torch.use_deterministic_algorithms(True, warn_only=True)
                settings.fill_uninitialized_memory = self.fill_memory
            yield


@dataclass
class ProbeResult:
    """How one test ended in a probe's run."""

    outcome: Literal["passed", "failed", "skipped"] = "passed"
    """The outcome that pytest reports."""
    duration: float = 0.0
    message: str = ""
    records: dict[str, Record] = field(default_factory=dict)
    """The test's records, by the path of their golden under the root directory."""


@dataclass(eq=False)
class Probe:
    """A pytest plugin that runs the chosen tests once for each variant, and writes their results to a file."""

    tests: list[str] | None
    """The node ids to run, or None for all selected tests."""
    results: str
    """The path of the JSON Lines file to write."""
    reverse: bool = False
    variants: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    """The fields of each `Variant` to run the tests under."""

    def __post_init__(self) -> None:
        self.variant, self._variant_index = Variant(), 0
        self._result, self._seeded = ProbeResult(), set[str]()

    @classmethod
    def from_environment(cls) -> "Probe | None":
        """Return the probe that the parent process asked for, if any. Child processes do not inherit the request."""
        request = os.environ.pop(VARIABLE, None)
        return cls(**json.loads(Path(request).read_text(encoding="utf-8"))) if request else None

    def report(self, test: str, golden: str, record: Record) -> None:
        """Add a record to the result of the running test."""
        self._result.records[golden] = record
        if record.seed is not None:
            self._seeded.add(test)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        wanted = set(self.tests or ())
        chosen = [item for item in items if self.tests is None or item.nodeid in wanted]
        items[:] = chosen[::-1] if self.reverse else chosen

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report)
            self._write(report.nodeid)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """Run the tests once for each variant. All fixtures are torn down between two variants."""
        for number, options in enumerate(self.variants):
            self.variant, self._variant_index = Variant(**options), number
            items = [item for item in session.items if not self.variant.seed_shift or item.nodeid in self._seeded]
            for item, following in zip(items, [*items[1:], None], strict=False):
                with self.variant.applied():
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                self._write(item.nodeid)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._result.duration += report.duration
        if not report.passed and self._result.outcome != "failed":
            self._note(report)

    def _note(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        crash = getattr(report.longrepr, "reprcrash", None)
        self._result.outcome, self._result.message = report.outcome, crash.message if crash else text

    def _write(self, test: str) -> None:
        result, self._result = self._result, ProbeResult()
        records = {golden: record.dumps() for golden, record in result.records.items()}
        with Path(self.results).open("a", encoding="utf-8") as file:
            file.write(
                json.dumps({"test": test, "variant": self._variant_index} | vars(result) | {"records": records}) + "\n"
            )


def read_results(path: str | os.PathLike[str], variant: int = 0) -> dict[str, ProbeResult]:
    """Return the results of one variant by node id. A test that did not finish has no entry."""
    if not Path(path).exists():
        return {}
    results = {}
    complete_lines = Path(path).read_text(encoding="utf-8").split("\n")[:-1]
    for line in complete_lines:
        entry = json.loads(line)
        if entry.pop("variant") == variant:
            test, records = entry.pop("test"), entry.pop("records")
            results[test] = ProbeResult(
                **entry, records={golden: Record.loads(text) for golden, text in records.items()}
            )
    return results
