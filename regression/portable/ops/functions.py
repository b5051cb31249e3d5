"""exp, log, sin, erf and the rest, correctly rounded: the result is defined by mathematics, not by a library.

The device's float64 function gives an estimate that is accurate to a few units in the last place. Nearly always, every
value that close rounds to the same float32, which must then be the correct result. mpmath recomputes the remaining
elements at high precision (Ziv's strategy).
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import UnsupportedOp
from ..rules import BLOCK, round_to, rule, upcast
from .arithmetic import mul

TRUST = 2.0**-46
"""The relative error allowed to a device's float64 functions: 64 units in the last place or more."""

Formula = Callable[..., Any]
"""A function `(m, *args)` that calls its math through `m`, so that it runs with both `torch` and an mpmath context."""


@cache
def mpmath_context() -> Any:
    """Return a shared mpmath context with 200 bits of precision."""
    import mpmath

    context = mpmath.MPContext()
    context.prec = 200
    return context


def _settle(formula: Formula, inputs: list[Tensor], choose: Callable[..., float], *extras: Tensor) -> Tensor:
    """Evaluate `formula` with mpmath, and return `choose(value, *extras)` for each element, in float64.

    Repeated arguments are evaluated only once.
    """
    mp = mpmath_context()
    true_value = cache(lambda *args: formula(mp, *map(mp.mpf, args)))
    rows = zip(*(column.tolist() for column in (*inputs, *extras)), strict=True)
    chosen = [choose(true_value(*row[: len(inputs)]), *row[len(inputs) :]) for row in rows]
    return torch.tensor(chosen, dtype=torch.float64, device=inputs[0].device)


def _nearer(value: Any, a: float, b: float) -> float:
    """Return whichever of the neighbouring float32 values `a` and `b` is nearer to `value`.

    On a tie, return their midpoint, which the later cast to float32 rounds to even.
    """
    middle = sum(math.copysign(2.0**128, end) if math.isinf(end) else end for end in (a, b)) / 2
    if value == middle:
        return middle
    return max(a, b) if value > middle else min(a, b)


def rounded(formula: Formula, *inputs: Tensor, fast: Callable[..., Tensor] | None = None) -> Tensor:
    """Return the float32 nearest to `formula` of the float64 `inputs`. `fast`, if given, computes the estimate."""
    estimate = fast(*inputs) if fast else formula(torch, *inputs)
    # Round both ends of the estimate's error interval. Where they agree, the true value rounds the same way.
    result, other = (estimate * (1 - TRUST)).float(), estimate.mul_(1 + TRUST).float()
    if not torch.equal(result, other) and (in_doubt := (result != other) & ~result.isnan()).any():
        where = in_doubt.nonzero(as_tuple=True) if in_doubt.ndim else (in_doubt,)
        arguments = [x.expand(result.shape)[where] for x in inputs]
        result[where] = _settle(formula, arguments, _nearer, result[where], other[where]).float()
    return result


def _rounded_double(formula: Formula, *inputs: Tensor, fast: Callable[..., Tensor] | None = None) -> Tensor:
    """Like `rounded`, but round to float64.

    No hardware type is wider, so mpmath recomputes every element whose estimate is finite and not zero.
    """
    result = fast(*inputs) if fast else formula(torch, *inputs)
    ordinary = result.isfinite() & (result != 0)
    result[ordinary] = _settle(formula, [x.expand(result.shape)[ordinary] for x in inputs], float)
    return result


def apply(
    formula: Formula,
    *inputs: Tensor,
    fast: Callable[..., Tensor] | None = None,
    prepare: Callable[..., tuple[Tensor, ...]] = lambda *inputs: inputs,
) -> Tensor:
    """Apply `formula` elementwise, correctly rounded, and return the inputs' floating-point dtype.

    `prepare` maps the inputs, in float64, to the arguments of `formula`. `fast` is as in `rounded`.
    """
    x = inputs[0]
    dtype = x.dtype if len(inputs) == 1 else torch.result_type(*inputs)
    if dtype.is_complex:
        raise UnsupportedOp("a function of complex numbers")
    if not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    evaluate = _rounded_double if dtype is torch.float64 else rounded
    if len(inputs) > 1 or x.numel() <= BLOCK:
        return round_to(evaluate(formula, *prepare(*(x.double() for x in inputs)), fast=fast), dtype)
    result = torch.empty_like(x, dtype=dtype)
    if x.stride() != result.stride():
        x = torch.empty_like(x).copy_(x)
    sources, targets = (t.as_strided((x.numel(),), (1,)).split(BLOCK) for t in (x, result))
    for source, target in zip(sources, targets, strict=True):
        target.copy_(evaluate(formula, *prepare(source.double()), fast=fast))
    return result


