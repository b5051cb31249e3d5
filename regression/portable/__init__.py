"""Arithmetic that gives the same bits on every machine. docs/portable.md explains why it holds.

This module imports no torch, so that the pytest plugin can load without it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._internal.callable_module import make_callable

__all__ = ["VERSION", "CompiledCodeBypassed", "UnsupportedOp", "is_active", "portable", "register", "register_exact"]

VERSION = 1
"""The version of the arithmetic, which goldens record. Raise it whenever a covered op would give different bits."""

Function = TypeVar("Function", bound=Callable[..., Any])
_opened = _closed = 0  # How many `portable()` blocks have been entered and left, over all threads.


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
    """Return whether this thread is inside `portable()`, so that a custom kernel can fall back to plain ops."""
    if _opened == _closed:
        return False
    from .mode import is_active

    return is_active()


def watch() -> Callable[[], bool]:
    """Return a function that tells whether any `portable()` block has been open since this call to `watch`."""
    closed_before = _closed
    return lambda: _opened > closed_before


def register(op: Any) -> Callable[[Function], Function]:
    """Return a decorator that makes a function the portable form of `op`, such as `torch.ops.mylib.blur`.

    The function must use only ops that are already covered.
    """
    from .mode import override

    def decorate(function: Function) -> Function:
        override(op, function)
        return function

    return decorate


def register_exact(op: Any) -> None:
    """Declare that the stock kernels of `op` already give the same bits on every machine. This is not checked."""
    from .mode import override

    override(op, None)


make_callable(__name__, portable)
