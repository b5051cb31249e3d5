"""Finds the tests that run a line, so that only those are run on its mutants. That can miss a catch, never add one.

It is also a pytest plugin, which records what each test runs and puts the chosen tests in order.
"""

import ast
import json
import os
from collections import defaultdict
from pathlib import Path

import pytest
from coverage import Coverage, CoverageData

RECORD, CHOSEN = "MUTANTS_RECORD", "MUTANTS_CHOSEN"
"""The environment variables that name a folder to record into, and a file that lists the tests to run."""
_durations: defaultdict[str, float] = defaultdict(float)
_tracer: Coverage | None = None


def pytest_configure(config: pytest.Config) -> None:
    global _tracer
    if hasattr(config, "workerinput") and RECORD in os.environ:
        sources = [str(config.rootpath / name) for name in ("cosmos_ref", "regression")]
        _tracer = Coverage(f"{os.environ[RECORD]}/lines", data_suffix=True, source=sources, config_file=False)
        _tracer.set_option("run:core", "ctrace")
        _tracer.start()


def pytest_runtest_logstart(nodeid: str) -> None:
    if _tracer:
        _tracer.switch_context(nodeid)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _durations[report.nodeid] += report.duration


def pytest_sessionfinish() -> None:
    if _tracer:
        _tracer.stop()
        _tracer.save()
    elif RECORD in os.environ:
        Path(os.environ[RECORD], "durations.json").write_text(json.dumps(_durations))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if path := os.environ.pop(CHOSEN, None):
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[name] for name in json.loads(Path(path).read_text()) if name in by_name]


def _spans(statement: ast.stmt, line: int) -> bool:
    """Return whether a line belongs to a statement or to its decorators."""
    first = statement.lineno - len(getattr(statement, "decorator_list", ()))
    return first <= line <= (statement.end_lineno or statement.lineno)


class Selection:
    """Chooses tests from the coverage and durations that a run with `RECORD` left in a folder."""

    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root
        self._durations: dict[str, float] = json.loads((folder / "durations.json").read_text())
        self._data = [CoverageData(str(path)) for path in folder.glob("lines.*")]
        for data in self._data:
            data.read()

    def tests(self, file: str, line: int) -> list[str]:
        """Return the tests that run a line's statement, quickest first.

        Code that runs on import or is cached runs only once, so it gets every test that runs any line of its file.
        """
        by_line: defaultdict[int, set[str]] = defaultdict(set)
        for data in self._data:
            for number, contexts in data.contexts_by_lineno(str(self._root / file)).items():
                by_line[number].update(self._durations.keys() & contexts)
        tree = ast.parse((self._root / file).read_text("utf-8"))
        around = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _spans(node, line)]
        functions = [node for node in around if isinstance(node, ast.FunctionDef)]
        is_cached = any("cache" in ast.unparse(decorator) for node in functions for decorator in node.decorator_list)
        is_compiled = file.startswith("cosmos_ref/speed/")  # Coverage sees no line that dynamo or numba runs.
        if functions and not (is_cached or is_compiled):
            innermost = around[-1]
            lines = range(innermost.lineno, (innermost.end_lineno or innermost.lineno) + 1)
            chosen = {test for number in lines for test in by_line[number]}
        else:
            chosen = {test for tests in by_line.values() for test in tests}
        if not chosen and not functions:  # A file of constants and classes may have no line that runs after its import.
            chosen = set(self._durations)
        return sorted(chosen, key=lambda test: (self._durations[test], test))
