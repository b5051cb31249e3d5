"""Watches the calls of every torch module in this thread, with no help from the model."""

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ..digest import unobserved

if TYPE_CHECKING:
    from torch import Tensor, nn

Listener = Callable[[str, list["Tensor"], list["Tensor"]], object]
"""A callback that takes a module's name, its input tensors and its output tensors."""


class _Names:
    """Names each module `Root.path.to.module`.

    The root is the outermost module that contains it and has a method on the call stack.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref, str]] = {}  # Weak, so that tracing keeps no model alive.

    def _get(self, module: "nn.Module") -> str | None:
        reference, name = self._known.get(id(module), (lambda: None, None))
        return name if reference() is module else None

    def __call__(self, module: "nn.Module") -> str:
        from torch import nn

        if (name := self._get(module)) is not None:
            return name
        root, frame = module, inspect.currentframe()
        while frame := frame and frame.f_back:
            owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
            if isinstance(owner, nn.Module) and owner is not root and any(x is root for x in owner.modules()):
                root = owner
        for path, member in root.named_modules(prefix=type(root).__name__):
            if self._get(member) is None:
                self._known[id(member)] = weakref.ref(member), path
        return self._known[id(module)][1]


def _tensors(value: Any) -> list["Tensor"]:
    """Return the plain tensors in `value`, looking only one level deep.

    Deeper ones are usually KV caches, which are large and repeat what was seen before.
    """
    import torch

    if isinstance(value, Mapping):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else [value]
    return [x for x in items if type(x) in (torch.Tensor, torch.nn.Parameter)]


@contextmanager
def module_calls(listener: Listener, elsewhere: Callable[[str], object] = lambda name: None) -> Iterator[None]:
    """Call `listener` as each module call returns, except in compiled, scripted and CUDA-graph regions.

    For a module call in another thread, call `elsewhere` instead, in that thread, with the name of the module's class.
    """
    import torch
    from torch.nn.modules import module as registry

    from .._internal.torch_compat import forget_global_hook

    names, thread = _Names(), threading.get_ident()

    def hook(module: "nn.Module", args: tuple, kwargs: dict, output: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        if threading.get_ident() != thread:
            elsewhere(type(module).__name__)
            return
        if isinstance(module, torch.nn.Identity) or (isinstance(module, torch.nn.Dropout) and not module.training):
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        # A tensor with no bytes of its own (meta, sparse, nested, under vmap) must not fail the model's call.
        with unobserved(), suppress(TypeError, RuntimeError, BufferError):
            if returned := _tensors(output):
                listener(names(module), _tensors([*args, *kwargs.values()]), returned)

    handle = registry.register_module_forward_hook(hook, with_kwargs=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            yield
    finally:
        handle.remove()
        forget_global_hook(handle.id)
