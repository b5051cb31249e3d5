"""Basic arithmetic and casts, as single IEEE operations.

Nothing here uses a fused multiply-add or divides by multiplying with a reciprocal. Where the sign of a zero would
depend on the machine, the result is 0.0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import UnsupportedOp
from ..rules import round_to, rule, upcast

aten = torch.ops.aten
HALVES = (torch.bfloat16, torch.float16)
Operand = Tensor | float


def _single_op(op: Callable[[Any, Any], Tensor], a: Operand, b: Operand) -> Tensor:
    """Apply `op` as one correctly rounded operation.

    A scalar that is combined with a 16-bit tensor keeps float32 precision, as it does on CUDA.
    """
    if isinstance(a, Tensor):  # The common cases need no upcast, and skip the call to `result_type`.
        if a.dtype is torch.float32:
            return op(a, b)
        if isinstance(b, Tensor) and a.dtype is b.dtype and a.ndim and b.ndim:
            return op(a, b)
    dtype = torch.result_type(a, b)
    if dtype not in HALVES:
        return op(a, b)
    return op(a.float() if isinstance(a, Tensor) else a, b.float() if isinstance(b, Tensor) else b).to(dtype)


def _is_complex(value: Operand) -> bool:
    return value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex)


@rule("mul")
def mul(a: Operand, b: Operand) -> Tensor:
    if _is_complex(a) or _is_complex(b):
        dtype = torch.result_type(a, b)
        x, y = torch.as_tensor(a, dtype=dtype), torch.as_tensor(b, dtype=dtype)
        return torch.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)
    return _single_op(torch.mul, a, b)


@rule("add")
def add(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    if alpha == 1:
        return _single_op(torch.add, a, b)
    return _single_op(torch.add, a, mul(b, alpha) if isinstance(b, Tensor) else b * alpha)


@rule("sub")
def sub(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    return _single_op(torch.sub, a, b) if alpha == 1 else add(a, b, -alpha)


@rule("rsub")
def rsub(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    return sub(b, a, alpha)


def divide(a: Tensor, b: Operand) -> Tensor:
    """Return `a / b` by true division.

    CUDA would multiply by the reciprocal of a CPU scalar, so such a divisor is moved to the device first.
    """
    if isinstance(a, Tensor) and not a.is_cpu and (not isinstance(b, Tensor) or b.is_cpu):
        dtype = torch.result_type(a, b)
        b = torch.as_tensor(b, dtype=dtype if dtype.is_floating_point else torch.get_default_dtype(), device=a.device)
    return torch.div(a, b)


@rule("div")
def div(a: Tensor, b: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if _is_complex(a) or _is_complex(b):
        raise UnsupportedOp("complex division")
    if rounding_mode is None:
        return _single_op(divide, a, b)
    dtype = torch.result_type(a, b)
    if not dtype.is_floating_point:
        return torch.div(a, b, rounding_mode=rounding_mode)
    x, y = (torch.as_tensor(value, dtype=dtype).double() for value in (a, b))
    quotient = divide(x, y)
    return round_to(quotient.floor() if rounding_mode == "floor" else quotient.trunc(), dtype)


@rule("floor_divide", floats_only=True)
def floor_divide(a: Tensor, b: Operand) -> Tensor:
    return div(a, b, rounding_mode="floor")


@rule("fmod", floats_only=True)
def fmod(a: Tensor, b: Operand) -> Tensor:
    return _single_op(torch.fmod, a, b).add_(0.0)  # A remainder is always exact. Adding 0.0 turns -0.0 into 0.0.


@rule("remainder", floats_only=True)
def remainder(a: Tensor, b: Operand) -> Tensor:
    return _single_op(torch.remainder, a, b).add_(0.0)


@rule("reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return div(torch.ones_like(x), x)


@rule("abs", composite=True, floats_only=True)
def absolute(x: Tensor) -> Tensor:
    return torch.hypot(x.real, x.imag) if x.is_complex() else x.copysign(1.0)


@rule("sgn", floats_only=True)
def sgn(x: Tensor) -> Tensor:
    if x.is_complex():
        raise UnsupportedOp("the sign of a complex number")
    return x.sign()


@rule("round", floats_only=True)
def round_(x: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals == 0:
        return x.round()
    scale = 10 ** abs(decimals)
    if decimals > 0:
        return round_to(divide((upcast(x) * scale).round(), scale), x.dtype)
    return round_to(divide(upcast(x), scale).round() * scale, x.dtype)


@rule("addcmul", floats_only=True)
def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    return round_to(upcast(x) + upcast(a) * value * upcast(b), torch.promote_types(x.dtype, torch.result_type(a, b)))


@rule("addcdiv")
def addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    result = upcast(x) + divide(upcast(a) * value, upcast(b))
    return round_to(result, torch.promote_types(x.dtype, torch.result_type(a, b)))


@rule("lerp")
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    a, b = upcast(start), upcast(end)
    w = torch.as_tensor(weight, dtype=a.dtype, device=a.device)
    return round_to(torch.where(w.abs() < 0.5, a + w * (b - a), b - (b - a) * (1 - w)), start.dtype)


def _register_selection(name: str) -> None:
    """Register the rule for an op that selects among its input values, such as `max` or `clamp`.

    Whether the stock kernel picks 0.0 or -0.0 depends on the instruction set and on the element's position. The rule
    adds 0.0, which turns both into 0.0.
    """
    stock = getattr(aten, name)

    @rule(name, floats_only=True)
    def select(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for part in result if isinstance(result, tuple) else (result,):
            if part.is_floating_point():
                part.add_(0.0)
        return result


_SELECTIONS = """
    _unique2 amax amin aminmax clamp clamp_max clamp_min fmax fmin hardtanh max maximum min minimum relu
    unique_consecutive
