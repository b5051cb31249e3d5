"""Acts once the tests have run: checks the pending goldens as recording would, and sums up the run."""

from pathlib import Path

import pytest

from ..golden import pending
from ..golden.pending import Pending, Status
from ..golden.record import Record
from ..rerun.repeat import Repeater
from .native import NOT_RUN
from .notes import notes_of


class Failures:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._left: list[tuple[pytest.TestReport, Path]] = []
        self._pending: dict[str, Pending] = {}
        self._not_run = self._stale = self._written = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        notes = notes_of(report)
        self._not_run += report.skipped and notes.lacks_native_golden
        self._stale += notes.is_stale
        self._written += notes.written
        if report.failed:
            self._left += [(report, pending.path_of(self._config.rootpath, golden)) for golden in notes.pending_paths]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        found = [(report, Pending.loads(path.read_bytes(), path)) for report, path in self._left if path.exists()]
        self._pending = {left.golden: left for _, left in found}
        unchecked = [(report, left) for report, left in found if left.status is Status.UNCHECKED]
        stopped = session.exitstatus == pytest.ExitCode.INTERRUPTED and not (session.shouldfail or session.shouldstop)
        if unchecked and not (stopped or self._config.option.golden_no_recheck):
            self._recheck(unchecked)

    def _recheck(self, unchecked: list[tuple[pytest.TestReport, Pending]]) -> None:
        """Run the failed tests again in one fresh process, and note for each whether its result may be accepted."""
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write(
                f"\nchecking in a fresh process whether the new results repeat ({len(unchecked)})", flush=True
            )
        repeater, tests = Repeater(self._config), [left.test for _, left in unchecked]
        for report, left in unchecked:
            if (rejection := repeater.check(left.test, left.golden, Record.loads(left.actual), tests)) is None:
                left.status, left.reason = Status.READY, ""
            elif rejection.explains_a_failure:  # That, and not the difference, is the news.
                left.status, left.reason, left.verdict = Status.REJECTED, f"it is {rejection.cause}", rejection.message
                report.longrepr = f"{left.verdict}\n  golden: {left.golden}"
            else:
                left.status, left.reason = Status.REJECTED, rejection.message
            left.save(self._config.rootpath)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._written:
            terminalreporter.write_line(f"goldens written: {self._written}", green=True)
        if self._not_run:
            terminalreporter.write_line(f"{NOT_RUN}: {self._not_run} of the tests", yellow=True)
        if self._stale:
            terminalreporter.write_line(
                f"note: in {self._stale} of the tests the digests hold, but the module calls have changed "
                "or the golden lacks a file's properties; `pytest --snapshot-update` refreshes them"
            )
        if self._pending:
            terminalreporter.write_sep("-", "pending goldens")
            for left in self._pending.values():
                if left.status is Status.REJECTED:
                    terminalreporter.write_line(f"cannot be accepted: {left.golden}: {left.reason.splitlines()[0]}")
            ready = sum(left.status is Status.READY for left in self._pending.values())
            terminalreporter.write_line(
                f"`regress report` shows the differences. If they are meant, `regress accept` takes {ready} of "
                f"{len(self._pending)} with no rerun."
            )
