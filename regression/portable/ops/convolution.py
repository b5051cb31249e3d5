"""Convolution as one exact matrix product over channels for each kernel position (tap), added in a fixed order.

Every pixel is quantized with its own scale, so an output depends only on its receptive field. No unfolded (im2col) copy
of the input is made. 1D and 2D convolutions run as 3D ones.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional as F

from ..rules import BLOCK, round_to, rule
from ..scratch import cached_quantization
from .products import QuantizedRows, finish, product, quantize_rows, require_real32
from .sums import sum_

Triple = tuple[int, ...]
MIN_PIXELS = 1024
"""The target number of output pixels in a block; with few channels, more fit in cache. It never affects the result."""


def _triple(values: Sequence[int], rank: int, fill: int) -> Triple:
    """Extend a setting for `rank` spatial dimensions, such as a stride, to three by putting `fill` in front."""
    return (fill,) * (3 - rank) + tuple(values) * (rank if len(values) == 1 else 1)


def _as_3d(x: Tensor) -> Tensor:
    """Reshape `x` to three spatial dimensions by inserting dimensions of size 1 before its own."""
    return x.reshape(*x.shape[:2], *_triple(x.shape[2:], x.ndim - 2, 1))


def _blocks(shape: Sequence[int], pixels: int) -> Iterator[tuple[slice, ...]]:
    """Tile [batch, depth, height, width] with boxes that are one frame deep and hold about `pixels` elements."""
    height, width = shape[2:]
    across = min(width, pixels)
    down = min(height, max(1, pixels // across))
    steps = (max(1, pixels // (across * down)), 1, down, across)
    spans = ([slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in zip(shape, steps, strict=True))
    return itertools.product(*spans)


def _taps(kernel: Sequence[int]) -> Iterator[Triple]:
    """Iterate over every position in a kernel of this shape, in row-major order."""
    return itertools.product(*map(range, kernel))


def _window(tap: Triple, size: Sequence[int], stride: Triple, dilation: Triple) -> tuple[slice, ...]:
    """Return slices for the input positions that `tap` reads to produce an output of shape `size`."""
    return tuple(
        slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in zip(tap, size, stride, dilation, strict=True)
    )


def _pad(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return F.pad(x, sides) if any(sides) else x


def _pixels(x: Tensor, groups: int) -> Tensor:
    """Rearrange [batch, channels, *space] into [groups, batch, *space, channels per group]."""
    return x.unflatten(1, (groups, -1)).movedim(2, -1).transpose(0, 1).contiguous()


def _forward(
    x: Tensor, weight: Tensor, owner: Tensor, bias: Tensor | None, stride: Triple, dilation: Triple, groups: int
) -> Tensor:
    """Convolve `x`, which is already padded. `owner`, the parameter that `weight` is a view of, keys the cache."""
    kernel = weight.shape[2:]
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    size = [(n - r) // s + 1 for n, r, s in zip(x.shape[2:], reach, stride, strict=True)]
    if min(size) < 1 or x.shape[1] != weight.shape[1] * groups:
        raise RuntimeError(
            f"a padded input {list(x.shape)} does not fit a weight {list(weight.shape)} in {groups} groups"
        )

    def quantize_weight() -> QuantizedRows:  # [*kernel, groups, outputs of a group, inputs of a group]
        return quantize_rows(weight.unflatten(0, (groups, -1)).permute(3, 4, 5, 0, 1, 2).contiguous())

    weights = cached_quantization(owner, ("convolution", groups), quantize_weight) or quantize_weight()
    by_tap = {tap: weights.map(itemgetter(tap)) for tap in _taps(kernel)}
    out = x.new_empty(len(x), len(weight), *size)
    bias = None if bias is None else bias.view(groups, 1, -1)
    for batch, *box in _blocks((len(x), *size), max(MIN_PIXELS, BLOCK // max(x.shape[1], len(weight)))):
        counts = [span.stop - span.start for span in box]
        area = [slice(b.start * s, (b.stop - 1) * s + r) for b, s, r in zip(box, stride, reach, strict=True)]
        target = out[batch, :, *box]
        summed = out.new_zeros(groups, target[:, 0].numel(), len(weight) // groups, dtype=torch.float64)
        for depth in range(kernel[0]):
            frame = x[batch, :, area[0].start + depth * dilation[0], area[1], area[2]]
            if kernel[0] > 1 and weights.finite and frame.amax().item() == 0 == frame.amin().item():
                continue  # An all-zero frame, such as causal padding, adds nothing.
            pixels = quantize_rows(_pixels(frame, groups))
            for tap in _taps(kernel[1:]):
                window = _window(tap, counts[1:], stride[1:], dilation[1:])
                summed += product(pixels.map(lambda p: p[:, :, *window].flatten(1, 3)), by_tap[depth, *tap])  # noqa: B023
        done = finish(summed, x.dtype, bias).view(groups, len(target), *counts, -1)
        target.unflatten(1, (groups, -1)).copy_(done.transpose(0, 1).movedim(-1, 2))
    return out


def _transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, dilation: Triple, groups: int, crop: list[slice]
) -> Tensor:
    """Compute a transposed convolution, which spreads each input pixel over the outputs that the kernel reaches.

    `crop` selects the result from the full output, which has no padding removed.
    """
    outputs = weight.shape[1]
    weights = quantize_rows(weight.unflatten(0, (groups, -1)).permute(3, 4, 5, 0, 2, 1).contiguous())
    out = x.new_empty(len(x), groups * outputs, *(span.stop - span.start for span in crop))
    for batch, *box in _blocks((len(x), *out.shape[2:]), max(MIN_PIXELS * math.prod(stride), BLOCK // out.shape[1])):
        target = out[batch, :, *box]
        summed = x.new_zeros(groups, len(target), *target.shape[2:], outputs, dtype=torch.float64)
        for tap in _taps(weight.shape[2:]):
            reads, writes = [], []
            for t, span, kept, s, d, n in zip(tap, box, crop, stride, dilation, x.shape[2:], strict=True):
                shift = t * d - kept.start - span.start  # Input i lands on i * s + shift of this block.
                first, stop = max(0, -(shift // s)), min(n, -((shift - span.stop + span.start) // s))
                reads.append(slice(first, max(first, stop)))
                writes.append(slice(first * s + shift, (stop - 1) * s + shift + 1, s))
            if (source := x[batch, :, *reads]).numel():
                pixels = _pixels(source, groups)
                spread = product(quantize_rows(pixels.flatten(1, 4)), weights.map(itemgetter(tap)))
                summed[:, :, *writes] += spread.view(*pixels.shape[:-1], outputs)
        done = finish(summed, x.dtype, None if bias is None else bias.view(groups, 1, 1, 1, 1, -1))
        target.unflatten(1, (groups, -1)).copy_(done.transpose(0, 1).movedim(-1, 2))
    return out


@rule("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    require_real32(x, weight)
    if not x.numel():
        return torch.convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    rank = weight.ndim - 2
    strides, dilations, paddings = _triple(stride, rank, 1), _triple(dilation, rank, 1), _triple(padding, rank, 0)
    volume, kernel = _as_3d(x), _as_3d(weight)
    if transposed:
        output_paddings = _triple(output_padding, rank, 0)
        sizes = zip(volume.shape[2:], kernel.shape[2:], strides, dilations, paddings, output_paddings, strict=True)
        crop = [slice(p, (n - 1) * s + (k - 1) * d + 1 - p + extra) for n, k, s, d, p, extra in sizes]
        out = _transposed(volume, kernel, bias, strides, dilations, groups, crop)
    else:
        out = _forward(_pad(volume, paddings, paddings), kernel, weight, bias, strides, dilations, groups)
    out = out.view(*out.shape[:2], *out.shape[-rank:])
    if rank == 2 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
        return out.contiguous(memory_format=torch.channels_last)
    return out


def _weight_gradient(
    x: Tensor, gradient: Tensor, like: Tensor, stride: Triple, padding: Triple, dilation: Triple, groups: int
) -> Tensor:
    """Return the gradient of the weight `like`: for each tap, one exact product over all output pixels of the batch."""

    def by_channel(t: Tensor) -> QuantizedRows:
        return quantize_rows(t.transpose(0, 1).reshape(groups, t.shape[1] // groups, -1))

    x, gradient, kernel = _pad(_as_3d(x), padding, padding), _as_3d(gradient), _as_3d(like).shape[2:]
    outputs = by_channel(gradient)
    windows = (_window(tap, gradient.shape[2:], stride, dilation) for tap in _taps(kernel))
    taps = [finish(product(outputs, by_channel(x[:, :, *window])), torch.float32) for window in windows]
    return round_to(torch.stack(taps, -1).view(like.shape), like.dtype)


@rule("convolution_backward")
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    rank = weight.ndim - 2
    strides, paddings, dilations = _triple(stride, rank, 1), _triple(padding, rank, 0), _triple(dilation, rank, 1)
    grad_input = grad_weight = grad_bias = None
    if wanted[0]:
        # A stride can leave the last inputs unread. The largest output padding covers them; any surplus is cropped.
        surplus = [s - 1 for s in strides[-rank:]]
        grad_input = convolution(gradient, weight, None, stride, padding, dilation, not transposed, surplus, groups)
        grad_input = grad_input[tuple(map(slice, x.shape))].contiguous()
    if wanted[1]:
        source, result = (gradient, x) if transposed else (x, gradient)
        grad_weight = _weight_gradient(source, result, weight, strides, paddings, dilations, groups)
    if wanted[2]:
        grad_bias = sum_(gradient, [0, *range(2, gradient.ndim)])
    return grad_input, grad_weight, grad_bias
