"""Runs compiled code eagerly inside `portable()`, and warns that its generated kernels are not being checked."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from .._internal import torch_compat
from . import CompiledCodeBypassed

_MESSAGE = (
    "portable() ran compiled code eagerly, so the kernels that torch.compile generates were not checked; "
    "check_native, a native golden or `regress compare` checks them"
)


def _force_eager(stack: ExitStack, is_active: Callable[[], bool]) -> None:
    has_warned = False

    def warn_once() -> None:
        nonlocal has_warned
        if not has_warned and is_active():
            has_warned = True
            warnings.warn(_MESSAGE, CompiledCodeBypassed, stacklevel=4)

    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(torch_compat.watching_compiled_calls(warn_once))


def bypass(stack: ExitStack, is_active: Callable[[], bool]) -> None:
    """Keep compiled code eager until `stack` closes."""
    if torch_compat.is_dynamo_loaded():
        _force_eager(stack, is_active)
        return
    # Nothing has been compiled yet. Forcing eager mode imports dynamo, which takes a second, so put it off until the
    # first call of torch.compile.
    original_compile, is_forced = torch.compile, False

    def force_eager_then_compile(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_forced
        # A caller may keep this wrapper after the block has ended and torch.compile has been restored.
        if not is_forced and torch.compile is force_eager_then_compile:
            is_forced = True
            _force_eager(stack, is_active)
        return original_compile(*args, **kwargs)

    stack.enter_context(patch.object(torch, "compile", force_eager_then_compile))
