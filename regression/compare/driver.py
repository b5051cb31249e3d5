"""Runs pytest for one side. It is started as a script, so that `regression` too may be the side's own."""

import json
import os
import signal
import sys
import threading
from collections.abc import Generator
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


class Driver:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.facts: dict[str, Any] = {"selected": [], "without_golden": 0, "modules": {}, "finished": False}
        self._seen = {"__main__", "__mp_main__"}

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Whatever the project's own options say, the run is serial and goes on to the end."""
        vars(config.option).update(numprocesses=0, dist="no", maxfail=0, continue_on_collection_errors=True)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        chosen = [item for item in items if self.job["all_tests"] or "golden" in getattr(item, "fixturenames", ())]
        self.facts |= {"selected": [item.nodeid for item in chosen], "without_golden": len(items) - len(chosen)}
        items[:] = chosen

    def pytest_collection_finish(self) -> None:
        if self.job["native"]:
            vars(import_module("regression.portable.mode"))["activate"] = nullcontext
        self._save()

    def pytest_runtest_logfinish(self) -> None:
        if not self._seen.issuperset(sys.modules):
            self._save()

    def pytest_sessionfinish(self) -> None:
        self.facts["finished"] = True
        self._save()

    def _save(self) -> None:
        """After each test that imports something, as the next one may kill the process."""
        for name, module in list(sys.modules.items()):
            if name not in self._seen:
                self._seen.add(name)
                file = getattr(module, "__dict__", {}).get("__file__")  # `getattr` would wake a lazy module.
                is_path = isinstance(file, str) and Path(file).is_absolute()
                self.facts["modules"][name] = str(Path(str(file)).resolve()) if is_path else ""
        Path(self.job["facts"]).write_text(json.dumps(self.facts), encoding="utf-8")


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    request = json.loads(Path(sys.argv.pop()).read_text(encoding="utf-8"))
    sys.path[:] = [str(Path.cwd()), *(x for x in sys.path if str(Path(x).resolve()) not in request["hidden"])]
    sys.exit(pytest.main(request["arguments"], plugins=[Driver(request)]))
