"""The stages of a run. Code marks them with `stage`, which costs nothing unless something is listening."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .digest import digest


@dataclass
class Trace:
    stages: dict[str, str] = field(default_factory=dict)
    """Name -> digest, in the order reached. The n-th repeat of a name is `name #n`."""
    _seen: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, md5: str) -> None:
        self._seen[name] += 1
        self.stages[name if self._seen[name] == 1 else f"{name} #{self._seen[name]}"] = md5


_listening: list[Trace] = []


def stage(name: str, value: Any) -> None:
    """Mark an intermediate value, so that a golden covers it and a failure can name it."""
    if _listening:
        md5 = digest(value)
        for trace in _listening:
            trace.add(name, md5)


@contextmanager
def tracing() -> Iterator[Trace]:
    _listening.append(trace := Trace())
    try:
        yield trace
    finally:
        _listening[:] = [other for other in _listening if other is not trace]
