"""Arithmetic that gives the same bits on every machine. docs/portable.md explains why it holds.

This module imports no torch, so that the pytest plugin can load without it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._internal.callable_module import make_callable

__all__ = ["VERSION", "CompiledCodeBypassed", "UnsupportedOp", "is_active", "portable", "register", "register_exact"]

VERSION = 1
"""Rises whenever a covered op would give other bits. Goldens record it."""

Function = TypeVar("Function", bound=Callable[..., Any])
_opened = _closed = 0


class UnsupportedOp(NotImplementedError):
    """An op has no portable form, so its bits could depend on the machine."""


class CompiledCodeBypassed(UserWarning):
    """A compiled function ran eagerly inside `portable()`, so its generated kernels were not checked."""


@contextmanager
def portable() -> Iterator[None]:
    """Run this thread's torch ops with machine-independent arithmetic. An op that is not covered raises."""
    from .mode import activate

    global _opened, _closed
    _opened += 1
    try:
        with activate():
            yield
    finally:
        _closed += 1


def is_active() -> bool:
    """Whether this thread is inside `portable()`. A custom kernel can ask, and step aside for the plain ops."""
    if _opened == _closed:
        return False
    from .mode import is_active

    return is_active()


def watch() -> Callable[[], bool]:
    """A function that tells whether a block has been open at any time since this call."""
    closed_before = _closed
    return lambda: _opened > closed_before


def register(op: Any) -> Callable[[Function], Function]:
    """Cover `op` (such as `torch.ops.mylib.blur`) with a function made of ops that are already covered."""
    from .mode import override

    def decorate(function: Function) -> Function:
        override(op, function)
        return function

    return decorate


def register_exact(op: Any) -> None:
    """Vouch that the stock kernels of `op` already give the same bits everywhere."""
    from .mode import override

    override(op, None)


make_callable(__name__, portable)
