"""Sums whose result does not depend on their order: reductions, cumulative sums and scattered sums.

Each term is split into two slices of 26 bits, on a grid set by the largest term of its sum. That keeps 52 bits below
the largest term, and each slice sums exactly in float64.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import UnsupportedOp
from ..grid import leading_power, signs, snap_, with_non_finite
from ..rules import BLOCK, round_to, rule
from .arithmetic import divide
from .functions import power, rounded, sqrt

SLICE_BITS = 26
MAX_TERMS = 1 << (53 - SLICE_BITS)
Dims = Sequence[int] | int | None


def exactly(add_up: Callable[[Tensor], Tensor], x: Tensor, peak_of: Callable[[Tensor], Tensor], terms: int) -> Tensor:
    """Return `add_up(x)` in float64, with the same bits whatever order `add_up` adds in.

    `peak_of(x.abs())` must give an upper bound for each element, and the same bound for all elements of one sum.
    `terms` is the most elements that one sum can have.
    """
    if x.is_complex():
        raise UnsupportedOp("sums of complex numbers")
    if not x.numel():
        return add_up(x.double())
    peak = peak_of(x.abs())
    if not math.isfinite(largest := peak.max().item()):
        return with_non_finite(exactly(add_up, x.nan_to_num(0.0, 0.0, 0.0), peak_of, terms), add_up(signs(x)))
    if largest > 2.0**900:
        raise UnsupportedOp("sums of float64 values above 1e270")
    bits = SLICE_BITS if terms <= MAX_TERMS else 53 - terms.bit_length()
    unit, rest = leading_power(peak), x.to(torch.float64, copy=True)
    high = snap_(rest.clone(), unit, bits)
    return add_up(high).add_(add_up(snap_(rest.sub_(high), unit, 2 * bits))).add_(0.0)


def axes(x: Tensor, dim: Dims) -> list[int]:
    """Return the dimensions to reduce as non-negative indices. As in torch, None or an empty list means all."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    if any(not -max(x.ndim, 1) <= d < max(x.ndim, 1) for d in listed):
        raise IndexError(f"Dimension out of range: {dim} for a tensor of {x.ndim} dimensions")
    return [d % x.ndim for d in listed] if x.ndim else []


