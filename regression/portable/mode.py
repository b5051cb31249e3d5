"""The dispatch mode behind `portable()`. It finds the portable form of each ATen op, or raises `UnsupportedOp`."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .._internal import torch_compat
from .._internal.torch_compat import OpOverload, decomposition_table, fake_mode, schema_of, tree_leaves
from . import UnsupportedOp, dispatch
from .ops import attention, collectives, convolution, fourier, norms, random, resampling, solving  # noqa: F401
from .rules import EXACT, RULES, OpRule
from .scratch import cache_scope

aten = torch.ops.aten
Handler = Callable[..., Any]
_user_rules: dict[Any, Handler | None] = {}  # None marks an op whose stock kernels are declared exact.
_PLAIN_TYPES = ((), (Tensor,))
op_count = 0
"""The number of ops dispatched so far, over all `portable()` blocks."""


class _Mode(torch_compat.DispatchMode):
    def __torch_dispatch__(self, func: OpOverload, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        global op_count
        op_count += 1
        if fake_mode() is not None:
            return func(*args, **kwargs or {})  # DTensor works out shapes on fake tensors, which hold no values.
        if types not in _PLAIN_TYPES and any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # Let the tensor subclass handle the op. The ops that it calls come back here.
        try:
            return _handler(func)(*args, **kwargs) if kwargs else _handler(func)(*args)
        except UnsupportedOp as error:
            if not hasattr(error, "op") and func.namespace != "prims":
                error.op = func  # type: ignore[attr-defined]
                error.args = (_explain(func, str(error)),)
            raise


def is_active() -> bool:
    return torch_compat.is_in_mode(_Mode)


@contextmanager
def activate() -> Iterator[None]:
    """Turn portable arithmetic on for this thread. A nested call changes nothing."""
    if is_active():
        yield
        return
    if sys.float_info.min / 2 == 0:
        raise RuntimeError("portable() needs subnormal numbers; call torch.set_flush_denormal(False) first")
    with dispatch.uniform_dispatch(is_active), cache_scope(), _Mode():
        yield


def override(op: Any, function: Handler | None) -> None:
    """Run `function` in place of `op`. If `function` is None, trust the stock kernels of `op`."""
    _user_rules[op] = function
    _handler.cache_clear()


def _explain(op: OpOverload, detail: str) -> str:
    """Return the message of an `UnsupportedOp`, naming the op and the innermost module on the call stack."""
    modules = []  # The modules on the call stack, innermost first.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            modules.append(owner)
    place = "outside any module"
    if modules:
        paths = (name for root in modules[::-1] for name, module in root.named_modules() if module is modules[0])
        path, kind = next(paths), type(modules[0]).__name__
        place = f"in module {path} ({kind})" if path else f"in module {kind}"
    case = f" for {detail}" if detail else ""
    return (
        f"{op}, called {place}, is not covered by portable arithmetic{case}. "
        "Cover it with regression.portable.register, or compute it outside portable()."
    )


def _under_mode(function: Handler) -> Handler:
    """Wrap `function` so that the ops it calls are portable too. torch suspends a mode while its handler runs."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with _Mode():
            return function(*args, **kwargs)

    return run


def _is_inexact(value: Any) -> bool:
    """Return whether `value` is a floating-point or complex tensor, dtype or Python number."""
    kind = value.dtype if isinstance(value, Tensor) else value
    if isinstance(kind, torch.dtype):
        return kind.is_floating_point or kind.is_complex
    return isinstance(value, float | complex)


def _from_rule(op: OpOverload, rule: OpRule) -> Handler:
    """Return a handler that runs `rule`, except on meta tensors and on calls that `rule.floats_only` exempts."""
    function = _under_mode(rule.function) if rule.composite else rule.function

    def run(*args: Any, **kwargs: Any) -> Any:
        for value in args:
            if isinstance(value, Tensor) and value.is_meta:
                return op(*args, **kwargs)
        if kwargs and (device := kwargs.get("device")) is not None and device.type == "meta":
            return op(*args, **kwargs)
        if rule.floats_only and not (any(map(_is_inexact, args)) or _is_inexact(kwargs.get("dtype"))):
            return op(*args, **kwargs)
        return function(*args, **kwargs)

    return run


