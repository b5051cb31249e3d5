"""The table that says how each ATen op runs, keyed by name so that one rule serves all of an op's overloads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import Function

BLOCK = 1 << 17
"""How many elements a chain of elementwise ops handles at a time, to stay in cache. It never affects the result."""


@dataclass(frozen=True)
class OpRule:
    """The portable form of an ATen op, and how the dispatch mode should call it."""

    function: Callable[..., Any]
    composite: bool
    """If true, `function` runs under the mode and may call any covered op. If false, its ops run on stock kernels,
    so it must use them only in ways that give the same bits everywhere."""
    floats_only: bool
    """If true, a call that involves no floating-point value goes to the stock kernel."""


RULES: dict[str, OpRule] = {}


def rule(*names: str, composite: bool = False, floats_only: bool = False) -> Callable[[Function], Function]:
    """Register the decorated function as the rule for these ATen ops, and so for their in-place and `out=` forms."""

    def decorate(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, OpRule(function, composite, floats_only)))
        return function

    return decorate


def upcast(x: Tensor) -> Tensor:
    """Return `x` in the dtype used for computing: float32 and float64 are kept, and all others become float32."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def round_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round `x` to `dtype`. 16-bit types go through float32, as only some machines can round to them in one step."""
    if x.dtype == dtype:
        return x
    if dtype == torch.float32:
        return x.float()
    if dtype == torch.float64:
        return x.to(dtype)
    return x.float().to(dtype)


# Ops that move, select or compare values, or round them in the one way that IEEE 754 allows.
_VIEWS = """
    _reshape_alias _unsafe_view alias as_strided detach diagonal expand lift_fresh permute select slice split
    split_with_sizes squeeze t transpose unbind unfold unsafe_split unsafe_split_with_sizes unsqueeze view
    view_as_complex view_as_real _conj _neg_view
    chunk contiguous expand_as flatten item movedim narrow reshape unflatten view_as
"""
_COPIES = """
    _unsafe_index cat channel_shuffle clone complex constant_pad_nd diag_embed diagonal_backward diagonal_scatter
    embedding flip gather im2col index index_select lift_fresh_copy masked_fill masked_scatter masked_select
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave
    replication_pad1d replication_pad2d replication_pad3d roll select_backward select_scatter slice_backward
    slice_scatter as_strided_scatter stack take tril triu where index_fill
"""
_STORAGE = """
    _efficientzerotensor _local_scalar_dense _pin_memory empty empty_like empty_permuted empty_strided eye fill full
    full_like is_pinned is_same_size is_set_to new_empty new_empty_strided new_full new_ones new_zeros ones ones_like
    _cudnn_rnn_flatten_weight
    record_stream resize resize_as scalar_tensor set zero zeros zeros_like
    dim is_contiguous numel size storage_offset stride sym_numel sym_size sym_storage_offset sym_stride
"""
_COMPARISONS = """
    _assert_async _assert_tensor_metadata _is_all_true _is_any_true all any argmax argmin bucketize count_nonzero eq
    equal ge gt isin isinf isnan isneginf isposinf le logical_and logical_not logical_or logical_xor lt ne nonzero
    searchsorted signbit adaptive_max_pool2d adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices
    threshold threshold_backward hardshrink_backward softshrink_backward masked_scatter_backward cummax cummin
"""
_ROUNDINGS = "ceil copysign floor frexp nan_to_num neg nextafter sign trunc"
EXACT = frozenset(" ".join((_VIEWS, _COPIES, _STORAGE, _COMPARISONS, _ROUNDINGS)).split())
"""The ops that need no rule, because their stock kernels give the same bits on every machine."""