def in_blocks(function: Callable[[Tensor], Tensor], x: Tensor, dims: list[int]) -> Tensor:
    """Return `function(x)`, computed on cache-sized parts of `x`.

    `function` must mix values only along `dims`, and must keep every dimension.
    """
    if x.numel() > BLOCK:
        for free in range(x.ndim):
            if free not in dims and x.shape[free] > 1:
                parts = x.split(max(1, BLOCK * x.shape[free] // x.numel()), free)
                return torch.cat([in_blocks(function, part, dims) for part in parts], free)
    return function(x)


def count(x: Tensor, dims: list[int]) -> int:
    """Return the number of elements that a reduction over `dims` combines into each result."""
    return math.prod(x.shape[d] for d in dims)


def total(x: Tensor, dims: list[int]) -> Tensor:
    """Return the sum over `dims` in float64, with those dimensions kept."""
    return exactly(lambda part: part.sum(dims, True), x, lambda size: size.amax(dims, True), count(x, dims))


def average(x: Tensor, dims: list[int]) -> Tensor:
    """Return the mean over `dims` in float64, with those dimensions kept."""
    return divide(total(x, dims), count(x, dims))


def _reduce(
    function: Callable[[Tensor, list[int]], Tensor], x: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None
) -> Tensor:
    """Run `function(x, dims)` in blocks, and apply torch's `dim`, `keepdim` and `dtype` arguments around it."""
    if dtype is not None:
        x = round_to(x, dtype)
    dims = axes(x, dim)
    result = round_to(in_blocks(lambda part: function(part, dims), x, dims), x.dtype)
    return result if keepdim else result.squeeze(dims)


@rule("sum", floats_only=True)
def sum_(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    if dtype is not None and not dtype.is_floating_point:
        return x.sum(axes(x, dim), keepdim, dtype=dtype)
    return _reduce(total, x, dim, keepdim, dtype)


@rule("mean", floats_only=True)
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(average, x, dim, keepdim, dtype)


def spread(x: Tensor, dims: list[int], correction: float = 0) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance in float64. The values are centred first, which avoids cancellation."""
    centre = average(x, dims)
    centred = x.double() - centre
    return centre, divide(total(centred.mul_(centred), dims), max(count(x, dims) - correction, 0))


@rule("var")
def var(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return _reduce(lambda x, dims: spread(x, dims, 1 if correction is None else correction)[1], x, dim, keepdim, None)


@rule("std")
def std(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    def deviation(x: Tensor, dims: list[int]) -> Tensor:
        return _root(spread(x, dims, 1 if correction is None else correction)[1], x.dtype)

    return _reduce(deviation, x, dim, keepdim, None)


@rule("var_mean")
def var_mean(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> tuple:
    return var(x, dim, correction=correction, keepdim=keepdim), mean(x, dim, keepdim)


@rule("std_mean")
def std_mean(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> tuple:
    return std(x, dim, correction=correction, keepdim=keepdim), mean(x, dim, keepdim)


def _root(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the square root of float64 `x`, correctly rounded to float64 if that is `dtype`, else to float32."""
    return sqrt(x) if dtype is torch.float64 else rounded(lambda m, x: m.sqrt(x), x)


@rule("linalg_vector_norm")
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    if x.is_complex():
        raise UnsupportedOp("norms of complex numbers")
    if ord == 0 or math.isinf(ord):
        return torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=dtype)

    def norm(x: Tensor, dims: list[int]) -> Tensor:
        if ord == 2:
            return _root(total(x.double().square(), dims), x.dtype)
        if ord == 1:
            return total(x.abs(), dims)
        return power(round_to(total(power(x.abs(), ord), dims), x.dtype), 1 / ord)

    return _reduce(norm, x, dim, keepdim, dtype)


@rule("cumsum", floats_only=True)
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if dtype is not None and not dtype.is_floating_point:
        return x.cumsum(dim, dtype=dtype)

    def running(x: Tensor, dims: list[int]) -> Tensor:
        return exactly(lambda part: part.cumsum(dim), x, lambda size: size.amax(dims, True), count(x, dims))

    return _reduce(running, x, dim, True, dtype)


def _running_product(x: Tensor, dims: list[int]) -> Tensor:
    """Return the cumulative product along `dims`, in float64.

    Products cannot be made exact, so their order is fixed instead: each pass doubles the span already multiplied.
    """
    if x.is_complex():
        raise UnsupportedOp("products of complex numbers")
    x = x.to(torch.float64, copy=True)
    for dim in dims:
        length, span = x.shape[dim], 1
        while span < length:
            x.narrow(dim, span, length - span).mul_(x.narrow(dim, 0, length - span).clone())
            span *= 2
    return x


@rule("cumprod", floats_only=True)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(_running_product, x, dim, True, dtype)


@rule("prod", floats_only=True)
def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    if x.numel() <= 1:
        return x.prod(dtype=dtype) if dim is None else x.prod(dim, keepdim, dtype=dtype)
    if dim is None:
        x, dim = x.flatten(), 0
    return _reduce(lambda x, dims: _running_product(x, dims).narrow(dims[0], -1, 1), x, dim, keepdim, dtype)


def scattered_total(values: Tensor, targets: Tensor, size: int) -> Tensor:
    """Return `size` float64 sums. Each of the flat `values` is added to the sum whose index `targets` gives."""
    return exactly(
        lambda part: part.new_zeros(size).index_add_(0, targets, part),
        values,
        lambda sizes: sizes.new_zeros(size).scatter_reduce_(0, targets, sizes, "amax")[targets],
        len(values),
    )
