"""Rounding to a power-of-two grid. Sums of such values are exact in float64, and so the same in any order."""

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7FF << 52


def leading_power(x: Tensor) -> Tensor:
    """Return the largest power of two that is at most |x|, in float64. Zero stays zero."""
    return (x.double().view(torch.int64) & _EXPONENT_BITS).view(torch.float64)


def snap_(x: Tensor, power: Tensor, bits: int) -> Tensor:
    """Round float64 `x` in place to multiples of `power * 2 ** (1 - bits)`.

    A value below `2 * power` becomes an integer of at most `bits` bits times that grid step. The rounding is done by
    adding, then subtracting, a large number whose last place is one grid step. That number, `power * carrier`, is an
    exact product, so a fused multiply-add gives the same result.
    """
    carrier = 3.0 * 2.0 ** (52 - bits)
    return x.add_(power, alpha=carrier).sub_(power, alpha=carrier)


def signs(x: Tensor) -> Tensor:
    """Replace each finite value by its sign (-1, 0 or 1) and keep infinities and NaNs, in float64.

    Repeating a sum or a matrix product on these values shows which of its results are infinite or NaN.
    """
    return torch.where(x.isfinite(), x.sign(), x).double()


def with_non_finite(finite_result: Tensor, result_of_signs: Tensor) -> Tensor:
    """Return `finite_result` with the infinities and NaNs that the same computation gave on `signs` of its inputs."""
    return torch.where(result_of_signs.isfinite(), finite_result, result_of_signs)
