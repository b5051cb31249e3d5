"""Finds the tests that run a line, so that a mutant meets only those. That can miss a catch, but never add one.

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
"""Variables that name a folder to record into, and a file that lists the tests to run."""
_durations = defaultdict(float)
_tracer = None


def pytest_configure(config):
    global _tracer
    if hasattr(config, "workerinput") and RECORD in os.environ:
        sources = [str(config.rootpath / name) for name in ("cosmos_ref", "regression")]
        _tracer = Coverage(f"{os.environ[RECORD]}/lines", data_suffix=True, source=sources, config_file=False)
        _tracer.set_option("run:core", "ctrace")
        _tracer.start()


def pytest_runtest_logstart(nodeid):
    if _tracer:
        _tracer.switch_context(nodeid)


def pytest_runtest_logreport(report):
    _durations[report.nodeid] += report.duration


def pytest_sessionfinish():
    if _tracer:
        _tracer.stop()
        _tracer.save()
    elif RECORD in os.environ:
        Path(os.environ[RECORD], "durations.json").write_text(json.dumps(_durations))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if path := os.environ.pop(CHOSEN, None):
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[name] for name in json.loads(Path(path).read_text()) if name in by_name]


class Selection:
    def __init__(self, root, folder):
        self._root, self._durations = root, json.loads((folder / "durations.json").read_text())
        self._data = [CoverageData(str(path)) for path in folder.glob("lines.*")]
        for data in self._data:
            data.read()

    def tests(self, file, line):
        """Those that run the line's statement or, if it runs on import or is cached, any line of its file."""
        by_line = defaultdict(set)
        for data in self._data:
            for number, contexts in data.contexts_by_lineno(str(self._root / file)).items():
                by_line[number].update(self._durations.keys() & contexts)
        around = [
            node
            for node in ast.walk(ast.parse((self._root / file).read_text("utf-8")))
            if isinstance(node, ast.stmt)
            and node.lineno - len(getattr(node, "decorator_list", ())) <= line <= node.end_lineno
        ]
        functions = [node for node in around if isinstance(node, ast.FunctionDef)]
        if functions and not any("cache" in ast.unparse(x) for node in functions for x in node.decorator_list):
            lines = range(around[-1].lineno, around[-1].end_lineno + 1)
            chosen = {test for number in lines for test in by_line[number]}
        else:
            chosen = {test for tests in by_line.values() for test in tests}
        # A file of constants and classes may have no line that runs after its import.
        chosen = chosen or (set() if functions else set(self._durations))
        return sorted(chosen, key=lambda test: (self._durations[test], test))
