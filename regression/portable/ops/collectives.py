"""The collectives of torch.distributed.

Moving values between ranks is exact. A floating-point reduction is allowed only over one or two ranks, where the order
cannot matter.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._internal.torch_compat import OpOverload, process_group_named, schema_of, tree_leaves
from .. import UnsupportedOp

NAMESPACES = ("c10d", "_c10d_functional", "fsdp")


def handler(op: OpOverload) -> Callable[..., Any]:
    """Return `op` itself, or for a reduction a wrapper that rejects floats in a group of more than two ranks."""
    if "reduce" not in op.name():
        return op
    names = [argument.name for argument in schema_of(op).arguments]

    def reduce(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if "process_group" in given:
            group = dist.ProcessGroup.unbox(given["process_group"])
        elif isinstance(group := given["group_name"], str):
            group = process_group_named(group)
        inexact = any(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in tree_leaves(args))
        if inexact and group.size() > 2:
            raise UnsupportedOp("a reduction over more than two ranks; gather the values and reduce them on each rank")
        return op(*args, **kwargs)

    return reduce