def _erfinv(y: Tensor) -> Tensor:
    """Estimate erfinv. Some stock kernels lose digits as |y| nears 1, and one Newton step on erfc restores them."""
    size = y.abs()
    x = size.erfinv()
    polished = x + (x.erfc() - (1 - size)) * (x * x).exp() * (math.sqrt(math.pi) / 2)
    return torch.where((size > 0.5) & (size < 1), polished, x).copysign(y)


def _named(name: str) -> Formula:
    """Return the formula for a function that has the same name in torch and mpmath."""
    return lambda m, *args: getattr(m, name)(*args)


def _register_formula(name: str, formula: Formula, fast: Callable[..., Tensor] | None = None) -> Callable[..., Tensor]:
    """Register `formula` as the rule for the elementwise op `name`, and return the rule's function."""
    return rule(name)(lambda *inputs: apply(formula, *inputs, fast=fast))


def _gated(m: Any, x: Any, gate: Any) -> Any:
    """Return `x * sigmoid(gate)`, the formula behind sigmoid, SiLU and the tanh form of GELU."""
    return x / (1 + m.exp(-gate))


for _name in "acos acosh asin asinh atan atan2 atanh cosh erf erfc expm1 hypot log10 log1p sinh tan tanh".split():
    _register_formula(_name, _named(_name))
exp, log, sin, cos, sqrt = (_register_formula(name, _named(name)) for name in ("exp", "log", "sin", "cos", "sqrt"))
rsqrt = _register_formula("rsqrt", lambda m, x: 1 / m.sqrt(x), torch.rsqrt)
sigmoid = _register_formula("sigmoid", lambda m, x: _gated(m, 1, x), torch.sigmoid)
_register_formula("silu", lambda m, x: _gated(m, x, x), F.silu)
_register_formula("exp2", lambda m, x: 2**x, torch.exp2)
_register_formula("log2", lambda m, x: m.log(x, 2), torch.log2)
_register_formula("erfinv", _named("erfinv"), _erfinv)


@rule("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return apply(lambda m, x, z: x * m.erfc(z) / 2, x, prepare=lambda x: (x, x * -math.sqrt(0.5)))
    slope = 2 * math.sqrt(2 / math.pi)
    return apply(
        _gated,
        x,
        fast=lambda x, gate: gate.sigmoid().mul_(x),
        prepare=lambda x: (x, (x * x).mul_(0.044715).add_(1).mul_(x).mul_(slope)),
    )


@rule("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = apply(lambda m, z: m.log1p(m.exp(z)) / beta, x, prepare=lambda x: (x * beta,))
    return torch.where(upcast(x) * beta > threshold, x, smooth)


@rule("log_sigmoid_backward")
def log_sigmoid_backward(gradient: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    """Replace torch's decomposition, which rounds 16-bit types differently from one version to the next."""
    return round_to(upcast(gradient) * sigmoid(-upcast(x)), x.dtype)


@rule("pow", floats_only=True)
def power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    if isinstance(exponent, Tensor):
        dtype = torch.result_type(base, exponent)
        base = torch.as_tensor(base, dtype=torch.float64, device=None if isinstance(base, Tensor) else exponent.device)
        evaluate = _rounded_double if dtype is torch.float64 else rounded
        return round_to(evaluate(lambda m, x, y: x**y, base, exponent.double()), dtype)
    assert isinstance(base, Tensor)
    if exponent == 2 and base.is_floating_point():
        return mul(base, base)
    return apply(lambda m, x: x**exponent, base)


@rule("polar")
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(length * cos(angle), length * sin(angle))
