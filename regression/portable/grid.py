"""Rounding to a power-of-two grid. Sums of such values are exact in float64, and so the same in any order."""

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7FF << 52


def leading_power(x: Tensor) -> Tensor:
    """The largest power of two that is at most |x|, in float64. Zero stays zero."""
    return (x.double().view(torch.int64) & _EXPONENT_BITS).view(torch.float64)


def snap_(x: Tensor, power: Tensor, bits: int) -> Tensor:
    """Round float64 `x` in place to multiples of `power * 2 ** (1 - bits)`.

    Below `2 * power` that leaves integers of at most `bits` bits. The hardware does the rounding when a number is
    added whose last place is one grid step. That number is an exact product, so fusing it changes nothing.
    """
    carrier = 3.0 * 2.0 ** (52 - bits)
    return x.add_(power, alpha=carrier).sub_(power, alpha=carrier)


def signs(x: Tensor) -> Tensor:
    """-1, 0 or 1 for finite values, the others as they are. Their sums show where infinities and NaNs end up."""
    return torch.where(x.isfinite(), x.sign(), x).double()


def with_non_finite(finite_result: Tensor, result_of_signs: Tensor) -> Tensor:
    return torch.where(result_of_signs.isfinite(), finite_result, result_of_signs)
