"""Measures how much of a change the compared cases reached. The comparison proves nothing about the rest."""

import base64
import re
import tokenize
import warnings
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from tempfile import mkstemp
from typing import Any

from coverage import CoverageData

from .._internal.files import files_under
from ..golden.record import is_golden
from .driver import CASE_VARIABLE
from .lines import Executed, Source, changed_lines
from .trees import Tree

COLLECTION = ""
"""The coverage context of what runs before the first case, such as imports."""
_DEPENDENCIES = re.compile(r"pyproject\.toml|setup\.(py|cfg)|requirements.*\.txt|.*\.lock|environment\.ya?ml")
_COMPILED = re.compile(
    r".*\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inc|inl|cu|cuh|hip|m|mm|metal|s|rs|go|zig|f|f90|pyx|pxd|pxi|cmake|mk)"
    r"|cmakelists\.txt|makefile|meson\.build|cargo\.toml|build(\.bazel)?|setup\.py"
)
_LIBRARY = re.compile(r".*\.(so(\.\d+)*|dylib|pyd|dll|a|o|cubin|ptx)")
_PROSE = re.compile(r"(.*/)?(\.[^/]*|(LICENSE|NOTICE|COPYING|CODEOWNERS)[^/]*|[^/]*\.(md|rst|pyi))|(\.[^/]*|docs?)/.*")


def write_settings(folder: Path, sources: Iterable[Path]) -> Path:
    """Write coverage.py's settings for one run, which leaves its data in `folder`."""
    path = folder / "coverage.ini"
    data_file, *roots = (str(place).replace("$", "$$") for place in (folder / "coverage-data", *sources))
    lines = [
        "[run]",
        f"data_file = {data_file}",
        "source_dirs =",
        *(f"    {root}" for root in roots),
        f"context = ${{{CASE_VARIABLE}-}}",
        "branch = true",
        "parallel = true",
        "core = ctrace",  # The sysmon core does not support contexts.
        "patch = _exit, fork",
        "disable_warnings = no-data-collected, already-imported, no-ctracer",
    ]
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def pack_data(folder: Path) -> list[str]:
    """Return the data files that a run's processes left, as text for the cache."""
    files = (path for path in folder.glob("coverage-data.*") if not path.name.endswith("-journal"))
    return [base64.b64encode(zlib.compress(path.read_bytes(), 1)).decode() for path in files]


class Activity:
    """The lines that each case of one run executed, and the files that it opened."""

    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self._root: str = facts["root"]
        self._numbers = {test: str(number) for number, test in enumerate(facts["selected"])}
        self._opened: dict[str, list[str]] = facts["opened"]
        self.test_patterns: list[str] = facts["test_patterns"]
        self._data = []
        for packed in facts["coverage"]:
            descriptor, name = mkstemp(dir=folder)
            with open(descriptor, "wb") as file:  # noqa: PTH123
                file.write(zlib.decompress(base64.b64decode(packed)))
            data = CoverageData(name)
            self._data.append(data)
            data.read()

    def files_run(self) -> set[Path]:
        return {Path(file) for data in self._data for file in data.measured_files() if data.arcs(file)}

    def _contexts(self, tests: Collection[str]) -> set[str]:
        return {self._numbers[test] for test in tests if test in self._numbers}

    def note_executed(self, name: str, tests: Collection[str], executed: Executed) -> None:
        """Add to `executed` what these tests ran of a file, and what ran when they were collected."""
        if not (contexts := self._contexts(tests)):
            return
        for data in self._data:
            for context in data.measured_contexts() & {COLLECTION, *contexts}:
                data.set_query_context(context)
                for start, stop in data.arcs(str(Path(self._root, name))) or ():
                    executed.lines |= {line for line in (start, stop) if line > 0}
                    # An arc from -n enters the code that begins on line n. During collection, -1 is the module itself.
                    if start < 0 and (start, context) != (-1, COLLECTION):
                        executed.entered.add(-start)

    def has_opened(self, name: str, tests: Collection[str]) -> bool:
        """Whether a file was opened by one of these tests, or while they were collected."""
        contexts = self._contexts(tests)
        opened_in = self._opened.get(str(Path(self._root, name)), ())
        return bool(contexts) and not {COLLECTION, *contexts}.isdisjoint(opened_in)


