"""When the tests have run: checks the pending goldens as recording would, and sums up what failed or did not run."""

from pathlib import Path

import pytest

from .. import pending
from ..record import Record
from ..verdict import Kind
from .native import NOT_RUN
from .repeat import Repeater

PENDING, DATED = "pending_goldens", "dated_trace"
"""Attributes of a test's report, which is how an xdist worker tells the controller."""


class Failures:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._left: list[tuple[pytest.TestReport, Path]] = []
        self._objections: dict[str, str] = {}
        self._not_run = self._dated = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._not_run += report.skipped and NOT_RUN in report.longreprtext
        self._dated += getattr(report, DATED, False)
        if report.failed:
            root = self._config.rootpath
            self._left += [(report, pending.path_of(root, golden)) for golden in getattr(report, PENDING, ())]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        found = [(report, pending.Pending.loads(x.read_bytes(), x)) for report, x in self._left if x.exists()]
        unchecked = [left.test for _, left in found if left.objection == pending.UNCHECKED]
        stopped = session.exitstatus == pytest.ExitCode.INTERRUPTED and not (session.shouldfail or session.shouldstop)
        repeater, recheck = Repeater(self._config), not (stopped or self._config.option.golden_no_recheck)
        if recheck and unchecked and (terminal := self._config.pluginmanager.get_plugin("terminalreporter")):
            terminal.write(
                f"\nchecking in a fresh process whether the new results repeat ({len(unchecked)})", flush=True
            )
        for report, left in found:
            if left.objection == pending.UNCHECKED and recheck:
                left.objection = repeater.objection(left.test, left.golden, Record.loads(left.actual), unchecked)
                if left.objection.startswith(
                    (Kind.NOT_REPEATABLE, Kind.NOT_PORTABLE)
                ):  # That, not the difference, is the news.
                    left.verdict = left.objection
                    report.longrepr = f"{left.verdict}\n  golden: {left.golden}"
                left.save(self._config.rootpath)
            self._objections[left.golden] = left.objection

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._not_run:
            terminalreporter.write_line(f"{NOT_RUN}: {self._not_run} of the tests", yellow=True)
        if self._dated:
            terminalreporter.write_line(
                f"note: in {self._dated} of the tests the digests hold, but the module calls have changed "
                "or the golden lacks a file's properties; `pytest --snapshot-update` refreshes them"
            )
        if self._objections:
            terminalreporter.write_sep("-", "pending goldens")
            for golden, objection in self._objections.items():
                if objection and objection != pending.UNCHECKED:
                    terminalreporter.write_line(f"cannot be accepted: {golden}: {objection.splitlines()[0]}")
            ready = sum(not objection for objection in self._objections.values())
            terminalreporter.write_line(
                f"`regress report` shows the differences. If they are meant, `regress accept` takes {ready} of "
                f"{len(self._objections)} with no rerun."
            )
