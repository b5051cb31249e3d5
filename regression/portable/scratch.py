"""What one `portable()` block keeps between ops: sliced weights, and working buffers."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .rules import BLOCK

BUDGET = 256 << 20
"""Bytes of sliced weights to keep."""
MIN_SCRATCH, MAX_SCRATCH = 1 << 14, 1 << 24

Sliced = TypeVar("Sliced")


class _Cache(threading.local):
    def __init__(self) -> None:
        self.entries: dict[Hashable, tuple[Tensor, Any]] = {}
        self.spent = 0
        self.buffers: dict[Hashable, Tensor] = {}


_cache = _Cache()


@contextmanager
def cache_scope() -> Iterator[None]:
    try:
        yield
    finally:
        _cache.__init__()  # type: ignore[misc]


def kept_bytes() -> int:
    return _cache.spent


def _comparable(x: Tensor) -> Tensor:
    """Whole words compare several times as fast as their elements."""
    per_word = 8 // x.element_size()
    if x.is_contiguous() and x.numel() and not (x.numel() % per_word or x.storage_offset() % per_word):
        return x.view(-1).view(torch.int64)
    return x


def remembered(owner: Tensor, purpose: Hashable, make: Callable[[], Sliced]) -> Sliced | None:
    """`make()`, which must depend only on `owner` and `purpose`. None if it is not kept.

    An entry is used only after `owner` has been compared with a copy of the values that it was made from. Version
    counters would be cheaper, but miss writes through `.data`, NumPy, DLPack and other processes. For a large
    weight that comparison costs as much as slicing it again, so only small ones are kept.
    """
    if not isinstance(owner, nn.Parameter) or owner.numel() > BLOCK:
        return None
    key, values = (owner.data_ptr(), owner.shape, owner.stride(), owner.dtype, purpose), _comparable(owner)
    if (known := _cache.entries.get(key)) is None:
        cost = owner.numel() * (8 + owner.element_size())
        if _cache.spent + cost > BUDGET:
            return None
        _cache.spent += cost
    elif torch.equal(known[0], values):
        return known[1]
    _cache.entries[key] = values.clone(), (made := make())
    return made


def scratch(name: str, shape: Sequence[int], like: Tensor, dtype: torch.dtype = torch.float64) -> Tensor | None:
    """A buffer for an `out=` argument, valid until `name` is asked for again; None where a new tensor is as cheap.

    The host's allocator hands large blocks back to the system, and touching them again costs more than the arithmetic.
    """
    count = math.prod(shape)
    if not (like.is_cpu and MIN_SCRATCH <= count <= MAX_SCRATCH):
        return None
    key = (name, dtype, torch.is_inference_mode_enabled())
    if key not in _cache.buffers or len(_cache.buffers[key]) < count:
        _cache.buffers[key] = like.new_empty(1 << (count - 1).bit_length(), dtype=dtype)
    return _cache.buffers[key][:count].view(shape)
