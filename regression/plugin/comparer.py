"""Compares one test's records with its golden files, and writes new goldens or pending goldens as needed."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest

from .._internal.files import write_atomically
from .._internal.pytest_compat import fixture_definitions
from ..environment import Environment
from ..golden import pending, store
from ..golden.record import DamagedGolden, Record, flaws, read_text
from ..golden.verdict import Kind, judge
from ..rerun.repeat import Repeater
from . import native
from .notes import Notes


def declares_golden(item: pytest.Item) -> bool:
    """Whether the test is known to use our fixture before it runs. Others may still fetch it by name."""
    for definition in reversed(fixture_definitions(item, "golden")):
        if definition.func.__module__ == __package__:
            return True
        if "golden" not in definition.argnames:  # The project has a fixture of its own by that name.
            break
    return False


@dataclass(frozen=True)
class UpdateFlags:
    """The updates that syrupy's `--snapshot-*` flags ask for."""

    update_all: bool
    update_new: bool
    delete_unused: bool

    @classmethod
    def of(cls, config: pytest.Config) -> "UpdateFlags":
        names = ("--snapshot-update", "--snapshot-update-new-only", "--snapshot-no-cleanup")
        update_all, update_new, no_cleanup = (bool(config.getoption(name, False)) for name in names)
        return cls(update_all, update_new, update_all and not no_cleanup)


class Comparer:
    """Reads, judges and writes the golden files of one test."""

    def __init__(self, item: pytest.Item, repeater: Repeater, listings: store.Listings) -> None:
        self._item, self._repeater, self._listings = item, repeater, listings
        self._config, self._root, self._flags = item.config, item.config.rootpath, UpdateFlags.of(item.config)
        self._skip_reason = ""
        self.notes = Notes()

    def discard_pending(self) -> None:
        """Delete the test's pending goldens from an earlier run, because the code may have changed since."""
        first = pending.path_of(self._root, store.relative(self._config, store.path_of(self._item)))
        with suppress(OSError):
            for path in {first, *self._listings.files(first, pending.SUFFIX)}:
                pending.discard(path)

    def compare(self, path: Path, record: Record, outputs: Mapping[str, Any], exact: Environment | None) -> None:
        """Return if the golden at `path` holds or has been recorded, and fail the test otherwise.

        `exact` is the environment of a native golden.
        """
        __tracebackhide__ = True
        text = read_text(path)
        if exact and text is None and not native.is_pinned(self._config, exact):
            self._skip_reason = native.not_run(path, exact)
            self.notes.lacks_native_golden = True
            return
        try:
            stored = None if text is None else Record.loads(text)
            verdict = native.missing(path, exact) if exact and not stored else judge(stored, record)
            held, problem = verdict.kind is Kind.IDENTICAL, str(verdict)
        except DamagedGolden as error:
            stored, held, problem = None, False, f"damaged golden: {error}"
        if held and stored:
            self._refresh(path, stored, record)
        elif self._flags.update_all or (self._flags.update_new and text is None):
            self._record(path, record, outputs)
        else:
            self._fail_with_pending(path, problem, record, outputs, text)
        with suppress(OSError):  # A read-only checkout can still pass.
            pending.cache_outputs(self._root, store.relative(self._config, path), record, outputs)

    def _refresh(self, path: Path, stored: Record, record: Record) -> None:
        """Handle a golden whose digests match, but whose other parts, such as the call trace, may be stale.

        When updating, rewrite it. Otherwise, only note that it is stale.
        """
        __tracebackhide__ = True
        trace_is_stale = bool(record.calls) and (stored.modules, stored.calls) != (record.modules, record.calls)
        is_stale = trace_is_stale or (bool(record.media) and not stored.media)
        if not self._flags.update_all:
            self.notes.is_stale |= is_stale
        elif is_stale or stored.memory != record.memory:
            self._write(path, record)

    def _record(self, path: Path, record: Record, outputs: Mapping[str, Any]) -> None:
        """Write the record as the golden, unless its outputs have flaws or it fails the checks in a fresh process."""
        __tracebackhide__ = True
        if found := _flaws(outputs):
            self.fail(path, f"not recorded: {found}")
        siblings = (x.nodeid for x in self._item.session.items if x.path == self._item.path and declares_golden(x))
        if rejection := self._repeater.check(self._item.nodeid, store.relative(self._config, path), record, siblings):
            self.fail(path, f"not recorded: {rejection.message}")
        self._write(path, record)

    def _write(self, path: Path, record: Record) -> None:
        __tracebackhide__ = True
        try:
            write_atomically(path, record.dumps().encode())
        except OSError as error:
            self.fail(path, f"cannot be stored: {error}")
        self.notes.written += 1

    def _fail_with_pending(
        self, path: Path, problem: str, record: Record, outputs: Mapping[str, Any], expected: str | None
    ) -> NoReturn:
        __tracebackhide__ = True
        golden = store.relative(self._config, path)
        entry = pending.Pending(self._item.nodeid, golden, problem, record.dumps(), expected)
        if found := _flaws(outputs):
            entry.status, entry.reason = pending.Status.REJECTED, found
        try:
            pending.save_pending(self._root, entry, outputs)
            self.notes.pending_goldens.append(entry.golden)
        except OSError as error:
            problem += f"\n  no pending golden could be written: {error}"
        self.fail(path, problem)

    def finish(self, compared: list[Path]) -> None:
        """Once the test's body has passed, fail on or delete its unused goldens, and skip if it lacked a native one."""
        __tracebackhide__ = True
        used = set(map(store.in_any_environment, compared))
        for path in sorted(self._listings.files(store.path_of(self._item), ".json")):
            if store.in_any_environment(path) in used:
                continue
            if not self._flags.delete_unused:
                self.fail(path, "unused golden; `pytest --snapshot-update` deletes it")
            path.unlink()
        if self._skip_reason:
            pytest.skip(self._skip_reason)

    def fail(self, path: Path, problem: str) -> NoReturn:
        __tracebackhide__ = True
        message = f"{problem}\n  golden: {store.relative(self._config, path)}"
        raise pytest.fail.Exception(message, pytrace=False) from None


def _flaws(outputs: Mapping[str, Any]) -> str:
    return "; ".join(flaw for name, output in outputs.items() for flaw in flaws(name, output))
