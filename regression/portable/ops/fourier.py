"""The real Fourier transform of short frames, as spectrograms use it, and its window functions.

The transform is a matrix product with tables of cosines and sines.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import UnsupportedOp
from ..rules import round_to, rule
from .arithmetic import divide
from .functions import rounded
from .products import linear

MAX_LENGTH = 4096


def _trig_table(length: int, period: int, name: str, device: torch.device) -> Tensor:
    """Return the "cos" or "sin" of `2 * pi * i / period` for each i below `length`, correctly rounded to float32."""
    angles = divide(torch.arange(length, device=device).double() * (2 * math.pi), period)
    return rounded(lambda m, angle: getattr(m, name)(angle), angles)


@rule("_fft_r2c")
def real_transform(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    length = x.shape[dims[0]]
    if len(dims) > 1 or length > MAX_LENGTH:
        raise UnsupportedOp(f"Fourier transforms over several dimensions or more than {MAX_LENGTH} samples")
    steps = torch.arange(length, device=x.device)
    phase = steps[: length // 2 + 1 if onesided else length, None] * steps % length
    frames = x.movedim(dims[0], -1)
    real, imaginary = (linear(frames, _trig_table(length, length, name, x.device)[phase]) for name in ("cos", "sin"))
    scale = (1, 1 / math.sqrt(length), 1 / length)[normalization]
    return torch.complex(real * scale, imaginary * -scale).movedim(-1, dims[0])


@rule("hamming_window")
def hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    ones = torch.ones(length, **options)
    if length < 2:
        return ones
    return round_to(
        alpha - beta * _trig_table(length, length - (not periodic), "cos", ones.device).double(), ones.dtype
    )


@rule("hann_window")
def hann_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    return hamming_window(length, periodic, 0.5, 0.5, **options)
