"""Fails the run if a golden belongs to no test. A test that was deselected, skipped or failed keeps its goldens."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from ..golden import store
from ..golden.record import is_golden
from .comparer import UpdateFlags, declares_golden
from .notes import notes_of

_KEY = "regression_unused"


class UnusedGoldens:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._owners: set[Path] = set()
        """The path of the first golden of each test that declares the fixture."""
        self._other_tests: dict[Path, list[pytest.Item]] = defaultdict(list)
        """Module -> its tests that do not declare the fixture. Only a run shows whether one fetches it by name."""
        self._in_doubt: dict[str, list[str]] = defaultdict(list)
        """Node id -> the goldens of such a test. They are unused if it passes without the fixture."""
        self._whole_modules: set[Path] = set()
        """The modules of which every test was collected."""
        self._unused: set[str] = set()
        self._deleted = False

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if declares_golden(item):
            self._owners.add(store.path_of(item))
        else:
            self._other_tests[item.path].append(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        report = yield
        if isinstance(collector, pytest.Module) and report.passed:
            self._whole_modules.add(collector.path)
        elif not report.passed:
            self._whole_modules.discard(collector.path)
        return report

    def pytest_collection_finish(self) -> None:
        config = self._config
        if getattr(config.option, "lf", False):  # `--last-failed` drops tests before this plugin sees them.
            self._whole_modules.clear()
        named = [argument.partition("::")[0] for argument in config.args if "::" in argument]
        self._whole_modules -= {Path(os.path.normpath(config.invocation_params.dir / name)) for name in named}
        others: dict[Path, str] = {}
        for golden in store.root(config).rglob("*.json"):
            module = store.module_of(config, golden)
            if store.owner_of(golden) in self._owners or (module.exists() and module not in self._whole_modules):
                continue
            if not is_golden(golden):  # Other tools keep JSON in folders called `golden` too.
                continue
            others |= {store.path_of(item): item.nodeid for item in self._other_tests.pop(module, ())}
            if test := others.get(store.owner_of(golden)):
                self._in_doubt[test].append(str(golden))
            else:
                self._unused.add(str(golden))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed and not notes_of(report).uses_golden:
            self._unused.update(self._in_doubt.get(report.nodeid, ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Take over the unused goldens that an xdist worker found."""
        self._unused.update(getattr(node, "workeroutput", {}).get(_KEY, ()))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_KEY] = sorted(self._unused)
            return
        if not self._unused or session.exitstatus != pytest.ExitCode.OK:
            return
        if UpdateFlags.of(self._config).delete_unused and not self._config.getoption("--collect-only"):
            for golden in self._unused:
                Path(golden).unlink()
            self._deleted = True
        else:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._unused:
            if self._deleted:
                title = "deleted unused goldens"
            else:
                title = "FAILED: unused goldens (--snapshot-update deletes them)"
            terminalreporter.write_sep("-", title, red=not self._deleted)
            for golden in sorted(self._unused):
                terminalreporter.write_line(os.path.relpath(golden, self._config.rootpath))
