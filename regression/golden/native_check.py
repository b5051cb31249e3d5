"""Compares native arithmetic with portable arithmetic. This needs no golden, so it works on any new machine."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..digest import is_tensor, plain, unobserved
from ..portable import CompiledCodeBypassed, is_active, portable, watch
from ..trace import step_of, tracing
from ..values import preview
from ..values.closeness import error_between, relative_error
from .call_trace import MAX_REPEATS
from .module_hooks import module_calls
from .record import flaws, named_outputs

MODULE_VALUES = 256


@dataclass
class NativeReport:
    """The result of `check_native`.

    Each error is a relative error as `closeness` defines it, with the portable value as the expected one.
    """

    tolerance: float
    outputs: dict[str, float]
    stages: dict[str, float]
    modules: dict[tuple[str, int], float]
    """(module name, call number) -> error. These only explain a failure, and do not affect `ok`."""
    flaws: list[str]
    """Reasons why the comparison proves nothing, such as a constant output. Any of them fails the check."""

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

        is_within = self.error <= self.tolerance
        side = "within" if is_within else "outside"
        lines = [f"native is {side} the tolerance of portable: {self.error:.2g} against {self.tolerance:.2g}"]
        if not is_within:
            if stages := beyond(self.stages):
                stage, error = stages[0]
                lines.append(f"first stage beyond it: {step_of(stage, self.stages)}: {error:.2g}")
            if modules := beyond(self.modules):
                (module, call), error = modules[0]
                lines.append(f"first module beyond it: {module}, call {call}: {error:.2g}")
            lines += [f"output {name!r}: {error:.2g}" for name, error in beyond(self.outputs)]
        return "\n  ".join([*lines, *(f"FAILED: under portable(), {flaw}" for flaw in self.flaws)])

    __repr__ = __str__


@dataclass
class _Run:
    outputs: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, list[Any]] = field(default_factory=dict)
    """Late repeats of a stage share a name, so each name has a list."""
    modules: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)
    escaped: list[str] = field(default_factory=list)
    """The class name of the last module that ran natively in another thread, if any did."""


def _snapshot(value: Any) -> Any:
    """Return a copy on the host, since the next step or the other run may write to the same memory."""
    value = plain(value)
    if type(value).__name__ in ("Tensor", "Parameter"):
        with unobserved():
            return value.detach().to("cpu", copy=True)
    if is_tensor(value):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    return bytes(value) if isinstance(value, bytearray) else value


def _observe(run: Callable[[], Any]) -> _Run:
    """Call `run`, and capture its outputs, its stages and a sample of each module call's output."""
    seen, repeats = _Run(), Counter[str]()

    def on_call(name: str, _: object, returned: object) -> None:
        repeats[name] += 1
        if repeats[name] <= MAX_REPEATS:
            seen.modules[name, repeats[name]] = preview.sample(returned, MODULE_VALUES)

    def in_another_thread(name: str) -> None:
        if not is_active():
            seen.escaped[:] = [name]

    with tracing() as trace, module_calls(on_call, in_another_thread):
        trace.on_stage = lambda name, value: seen.stages.setdefault(name, []).append(_snapshot(value))
        seen.outputs = _snapshot(named_outputs(run()))
    return seen


def _errors(expected: dict[str, Any], actual: dict[str, Any]) -> dict[str, float]:
    """Return the error for each name. It is infinite if only one side has the name."""
    return {
        name: error_between(expected[name], actual[name]) if name in expected and name in actual else math.inf
        for name in expected | actual
    }


def check_native(run: Callable[[], Any], *, tolerance: float = 1e-4) -> NativeReport:
    """Call `run` as it is and then inside `portable()`, and compare its outputs and stages.

    The two arithmetics draw different random values, so create weights and noise beforehand, not in `run`.
    """
    from ..portable import mode

    if not 0 <= tolerance < math.inf:
        raise ValueError(f"the tolerance must be finite and not negative, not {tolerance}")
    used_portable = watch()
    native = _observe(run)
    if used_portable():
        raise ValueError("the native run used portable(), so the check could not fail")
    op_counts = []

    def counted() -> Any:
        before = mode.op_count
        result = run()
        op_counts.append(mode.op_count - before)
        return result

    with warnings.catch_warnings(action="ignore", category=CompiledCodeBypassed), portable():
        exact = _observe(counted)
    found = [flaw for name, output in exact.outputs.items() for flaw in flaws(name, output)]
    found += [f"{name} ran natively in another thread, so the check could not fail" for name in exact.escaped]
    if not any(op_counts):
        found.append("no torch op ran in this thread, so the check could not fail; a cached result has that effect")
    return NativeReport(
        tolerance,
        outputs=_errors(exact.outputs, native.outputs),
        stages=_errors(exact.stages, native.stages),
        modules={
            key: relative_error(exact.modules[key], x) for key, x in native.modules.items() if key in exact.modules
        },
        flaws=found,
    )
