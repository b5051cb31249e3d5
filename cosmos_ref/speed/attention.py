"""Attention for CPUs on which oneDNN's matmuls are over twice as fast as those inside torch's fused kernel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from .._compat import cpu_features, onednn_linear
from ..generate.diffusion import Forward
from ..model.attention import Branch, attention
from .layers import applies, has_bfloat16_instructions

MIN_SCORES = 1 << 15
"""With fewer attention scores per head than this, the extra calls cost more than they save."""
_BLOCK = 1 << 21
"""The number of attention scores to aim for in one block."""


@cache
def _is_faster() -> bool:
    """Return whether `blockwise_attention` beats the fused kernel here. With AMX, that one calls oneDNN itself."""
    features = cpu_features()
    return has_bfloat16_instructions() and bool(features.get("avx512_bf16")) and not features.get("amx_bf16")


def blockwise_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute attention a block of queries at a time, or call the fused kernel where that is faster.

    The precision is that of the fused kernel: float32 scores and softmax, then bfloat16 weights summed in float32.
    """
    if q.shape[1] * k.shape[1] < MIN_SCORES or not (applies(q, k) and _is_faster()):
        return attention(q, k, v)
    out, rows = q.new_empty(q.shape), min(max(_BLOCK // k.shape[1], 128), 512)
    # Query heads that share a KV head are treated as one head with more tokens.
    groups = (x.reshape(len(k), -1, q.shape[2]) for x in (q, out))
    for queries, mixed, keys, values in zip(*groups, k, v, strict=True):
        keys, values = keys.float() * q.shape[2] ** -0.5, values.contiguous()
        for block, part in zip(queries.float().split(rows), mixed.split(rows), strict=True):
            scores = onednn_linear(block, keys)
            torch.mm(torch.softmax(scores, -1, out=scores).bfloat16(), values, out=part)
    return out


def with_faster_attention(forward: Forward) -> Forward:
    """Wrap `forward` so that every branch uses `blockwise_attention` as its attention kernel."""

    def call(tokens: Tensor, branches: Sequence[Branch]) -> Tensor:
        return forward(tokens, [replace(branch, kernel=blockwise_attention) for branch in branches])

    return call