Side = tuple[Tree, Sequence[tuple[Activity, Collection[str]]]]
"""One side's tree and, for each of its runs, the activity and the tests that were compared."""


@dataclass
class Reach:
    """The changed lines and files, sorted by whether a compared case ran or read them."""

    changed: int = 0
    """The number of changed lines of Python."""
    not_run: dict[str, list[int]] = field(default_factory=dict)
    """File -> the added or edited lines that no compared case ran."""
    removed_not_run: dict[str, list[int]] = field(default_factory=dict)
    """File -> the removed lines that no compared case ran, as base numbers them."""
    dependencies: list[str] = field(default_factory=list)
    """The changed files that declare dependencies."""
    compiled: list[str] = field(default_factory=list)
    """The changed sources of compiled code."""
    has_linked_build: bool = False
    """Whether a `--link` path holds a compiled library."""
    opened: list[str] = field(default_factory=list)
    """The other changed files that a compared case opened."""
    unopened: list[str] = field(default_factory=list)
    """The other changed files that no compared case opened, and Python files that do not compile."""
    prose: list[str] = field(default_factory=list)
    """The changed documentation, hidden files and goldens."""

    @property
    def run(self) -> int:
        """The number of changed lines that a compared case ran."""
        return self.changed - sum(map(len, (*self.not_run.values(), *self.removed_not_run.values())))

    @property
    def unchecked_files(self) -> list[str]:
        return sorted({*self.dependencies, *self.compiled, *self.unopened})

    @property
    def is_complete(self) -> bool:
        return self.run == self.changed and not self.unchecked_files

    @property
    def shares_a_stale_build(self) -> bool:
        """Whether both sides ran one binary, though the sources of compiled code differ."""
        return self.has_linked_build and bool(self.compiled)


def _add_python(reach: Reach, name: str, base: Side, head: Side) -> None:
    """Add a Python file's changed lines to `reach`.

    Test functions are left out, because they are not the change under test. So is a whole test module if none of
    its tests was compared.
    """
    runs = [*base[1], *head[1]]
    is_test = any(PurePosixPath("/", name).match(x) for activity, _ in runs for x in activity.test_patterns)
    compared_modules = (test.partition("::")[0] for _, tests in runs for test in tests)
    if is_test and not any(f"/{name}".endswith(f"/{module}") for module in compared_modules):
        return
    paths = [tree.root / name for tree, _ in (base, head)]
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        sources = [Source(path if path.is_file() else None, without_tests=is_test) for path in paths]
    base_source, head_source = sources
    removed, added = changed_lines(base_source, head_source)
    for source, lines, (_, side_runs), missed in (
        (base_source, removed, base, reach.removed_not_run),
        (head_source, added, head, reach.not_run),
    ):
        if not lines:
            continue
        executed = Executed()
        for activity, tests in side_runs:
            activity.note_executed(name, tests, executed)
        reach.changed += len(lines)
        if not_run := [line for line in lines if not source.ran(line, executed)]:
            missed[name] = not_run


def _add_other(reach: Reach, name: str, base: Side, head: Side) -> None:
    paths = [tree.root / name for tree, _ in (base, head)]
    if any(activity.has_opened(name, tests) for _, runs in (base, head) for activity, tests in runs):
        reach.opened.append(name)
    elif _PROSE.fullmatch(name) or any(path.is_file() and is_golden(path) for path in paths):
        reach.prose.append(name)
    else:
        reach.unopened.append(name)


def measure_reach(changed: Iterable[str], base: Side, head: Side, links: Iterable[Path]) -> Reach:
    """Return what the compared cases reached of the `changed` files."""
    linked = (file for link in links for file in (files_under(link).values() if link.is_dir() else [link]))
    reach = Reach(has_linked_build=any(_LIBRARY.fullmatch(file.name) for file in linked))
    for name in changed:
        file_name = PurePosixPath(name).name
        if is_dependency := bool(_DEPENDENCIES.fullmatch(file_name)):
            reach.dependencies.append(name)
        if _COMPILED.fullmatch(file_name.lower()):
            reach.compiled.append(name)
        elif is_dependency:
            continue
        elif name.endswith(".py") and not any((tree.root / name).is_symlink() for tree, _ in (base, head)):
            try:
                _add_python(reach, name, base, head)
            except (SyntaxError, ValueError, tokenize.TokenError):
                reach.unopened.append(name)
        else:
            _add_other(reach, name, base, head)
    return reach
