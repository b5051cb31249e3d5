"""Finds the tensors that a live module holds, and the memory behind them."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from .torch_compat import children_by_name, coo_parts, has_storage

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class NamedTensor(NamedTuple):
    """A tensor with its dotted name and the module that holds it. It is unrelated to torch's named dimensions."""

    name: str
    tensor: Tensor
    kind: Literal["parameter", "buffer", "attribute"]
    owner: nn.Module


class Span(NamedTuple):
    """The range of bytes in a storage from a tensor's first element to its last.

    Storages compare by identity, even on the meta device.
    """

    storage: UntypedStorage
    start: int
    stop: int


def named_tensors(module: nn.Module, prefix: str = "", ancestors: tuple[object, ...] = ()) -> Iterator[NamedTensor]:
    """Yield the parameters, the buffers, and the tensors in plain attributes, lists and dicts, recursively.

    A shared tensor is yielded once for each of its names. `ancestors` holds the enclosing objects, to stop at cycles.
    """

    def search(name: str, value: Any, path: tuple[object, ...]) -> Iterator[NamedTensor]:
        if isinstance(value, Tensor):
            yield NamedTensor(name, value, "attribute", module)
        elif isinstance(value, nn.Module | dict | list | tuple) and not any(value is seen for seen in path):
            if isinstance(value, nn.Module):
                yield from named_tensors(value, f"{name}.", path)
            else:
                for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                    yield from search(f"{name}.{key}", item, (*path, value))

    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield NamedTensor(prefix + name, parameter, "parameter", module)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        yield NamedTensor(prefix + name, buffer, "buffer", module)
    attributes = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
    for name, value in (*children_by_name(module).items(), *attributes.items()):
        yield from search(prefix + name, value, (*ancestors, module))


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the dense tensors that hold the data of `tensor`.

    That is the tensor itself, a DTensor's local shard, or the components of a quantized or sparse tensor.
    """
    if nn.parameter.is_lazy(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from dense_parts(inner)
    elif tensor.layout == torch.sparse_coo:
        yield from coo_parts(tensor)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        yield from (tensor.crow_indices(), tensor.col_indices(), tensor.values())
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        yield from (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    elif has_storage(tensor) and not tensor.is_nested:
        yield tensor


def spans(tensor: Tensor) -> Iterator[Span]:
    """Yield the byte range of each non-empty dense part of `tensor`."""
    for part in dense_parts(tensor):
        if part.numel():
            first, width = int(part.storage_offset()), part.element_size()
            last = first + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
            yield Span(part.untyped_storage(), first * width, (last + 1) * width)
