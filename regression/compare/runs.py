"""Runs pytest for each side of a comparison, and caches base's runs."""

import json
import os
import platform
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pytest
from coverage import CoverageException

from .._internal.files import files_under, stamp, write_atomically
from ..digest import digest
from ..golden.record import DamagedGolden
from ..rerun.launch import run_pytest
from ..rerun.probe import Probe, ProbeResult, read_results
from . import imports, reach
from .cases import comparable_parts
from .driver import CASE_VARIABLE
from .trees import Tree, git, variables

DRIVER = Path(__file__).with_name("driver.py")
CACHE_FORMAT, CACHE_ENTRIES = 2, 32
_NOT_INHERITED = ("COVERAGE_", CASE_VARIABLE)
_SYSTEM_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
_VOLATILE = re.compile(r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|WINDOWID|(TERM|TMUX|SSH_|GIT_|VSCODE_|PYTEST_CURRENT_).*")


class CannotCompare(Exception):
    """Raised if a side did not run, or ran code that is not its own."""


@dataclass
class Run:
    """The results of one pytest process of one side."""

    results: dict[str, ProbeResult]
    """Node id -> result. A selected test that the process never reached is listed as skipped."""
    broken: dict[str, str]
    """The files that could not be collected, and why."""
    without_golden: int
    """How many tests were left out because they use no golden."""
    activity: reach.Activity
    cached: bool

    def is_matched_by(self, other: "Run") -> bool:
        """Whether `other` has each of this run's results."""
        return self.broken == other.broken and all(
            test in other.results and comparable_parts(result) == comparable_parts(other.results[test])
            for test, result in self.results.items()
        )

    @property
    def failures(self) -> set[tuple[str, str]]:
        """The name and the message of each failed test, and of each file that could not be collected."""
        failed = [(test, result.message) for test, result in self.results.items() if result.outcome == "failed"]
        return {*self.broken.items(), *failed}


@dataclass
class RevisionRunner:
    """Starts the pytest runs of one comparison."""

    checkout: Path
    start: Path
    """The working folder, relative to the checkout."""
    trees: tuple[Tree, Tree]
    arguments: list[str]
    links: list[str]
    all_tests: bool
    use_cache: bool
    progress: Callable[[str], object]

    def both_sides(self, tests: list[str] | None = None, native: bool = False) -> tuple[Run, Run, Run]:
        """Run base twice and head once, and return the runs in that order. `native` switches `portable()` off."""
        base_tree, head_tree = self.trees
        first = self._run(base_tree, tests, native, again=False)
        again = self._run(base_tree, tests, native, again=True)
        head = self._run(head_tree, tests, native, again=False)
        # The cache key cannot cover all that a test may read, so run base afresh before reporting any difference.
        if first.cached and not (first.is_matched_by(head) and first.is_matched_by(again)):
            first = self._run(base_tree, tests, native, again=False, fresh=True)
        if again.cached and not first.is_matched_by(again):
            again = self._run(base_tree, tests, native, again=True, fresh=True)
        # A failure that head does not share may come from the machine, such as a full disk, so it is not cached.
        if not (first.failures | again.failures).issubset(head.failures):
            for is_second_run in (False, True):
                self._cache_entry(base_tree, tests, native, is_second_run).unlink(missing_ok=True)
        return first, again, head

    def _run(self, tree: Tree, tests: list[str] | None, native: bool, again: bool, fresh: bool = False) -> Run:
        """Run one side, or read base's run from the cache unless `fresh` is set.

        `again` reverses the order of the tests, so that a result which depends on an earlier test does not repeat
        by luck.
        """
        folder = Path(mkdtemp(dir=tree.root.parent))
        entry = self._cache_entry(tree, tests, native, again) if tree.side == "base" else None
        title = tree.side
        if again:
            title += ", again"
        if native:
            title += ", with native arithmetic"
        if entry and self.use_cache and not fresh:
            with suppress(OSError, ValueError, KeyError, TypeError, zlib.error, CoverageException):
                facts = json.loads(entry.read_bytes())
                if _stamps(facts["stamps"]) == facts["stamps"]:
                    run = self._read(folder, facts, cached=True)
                    self.progress(f"{title}: from the cache")
                    return run
        self.progress(f"{title}: running, to confirm what was cached" if fresh else f"{title}: running")
        facts = self._launch(tree, folder, tests, native, again)
        try:
            run = self._read(folder, facts, cached=False)
        except (DamagedGolden, KeyError, TypeError) as error:
            raise CannotCompare(f"{tree.side} reports its results in another format: {error}") from None
        self._check_children(tree, run)
        if entry:
            with suppress(OSError):
                write_atomically(entry, json.dumps(facts).encode())
                newest_first = sorted(entry.parent.glob("*.json"), key=lambda path: -path.stat().st_mtime)
                for old in newest_first[CACHE_ENTRIES:]:
                    old.unlink()
        return run

    def _check_children(self, tree: Tree, run: Run) -> None:
        """Raise if a process that a test started ran code of the user's checkout, which is the same for both sides."""
        checkout_files = {self.checkout / name for side in self.trees for name in side.files} - {DRIVER.resolve()}
        if paths := sorted(run.activity.files_run() & checkout_files):
            strays = [f"{path}, in a process that a test started" for path in paths]
            raise CannotCompare(_stray_imports_message(tree, strays))

    def _cache_entry(self, tree: Tree, *request: Any) -> Path:
        """Return the path of a run's cache file. Its name is a digest of all that the run is known to depend on."""
        links = [self.checkout / link for link in self.links]
        linked = (path for link in links for path in (files_under(link).values() if link.is_dir() else [link]))
        key = [
            [CACHE_FORMAT, DRIVER.read_bytes(), tree.commit, request, str(self.start), self.arguments, self.all_tests],
            [sys.executable, sys.version, list(platform.uname()[:5]), os.cpu_count()],
            sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
            sorted(f"{found.name} {found.version}" for found in metadata.distributions()),
            {name: value for name, value in os.environ.items() if not _VOLATILE.fullmatch(name)},
            _stamps(map(str, linked)),
            self._framework_sources(tree),
        ]
        common = self.checkout / git(self.checkout, "rev-parse", "--git-common-dir")
        return common / "regress-compare" / f"{digest(key)}.json"

    def _framework_sources(self, tree: Tree) -> list[bytes]:
        """Return this package's sources for the cache key, unless the tree has its own copy of the package.

        The version number is not enough, because an editable install changes without a new one.
        """
        package = DRIVER.parents[1]
        if f"{package.name}/{DRIVER.relative_to(package).as_posix()}" in tree.files:
            return []
        return [path.read_bytes() for path in sorted(package.rglob("*.py"))]

    def _launch(self, tree: Tree, folder: Path, tests: list[str] | None, native: bool, again: bool) -> dict[str, Any]:
        """Run the driver in a new process, and return all that it found as one JSON-serializable cache entry."""
        results, facts_file = folder / "results.jsonl", folder / "facts.json"
        arguments = [_argument_in_tree(argument, self.checkout, tree) for argument in self.arguments]
        paths = [Path(entry).resolve() for entry in sys.path]
        hidden = [str(path) for path in paths if path.is_relative_to(self.checkout) and not imports.is_library(path)]
        job = {
            "arguments": ["-q", "--tb=short", "--color=no", f"--basetemp={folder / 'tmp'}", *arguments],
            "hidden": hidden,  # The driver removes these from `sys.path`.
            "all_tests": self.all_tests,
            "native": native,
            "facts": str(facts_file),
            "coverage": str(reach.write_settings(folder, (tree.root, self.checkout))) if not again else None,
        }
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        inherited = {name: value for name, value in variables().items() if not name.startswith(_NOT_INHERITED)}
        search_path = {"PYTHONPATH": os.pathsep.join(imports.search_path(tree, self.checkout))}
        cwd = tree.root / self.start
        cwd.mkdir(parents=True, exist_ok=True)
        probe = Probe(tests, str(results), reverse=again)
        finished = run_pytest(
            [str(folder / "job.json")], cwd=cwd, variables=inherited | search_path, probe=probe, driver=DRIVER
        )
        status = finished.status
        facts = json.loads(facts_file.read_bytes()) if facts_file.exists() else {}
        if not facts or (not results.exists() and facts["finished"] and status != pytest.ExitCode.NO_TESTS_COLLECTED):
            raise CannotCompare(f"{tree.side} reported no result; pytest ended with status {status}:\n{finished.log}")
        modules = facts.pop("modules")
        if strays := imports.strays(modules, tree, self.trees, self.checkout, self.links):
            raise CannotCompare(_stray_imports_message(tree, strays))
        opened = facts.pop("opened")
        read = (Path(file) for file in {*opened, *filter(None, modules.values())})
        # A cache entry holds only while the files that the run read from outside its tree are unchanged.
        transient = (tree.root.parent, *_SYSTEM_FOLDERS)
        outside = [str(x) for x in read if not (imports.is_library(x) or any(map(x.is_relative_to, transient)))]
        outside = [file for file in outside if not os.path.isdir(file)]  # noqa: PTH112 (pathlib raises for a long name)
        return facts | {
            "results": results.read_text(encoding="utf-8") if results.exists() else "",
            "root": str(tree.root),
            "opened": {file: contexts for file, contexts in opened.items() if Path(file).is_relative_to(tree.root)},
            "coverage": reach.pack_data(folder),
            "stamps": _stamps(outside),
            "places": {str(folder): "<temporary>", str(tree.root): ".", str(self.checkout): "."},
            "status": status,
        }

    @staticmethod
    def _read(folder: Path, facts: dict[str, Any], cached: bool) -> Run:
        """Build a `Run` from what `_launch` returned, now or in an earlier comparison."""
        (folder / "read.jsonl").write_text(facts["results"], encoding="utf-8")
        reported = read_results(folder / "read.jsonl")
        reported = {
            test: replace(result, message=_without_local_details(result.message, facts["places"]))
            for test, result in reported.items()
        }
        results, ended = {}, False
        for test in facts["selected"]:
            if test in reported:
                results[test] = reported.pop(test)
            elif ended:
                results[test] = ProbeResult("skipped", message="the process had ended")
            else:
                results[test] = ProbeResult("failed", message=f"the process ended with status {facts['status']}")
                ended = True
        # What remains in `reported` are collectors, such as files, that failed or were skipped.
        broken = {name: result.message for name, result in reported.items() if result.outcome == "failed"}
        skipped = {name: result for name, result in reported.items() if name not in broken}
        return Run(results | skipped, broken, facts["without_golden"], reach.Activity(folder, facts), cached)


def _stamps(files: Iterable[str]) -> dict[str, list[int]]:
    """Return the size and the modification time of each file, or an empty list for a missing one."""
    return {file: list(stamp(Path(file)) or ()) for file in files}


def _stray_imports_message(tree: Tree, strays: list[str]) -> str:
    listing = "".join(f"\n  {stray}" for stray in strays[:10])
    advice = "put the folder that holds this package on PYTHONPATH"
    return f"{tree.side} imported code that is not its own:{listing}\n{advice}"


def _argument_in_tree(argument: str, checkout: Path, tree: Tree) -> str:
    """Redirect a pytest argument that is an absolute path in the checkout to the side's copy of that path."""
    path, separator, rest = argument.partition("::")
    if Path(path).is_absolute() and (real := Path(path).resolve()).is_relative_to(checkout):
        return f"{tree.root / real.relative_to(checkout)}{separator}{rest}"
    return argument


def _without_local_details(message: str, places: dict[str, str]) -> str:
    """Replace the local paths and memory addresses in a message with placeholders.

    The same failure must read the same on both sides, and the report is meant to be published.
    """
    placeholders = places | {sys.prefix: "<python>", sys.base_prefix: "<python>", str(Path.home()): "~"}
    for place, name in placeholders.items():
        if place != os.sep:
            message = re.sub(rf"{re.escape(place)}(?![\w-])", name, message)
    return re.sub(r"\b0x[0-9a-f]{6,}\b", "0x...", message)
