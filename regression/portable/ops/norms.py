"""Softmax and the normalisation layers. They are defined here so that a torch upgrade cannot change their bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..rules import round_to, rule, upcast
from .arithmetic import divide
from .functions import exp, log, rounded, rsqrt
from .sums import average, axes, count, in_blocks, spread, total


def _softmax(x: Tensor, dim: int, dtype: torch.dtype, logarithm: bool) -> Tensor:
    dims = axes(x, dim)

    def block(x: Tensor) -> Tensor:
        shifted = upcast(x) - x.amax(dims, True).add_(0.0)
        weights = exp(shifted)
        mass = round_to(total(weights, dims), weights.dtype)
        return round_to(shifted.sub_(log(mass)) if logarithm else weights.div_(mass), dtype)

    return in_blocks(block, x, dims).contiguous() if x.numel() else x.to(dtype, copy=True)


@rule("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(x, dim, torch.float32 if half_to_float else x.dtype, logarithm=False)


@rule("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(x, dim, torch.float32 if half_to_float else x.dtype, logarithm=True)


def _inverse_root(x: Tensor, like: Tensor) -> Tensor:
    """Return `1 / sqrt(x)` for float64 `x`, correctly rounded to float64 if `like` is float64, else to float32."""
    return rsqrt(x) if like.dtype is torch.float64 else rounded(lambda m, x: 1 / m.sqrt(x), x, fast=torch.rsqrt)


def _affine_(y: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Scale and shift `y` in place, and return it rounded to `dtype`."""
    if weight is not None:
        y.mul_(weight)
    return round_to(y if bias is None else y.add_(bias), dtype)


def _moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance over `dims`, in float64 and with those dimensions kept."""
    both = in_blocks(lambda part: torch.cat(spread(part, dims), dims[0]), x, dims)
    return both.narrow(dims[0], 0, 1), both.narrow(dims[0], 1, 1)


def _standardise(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalised values, the mean and the reciprocal standard deviation, in the dtype of `upcast(x)`."""
    x, scale = upcast(x), _inverse_root(variance.double() + eps, x)
    mean = mean.to(x.dtype, copy=True)
    return (x - mean).mul_(scale), mean, scale


def _by_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    """View per-channel `values` so that they broadcast over `x`, which is [batch, channels, *space]."""
    return None if values is None else values.view(-1, *[1] * (x.ndim - 2))


@rule("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    dims, wide = list(range(x.ndim - len(shape), x.ndim)), upcast(x)
    mean_square = round_to(in_blocks(lambda part: average(part * part, dims), wide, dims), wide.dtype)
    y = wide * rsqrt(mean_square.add_(torch.finfo(wide.dtype).eps if eps is None else eps))
    return _affine_(y, weight, None, x.dtype)


@rule("native_layer_norm")
def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple:
    if tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise RuntimeError(f"expected input ending in {list(shape)}, but got {list(x.shape)}")
    y, mean, scale = _standardise(x, *_moments(x, list(range(x.ndim - len(shape), x.ndim))), eps)
    return _affine_(y, weight, bias, x.dtype).contiguous(), mean, scale


@rule("native_group_norm")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple:
    grouped = x.reshape(batch, groups, channels // groups * area)
    y, mean, scale = _standardise(grouped, *_moments(grouped, [2]), eps)
    y = _affine_(y.view(x.shape), _by_channel(weight, x), _by_channel(bias, x), x.dtype)
    return y, mean.view(batch, groups), scale.view(batch, groups)


@rule("native_batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple:
    dims = [0, *range(2, x.ndim)]
    if training:
        mean, variance = _moments(x, dims)
        unbiased = divide(variance * count(x, dims), count(x, dims) - 1)
        for running, batch_value in ((running_mean, mean), (running_var, unbiased)):
            if running is not None:
                running.copy_(
                    round_to(running.double() * (1 - momentum) + batch_value.flatten() * momentum, running.dtype)
                )
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = (running.view(-1, *[1] * (x.ndim - 2)) for running in (running_mean, running_var))
    y, mean, scale = _standardise(x, mean, variance, eps)
    return _affine_(y, _by_channel(weight, x), _by_channel(bias, x), x.dtype), mean.flatten(), scale.flatten()
