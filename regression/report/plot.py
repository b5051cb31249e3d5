"""Builds the plot of where a difference begins.

It has a bar for each stage and output, and a cell for each module call that led up to the first bar that differs.
"""

import math
from contextlib import suppress
from dataclasses import dataclass

from ..golden import call_trace
from ..golden.record import Record
from ..values.closeness import relative_error
from ..values.preview import Sketch, unpack

LOWEST, HIGHEST = -8, 1
"""The powers of ten at the ends of the axis."""


@dataclass(frozen=True)
class Bar:
    name: str
    same: bool
    error: float
    """The relative error. It is 0 if the few values that the golden keeps do not show the difference."""

    @property
    def height(self) -> float:
        """Return the error on the logarithmic axis, as a fraction from 0 to 1."""
        if not self.error:
            return 0
        fraction = (math.log10(self.error) - LOWEST) / (HIGHEST - LOWEST)
        return min(max(fraction, 0.02), 1)


@dataclass(frozen=True)
class Plot:
    bars: list[Bar]
    first: Bar | None
    """The first bar that differs."""
    cells: list[tuple[str, bool]]
    """Each module call that led up to the first bar that differs, and whether it differs."""
    ticks: tuple[tuple[int, float], ...] = tuple((n, (n - LOWEST) / (HIGHEST - LOWEST)) for n in range(LOWEST, 1, 2))


def _error(then: str | None, now: str | None, sketched: bool) -> float:
    """Return the relative error between two encoded samples or sketches, or 0 if they cannot be compared."""
    with suppress(ValueError):
        if then and now:
            one, other = (Sketch.loads(x).data if sketched else unpack(x) for x in (then, now))
            return 0.0 if isinstance(one, str) or isinstance(other, str) else relative_error(one, other)
    return 0.0


def plot(then: Record, now: Record) -> Plot:
    """Build the plot that compares the golden `then` with the result `now`."""
    bars = [
        Bar(name, then.stages.get(name) == md5, _error(then.samples.get(name), now.samples.get(name), sketched=False))
        for name, md5 in now.stages.items()
    ]
    stage = next((bar.name for bar in bars if not bar.same), call_trace.END)
    for name, md5 in now.outputs.items():
        error = _error(then.sketches.get(name), now.sketches.get(name), sketched=True)
        bars.append(Bar(f"output {name}", then.outputs.get(name) == md5, error))
    before, after = (call_trace.read_calls(record).get(stage, []) for record in (then, now))
    changed = dict(call_trace.differing(before, after))
    cells = [(call.module, i in changed) for i, call in enumerate(after)] if before else []
    return Plot(bars, next((bar for bar in bars if not bar.same), None), cells)
