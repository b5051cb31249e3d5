"""Scaled dot-product attention, a block of queries at a time.

A query's result depends only on the keys that it attends to, so padding, batching and a KV cache change no bit.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..grid import leading_power, signs, snap_, with_non_finite
from ..rules import BLOCK, rule
from ..scratch import scratch
from .functions import mpmath_context
from .products import QuantizedRows, finish, product, quantize_rows, require_real32

WEIGHT_BITS = 28
"""A query's largest weight is 2 ** WEIGHT_BITS, and the others are rounded to integers."""
VALUE_BITS = 22
"""The bits in each slice of a quantized value row."""
MIX_BITS = 52 - VALUE_BITS
"""The bits left for the sum of a query's weights. Bounding the sum, not each weight, keeps the product with the values
exact for any number of keys."""
LOG2_E = 1.4426950408889634
TINY = 2.0**-200
MIN_QUERIES = 64
"""The number of query rows that a block aims to have at least. With fewer, the GEMMs are memory-bound."""


def _integer_weights_(scores: Tensor) -> Tensor:
    """Return `exp(score - row maximum) * 2 ** WEIGHT_BITS`, correctly rounded to integers. Overwrites `scores`."""
    peak = scores.amax(-1, keepdim=True).nan_to_num_(torch.nan, torch.inf, 0.0)  # An all-masked row gets zeros.
    exponents = scores.sub_(peak).mul_(LOG2_E).add_(WEIGHT_BITS)
    estimate = torch.exp2(exponents, out=scratch("estimate", scores.shape, scores))
    weights = torch.round(estimate, out=scratch("weights", scores.shape, scores))
    # An estimate this far from its integer is so near a tie that an error in exp2 of 8 units in the last place could
    # change the rounding. mpmath recomputes those weights.
    safe_distance = 0.5 - 2.0 ** (WEIGHT_BITS - 49)
    distances = estimate.sub_(weights).abs_().view(-1, scores.shape[-1])
    for row in (distances.amax(-1) > safe_distance).nonzero().flatten().tolist():
        columns = (distances[row] > safe_distance).nonzero().flatten()
        doubtful, which = exponents.view(distances.shape)[row, columns].unique(return_inverse=True)
        mp = mpmath_context()
        settled = [float(mp.nint(mp.power(2, exponent))) for exponent in doubtful.tolist()]
        weights.view(distances.shape)[row, columns] = weights.new_tensor(settled)[which]
    return weights


def _weighted_mean(weights: Tensor, values: QuantizedRows, units: Tensor) -> Tensor:
    """Return each query's weighted mean of the value rows. Overwrites `weights`.

    Each true value row is its row in `values` times its power of two in `units`, which is [..., 1, keys].
    """
    mass = weights.sum(-1, keepdim=True)
    spare = scratch("estimate", weights.shape, weights)
    # Find the largest unit, times TINY, among the keys with a non-zero weight. A weight is either 0 or at least 1, and
    # `units * TINY` is below 1, so the minimum zeroes exactly the keys that have no weight.
    largest_unit = torch.minimum(weights, units * TINY, out=spare).amax(-1, keepdim=True)
    result_of_signs = None if values.finite else weights.sign() @ signs(values.source())
    folded = snap_(weights.mul_(units), leading_power(largest_unit.mul_(mass).mul_(1 / TINY)), MIX_BITS)
    mixed = folded @ values.high
    if values.low is not None:
        mixed += folded @ values.low
    mixed /= mass.clamp_min_(1.0)
    return mixed if result_of_signs is None else with_non_finite(mixed, result_of_signs)


