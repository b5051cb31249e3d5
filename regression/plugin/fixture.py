"""The object behind the `golden` fixture."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any, NoReturn

import pytest

from ..digest import dtype_name, is_module, is_tensor
from ..environment import Environment, environment, environment_id
from ..golden import store
from ..golden.record import digests, named_outputs
from ..rerun.probe import Probe
from .comparer import Comparer
from .recorder import Recorder


class Golden:
    """Compares a test's values with its golden files: `assert value == golden`.

    A mismatch raises at once, and again when the test ends. So it fails the test even if there is no `assert`, or if
    the error was caught.
    """

    __array_ufunc__ = None  # Makes NumPy hand `array == golden` to our `__eq__`.

    def __init__(self, item: pytest.Item, recorder: Recorder, comparer: Comparer, probe: Probe | None) -> None:
        self._item, self._recorder, self._probe = item, recorder, probe
        self.comparer = comparer
        self._compared: dict[str, Path] = {}
        """The goldens used so far, by casefolded file name, because some file systems ignore case."""
        self._unnamed, self._lock = count(), Lock()
        self._error: BaseException | None = None
        if not probe:
            comparer.discard_pending()

    def seed(self, seed: int = 0) -> int:
        """Return the seed to run with. Before a golden is recorded, a run with another seed must give other outputs."""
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
        """Record the properties and outlines of written files. `lossy.moved` compares them with the stored ones."""
        self._recorder.media |= texts

    def __call__(self, name: str) -> "_Named":
        """Return a named golden, for a test that has several: `assert logits == golden("logits")`."""
        if not name or name.isdigit():
            raise ValueError(f"a golden cannot be named {name!r}: numbers belong to the unnamed ones")
        return _Named(self, name)

    def native(self, device: Any = None, name: str = "") -> "_Named":
        """Return a golden that holds only for the current environment: `assert logits == golden.native(device)`."""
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
        """Compare a value with the golden of this number or name, and return True or raise.

        `exact` is the environment of a native golden.
        """
        __tracebackhide__ = True
        try:
            with self._lock:
                return self._compare(value, index, exact)
        except (Exception, pytest.fail.Exception) as error:
            self._error = self._error or error
            raise

    def forget_error(self) -> None:
        """Drop the saved error, so that a test which has already failed does not raise it again."""
        self._error = None

    def raise_swallowed(self) -> None:
        """Raise the error of a comparison that a thread, a pool or an `except` kept from failing the test."""
        __tracebackhide__ = True
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _compare(self, value: Any, index: int | str, exact: Environment | None) -> bool:
        __tracebackhide__ = True
        path, outputs = self._claim_path(index, exact), named_outputs(value)
        record = self._recorder.record(outputs, exact or environment())
        if self._probe:
            golden = store.relative(self._item.config, path)
            self._probe.report(self._item.nodeid, golden, replace(record, keys=dict(self._recorder.keys)))
        else:
            self.comparer.compare(path, record, outputs, exact)
        return True

    def _claim_path(self, index: int | str, exact: Environment | None) -> Path:
        """Return the file of this golden, which a test may use only once."""
        __tracebackhide__ = True
        path = store.path_of(self._item, store.suffix_of(index, environment_id(exact) if exact else ""))
        if path.name.casefold() in self._compared:
            self.comparer.fail(path, "this test has already used that name")
        self._compared[path.name.casefold()] = path
        return path

    def finish(self) -> None:
        """Make the checks that are due once the test's body has passed."""
        __tracebackhide__ = True
        self.raise_swallowed()
        if not self._compared:
            pytest.fail("this test asks for `golden` but never compares with it", pytrace=False)
        if not self._probe:
            self.comparer.finish(list(self._compared.values()))


@dataclass(eq=False)
class _Named:
    """A named or native golden, as `golden(name)` and `golden.native()` return it."""

    golden: Golden
    name: str
    exact: Environment | None = None
    __array_ufunc__ = None

    def __eq__(self, value: object) -> bool:
        __tracebackhide__ = True
        return self.golden.compare(value, self.name, self.exact)

    def __ne__(self, value: object) -> NoReturn:
        self.golden.__ne__(value)
