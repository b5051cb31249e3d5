"""Counts the bytes that modules hold, and sets them against what the process or the allocator reports."""

import ctypes
import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch import Tensor, UntypedStorage, nn

from .._internal.live_tensors import NamedTensor, Span, named_tensors, spans
from .._internal.names import by_module
from .._internal.torch_compat import unpacked_weights
from .reads import Reads
from .report import Balance, Reading, Residency


def _live_tensors() -> Counter[str]:
    storages: set[UntypedStorage] = set()
    for value in gc.get_objects():
        if issubclass(type(value), Tensor):
            with suppress(RuntimeError):  # The compiler's stand-ins have no storage to show.
                storages.update(span.storage for span in spans(value))
    sums: Counter[str] = Counter()
    for storage in storages:
        if storage.device.type != "meta":
            sums[str(storage.device)] += storage.nbytes()
    return sums


def in_use() -> Reading:
    gc.collect()
    tensors = _live_tensors()
    with suppress(AttributeError, OSError, TypeError):  # glibc keeps freed memory until it is asked.
        ctypes.CDLL(None).malloc_trim(0)
    figures = Counter(cpu=psutil.Process().memory_info().rss)
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        figures[f"cuda:{index}"] = torch.cuda.memory_allocated(index)
    return Reading(+figures, tensors)


def _packed(root: nn.Module, prefix: str) -> Iterator[NamedTensor]:
    """torch.ao keeps quantised weights in objects that are not tensors. Unpacked copies stand for them."""
    for name, module in root.named_modules(prefix=prefix):
        for number, tensor in enumerate(unpacked_weights(module)):
            yield NamedTensor(f"{name}.packed.{number}".lstrip("."), tensor, "attribute", module)


def _tensors_of(modules: Any) -> Iterator[NamedTensor]:
    if callable(modules) and not isinstance(modules, nn.Module):
        modules = modules()
    for name, module in modules.items() if isinstance(modules, Mapping) else [("", modules)]:
        if not isinstance(module, nn.Module):
            raise TypeError(f"residency takes modules, and {name or 'this'} is a {type(module).__name__}")
        for item in named_tensors(module, name and f"{name}."):
            yield item
            if item.kind == "parameter" and item.tensor.is_leaf and item.tensor.grad is not None:
                yield NamedTensor(f"{item.name}.grad", item.tensor.grad, "attribute", item.owner)
        yield from _packed(module, name)


def _shares(storage: UntypedStorage, views: list[tuple[str, Span]]) -> Counter[str]:
    """Each byte goes to one name. Bytes that no view covers go to the first, which keeps them alive."""
    shares: Counter[str] = Counter()
    reached = 0
    for name, span in sorted(views, key=lambda view: view[1].start):
        stop = min(span.stop, storage.nbytes())  # FSDP frees a storage and keeps its tensors.
        shares[name] += max(0, stop - max(reached, span.start))
        reached = max(reached, stop)
    shares[views[0][0]] += storage.nbytes() - shares.total()
    return shares


def fill(report: Residency, modules: Any, reads: Reads, since: Reading | None) -> None:
    views: dict[UntypedStorage, list[tuple[str, Span]]] = defaultdict(list)
    read, unjudged = set(), set()
    items = list(_tensors_of(modules))  # Unpacked copies must live until the balance is taken.
    for item in items:
        if parts := [span for span in spans(item.tensor) if span.storage.device.type != "meta"]:
            report.tensors[item.name] = 0
            for span in parts:
                views[span.storage].append((item.name, span))
            if any(map(reads.touch, parts)):
                read.add(item.name)
            elif item.kind == "attribute" or item.name.endswith("num_batches_tracked"):
                unjudged.add(item.name)
    on_device: Counter[str] = Counter()
    for storage, named in views.items():
        on_device[str(storage.device)] += storage.nbytes()
        for name, count in _shares(storage, named).items():
            report.tensors[name] += count
    # Caches, and the counter that only training reads, are unused only inside a module that is.
    idle = report.tensors.keys() - read - unjudged
    inside = {name for group in by_module(idle | unjudged, read).values() if idle & {*group} for name in group}
    report.unread = [name for name in report.tensors if name in inside]
    if since is not None:
        now = in_use()
        for device, count in now.in_use.items():
            others = now.tensors[device] - since.tensors[device] - on_device[device]
            report.devices[device] = Balance(count, since.in_use[device], on_device[device], others)
    report.is_filled = True
