"""Ops whose stock result depends on which thread comes first: scattered writes, and ties in sorting."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import UnsupportedOp
from ..rules import round_to, rule
from .arithmetic import divide
from .sums import scattered_total

aten = torch.ops.aten


def places(x: Tensor) -> Tensor:
    """Return each element's flat position, in the shape of `x`. Indexing it like `x` shows which elements are hit."""
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def accumulate(x: Tensor, targets: Tensor, values: Tensor) -> Tensor:
    """Return a copy of `x` with each of `values` added at the flat position that `targets` gives for it."""
    targets, values = targets.flatten(), values.to(x.device).expand(targets.shape).flatten()
    if not x.is_floating_point():
        return x.flatten().index_add(0, targets, values).view(x.shape)
    return round_to(scattered_total(values, targets, x.numel()).view(x.shape).add_(x), x.dtype)


def _last_wins(x: Tensor, targets: Tensor, values: Tensor) -> Tensor:
    """Replace each of `values` by the last one that has the same target, so that the order of writes cannot matter."""
    flat = targets.flatten()
    last = flat.new_empty(x.numel()).scatter_reduce_(0, flat, places(flat), "amax", include_self=False)
    values = values.to(x.device)
    while values.ndim > targets.ndim:
        values = values.squeeze(0) if len(values) == 1 else values.expand(targets.shape)
    return values.expand(targets.shape).flatten()[last[flat]].view(targets.shape)


def _corner(source: Tensor, index: Tensor) -> Tensor:
    """Return the part of `source` that a scatter with this `index` reads."""
    return source[tuple(slice(size) for size in index.shape)]


@rule("scatter_add", floats_only=True)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return accumulate(x, places(x).gather(dim, index), _corner(source, index))


@rule("scatter")
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, reduce: str | None = None) -> Tensor:
    if reduce is not None:
        raise UnsupportedOp("the `reduce` argument; use scatter_add or scatter_reduce")
    if isinstance(source, Tensor) and index.numel():
        source = _last_wins(x, places(x).gather(dim, index), _corner(source, index))
    return x.scatter(dim, index, source)


@rule("scatter_reduce", floats_only=True)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce in ("amax", "amin"):
        return x.scatter_reduce(dim, index, source, reduce, include_self=include_self).add_(0.0)
    if reduce == "prod":
        raise UnsupportedOp("scattered products")
    summed = scatter_add(x if include_self else x.scatter(dim, index, 0.0), dim, index, source)
    if reduce == "sum":
        return summed
    counts = torch.full_like(x, include_self, dtype=torch.int64).scatter_add_(dim, index, torch.ones_like(index).long())
    return summed / counts.clamp_min(1)


@rule("index_add", floats_only=True)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return accumulate(x, places(x).index_select(dim, index), source if alpha == 1 else source.double() * alpha)


@rule("index_copy_")
def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if index.numel() > 1 and len(index.unique()) < index.numel():
        source = _last_wins(x, places(x).index_select(dim, index), source)
    return x.index_copy_(dim, index, source)


@rule("index_put_", "_index_put_impl_")
def index_put_(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulating: bool = False, unsafe: bool = False
) -> Tensor:
    if accumulating:
        return x.copy_(accumulate(x, aten.index.Tensor(places(x), indices), values))
    if values.numel() > 1 and any(index is not None and index.dtype != torch.bool for index in indices):
        values = _last_wins(x, aten.index.Tensor(places(x), indices), values)
    return aten.index_put_.default(x, indices, values)


def _on_a_copy(write: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turn an in-place rule into its out-of-place form."""
    return lambda x, *args: write(x.clone(), *args)


rule("index_copy")(_on_a_copy(index_copy_))
rule("index_put", "_unsafe_index_put")(_on_a_copy(index_put_))


@rule("sort")
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    # Give all NaNs one bit pattern and all zeros one sign, so that they tie and the stable sort keeps their order.
    keys = x.nan_to_num(torch.nan, torch.inf, -torch.inf) + 0.0 if x.is_floating_point() else x
    order = keys.sort(dim=dim, descending=descending, stable=True).indices
    return x.gather(dim, order), order


@rule("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        return x.topk(k)
    values, order = sort(x, dim, largest)
    return values.narrow(dim, 0, k).contiguous(), order.narrow(dim, 0, k).contiguous()


@rule("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    if x.ndim == 0:
        return x.kthvalue(k)
    picked = (part.narrow(dim, k - 1, 1) for part in sort(x, dim))
    return tuple((part if keepdim else part.squeeze(dim)).contiguous() for part in picked)


@rule("median")
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return x.median() + 0
    values = x.median(dim, keepdim=True).values + 0
    first = ((x == values) | (x.isnan() & values.isnan())).to(torch.uint8).argmax(dim, keepdim)
    return values if keepdim else values.squeeze(dim), first


def _register_gather_backward(name: str) -> None:
    """Register the backward rule for an op that only copies elements: each input sums the gradients of its copies."""

    @rule(f"{name}_backward")
    def backward(gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
        origins = getattr(aten, name)(places(x).double(), *args).long()
        return accumulate(torch.zeros_like(x), origins, gradient)


for _name in (f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)):
    _register_gather_backward(_name)


def _register_max_pool_backward(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward")
    def backward(gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
        zeros = x.new_zeros(x.shape).flatten(-rank)
        return scatter_add(zeros, -1, args[-1].flatten(-rank), gradient.flatten(-rank)).view(x.shape)


_register_max_pool_backward(2)
_register_max_pool_backward(3)


@rule("histc")
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    values = x.flatten().double()
    if low == high and x.numel():
        low, high = values.min().item(), values.max().item()
    if low == high:
        low, high = low - 1, high + 1
    inside = values[(values >= low) & (values <= high)]
    return divide((inside - low) * bins, high - low).long().clamp_max(bins - 1).bincount(minlength=bins).to(x.dtype)
