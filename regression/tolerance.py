"""Native arithmetic against portable arithmetic. It needs no golden, so it holds on machines never seen before."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import sketch
from .calls import MAX_REPEATS
from .digest import digest, plain
from .hooks import module_calls
from .measure import relative_error
from .portable import portable, watch
from .record import flaws, named_outputs
from .trace import step_of, tracing

STAGE_VALUES, MODULE_VALUES = 1 << 16, 256


@dataclass
class NativeReport:
    """Each error is the largest difference as a share of the largest portable value."""

    tolerance: float
    outputs: dict[str, float]
    stages: dict[str, float]
    modules: dict[tuple[str, int], float]
    """By name and call. They only explain."""
    flaws: list[str]

    @property
    def error(self) -> float:
        return max(*self.outputs.values(), *self.stages.values(), 0.0)

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance and not self.flaws

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        def beyond(errors: dict[Any, float]) -> list[tuple[Any, float]]:
            return [(name, error) for name, error in errors.items() if error > self.tolerance]

        side = "within" if self.error <= self.tolerance else "outside"
        lines = [f"native is {side} the tolerance of portable: {self.error:.2g} against {self.tolerance:.2g}"]
        if side == "outside":
            lines += [f"first stage beyond it: {step_of(x, self.stages)}: {e:.2g}" for x, e in beyond(self.stages)[:1]]
            lines += [f"first module beyond it: {x}, call {n}: {e:.2g}" for (x, n), e in beyond(self.modules)[:1]]
            lines += [f"output {name!r}: {error:.2g}" for name, error in beyond(self.outputs)]
        return "\n  ".join([*lines, *(f"FAILED: under portable(), {flaw}" for flaw in self.flaws)])

    __repr__ = __str__


@dataclass
class _Run:
    outputs: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, np.ndarray] = field(default_factory=dict)
    modules: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)


def _observe(run: Callable[[], Any]) -> _Run:
    seen, repeats = _Run(), Counter[str]()

    def on_call(name: str, _: object, returned: object) -> None:
        repeats[name] += 1
        if repeats[name] <= MAX_REPEATS:
            seen.modules[name, repeats[name]] = sketch.sample(returned, MODULE_VALUES)

    with tracing() as trace, module_calls(on_call):
        trace.on_stage = lambda name, value: seen.stages.update({name: sketch.sample(value, STAGE_VALUES)})
        seen.outputs = named_outputs(run())
    return seen


def _errors(expected: Any, actual: Any) -> Iterator[float]:
    """Floating-point numbers may be close. Anything else must be equal."""
    expected, actual = plain(expected), plain(actual)
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and expected.keys() == actual.keys():
        for key in expected:
            yield from _errors(expected[key], actual[key])
    elif (one := sketch.as_array(expected)) is not None and (other := sketch.as_array(actual)) is not None:
        error = relative_error(one, other)
        yield error if one.dtype.kind == "f" or one.dtype == np.uint8 or not error else math.inf
    elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple) and len(expected) == len(actual):
        for pair in zip(expected, actual, strict=True):
            yield from _errors(*pair)
    else:
        yield 0.0 if digest(expected) == digest(actual) else math.inf


def check_native(run: Callable[[], Any], *, tolerance: float = 1e-4) -> NativeReport:
    """Call `run` as it is and then inside `portable()`, and compare its outputs and stages.

    The two arithmetics draw different random values, so make weights and noise before, not in `run`.
    """
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"the tolerance must be finite and not negative, not {tolerance}")
    used_portable = watch()
    native = _observe(run)
    if used_portable():
        raise ValueError("the native run used portable(), so the check could not fail")
    with portable():
        exact = _observe(run)
    absent = np.zeros((0, 0))
    return NativeReport(
        tolerance,
        outputs={
            name: max(_errors(exact.outputs.get(name), native.outputs.get(name)), default=0.0)
            for name in exact.outputs | native.outputs
        },
        stages={
            name: relative_error(exact.stages.get(name, absent), native.stages.get(name, absent))
            for name in exact.stages | native.stages
        },
        modules={
            key: relative_error(exact.modules[key], x) for key, x in native.modules.items() if key in exact.modules
        },
        flaws=[flaw for name, output in exact.outputs.items() for flaw in flaws(name, output)],
    )
