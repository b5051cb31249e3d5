"""Keeps the sliced form of parameters for the length of one `portable()` block, and drops it when they change."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

BUDGET = 4 << 30
"""Bytes of float64 slices to keep. Weights beyond it are sliced again at each use."""

Sliced = TypeVar("Sliced")


class _Cache(threading.local):
    def __init__(self) -> None:
        self.by_storage: dict[int, dict[Hashable, tuple[int, Any, Any]]] = {}
        self.spent: dict[int, int] = {}


_cache = _Cache()


@contextmanager
def cache_scope() -> Iterator[None]:
    """Writes made outside a block are not seen, so nothing outlives one."""
    try:
        yield
    finally:
        _cache.by_storage.clear()
        _cache.spent.clear()


def forget(written: Tensor) -> None:
    """Called for every tensor that an op writes to. Going by storage also catches writes through `.data`."""
    if _cache.by_storage:
        address = written.untyped_storage().data_ptr()
        _cache.by_storage.pop(address, None)
        _cache.spent.pop(address, None)


def remembered(owner: Tensor, view: Tensor, make: Callable[[], Sliced], purpose: Hashable = None) -> Sliced | None:
    """`make()`, computed once for this view of the parameter `owner`; None where it cannot safely be kept.

    An entry holds on to the storage, so that its address cannot pass to another tensor.
    """
    if not isinstance(owner, nn.Parameter):
        return None
    storage = owner.untyped_storage()
    # Memory that NumPy, a mapped file or another process shares can change without any op.
    if not storage.resizable() or (owner.is_cpu and storage.is_shared()):
        return None
    address = storage.data_ptr()
    key = (view.storage_offset(), view.shape, view.stride(), view.dtype, purpose)
    version = 0 if owner.is_inference() else owner._version  # Counts writes made by other threads.
    known = _cache.by_storage.get(address, {}).get(key)
    if known is not None and known[0] == version and known[1] is storage:
        return known[2]
    if known is None:
        if sum(_cache.spent.values()) + view.numel() * 8 > BUDGET:
            return None
        _cache.spent[address] = _cache.spent.get(address, 0) + view.numel() * 8
    made = make()
    _cache.by_storage.setdefault(address, {})[key] = (version, storage, made)
    return made
