"""Exact matrix products on the vendor's float64 GEMM.

Each row of length K is quantized to b-bit integers times one power of two, with 2b + log2(K) <= 53, so every partial
sum is exact and the GEMM may add in any order. The quantized row is called a slice. A row that needs more precision
gets a second slice, which holds the next b bits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import UnsupportedOp
from ..grid import leading_power, signs, snap_, with_non_finite
from ..rules import BLOCK, round_to, rule, upcast
from ..scratch import cached_quantization, scratch

SMALL = 2.0**-8
"""A row gets a second slice if half or more of its non-zero entries are at most this fraction of its largest."""
FEW_BITS = 19
"""A row always gets a second slice if it is so long that one slice has fewer bits than this."""
TILE, TILE_ELEMENTS = 1024, 1 << 23
"""The most input rows, and the most weight elements, in one GEMM. They bound memory, and never affect the result."""
CHUNK = 4 * BLOCK
"""How many elements are quantized at a time, so that they stay in cache."""
MANY_ROWS = 128
"""With fewer input rows, quantizing the weights is most of the work, so each chunk is used while still in cache."""


class QuantizedRows(NamedTuple):
    """A quantized operand of shape [..., rows, K], ready for `product`."""

    high: Tensor
    """The first slice: each row rounded to its own grid, in float64."""
    low: Tensor | None
    """The second slice: the remainder of each row that needs more bits, and zero in the others. None if no row does."""
    source: Callable[[], Tensor]
    """Returns the values before rounding. It is called only when an operand holds an infinity or a NaN."""
    finite: bool = True
    """False if `source` holds an infinity or a NaN, which the slices count as zero."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedRows":
        """Apply `change`, which may only rearrange or select whole rows, to both slices and to the source."""
        high, low, source, finite = self
        return QuantizedRows(change(high), None if low is None else change(low), lambda: change(source()), finite)


def require_real32(*operands: Tensor) -> None:
    """Raise unless the operands are dense and share one dtype, which is float32, bfloat16 or float16."""
    for x in operands:
        if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise UnsupportedOp(f"products of {x.dtype} values")
        if x.layout is not torch.strided:
            raise UnsupportedOp("products of sparse tensors")
        if x.dtype != operands[0].dtype:
            raise RuntimeError(f"expected operands of one dtype, but got {operands[0].dtype} and {x.dtype}")


