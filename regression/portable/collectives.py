"""torch.distributed. Moving values between ranks is exact; adding them is only if the order cannot matter."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from . import UnsupportedOp

NAMESPACES = ("c10d", "_c10d_functional", "fsdp")


def handler(op: OpOverload) -> Callable[..., Any]:
    if "reduce" not in op.name():
        return op
    names = [argument.name for argument in op._schema.arguments]

    def reduce(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if "process_group" in given:
            group = dist.ProcessGroup.unbox(given["process_group"])
        elif isinstance(group := given["group_name"], str):
            group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        inexact = any(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in tree_leaves(args))
        if inexact and group.size() > 2:
            raise UnsupportedOp("a reduction over more than two ranks; gather the values and reduce them on each rank")
        return op(*args, **kwargs)

    return reduce
