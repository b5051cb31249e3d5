"""Makes every device reach the same ATen ops.

Some ops pick a fused kernel by device before any dispatch mode can see them. While a `portable()` block is open, the
dispatcher sends those ops to the functions here. That registration is process-wide, so the last block to close removes
it.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._internal import torch_compat
from . import compiled
from .ops import recurrent
from .ops.attention import causal_mask, query_blocks
from .rules import upcast

aten = torch.ops.aten


def _plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal_rows: slice | None, scale: float | None
) -> Tensor:
    """Compute attention from differentiable ops, with the whole score matrix in memory.

    `causal_rows` gives the positions of the queries in their sequence, or is None if the attention is not causal.
    """
    if q.ndim > 2 and 1 < k.shape[-3] < q.shape[-3]:  # Grouped-query attention.
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = upcast(q) @ upcast(k).mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if causal_rows is not None:
        scores = scores.masked_fill(~causal_mask(causal_rows, k.shape[-2], q.device), -torch.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    fully_masked = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(fully_masked, 0.0).softmax(-1).masked_fill(fully_masked, 0.0)
    return (F.dropout(weights, dropout) @ upcast(v)).to(q.dtype)


def _block_input(x: Tensor | None, index: Any, needs_grad: bool) -> Tensor | None:
    """Return `x[index]` detached from the graph. If it needs a gradient, it is upcast and made a new leaf."""
    if x is None:
        return None
    if needs_grad:
        return upcast(x[index]).detach().requires_grad_()
    return x[index].detach()


class _Attention(torch.autograd.Function):
    """Differentiable attention whose forward pass gives the same bits as attention without gradients.

    The backward pass recomputes the scores for one block of queries at a time.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, options: dict) -> Tensor:
        ctx.save_for_backward(q, k, v, mask)
        ctx.causal, ctx.scale = causal, options.get("scale")
        return _call_undecomposed(aten.scaled_dot_product_attention.default, q, k, v, mask, 0.0, causal, **options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:4]
        sums = [torch.zeros_like(upcast(x)) if need else None for x, need in zip(saved, wanted, strict=True)]
        queries = saved[0].shape[-2]
        for rows in query_blocks(queries, math.prod(gradient.shape[:-2]) * saved[1].shape[-2]):
            # `cuts` holds an index for each of q, k, v and the mask. Keys and values are used whole. The query is
            # sliced to this block's rows, and so is the mask if it has a row for each query.
            cuts: list[Any] = [(..., rows, slice(None)), ..., ..., ...]
            if saved[3] is not None and saved[3].shape[-2:-1] == (queries,):
                cuts[3] = cuts[0]
            parts = [_block_input(x, cut, need) for x, cut, need in zip(saved, cuts, wanted, strict=True)]
            with torch.enable_grad():
                out = _plain_attention(*parts, 0.0, rows if ctx.causal else None, ctx.scale)  # type: ignore[arg-type,call-arg]
            out.backward(gradient[cuts[0]].to(out.dtype))
            for total, part, cut in zip(sums, parts, cuts, strict=True):
                if total is not None and part is not None and part.grad is not None:
                    total[cut] += part.grad
        return *sums, None, None


def _call_undecomposed(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Call `op` below autograd, so that the dispatch mode sees the op itself and not its decomposition."""
    with torch_compat.below_autograd():
        return op(*args, **kwargs)


def _needs_grad(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """Run `scaled_dot_product_attention` in the form that the call needs: with dropout, with gradients, or neither."""
    if dropout:
        return _plain_attention(q, k, v, mask, dropout, slice(0, q.shape[-2]) if causal else None, options.get("scale"))
    if _needs_grad(q, k, v, mask):
        return _Attention.apply(q, k, v, mask, causal, options)
    return _call_undecomposed(aten.scaled_dot_product_attention.default, q, k, v, mask, 0.0, causal, **options)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _needs_grad(x, weight, bias):
        return _call_undecomposed(aten.linear.default, x, weight, bias)
    if bias is None or weight.ndim == 1:
        return x @ weight.t() if bias is None else x @ weight + bias
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return torch.addmm(bias, rows, weight.t()).view(*x.shape[:-1], len(weight))


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if not _needs_grad(x, weight):
        return _call_undecomposed(aten.rms_norm.default, x, shape, weight, eps)
    wide = upcast(x)
    mean_square = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    y = wide * (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (y if weight is None else y * weight).to(x.dtype)


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    wide = upcast(direction)
    return (wide * (length / torch.norm_except_dim(wide, 2, dim))).to(direction.dtype)


def _cumprod_backward(gradient: Tensor, x: Tensor, dim: int, output: Tensor) -> Tensor:
    """Return the gradient of `cumprod`, for which torch's own formula changes between versions.

    This formula has no division, so zeros in `x` need no special case.
    """
    if not x.ndim or x.shape[dim] < 2:
        return gradient
    factors, later = upcast(x).unbind(dim), list(upcast(gradient).unbind(dim))
    for i in reversed(range(len(later) - 1)):
        later[i] = later[i] + factors[i + 1] * later[i + 1]
    earlier = upcast(output).roll(1, dim).index_fill(dim, x.new_zeros(1, dtype=torch.int64), 1)
    return (earlier * torch.stack(later, dim)).to(x.dtype)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if train and p and x.numel() else x


def _batch_norm(x: Tensor, *args: Any) -> Tensor:
    return torch.native_batch_norm(x, *args[:-1])[0]  # Drop the last argument, `cudnn_enabled`.


REPLACED: dict[str, Callable[..., Any]] = {
    **recurrent.LAYERS,
    "batch_norm": _batch_norm,
    "scaled_dot_product_attention": attention,
    "linear": _linear,
    "rms_norm": _rms_norm,
    "_weight_norm": _weight_norm,
    "cumprod_backward": _cumprod_backward,
    "dropout": _dropout,
}
"""The ATen ops that are overridden while a block is open, each with the function that runs in its place."""


def _kernel(name: str, is_active: Callable[[], bool]) -> Callable[..., Tensor]:
    """Return a kernel that runs `REPLACED[name]` on threads inside a block, and the stock op on all others."""
    replacement, op = REPLACED[name], attrgetter(name if "." in name else f"{name}.default")(aten)
    stock = torch_compat.composite_kernel(op)
    return lambda *args, **kwargs: replacement(*args, **kwargs) if is_active() else stock(*args, **kwargs)


def _install_overrides(stack: ExitStack, is_active: Callable[[], bool]) -> None:
    """Until `stack` closes, override the `REPLACED` ops and disable the MHA fast path and compiled code."""
    library = stack.enter_context(torch_compat.aten_overrides())
    for name in REPLACED:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(name, _kernel(name, is_active), key)
    stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    compiled.bypass(stack, is_active)


_lock = threading.Lock()
_overrides = ExitStack()
_open_blocks = 0


@contextmanager
def uniform_dispatch(is_active: Callable[[], bool]) -> Iterator[None]:
    """Keep the process-wide overrides installed for as long as any thread is inside this context."""
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _install_overrides(_overrides, is_active)
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _overrides.close()