"""
for _name in _SELECTIONS.split():
    _register_selection(_name)


@rule("allclose", composite=True)
def allclose(*args: Any) -> bool:
    return bool(torch.isclose(*args).all())


_INTERMEDIATE_INT = {
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.uint16), torch.int32),
    **dict.fromkeys((torch.uint8, torch.uint32, torch.int64), torch.int64),
}
"""Maps each integer dtype to the one that x86 first converts a float to. Narrowing from there wraps around."""


def _truncated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Truncate floats to the intermediate integer type for `dtype`.

    Processors disagree on NaN and on floats out of range. As on x86, these become that type's lowest integer.
    """
    x, lowest = upcast(x), float(torch.iinfo(_INTERMEDIATE_INT[dtype]).min)
    return torch.where(x.abs() < -lowest, x, lowest).to(_INTERMEDIATE_INT[dtype])


@rule("_to_copy")
def to_copy(x: Tensor, **options: Any) -> Tensor:
    if x.dtype is torch.float64 and options.get("dtype") in HALVES:
        x = x.float()
    elif (dtype := options.get("dtype")) in _INTERMEDIATE_INT and x.is_floating_point():
        x = _truncated(x, dtype)
    return aten._to_copy.default(x, **options)


@rule("copy_")
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if target.dtype in HALVES and isinstance(source, Tensor) and source.dtype is torch.float64:
        source = source.float()
    elif target.dtype in _INTERMEDIATE_INT and isinstance(source, Tensor) and source.is_floating_point():
        source = _truncated(source, target.dtype)
    return target.copy_(source, non_blocking)


@rule("arange")
def arange(*bounds: float, **options: Any) -> Tensor:
    stock = torch.arange(*bounds, **options)
    if not stock.is_floating_point():
        return stock
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    return round_to(torch.arange(len(stock), device=stock.device).double() * step + start, stock.dtype)


@rule("linspace")
def linspace(start: Operand, end: Operand, steps: int, **options: Any) -> Tensor:
    like = torch.empty(0, **options)
    values = torch.arange(steps, device=like.device).double() * ((float(end) - float(start)) / max(steps - 1, 1))
    values += float(start)
    if steps > 1:
        values[-1] = float(end)
    return round_to(values, like.dtype) if like.is_floating_point() else values.to(like.dtype)
