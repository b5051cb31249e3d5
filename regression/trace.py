"""Records the stages of a run. Code marks them with `stage`, which does nothing outside `tracing`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .digest import digest

SINGLE_STEPS = 64
"""How many repeats of a stage get their own digest. Later ones share one per doubling block, to keep goldens small."""


@dataclass
class Trace:
    """The digests of the stages that a run has reached."""

    stages: dict[str, str] = field(default_factory=dict)
    """Name -> digest, in the order reached. The n-th repeat of a name is `name #n`, and a block is `name #65-128`."""
    on_stage: Callable[[str, Any], object] = lambda name, value: None
    _seen: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, md5: str, value: Any) -> None:
        """Record one occurrence of a stage, and pass its value to `on_stage`."""
        self._seen[name] += 1
        if (step := self._seen[name]) > SINGLE_STEPS:
            last = 1 << (step - 1).bit_length()
            name = f"{name} #{last // 2 + 1}-{last}"
        elif step > 1:
            name = f"{name} #{step}"
        self.stages[name] = digest([self.stages[name], md5]) if name in self.stages else md5
        self.on_stage(name, value)


_listening: list[Trace] = []


def stage(name: str, value: Any) -> None:
    """Mark an intermediate value, so that a golden covers it and a failure can name it."""
    if _listening:
        md5 = digest(value)
        for trace in _listening:
            trace.add(name, md5, value)


@contextmanager
def tracing() -> Iterator[Trace]:
    """Collect every `stage` call made during the block into a new `Trace`."""
    _listening.append(trace := Trace())
    try:
        yield trace
    finally:
        _listening[:] = [other for other in _listening if other is not trace]


def step_of(key: str, keys: Iterable[str]) -> str:
    """Describe one of a trace's `keys`, as in `'velocity', step 3`. A stage that occurs once gets no step number."""
    name, separator, step = key.rpartition(" #")
    if separator and step.replace("-", "").isdecimal():
        noun = "steps" if "-" in step else "step"
        return f"{name!r}, {noun} {step}"
    return f"{key!r}, step 1" if f"{key} #2" in keys else repr(key)
