"""Marks new memory while a model is loaded, so that what was never written can be found afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._internal.torch_compat import DispatchMode, OpOverload

_MARKER_BYTE = 0xA5
_MARKER_INT64 = int.from_bytes(bytes([_MARKER_BYTE]) * 8, "little", signed=True)
_OWN_MARKER_DTYPES = (torch.bool, torch.int64)
"""These get our marker, because torch's own (True and the largest integer) are values that models really hold."""
_COPY_OPS = ("clone", "_to_copy", "copy_")
_MIN_ROW = 16


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested)


class _Marking(DispatchMode):
    """Fills new bool and int64 tensors with our own marker, and preserves it when a bool tensor is copied."""

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not (_is_plain(result) and result.dtype in _OWN_MARKER_DTYPES):
            return result
        if name.removeprefix("new_").startswith("empty"):
            result.untyped_storage().fill_(_MARKER_BYTE)
        elif name in _COPY_OPS:
            source = args[1] if name == "copy_" else args[0]
            if _is_plain(source) and source.dtype == result.dtype == torch.bool:
                # Copy the raw bytes, because a bool copy turns the marker into True.
                result.view(torch.uint8).copy_(source.view(torch.uint8))
        return result


@contextmanager
def marking() -> Iterator[None]:
    """Fill uninitialized tensors with a marker during the block: NaN, the largest integer, or `_MARKER_BYTE`."""
    settings: Any = torch.utils.deterministic
    mode, fill = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    try:
        torch.set_deterministic_debug_mode(mode or "warn")
        settings.fill_uninitialized_memory = True
        with _Marking():
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fill


def is_marked(tensor: Tensor) -> bool:
    """Return whether the tensor still holds a marker, and so was not fully written.

    A narrow integer may equal its marker by chance, so that counts only if it fills a whole row, or the whole tensor
    where rows are short.
    """
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    if tensor.is_quantized:
        return False
    if tensor.dtype == torch.bool:
        return bool((tensor.view(torch.uint8) == _MARKER_BYTE).any())
    if tensor.dtype == torch.int64 and (tensor == _MARKER_INT64).any():
        return True
    largest = tensor == torch.iinfo(tensor.dtype).max
    has_rows = tensor.ndim > 1 and tensor.shape[-1] >= _MIN_ROW
    return bool(largest.all(-1).any() if has_rows else largest.all())
