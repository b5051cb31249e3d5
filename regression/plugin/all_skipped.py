"""Fails a run in which golden tests were skipped and no test passed, because such a run has checked nothing."""

import pytest

from .notes import notes_of


class AllSkipped:
    def __init__(self) -> None:
        self._passed = self._skipped = 0
        self._checked_nothing = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._passed += report.when == "call" and report.passed
        self._skipped += report.skipped and notes_of(report).uses_golden

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._checked_nothing = session.exitstatus == pytest.ExitCode.OK and self._skipped > 0 and not self._passed
        if self._checked_nothing:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._checked_nothing:
            terminalreporter.write_line("FAILED: nothing was checked, since every test was skipped", red=True)
