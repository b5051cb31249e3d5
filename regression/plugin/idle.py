"""A run in which every test was skipped, golden tests among them, has checked nothing and must not end with 0."""

import pytest

USES_GOLDEN = "uses_golden"
"""An attribute of a test's report."""


class IdleRun:
    def __init__(self) -> None:
        self._passed = self._skipped = 0
        self._is_idle = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._passed += report.when == "call" and report.passed
        self._skipped += report.skipped and getattr(report, USES_GOLDEN, False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._is_idle = session.exitstatus == pytest.ExitCode.OK and self._skipped > 0 and not self._passed
        if self._is_idle:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._is_idle:
            terminalreporter.write_line("FAILED: nothing was checked, since every test was skipped", red=True)
