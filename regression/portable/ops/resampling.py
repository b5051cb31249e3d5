"""Interpolation and average pooling.

Along each axis, an output is a weighted sum of a few inputs (its taps), which are added in a fixed order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import UnsupportedOp
from ..rules import round_to, rule
from .indexing import index_add
from .sums import in_blocks, total

aten = torch.ops.aten


class Taps(NamedTuple):
    """The input positions that each output reads along one axis, and their weights. Both are [outputs, taps] on CPU."""

    index: Tensor  # type: ignore[assignment]
    weight: Tensor


def _range(count: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.arange(count, device="cpu").to(dtype)


def _spans(start: Tensor, stop: Tensor, weigh: Callable[[Tensor], Tensor]) -> Taps:
    """Return taps for the windows [start, stop), weighted by `weigh(index)`. Short windows are padded with weight 0."""
    index = start.long()[:, None] + _range(int((stop - start).max()), torch.int64)
    return Taps(index.minimum(stop.long()[:, None] - 1), torch.where(index < stop[:, None], weigh(index), 0.0))


def _step(size: int, target: int, scale: float | None, corners: bool = False) -> float:
    """Return the distance, in input positions, between neighbouring outputs. `corners` is `align_corners`."""
    if corners:
        return (size - 1) / (target - 1) if target > 1 else 0.0
    return 1 / scale if scale else size / target


def _nearest(size: int, target: int, scale: float | None, *, offset: float) -> Taps:
    position = (_range(target, torch.float32) + offset) * _step(size, target, scale)  # float32, as in torch.
    return Taps(position.long().clamp_max(size - 1)[:, None], _range(1).add(1).expand(target, 1))


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp_min(0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Evaluate Keys' cubic convolution kernel with parameter `a`."""
    d = distance.abs()
    is_near = d < 1
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = torch.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
    return torch.where(is_near, near, far)


def _interpolating(size: int, target: int, scale: float | None, corners: bool, *, cubic: bool) -> Taps:
    """Return the taps of linear or cubic interpolation from `size` to `target` positions, without antialiasing."""
    step = _step(size, target, scale, corners)
    position = _range(target) * step if corners else (_range(target) + 0.5) * step - 0.5
    if not cubic:
        position = position.clamp_min(0)
    index = position.floor()[:, None] + (_range(4) - 1 if cubic else _range(2))
    distance = index - position[:, None]
    return Taps(index.long().clamp(0, size - 1), _cubic(distance, -0.75) if cubic else _triangle(distance))


def _antialiasing(size: int, target: int, scale: float | None, corners: bool, *, cubic: bool) -> Taps:
    """Return the taps of antialiased interpolation, whose kernel is stretched by the downscaling factor."""
    step = _step(size, target, scale, corners)
    stretch, centre = max(step, 1.0), (_range(target) + 0.5) * step
    reach, kernel = (2 * stretch, partial(_cubic, a=-0.5)) if cubic else (stretch, _triangle)
    start, stop = (centre - reach + 0.5).trunc().clamp_min(0), (centre + reach + 0.5).trunc().clamp_max(size)
    index, weight = _spans(start, stop, lambda index: kernel((index - centre[:, None] + 0.5) / stretch))
    return Taps(index, weight / total(weight, [1]))


def _box(start: Tensor, stop: Tensor, divisor: Tensor) -> Taps:
    """Return taps that sum each window [start, stop) and divide it by its `divisor`."""
    return _spans(start, stop, lambda index: (1 / divisor.double())[:, None].expand(index.shape))


def _adaptive(size: int, target: int) -> Taps:
    """Return the taps of adaptive average pooling from `size` to `target` positions."""
    output = _range(target, torch.int64)
    start, stop = output * size // target, ((output + 1) * size + target - 1) // target
    return _box(start, stop, stop - start)


