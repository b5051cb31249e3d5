"""Every private API of torch that this package uses.

tests/repository/test_private_apis.py names any of them that a new version has dropped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

__all__ = ["OpOverload", "decomposition_table", "is_traceable_wrapper_subclass_type", "tree_leaves"]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

fake_mode = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)
"""Returns the fake-tensor mode that is in force, or None."""
below_autograd: Callable[[], AbstractContextManager[Any]] = torch._C._AutoDispatchBelowAutograd
has_storage = torch._C._has_storage


class DispatchMode(TorchDispatchMode):
    """A mode that sees every ATen op. Compiling must be off while it is in force."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper would import dynamo, and slow every op down.


def is_in_mode(kind: type) -> bool:
    """Whether this thread is inside a dispatch mode of this class."""
    depth = torch._C._len_torch_dispatch_stack()
    return any(isinstance(torch._C._get_dispatch_stack_at(i), kind) for i in range(depth))


@contextmanager
def no_modes() -> Iterator[None]:
    """Hide the block from dispatch modes and function modes."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # type: ignore[attr-defined]
        yield


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines the op in terms of other ops."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def composite_kernel(op: OpOverload) -> Callable[..., Any]:
    """Return that definition."""
    return partial(op._op_dk, _COMPOSITE)


def prim_definition(op: Any) -> Callable[..., Any]:
    """Return the ATen ops that define one of torch's prims."""
    return op.prim_impl


def aten_overrides() -> AbstractContextManager[torch.library.Library]:
    """Return a library whose ATen kernels are unregistered when its block ends."""
    return torch.library._scoped_library("aten", "IMPL")


def process_group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def is_dynamo_loaded() -> bool:
    """If it is not, nothing has been compiled. Importing it takes a second."""
    return "torch._dynamo" in sys.modules


def watching_compiled_calls(listener: Callable[[], object]) -> AbstractContextManager[Any]:
    """Call `listener` whenever a function from `torch.compile` is entered, whether or not it runs compiled."""
    from torch._dynamo import eval_frame

    choose = eval_frame._callback_from_stance

    def watched(callback: Any) -> Any:
        if callback:  # It is None for a region that is kept from the compiler.
            listener()
        return choose(callback)

    return patch.object(eval_frame, "_callback_from_stance", watched)


def forget_global_hook(handle_id: int) -> None:
    """Remove what torch leaves behind of a global forward hook that took keyword arguments."""
    nn.modules.module._global_forward_hooks_with_kwargs.pop(handle_id, None)


def children_by_name(module: nn.Module) -> dict[str, Any]:
    """Return the children, a shared one under each of its names. `named_children` gives it once."""
    return module._modules


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse tensor's indices and values. The public methods refuse one that is not coalesced."""
    return tensor._indices(), tensor._values()


def unpacked_weights(module: Any) -> list[Tensor]:
    """Return copies of the weights that a `torch.ao` layer itself keeps packed, in objects that are not tensors."""
    if isinstance(vars(module).get("_packed_params"), torch.ScriptObject) and hasattr(module, "_weight_bias"):
        return [x for x in module._weight_bias() if x is not None]
    if isinstance(vars(module).get("_packed_weight"), torch.ScriptObject):
        return [module._weight()]
    return []
