"""Runs compiled code eagerly while a block is open, and says so, since its generated kernels then go unchecked."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from . import CompiledCodeBypassed

_MESSAGE = (
    "portable() ran compiled code eagerly, so the kernels that torch.compile generates were not checked; "
    "check_native, a native golden or `regress compare` checks them"
)


def _force_eager(stack: ExitStack, is_active: Callable[[], bool]) -> None:
    from torch._dynamo import eval_frame

    choose, has_warned = eval_frame._callback_from_stance, False

    def watched(callback: Any) -> Any:
        """Dynamo calls this on entering a compiled function, and with None for a region that is kept from it."""
        nonlocal has_warned
        if callback and not has_warned and is_active():
            has_warned = True
            warnings.warn(_MESSAGE, CompiledCodeBypassed, stacklevel=3)
        return choose(callback)

    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(patch.object(eval_frame, "_callback_from_stance", watched))


def bypass(stack: ExitStack, is_active: Callable[[], bool]) -> None:
    """Keep compiled code eager until `stack` closes."""
    if "torch._dynamo" in sys.modules:
        _force_eager(stack, is_active)
        return
    # Nothing has been compiled yet, and importing dynamo takes a second. So that waits for a call of torch.compile.
    compile_, is_forced = torch.compile, False

    def compile_later(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_forced
        if not is_forced and torch.compile is compile_later:  # Otherwise someone kept this function past the block.
            is_forced = True
            _force_eager(stack, is_active)
        return compile_(*args, **kwargs)

    stack.enter_context(patch.object(torch, "compile", compile_later))
