"""Records the bytes that ops read. It watches ops, not modules, so a weight used outside its module counts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from .._internal.live_tensors import Span, spans
from .._internal.torch_compat import (
    DispatchMode,
    OpOverload,
    is_dynamo_loaded,
    is_traceable_wrapper_subclass_type,
    schema_of,
    tree_leaves,
)

# These ops do not read the values of their first argument.
_SKIPS_FIRST = ("copy_", "fill_", "zero_", "size", "stride", "numel", "dim", "is_contiguous", "is_floating_point")
# These take only the shape, dtype or device of the arguments after the first.
_READS_ONLY_FIRST = ("to", "type_as", "view_as", "expand_as", "reshape_as")
_EXPORTS = (Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.__array__, Tensor.__dlpack__)


class Reads:
    """The byte ranges that have been read in each storage. It keeps no storage alive."""

    def __init__(self) -> None:
        self._ranges: WeakKeyDictionary[UntypedStorage, set[tuple[int, int]]] = WeakKeyDictionary()

    def add(self, span: Span) -> None:
        self._ranges.setdefault(span.storage, set()).add((span.start, span.stop))

    def overlaps(self, span: Span) -> bool:
        """Return whether any byte of `span` has been read."""
        return any(start < span.stop and span.start < stop for start, stop in self._ranges.get(span.storage, ()))


def _spans_in(values: Any) -> list[Span]:
    return [span for value in tree_leaves(values) if isinstance(value, Tensor) for span in spans(value)]


class _Ops(DispatchMode):
    """Records the inputs that each op reads. Taking a view of a tensor does not count as reading it."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # The subclass handles the op, and its ops on the inner tensors come back here.
        name, operands = func.overloadpacket.__name__, (*args, kwargs)
        if (
            func.namespace == "prim"
            or name in _SKIPS_FIRST
            or name.endswith("_like")
            or name.startswith(("new_", "sym_"))
        ):
            operands = operands[1:]
        elif name in _READS_ONLY_FIRST:
            operands = operands[:1]
        inputs = _spans_in(operands)
        result = func(*args, **kwargs or {})
        viewed = []
        if not schema_of(func).is_mutable and inputs:
            viewed = [span.storage for span in _spans_in(result)]
        for span in inputs:
            if span.storage not in viewed:
                self._reads.add(span)
        return result


class _Exports(TorchFunctionMode):
    """Records as read each tensor whose memory is exported, since NumPy, Triton and the like read it without an op."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _EXPORTS:
            for span in spans(args[0]):
                self._reads.add(span)
        return func(*args, **kwargs or {})


@contextmanager
def watching() -> Iterator[Reads]:
    """Record the reads that this thread makes during the block."""
    reads = Reads()
    with ExitStack() as stack:
        if is_dynamo_loaded():  # Run eagerly, because the reads of a compiled kernel cannot be seen.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with _Ops(reads), _Exports(reads):
            yield reads
