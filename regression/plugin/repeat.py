"""Before a golden is recorded, its test runs again in a fresh process and, if it is seeded, with another seed."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from ..record import Record
from ..verdict import Kind, Verdict, changes

_VARIABLE = "REGRESSION_PROBE"
_INHERITED = ("PYTEST_XDIST_", "PYTEST_CURRENT_TEST", "PYTHONHASHSEED")


@dataclass(eq=False)
class Probe:
    """The fresh process's side: runs the requested tests and writes down their records, touching no golden."""

    tests: list[str]
    seed_shift: int
    results: str

    @classmethod
    def from_environment(cls) -> "Probe | None":
        request = os.environ.pop(_VARIABLE, None)
        return cls(**json.loads(Path(request).read_text(encoding="utf-8"))) if request else None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # In reverse, so that a result which depends on an earlier test does not repeat by luck.
        items[:] = [item for item in reversed(items) if item.nodeid in self.tests]

    def report(self, golden: Path, record: Record) -> None:
        with Path(self.results).open("a", encoding="utf-8") as file:
            file.write(json.dumps([str(golden), record.dumps()]) + "\n")


@dataclass
class _Run:
    records: dict[str, Record]
    log: str


@dataclass
class Repeater:
    """The recording process's side. One fresh process serves all the selected cases of a test module."""

    config: pytest.Config
    _runs: dict[tuple[Path, int], _Run] = field(default_factory=dict)

    def objection(self, item: pytest.Item, golden: Path, record: Record) -> str:
        """Why `record` must not become the golden; empty if it may."""
        for seed_shift in (0,) if record.seed is None else (0, 1):
            run = self._run(item, seed_shift)
            other = run.records.get(str(golden))
            if other is None:
                return f"the case did not finish in a fresh process{' with another seed' * seed_shift}:\n{run.log}"
            if not seed_shift and other.results != record.results:
                return str(
                    Verdict(Kind.NOT_REPEATABLE, ("a fresh process gave another result", *changes(record, other)))
                )
            if seed_shift and other.outputs == record.outputs:
                return f"seeds {record.seed} and {other.seed} give the same outputs, so the seed does not reach them"
        return ""

    def _run(self, item: pytest.Item, seed_shift: int) -> _Run:
        if (item.path, seed_shift) not in self._runs:
            siblings = (other for other in item.session.items if other.path == item.path)
            tests = [
                other.nodeid for other in siblings if other is item or "golden" in getattr(other, "fixturenames", ())
            ]
            self._runs[item.path, seed_shift] = self._launch(tests, seed_shift)
        return self._runs[item.path, seed_shift]

    def _launch(self, tests: list[str], seed_shift: int) -> _Run:
        invocation = self.config.invocation_params
        with TemporaryDirectory() as name:
            folder = Path(name)
            results, request = folder / "results.jsonl", folder / "request.json"
            results.touch()
            request.write_text(json.dumps(vars(Probe(tests, seed_shift, str(results)))), encoding="utf-8")
            # The user's own options still apply; these later ones keep the run serial and out of the user's files.
            options = ["-q", "--tb=short", "--maxfail=0", f"--basetemp={folder / 'tmp'}", "--snapshot-disable-unused"]
            if self.config.pluginmanager.hasplugin("cacheprovider"):
                options.append(f"--override-ini=cache_dir={folder / 'cache'}")
            if self.config.pluginmanager.hasplugin("xdist"):
                options.append("-n0")
            arguments = [str(arg) for arg in invocation.args if not str(arg).startswith("--snapshot-update")]
            variables = {key: value for key, value in os.environ.items() if not key.startswith(_INHERITED)}
            done = subprocess.run(
                [sys.executable, "-m", "pytest", *arguments, *options],
                cwd=invocation.dir,
                env=variables | {_VARIABLE: str(request)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            lines = map(json.loads, results.read_text(encoding="utf-8").splitlines())
            return _Run({golden: Record.loads(text) for golden, text in lines}, done.stdout[-3000:])
