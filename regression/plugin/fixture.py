"""The object behind the `golden` fixture."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any, NoReturn

import pytest
from syrupy.assertion import SnapshotAssertion
from syrupy.location import PyTestLocation

from .. import pending
from ..digest import dtype_name, is_module, is_tensor
from ..environment import Environment, environment, identity
from ..record import DamagedGolden, Record, digests, flaws, named_outputs, read_text
from ..verdict import Kind, judge
from . import native, store
from .probe import Probe
from .recorder import Recorder
from .repeat import Repeater


def declares_golden(item: pytest.Item) -> bool:
    """Whether the test is known to use the fixture before it runs. Others may still fetch it by name."""
    return "golden" in getattr(item, "fixturenames", ())


class Golden:
    """A mismatch raises at once, and again when the test ends. So it counts with no `assert`, and if it was caught."""

    __array_ufunc__ = None  # Makes `array == golden` come here.

    def __init__(
        self, item: pytest.Item, recorder: Recorder, repeater: Repeater, listings: store.Listings, probe: Probe | None
    ) -> None:
        self._item, self._recorder, self._repeater, self._probe = item, recorder, repeater, probe
        self._config, self._root, self._listings = item.config, item.config.rootpath, listings
        self._compared: dict[str, Path] = {}
        """By their names as a file system that ignores case sees them."""
        self._unnamed, self._lock = count(), Lock()
        self._error: BaseException | None = None
        self._not_run = ""
        self.left: list[str] = []
        """The goldens for which this test left a pending one."""
        self.dated = False
        """Whether a golden held, though its module calls have changed or it lacks the properties of files."""
        option = item.config.option
        self._update_all, self._update_new = option.update_snapshots, option.update_new_snapshots_only
        if not probe:
            self._discard_pending()

    def seed(self, seed: int = 0) -> int:
        """The seed to run with. Before a golden is recorded, the case is also run with another and must differ."""
        self._recorder.seed = seed + (self._probe.variant.seed_shift if self._probe else 0)
        return self._recorder.seed

    def inputs(self, **values: Any) -> None:
        """Record the digests of inputs and weights, so that a change in them is not blamed on the code."""
        self._recorder.inputs |= digests(values)
        modules = {name: value for name, value in values.items() if is_module(value)}
        for name, module in modules.items():
            self.keys(module.state_dict(prefix=f"{name}." if len(modules) > 1 else ""))

    def keys(self, model: Any) -> None:
        """Note the keys of a module or a state dict, for `regress compare`. They are not compared or stored."""
        state = model.state_dict() if is_module(model) else model
        self._recorder.keys |= {k: f"{dtype_name(x.dtype)} {list(x.shape)}" for k, x in state.items() if is_tensor(x)}

    def memory(self, sizes: Mapping[str, int]) -> None:
        """Note the bytes that each module holds, for reports. They are not compared."""
        self._recorder.memory |= {str(name): int(size) for name, size in sizes.items()}

    def show(self, values: Mapping[str, Any]) -> None:
        """Keep a thumbnail or a few numbers of each of these, for reports. They are not compared."""
        self._recorder.shown |= values

    def describe_media(self, texts: Mapping[str, str]) -> None:
        """Record the properties and outlines of written files. They are compared as `lossy.moved` does it."""
        self._recorder.media |= texts

    def __call__(self, name: str) -> "_Named":
        """One of several goldens in a test: `assert logits == golden("logits")`."""
        if not name or name.isdigit():
            raise ValueError(f"a golden cannot be named {name!r}: numbers belong to the unnamed ones")
        return _Named(self, name)

    def native(self, device: Any = None, name: str = "") -> "_Named":
        """A golden of this exact environment, as it is now: `assert logits == golden.native(device)`."""
        return _Named(self, name, environment(device))

    def __eq__(self, value: object) -> bool:
        __tracebackhide__ = True
        return self.compare(value, next(self._unnamed))

    def __ne__(self, value: object) -> NoReturn:
        self._error = TypeError("a golden can only be compared with ==")
        raise self._error

    def __repr__(self) -> str:
        return "golden"

    def compare(self, value: Any, index: int | str, exact: Environment | None = None) -> bool:
        __tracebackhide__ = True
        try:
            with self._lock:
                return self._compare(value, index, exact)
        except (Exception, pytest.fail.Exception) as error:
            self._error = self._error or error
            raise

    def forget_error(self) -> None:
        """Called when the test has failed anyway."""
        self._error = None

    def raise_swallowed(self) -> None:
        """Raise the error of a comparison that a thread, a pool or an `except` kept from failing the test."""
        __tracebackhide__ = True
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _compare(self, value: Any, index: int | str, exact: Environment | None) -> bool:
        __tracebackhide__ = True
        suffix = store.suffix_of(index, identity(exact) if exact else "")
        path = store.path_of(self._item, suffix)
        name = store.relative(self._config, path)
        if path.name.casefold() in self._compared:
            self._fail(path, "this test has already used that name")
        self._compared[path.name.casefold()] = path
        outputs = named_outputs(value)
        record = self._recorder.record(outputs, exact or environment())
        if self._probe:
            self._probe.report(self._item.nodeid, name, replace(record, keys=dict(self._recorder.keys)))
            return True
        text = on_disk = read_text(path)
        if exact and text is None and not native.is_pinned(self._config, exact):
            self._not_run = native.not_run(path, exact)
            return True
        try:
            stored = None if text is None else Record.loads(text)
            verdict = native.missing(path, exact) if exact and not stored else judge(stored, record)
            held, problem = verdict.kind is Kind.IDENTICAL, str(verdict)
        except DamagedGolden as error:
            held, problem, stored = False, f"damaged golden: {error}", None
        if held and stored and text:
            dated = bool(record.calls) and (stored.modules, stored.calls) != (record.modules, record.calls)
            dated |= bool(record.media) and not stored.media
            self.dated |= dated and not self._update_all
            if self._update_all and (dated or stored.memory != record.memory):
                text = record.dumps()
        else:
            refusal = "; ".join(flaw for key, output in outputs.items() for flaw in flaws(key, output))
            if not (self._update_all or (self._update_new and text is None)):
                left = pending.Pending(
                    self._item.nodeid, name, problem, refusal or pending.UNCHECKED, record.dumps(), text
                )
                self._leave(path, left, outputs)
            if refusal := refusal or self._repeater.objection(self._item.nodeid, name, record, self._company()):
                self._fail(path, f"not recorded: {refusal}")
            text = record.dumps()
        if text != on_disk:
            self._write(path, suffix, text)
        with suppress(OSError):  # A read-only checkout can still pass.
            pending.remember(self._root, name, record, outputs)
        return True

    def _company(self) -> Iterator[str]:
        for other in self._item.session.items:
            if other.path == self._item.path and declares_golden(other):
                yield other.nodeid

    def _write(self, path: Path, suffix: str, text: str) -> None:
        __tracebackhide__ = True
        snapshot = SnapshotAssertion(
            session=self._config._syrupy,  # type: ignore[attr-defined]
            extension_class=store.GoldenExtension,
            test_location=PyTestLocation(self._item),
            update_snapshots=True,
        )
        if not snapshot(name=suffix or None) == text:  # noqa: SIM201
            self._fail(path, f"cannot be stored: {snapshot.executions[0].exception}")

    def _leave(self, path: Path, left: pending.Pending, outputs: Mapping[str, Any]) -> NoReturn:
        __tracebackhide__ = True
        note = ""
        try:
            pending.leave(self._root, left, outputs)
            self.left.append(left.golden)
        except OSError as error:
            note = f"\n  no pending golden could be written: {error}"
        self._fail(path, left.verdict + note)

    def _discard_pending(self) -> None:
        """What an earlier run left must not outlive the code that gave it."""
        first = pending.path_of(self._root, store.relative(self._config, store.path_of(self._item)))
        with suppress(OSError):
            for path in {first, *self._listings.files(first, pending.SUFFIX)}:
                pending.discard(path)

    def finish(self) -> None:
        """Called when the test's body has passed."""
        __tracebackhide__ = True
        self.raise_swallowed()
        if not self._compared:
            pytest.fail("this test asks for `golden` but never compares with it", pytrace=False)
        if self._probe:
            return
        used = set(map(store.in_any_environment, self._compared.values()))
        for path in sorted(self._listings.files(store.path_of(self._item), ".json")):
            if store.in_any_environment(path) in used:
                continue
            if self._update_all and not self._config.option.no_cleanup:
                path.unlink()
            else:
                self._fail(path, "unused golden; `pytest --snapshot-update` deletes it")
        if self._not_run:
            pytest.skip(self._not_run)

    def _fail(self, path: Path, problem: str) -> NoReturn:
        __tracebackhide__ = True
        raise pytest.fail.Exception(
            f"{problem}\n  golden: {store.relative(self._config, path)}", pytrace=False
        ) from None


@dataclass(eq=False)
class _Named:
    golden: Golden
    name: str
    exact: Environment | None = None
    __array_ufunc__ = None

    def __eq__(self, value: object) -> bool:
        __tracebackhide__ = True
        return self.golden.compare(value, self.name, self.exact)

    def __ne__(self, value: object) -> NoReturn:
        self.golden.__ne__(value)
