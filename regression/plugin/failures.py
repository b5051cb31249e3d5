"""After the tests have run, checks the pending goldens as recording would, and prints a summary."""

from pathlib import Path

import pytest

from ..golden import pending
from ..golden.pending import Pending, Status
from ..golden.record import Record
from ..rerun.repeat import Repeater
from .native import NOT_RUN
from .notes import notes_of


class Failures:
    """A pytest plugin that collects the pending goldens of failed tests, and rechecks them when the session ends."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._pending_files: list[tuple[pytest.TestReport, Path]] = []
        self._pending: dict[str, Pending] = {}
        self._not_run = self._stale = self._written = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        notes = notes_of(report)
        self._not_run += report.skipped and notes.lacks_native_golden
        self._stale += notes.is_stale
        self._written += notes.written
        if report.failed:
            for golden in notes.pending_goldens:
                self._pending_files.append((report, pending.path_of(self._config.rootpath, golden)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        existing = ((report, path) for report, path in self._pending_files if path.exists())
        found = [(report, Pending.loads(path.read_bytes(), path)) for report, path in existing]
        self._pending = {entry.golden: entry for _, entry in found}
        unchecked = [(report, entry) for report, entry in found if entry.status is Status.UNCHECKED]
        # pytest also reports an interruption when it stops by itself, which is no reason to skip the recheck.
        stopped = session.exitstatus == pytest.ExitCode.INTERRUPTED and not (session.shouldfail or session.shouldstop)
        if unchecked and not (stopped or self._config.option.golden_no_recheck):
            self._recheck(unchecked)

    def _recheck(self, unchecked: list[tuple[pytest.TestReport, Pending]]) -> None:
        """Run the failed tests again in one fresh process, and note for each whether its result may be accepted."""
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            message = f"\nchecking in a fresh process whether the new results repeat ({len(unchecked)})"
            terminal.write(message, flush=True)
        repeater, tests = Repeater(self._config), [entry.test for _, entry in unchecked]
        for report, entry in unchecked:
            rejection = repeater.check(entry.test, entry.golden, Record.loads(entry.actual), tests)
            if rejection is None:
                entry.status, entry.reason = Status.READY, ""
            elif rejection.explains_a_failure:  # Report this cause in place of the mismatch.
                entry.status, entry.reason = Status.REJECTED, f"it is {rejection.cause}"
                entry.verdict = rejection.message
                report.longrepr = f"{entry.verdict}\n  golden: {entry.golden}"
            else:
                entry.status, entry.reason = Status.REJECTED, rejection.message
            entry.save(self._config.rootpath)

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
            for entry in self._pending.values():
                if entry.status is Status.REJECTED:
                    terminalreporter.write_line(f"cannot be accepted: {entry.golden}: {entry.reason.splitlines()[0]}")
            ready = sum(entry.status is Status.READY for entry in self._pending.values())
            terminalreporter.write_line(
                f"`regress report` shows the differences. If they are meant, `regress accept` takes {ready} of "
                f"{len(self._pending)} with no rerun."
            )
