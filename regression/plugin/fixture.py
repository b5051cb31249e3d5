"""The object behind the `golden` fixture."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest
from syrupy.assertion import SnapshotAssertion
from syrupy.location import PyTestLocation

from ..environment import environment
from ..portable import VERSION, watch
from ..record import DamagedGolden, Record, digests, flaws, named_outputs, preview
from ..trace import Trace
from ..verdict import Kind, judge
from . import store
from .repeat import Probe, Repeater


class Golden:
    """A mismatch fails the test at once, so a comparison whose `assert` was forgotten still counts."""

    __array_ufunc__ = None  # Makes `array == golden` come here.

    def __init__(self, item: pytest.Item, trace: Trace, repeater: Repeater, probe: Probe | None) -> None:
        self._item, self._trace, self._repeater, self._probe = item, trace, repeater, probe
        self._used_portable = watch()
        self._seed: int | None = None
        self._inputs: dict[str, str] = {}
        self._compared: list[Path] = []
        self._unnamed = 0
        option = item.config.option
        self._update_all, self._update_new = option.update_snapshots, option.update_new_snapshots_only
        self._snapshot = SnapshotAssertion(
            session=item.config._syrupy,  # type: ignore[attr-defined]
            extension_class=store.GoldenExtension,
            test_location=PyTestLocation(item),
            update_snapshots=self._update_all,
            update_new_snapshots_only=self._update_new,
        )

    def seed(self, seed: int = 0) -> int:
        """The seed to run with. Before a golden is recorded, the case is also run with another and must differ."""
        self._seed = seed + (self._probe.seed_shift if self._probe else 0)
        return self._seed

    def inputs(self, **values: Any) -> None:
        """Record the digests of inputs and weights, so that a change in them is not blamed on the code."""
        self._inputs |= digests(values)

    def __call__(self, name: str) -> "_Named":
        """One of several goldens in a test: `assert logits == golden("logits")`."""
        if not name or name.isdigit():
            raise ValueError(f"a golden cannot be named {name!r}: numbers belong to the unnamed ones")
        return _Named(self, name)

    def __eq__(self, value: object) -> bool:
        __tracebackhide__ = True
        self._unnamed += 1
        return self.compare(value, self._unnamed - 1)

    def __ne__(self, value: object) -> NoReturn:
        raise TypeError("a golden can only be compared with ==")

    def __repr__(self) -> str:
        return "golden"

    def compare(self, value: Any, index: int | str) -> bool:
        __tracebackhide__ = True
        path = store.path_of(self._item, index)
        if str(path).casefold() in (str(done).casefold() for done in self._compared):
            self._fail(path, "this test has already used that name")
        self._compared.append(path)
        outputs = named_outputs(value)
        record = Record(
            portable=VERSION if self._used_portable() else None,
            seed=self._seed,
            inputs=dict(self._inputs),
            stages=dict(self._trace.stages),
            outputs=digests(outputs),
            previews={name: preview(output) for name, output in outputs.items()},
            environment=environment(),
        )
        if self._probe:
            self._probe.report(path, record)
            return True
        try:
            verdict = judge(store.read(path), record)
            kind, problem = verdict.kind, str(verdict)
        except DamagedGolden as error:
            kind, problem = None, f"damaged golden: {error}"
        recording = kind is not Kind.IDENTICAL and (self._update_all or (self._update_new and kind is Kind.NO_GOLDEN))
        if recording:
            refusal = "; ".join(flaw for name, output in outputs.items() for flaw in flaws(name, output))
            if refusal := refusal or self._repeater.objection(self._item, path, record):
                self._fail(path, f"not recorded: {refusal}")
        # Syrupy's own numbering counts the named goldens too, so the number is passed as a name.
        snapshot = self._snapshot.with_defaults()
        matched = snapshot(name=str(index) if index else None) == record
        if not matched:
            error_in_store = snapshot.executions[0].exception
            self._fail(path, f"cannot be stored: {error_in_store}" if recording else problem)
        return True

    def finish(self) -> None:
        """Called when the test's body has passed."""
        __tracebackhide__ = True
        if not self._compared:
            pytest.fail("this test asks for `golden` but never compares with it", pytrace=False)
        if self._probe:
            return
        for path in sorted(set(store.goldens_of(self._item)) - set(self._compared)):
            if self._update_all and not self._item.config.option.no_cleanup:
                path.unlink()
            else:
                self._fail(path, "unused golden; `pytest --snapshot-update` deletes it")

    def _fail(self, path: Path, problem: str) -> NoReturn:
        __tracebackhide__ = True
        pytest.fail(f"{problem}\n  golden: {os.path.relpath(path, self._item.config.rootpath)}", pytrace=False)


@dataclass(eq=False)
class _Named:
    golden: Golden
    name: str
    __array_ufunc__ = None

    def __eq__(self, value: object) -> bool:
        __tracebackhide__ = True
        return self.golden.compare(value, self.name)