def _in_place(functional: Handler) -> Handler:
    """Return a handler for an in-place op: run the functional form, then copy its result into the first argument."""

    def run(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = functional(target, *args, **kwargs)
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
        return RULES["copy_"].function(target, result)

    return run


def _with_out(names: list[str], packet: Any) -> Handler:
    """Return a handler for an `out=` overload: run the op without the arguments in `names`, then copy into them."""

    def run(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        is_factory = not any(isinstance(value, Tensor) for value in tree_leaves(args))
        options = {"dtype": outs[0].dtype, "device": outs[0].device} if is_factory else {}
        results = _under_mode(packet)(*args, **kwargs, **options)
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            RULES["copy_"].function(out if out.shape == result.shape else out.resize_(result.shape), result)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return run


def _integers_or(op: OpOverload, otherwise: Handler | None) -> Handler:
    """Return a handler for an op that has no rule.

    The stock kernel runs where it is safe: an ATen op on integers alone is exact unless it is random, and an op on meta
    tensors computes nothing. Any other call goes to `otherwise`, or raises `UnsupportedOp` if there is none.
    """
    may_be_exact = op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
    writes = schema_of(op).is_mutable

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = tree_leaves((args, kwargs))
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if any(x.is_meta for x in tensors):
            return op(*args, **kwargs)
        if may_be_exact and not any(map(_is_inexact, inputs)):
            result = op(*args, **kwargs)
            if writes or not any(map(_is_inexact, tree_leaves(result))):
                return result
        result = otherwise(*args, **kwargs) if otherwise else NotImplemented
        if result is NotImplemented:
            raise UnsupportedOp
        return result

    return run


@cache
def _handler(op: OpOverload) -> Handler:
    """Return the function that runs in place of `op`. The first case below that applies wins."""
    for key in (op, op.overloadpacket):
        if key in _user_rules:
            return op if (function := _user_rules[key]) is None else _under_mode(function)
    name = op.overloadpacket.__name__
    functional = name.removesuffix("_") if not name.endswith("__") else name
    outs = [argument.name for argument in schema_of(op).arguments if argument.is_out]
    composite = torch_compat.is_composite(op)
    may_compute = any(word in str(schema_of(op)) for word in ("Tensor", "float", "Scalar"))
    if op.namespace in ("profiler", "prim") or not may_compute:
        return op  # Bookkeeping, such as the version check that torchvision makes when it is imported.
    if op.namespace == "prims":
        return _primitive(op)
    if op.namespace in collectives.NAMESPACES:
        return collectives.handler(op)
    if op.namespace == "aten":
        if functional in EXACT:
            return op
        if outs:
            return _with_out(outs, op.overloadpacket)
        if (overload := op.__name__.removesuffix(".default")) in dispatch.REPLACED:
            return _replaced(op, overload)
        if name in RULES and not composite:
            return _from_rule(op, RULES[name])
        if functional in RULES and not composite:
            return _in_place(_from_rule(getattr(aten, functional), RULES[functional]))  # type: ignore[arg-type]
    if composite:  # Such ops arrive whole only under inference_mode. Decompose them as torch does outside it.
        return _under_mode(torch_compat.composite_kernel(op))
    if name.startswith("_foreach_"):
        return _under_mode(_foreach(name.removeprefix("_foreach_")))
    decomposition = decomposition_table.get(op)
    return _integers_or(op, _under_mode(decomposition) if decomposition else None)


def _primitive(op: OpOverload) -> Handler:
    """Return a handler that runs one of torch's prims through the ATen ops that define it.

    torch's decompositions end in prims. If a prim's definition leads back to the same prim, no op on the way had a
    rule, so the handler raises `UnsupportedOp` to end the recursion.
    """
    definition, threads_inside = _under_mode(torch_compat.prim_definition(op)), set()

    def run(*args: Any, **kwargs: Any) -> Any:
        if (thread := threading.get_ident()) in threads_inside:
            raise UnsupportedOp
        threads_inside.add(thread)
        try:
            return definition(*args, **kwargs)
        finally:
            threads_inside.remove(thread)

    return run


def _replaced(op: OpOverload, name: str) -> Handler:
    """Return a handler for an op in `dispatch.REPLACED`.

    Such an op reaches the mode when `dispatch` passes it on undecomposed, or directly under inference_mode.
    """
    if name not in RULES:
        return _under_mode(dispatch.REPLACED[name])
    whole = _from_rule(op, RULES[name])
    if name != "scaled_dot_product_attention":
        return whole

    def run(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4 and args[4]:  # This is `dropout_p`, which the rule does not handle.
            return _under_mode(dispatch.attention)(*args, **kwargs)
        return whole(*args, **kwargs)

    return run


def _foreach(name: str) -> Handler:
    """Return a handler that runs `_foreach_<name>` as a loop over its tensors.

    Optimizers use the foreach ops on CUDA and a loop on CPU, and the two must give the same bits.
    """

    def run(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        count = len(next(value for value in args if isinstance(value, list)))
        rows = ([value[i] if isinstance(value, list) else value for value in args] for i in range(count))
        if name.startswith(("addcmul", "addcdiv")) and len(args) == 4:
            results = [getattr(aten, name)(*row[:3], value=row[3]) for row in rows]
        else:
            op = aten.linalg_vector_norm if name == "norm" else getattr(aten, name)
            results = [op(*row, **kwargs) for row in rows]
        return None if name.endswith("_") else results

    return run