def query_blocks(queries: int, scores_per_query: int, rows_per_query: int = 1) -> Iterator[slice]:
    """Split `range(queries)` into slices whose scores fit in cache, unless `MIN_QUERIES` calls for larger ones."""
    step = max(MIN_QUERIES // rows_per_query, 2 * BLOCK // max(scores_per_query, 1), 1)
    return (slice(start, min(start + step, queries)) for start in range(0, queries, step))


def causal_mask(rows: slice, keys: int, device: torch.device) -> Tensor:
    """Return a [rows, keys] mask that is True where a query may attend. As in torch, query i sees keys 0 to i."""
    return torch.arange(rows.start, rows.stop, device=device)[:, None] >= torch.arange(keys, device=device)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, out: Tensor) -> None:
    """Compute attention into `out`, one block of queries at a time.

    `q` and `out` are [heads, group, queries, width], where `heads` counts KV heads and `group` the query heads that
    share each one. `k` and `v` are [heads, keys, width]. `mask` broadcasts over the scores.
    """
    heads, group, queries, _ = q.shape
    units = leading_power(v.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1, keepdim=True)).clamp_min_(TINY)
    all_keys = quantize_rows(k, into="right")
    all_values = quantize_rows(v.double().mul_(1 / units), VALUE_BITS, into="values")
    for rows in query_blocks(queries, heads * group * k.shape[1], group):
        seen = min(rows.stop, k.shape[1]) if causal else k.shape[1]
        keys, values = all_keys, all_values
        if seen != k.shape[1]:  # The causal mask hides the later keys from this whole block.
            keys, values = (x.map(lambda t: t[:, :seen]) for x in (all_keys, all_values))  # noqa: B023
        scores = product(quantize_rows(q[:, :, rows].flatten(1, 2)), keys).mul_(scale)
        by_query = scores.view(heads, group, -1, seen)
        if mask is not None:
            part = mask[:, :, rows if mask.shape[2] > 1 else slice(None), :seen]
            by_query.add_(torch.where(part, 0.0, -torch.inf) if part.dtype is torch.bool else part)
        if causal and rows.start < seen:
            hidden = ~causal_mask(slice(0, rows.stop - rows.start), seen - rows.start, q.device)
            by_query[..., rows.start :].masked_fill_(hidden, -torch.inf)
        mixed = _weighted_mean(_integer_weights_(scores), values, units.mT[..., :seen])
        out[:, :, rows] = finish(mixed, out.dtype).view(heads, group, -1, v.shape[-1])


@rule("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute attention without dropout or gradients. `dispatch.attention` handles those two cases."""
    require_real32(query, key, value)
    if key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"{key.shape[-2]} keys do not match {value.shape[-2]} values")
    (queries, width), (keys, value_width) = query.shape[-2:], value.shape[-2:]
    group = query.shape[-3] // key.shape[-3] if enable_gqa else 1
    q = query.unflatten(-3, (-1, group)) if enable_gqa else query.unsqueeze(-3)
    batch = q.shape[:-3]
    if not batch == key.shape[:-2] == value.shape[:-2]:
        batch = torch.broadcast_shapes(batch, key.shape[:-2], value.shape[:-2])
    shape = (*batch[:-1], batch[-1] * group, queries, value_width) if batch else (queries, value_width)
    heads = math.prod(batch)
    if not (keys and math.prod(shape)):
        return query.new_zeros(shape)
    q = q.expand(*batch, group, queries, width).reshape(heads, group, queries, width)
    k, v = (x.expand(*batch, *x.shape[-2:]).reshape(heads, *x.shape[-2:]) for x in (key, value))
    out = query.new_empty(heads, group, queries, value_width)
    if attn_mask is not None:
        rows = attn_mask.shape[-2] if attn_mask.ndim > 1 else 1
        attn_mask = attn_mask.expand(*shape[:-2], rows if rows == 1 else queries, keys)
        attn_mask = attn_mask.view(*(batch or (1,)), group, -1, keys)
    step = max(1, 2 * BLOCK // (group * queries * keys))
    for start in range(0, heads, step):
        part, mask = slice(start, start + step), None
        if attn_mask is not None:
            each = [attn_mask[_unravel(head, attn_mask.shape[:-3])] for head in range(heads)[part]]
            mask = torch.stack(each) if len(each) > 1 else each[0][None]
        _attend(q[part], k[part], v[part], mask, is_causal, 1 / math.sqrt(width) if scale is None else scale, out[part])
    # The fused kernels lay their result out like the query, and callers' views rely on it.
    return torch.empty_like(query).copy_(out.view(shape)) if query.shape == shape else out.view(shape)


def _unravel(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Convert a flat row-major index into one index for each dimension of `shape`."""
    return tuple(index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