def _resample_bytes(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Resize uint8 images as torch does: with 16-bit fixed-point weights, last axis first, rounding after each axis."""
    for dim, (index, weight) in reversed([*enumerate(axes, x.ndim - len(axes))]):
        weight = weight.clone()
        # At an edge, several taps are clamped to the same pixel. Merge their weights before rounding.
        for tap in range(index.shape[1] - 1, 0, -1):
            moved = weight[:, tap] * (index[:, tap] == index[:, tap - 1])
            weight[:, tap - 1] += moved
            weight[:, tap] -= moved
        # Use as many fraction bits, up to 22, as leave the largest weight within int16.
        bits = next((bits for bits in range(22) if float(weight.max()) * 2 ** (bits + 1) + 0.5 >= 1 << 15), 22)
        fixed = ((weight.abs() * 2**bits + 0.5).floor() * weight.sign()).to(x.device, torch.int32)
        index, fixed = index.to(x.device), fixed.view(*fixed.shape, *[1] * (x.ndim - 1 - dim))
        terms = (x.index_select(dim, i) * w for i, w in zip(index.T, fixed.transpose(0, 1), strict=True))
        x = (sum(terms, torch.tensor(1 << bits - 1, dtype=torch.int32)) >> bits).clamp(0, 255).to(torch.uint8)
    return x


def _resample(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Apply one set of taps to each of the last `len(axes)` dimensions of `x`, in float64."""
    if not x.is_floating_point():
        raise UnsupportedOp(f"resampling {x.dtype} values; convert them to float32 first")
    dims = list(range(x.ndim - len(axes), x.ndim))

    def block(part: Tensor) -> Tensor:
        part = part.double()
        for dim, (index, weight) in zip(dims, axes, strict=True):
            index, weight = index.to(x.device), weight.to(x.device).view(*weight.shape, *[1] * (x.ndim - 1 - dim))
            terms = (part.index_select(dim, i).mul_(w) for i, w in zip(index.T, weight.transpose(0, 1), strict=True))
            summed = next(terms)
            for tap, term in enumerate(terms, 1):
                summed += term.masked_fill_(weight[:, tap] == 0, 0.0)  # A tap of weight 0 may read an infinity.
            part = summed
        return round_to(part, x.dtype)

    return in_blocks(block, x, dims)


def _resample_backward(gradient: Tensor, shape: Sequence[int], axes: Sequence[Taps]) -> Tensor:
    part = gradient.double()
    for dim, (index, weight) in enumerate(axes, gradient.ndim - len(axes)):
        weight = weight.to(part.device).view(*weight.shape, *[1] * (part.ndim - 1 - dim))
        shares = (part.unsqueeze(dim + 1) * weight).flatten(dim, dim + 1)
        zeros = part.new_zeros(*part.shape[:dim], shape[dim], *part.shape[dim + 1 :])
        part = index_add(zeros, dim, index.flatten().to(part.device), shares)
    return round_to(part, gradient.dtype)


def _register_upsampling(name: str, taps: Callable[..., Taps], nearest: bool = False) -> None:
    """Register the forward and backward rules of the op `name`. `taps` builds the taps for one axis."""

    def axes(shape: Sequence[int], targets: Sequence[int], settings: Sequence) -> list[Taps]:
        corners, scales = ((), settings) if nearest else (settings[:1], settings[1:])
        scales = [*scales, None, None, None]
        return [taps(n, m, scale, *corners) for n, m, scale in zip(shape[2:], targets, scales, strict=False)]

    @rule(name)
    def forward(x: Tensor, targets: Sequence[int], *settings: object) -> Tensor:
        if not nearest:
            resample = _resample_bytes if x.dtype is torch.uint8 else _resample
            return resample(x, axes(x.shape, targets, settings))
        # At a scale of 1 or 2 the source positions are exact, so the stock kernel cannot round them differently.
        if all(m in (n, 2 * n) for n, m in zip(x.shape[2:], targets, strict=True)) and {*settings} <= {None, 1, 2}:
            return getattr(aten, name).default(x, targets, *settings)
        for dim, (index, _) in enumerate(axes(x.shape, targets, settings), 2):
            x = x.index_select(dim, index[:, 0].to(x.device))
        return x

    @rule(f"{name}_backward")
    def backward(gradient: Tensor, targets: Sequence[int], shape: Sequence[int], *settings: object) -> Tensor:
        return _resample_backward(gradient, shape, axes(shape, targets, settings))


def _register_pooling(rank: int) -> None:
    """Register the forward and backward rules of plain and adaptive average pooling over `rank` dimensions."""

    def axes(
        x: Tensor,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
    ) -> list[Taps]:
        result = []
        for axis, size in enumerate(x.shape[-rank:]):
            k, s, p = (values[axis % len(values)] for values in (kernel, stride or kernel, padding))
            count = (size + 2 * p - k + (s - 1 if ceil_mode else 0)) // s + 1
            # As in torch, drop the last window if it would start beyond the input.
            start = _range(count - ((count - 1) * s >= size + p), torch.int64) * s - p
            stop = (start + k).clamp_max(size + p)
            inside = start.clamp_min(0), stop.clamp_max(size)
            counted = stop - start if count_include_pad else inside[1] - inside[0]
            if divisor:  # `divisor_override` applies once to the whole window, so only the first axis divides by it.
                counted = torch.full_like(start, 1 if axis else divisor)
            result.append(_box(*inside, counted))
        return result

    def adaptive_axes(x: Tensor, targets: Sequence[int]) -> list[Taps]:
        return [_adaptive(size, target) for size, target in zip(x.shape[-rank:], targets, strict=True)]

    rule(f"avg_pool{rank}d")(lambda x, *settings: _resample(x, axes(x, *settings)))
    rule(f"avg_pool{rank}d_backward")(lambda g, x, *settings: _resample_backward(g, x.shape, axes(x, *settings)))
    rule(f"_adaptive_avg_pool{rank}d")(lambda x, targets: _resample(x, adaptive_axes(x, targets)))

    @rule(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_backward(gradient: Tensor, x: Tensor) -> Tensor:
        return _resample_backward(gradient, x.shape, adaptive_axes(x, gradient.shape[-rank:]))


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register_upsampling(f"upsample_nearest{_rank}d", partial(_nearest, offset=0.0), nearest=True)
    _register_upsampling(f"_upsample_nearest_exact{_rank}d", partial(_nearest, offset=0.5), nearest=True)
    _register_upsampling(f"upsample_{_linear}{_rank}d", partial(_interpolating, cubic=False))
_register_upsampling("upsample_bicubic2d", partial(_interpolating, cubic=True))
_register_upsampling("_upsample_bilinear2d_aa", partial(_antialiasing, cubic=False))
_register_upsampling("_upsample_bicubic2d_aa", partial(_antialiasing, cubic=True))
_register_pooling(2)
_register_pooling(3)