def quantize_rows(x: Tensor, bits: int | None = None, *, into: str | None = None) -> QuantizedRows:
    """Round each row of `x` [..., K] to its own power-of-two grid. No row's result depends on another row.

    `bits` defaults to the most that keep a dot product of length K exact. With `into`, the result may live in the
    scratch buffer of that name.
    """
    bits = bits or (53 - (x.shape[-1] - 1).bit_length()) // 2
    if not x.numel():
        return QuantizedRows(x.double(), None, x.detach)
    # A transposed operand skips the contiguous scratch buffer, since copying it there would be slow.
    high = scratch(into, x.shape, x) if into and x.is_contiguous() else None
    if high is None or x.numel() <= CHUNK:
        return _quantize_chunk(x, bits, high)
    step = max(1, CHUNK * len(x) // x.numel())
    parts = [_quantize_chunk(rows, bits, out) for rows, out in zip(x.split(step), high.split(step), strict=True)]
    low = None
    if any(part.low is not None for part in parts):
        low = torch.cat([torch.zeros_like(part.high) if part.low is None else part.low for part in parts])
    return QuantizedRows(high, low, x.detach, all(part.finite for part in parts))


def _quantize_chunk(given: Tensor, bits: int, out: Tensor | None) -> QuantizedRows:
    """Quantize all rows of `given` in one pass. The first slice is written to `out`, if there is one."""
    x, length = upcast(given), given.shape[-1]
    size = x.abs() if out is None else torch.abs(x, out=scratch("sizes", x.shape, x, x.dtype))
    peak = size.amax(-1, keepdim=True)
    count_dtype = None if length < 1 << 24 else torch.int64  # float32 counts exactly only up to 2 ** 24.
    large = torch.gt(size, peak * SMALL, out=size).sum(-1, keepdim=True, dtype=count_dtype)
    uneven = None  # Marks the rows that need a second slice.
    if bits < FEW_BITS or large.min().item() * 2 <= length:  # A row with an infinity or a NaN has no large entry.
        if not math.isfinite(peak.max().item()):
            return _quantize_chunk(x.nan_to_num(0.0, 0.0, 0.0), bits, out)._replace(source=given.detach, finite=False)
        uneven = peak > 0
        if bits >= FEW_BITS:
            uneven &= torch.ne(x, 0, out=size).sum(-1, keepdim=True) >= large * 2
    power = leading_power(peak)
    high = snap_(x.to(torch.float64, copy=True) if out is None else out.copy_(x), power, bits)
    if uneven is None or not uneven.any():
        return QuantizedRows(high, None, given.detach)
    return QuantizedRows(high, snap_(x.double().sub(high).mul_(uneven), power, 2 * bits), given.detach)


def _nonzero_rows(low: Tensor) -> Tensor:
    """Return the indices of the rows that have a second slice in any batch entry."""
    return low.abs().amax(-1).reshape(-1, low.shape[-2]).amax(0).nonzero().squeeze(1)


def product(a: QuantizedRows, b: QuantizedRows) -> Tensor:
    """Return `a @ b.mT` in float64. Each GEMM of two slices is exact, and they are added in a fixed order.

    Zeros may have either sign. The result may be a scratch buffer, so it is valid only until the next product.
    """
    result = torch.matmul(a.high, b.high.mT, out=scratch("product", (*a.high.shape[:-1], b.high.shape[-2]), a.high))
    if a.low is not None or b.low is not None:
        rest = torch.zeros_like(result)
        if a.low is not None:
            a_low = a.low.index_select(-2, rows := _nonzero_rows(a.low))
            rest[..., rows, :] = a_low @ b.high.mT
        if b.low is not None:
            b_low = b.low.index_select(-2, columns := _nonzero_rows(b.low))
            rest[..., columns] += a.high @ b_low.mT
        if a.low is not None and b.low is not None:
            rest[..., rows[:, None], columns] += a_low @ b_low.mT
        result += rest
    if not (a.finite and b.finite):
        result = with_non_finite(result, signs(a.source()) @ signs(b.source()).mT)
    return result


def finish(exact: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """Round an exact product to float32, turn -0.0 into 0.0, add `bias` as a separate op would, and cast to `dtype`."""
    result = exact.float().add_(0.0)
    return round_to(result if bias is None else result.add_(bias), dtype)


@rule("linear", floats_only=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, owner: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, in tiles if the operands are large.

    If `weight` is the transpose of another tensor, pass that tensor as `owner`: the cache of quantized weights is keyed
    on it.
    """
    require_real32(x, weight)
    if weight.ndim == 1:
        return linear(x, weight[None], bias).squeeze(-1)
    if x.ndim == 1:
        return linear(x[None], weight, bias, owner=owner)[0]
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs:
        raise RuntimeError(f"shapes cannot be multiplied ({tuple(x.shape)} and {(inputs, outputs)})")
    count = math.prod(x.shape[:-1])
    step = max(1, (TILE_ELEMENTS if count >= MANY_ROWS else CHUNK) // max(inputs, 1))
    if count <= TILE and outputs <= step:
        cached = cached_quantization(weight if owner is None else owner, owner is None, lambda: quantize_rows(weight))
        columns = cached or quantize_rows(weight, into="right")
        return finish(product(quantize_rows(x, into="left"), columns), x.dtype, bias)
    rows, result = x.reshape(count, inputs), x.new_empty(count, outputs)
    bias = None if bias is None else bias.expand(*x.shape[:-1], outputs).reshape(count, outputs)
    for top in range(0, count, TILE):
        down = slice(top, top + TILE)
        sliced = quantize_rows(rows[down], into="left")
        for left in range(0, outputs, step):
            across = slice(left, left + step)
            columns = quantize_rows(weight[across], into="right")
            tile_bias = None if bias is None else bias[down, across]
            result[down, across] = finish(product(sliced, columns), x.dtype, tile_bias)
    return result.view(*x.shape[:-1], outputs)


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `a @ b + bias` for two matrices, or for two batches of matrices."""
    if a.ndim == 2:
        return linear(a, b.mT, bias, owner=b)
    require_real32(a, b)
    if a.shape[0] != b.shape[0]:
        raise RuntimeError(f"batch sizes differ ({a.shape[0]} and {b.shape[0]})")
    result = a.new_empty(*a.shape[:2], b.shape[2])
    step = max(1, 4 * BLOCK // max(1, a.shape[1] * b.shape[2], a.shape[1] * a.shape[2], b.shape[1] * b.shape[2]))
    for start in range(0, len(a), step):
        part = slice(start, start + step)
        tile_bias = None if bias is None else bias.expand(result.shape)[part]
        result[part] = finish(product(quantize_rows(a[part]), quantize_rows(b[part].mT)), a.dtype, tile_bias)
    return result


@rule("mm", "bmm", floats_only=True)
def mm(a: Tensor, b: Tensor) -> Tensor:
    return _matmul(a, b)


@rule("mv", "dot", "vdot", floats_only=True)
def mv(a: Tensor, vector: Tensor) -> Tensor:
    return linear(a, vector)


@rule("addmm", "baddbmm", "addmv", floats_only=True)
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if alpha == 1 and beta == 1 and b.ndim > 1:
        return _matmul(a, b, bias)
    scaled = upcast(_matmul(a, b) if b.ndim > 1 else linear(a, b)) * alpha
    return round_to(scaled if beta == 0 else scaled + upcast(bias) * beta, a.dtype)


@rule("_grouped_mm")
def grouped_mm(
    a: Tensor, b: Tensor, ends: Tensor | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Multiply group i of the rows of `a`, which ends at `ends[i]`, by `b[i]`. Mixture-of-experts layers use this."""
    if ends is None or (a.ndim, b.ndim) != (2, 3) or bias is not None or out_dtype not in (None, a.dtype):
        raise UnsupportedOp("anything but groups of rows times a stack of matrices")
    result, bounds = a.new_zeros(len(a), b.shape[2]), [0, *ends.tolist()]
    for matrix, start, stop in zip(b, bounds, bounds[1:], strict=False):
        if stop > start:
            result[start:stop] = _matmul(a[start:stop], matrix)
    return result
