"""Runs pytest for one side of a comparison, base or head.

It is started as a script, not imported from the package, because the side may have its own copy of `regression`.
"""

import glob
import json
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import coverage
import pytest

CASE_VARIABLE = "REGRESSION_CASE"
"""The environment variable with the running case's number, so that its child processes add to its coverage."""


def _end_with_parent(pipe: int) -> None:
    """Block until the parent's end of the pipe closes, and then kill this process group."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def _may_use_golden(item: pytest.Item) -> bool:
    """Whether the test declares the `golden` fixture, or seems to fetch it by name.

    The signs of that are the string "golden" among its constants or parameters, and a golden file in its name.
    """
    if "golden" in getattr(item, "fixturenames", ()):
        return True
    code = getattr(getattr(item, "function", None), "__code__", None)
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if any(isinstance(x, str) and x == "golden" for x in (*getattr(code, "co_consts", ()), *parameters.values())):
        return True
    with suppress(ImportError, ValueError, pytest.UsageError):
        first = import_module("regression.golden.store").path_of(item)
        return first.exists() or any(first.parent.glob(f"{glob.escape(first.stem)}@*.json"))
    return False


class Driver:
    """A pytest plugin that selects the tests and writes `facts`: what was selected, imported and opened."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self._numbers, self._context = job, dict[str, str](), ""
        self._opened: dict[str, set[str]] = defaultdict(set)
        self._coverage = coverage.Coverage(config_file=job["coverage"]) if job["coverage"] else None
        self.facts: dict[str, Any] = {"selected": [], "without_golden": 0, "modules": {}, "finished": False}
        self.facts["test_patterns"] = []
        self._seen = {"__main__", "__mp_main__"}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the files that are read and, if the job asks for it, the coverage of this process and its children."""
        sys.addaudithook(self._audit)
        if self._coverage is None:
            yield
            return
        os.environ["COVERAGE_PROCESS_START"] = self.job["coverage"]
        with self._coverage.collect():
            yield
        self._coverage.save()

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        """Record each file that is opened for reading, with the number of the running case."""
        if event == "open" and not isinstance(details[0], int) and not details[2] & os.O_WRONLY:
            with suppress(OSError, TypeError):  # The working folder may be gone.
                self._opened[os.path.abspath(os.fsdecode(details[0]))].add(self._context)  # noqa: PTH100

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        """Switch pytest-cov off, because it would replace our coverage tracer."""
        early_config.known_args_namespace.cov_source = []
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Override the project's options, so that the run is serial and does not stop at a failure."""
        vars(config.option).update(numprocesses=0, dist="no", maxfail=0, continue_on_collection_errors=True)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        chosen = [item for item in items if self.job["all_tests"] or _may_use_golden(item)]
        self._numbers = {item.nodeid: str(number) for number, item in enumerate(chosen)}
        self.facts |= {"selected": [item.nodeid for item in chosen], "without_golden": len(items) - len(chosen)}
        items[:] = chosen

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.facts["test_patterns"] = session.config.getini("python_files")
        if self.job["native"]:
            # Switch `portable()` off. Patching needs no support from the side's `regression`, which may be old.
            patch.object(import_module("regression.portable.mode"), "activate", nullcontext).start()
        self._save()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._context = os.environ[CASE_VARIABLE] = self._numbers.get(nodeid, "unknown")
        if self._coverage:
            self._coverage.switch_context(self._context)

    def pytest_runtest_logfinish(self) -> None:
        if not self._seen.issuperset(sys.modules):
            self._save()

    def pytest_sessionfinish(self) -> None:
        self.facts["finished"] = True
        self._save()

    def _save(self) -> None:
        """Write the facts file. This follows each test that imports something, as the next may kill the process."""
        for name, module in list(sys.modules.items()):
            if name not in self._seen:
                self._seen.add(name)
                file = getattr(module, "__dict__", {}).get("__file__")  # `getattr` would load a lazy module.
                is_path = isinstance(file, str) and Path(file).is_absolute()
                self.facts["modules"][name] = str(Path(str(file)).resolve()) if is_path else ""
        self.facts["opened"] = {path: sorted(contexts) for path, contexts in list(self._opened.items())}
        Path(self.job["facts"]).write_text(json.dumps(self.facts), encoding="utf-8")


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    request = json.loads(Path(sys.argv.pop()).read_text(encoding="utf-8"))
    sys.path[:] = [str(Path.cwd()), *(x for x in sys.path if str(Path(x).resolve()) not in request["hidden"])]
    with (driver := Driver(request)).watching():
        status = pytest.main(request["arguments"], plugins=[driver])
    sys.exit(status)
