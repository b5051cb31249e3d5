"""What one `portable()` block keeps between ops: quantized weights and scratch buffers."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .rules import BLOCK

BUDGET = 256 << 20
"""The most bytes of quantized weights that a thread caches."""
MIN_SCRATCH, MAX_SCRATCH = 1 << 14, 1 << 24
"""The range of sizes, in elements, for which `scratch` reuses a buffer."""

Sliced = TypeVar("Sliced")


class _Cache(threading.local):
    def __init__(self) -> None:
        self.entries: dict[Hashable, tuple[Tensor, Any]] = {}
        self.spent = 0
        self.buffers: dict[Hashable, Tensor] = {}


_cache = _Cache()


@contextmanager
def cache_scope() -> Iterator[None]:
    """Drop this thread's cached weights and scratch buffers on exit."""
    try:
        yield
    finally:
        _cache.__init__()  # type: ignore[misc]


def cached_bytes() -> int:
    """Return how many bytes of `BUDGET` this thread's cached weights use."""
    return _cache.spent


def _comparable(x: Tensor) -> Tensor:
    """View `x` as int64 if its layout allows, since `torch.equal` is then several times as fast."""
    per_word = 8 // x.element_size()
    if x.is_contiguous() and x.numel() and not (x.numel() % per_word or x.storage_offset() % per_word):
        return x.view(-1).view(torch.int64)
    return x


def cached_quantization(owner: Tensor, purpose: Hashable, make: Callable[[], Sliced]) -> Sliced | None:
    """Return the cached result of `make()`, or None, without calling `make`, if `owner` is not one to cache.

    `make()` must depend only on `owner` and `purpose`. Only small parameters are cached, within `BUDGET`.

    An entry is used only after `owner` has been compared with a copy of the values that it was made from. Version
    counters would be cheaper, but miss writes through `.data`, NumPy, DLPack and other processes. For a large weight
    that comparison costs as much as quantizing it again, which is why large ones are not cached.
    """
    if not isinstance(owner, nn.Parameter) or owner.numel() > BLOCK:
        return None
    key = (owner.data_ptr(), owner.shape, owner.stride(), owner.dtype, purpose)
    values = _comparable(owner)
    if (known := _cache.entries.get(key)) is None:
        cost = owner.numel() * (8 + owner.element_size())
        if _cache.spent + cost > BUDGET:
            return None
        _cache.spent += cost
    elif torch.equal(known[0], values):
        return known[1]
    snapshot = values.clone()
    made = make()
    _cache.entries[key] = snapshot, made
    return made


def scratch(name: str, shape: Sequence[int], like: Tensor, dtype: torch.dtype = torch.float64) -> Tensor | None:
    """Return a reusable buffer for an `out=` argument, or None where a new tensor is as cheap.

    The buffer is valid until `name` is requested again. Reuse pays because the CPU allocator returns large blocks to
    the operating system, and faulting their pages back in costs more than the arithmetic.
    """
    count = math.prod(shape)
    if not (like.is_cpu and MIN_SCRATCH <= count <= MAX_SCRATCH):
        return None
    key = (name, dtype, torch.is_inference_mode_enabled())
    if key not in _cache.buffers or len(_cache.buffers[key]) < count:
        _cache.buffers[key] = like.new_empty(1 << (count - 1).bit_length(), dtype=dtype)
    return _cache.buffers[key][:count].view(shape)
