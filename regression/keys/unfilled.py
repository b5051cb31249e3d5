"""Marks new memory while a model is loaded, so that what was never written can be found afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._internal.torch_compat import DispatchMode, OpOverload

_BYTE = 0xA5
_OWN_MARK = (torch.bool, torch.int64)
"""torch's marks for these, True and the largest integer, are values that models really hold."""
_COPIES = ("clone", "_to_copy", "copy_")
_MIN_ROW = 16


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested)


class _Marking(DispatchMode):
    def __torch_dispatch__(self, func: OpOverload, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not (_is_plain(result) and result.dtype in _OWN_MARK):
            return result
        if name.removeprefix("new_").startswith("empty"):
            result.untyped_storage().fill_(_BYTE)
        elif (
            name in _COPIES
            and _is_plain(source := args[name == "copy_"])
            and source.dtype == result.dtype == torch.bool
        ):
            result.view(torch.uint8).copy_(source.view(torch.uint8))  # A copy of a bool would turn the mark into True.
        return result


@contextmanager
def marking() -> Iterator[None]:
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
    """Whether the tensor holds a mark. A narrow integer may be one by chance, so those count in whole rows only."""
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    if tensor.is_quantized:
        return False
    if tensor.dtype == torch.bool:
        return bool((tensor.view(torch.uint8) == _BYTE).any())
    if tensor.dtype == torch.int64 and (tensor == int.from_bytes(bytes([_BYTE]) * 8, "little", signed=True)).any():
        return True
    largest = tensor == torch.iinfo(tensor.dtype).max
    has_rows = tensor.ndim > 1 and tensor.shape[-1] >= _MIN_ROW
    return bool(largest.all(-1).any() if has_rows else largest.all())
