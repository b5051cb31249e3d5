"""Counts the bytes that modules hold, and reconciles them with what the process or the CUDA allocator reports."""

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


def _live_tensor_bytes() -> Counter[str]:
    """Return the bytes, by device, in the storages of all tensors that the garbage collector can see."""
    storages: set[UntypedStorage] = set()
    for value in gc.get_objects():
        if issubclass(type(value), Tensor):
            with suppress(RuntimeError):  # The compiler's placeholder tensors have no accessible storage.
                storages.update(span.storage for span in spans(value))
    sums: Counter[str] = Counter()
    for storage in storages:
        if storage.device.type != "meta":
            sums[str(storage.device)] += storage.nbytes()
    return sums


def in_use() -> Reading:
    """Release what can be freed, then measure the memory in use on each device."""
    gc.collect()
    tensors = _live_tensor_bytes()
    with suppress(AttributeError, OSError, TypeError):  # glibc keeps freed memory until malloc_trim is called.
        ctypes.CDLL(None).malloc_trim(0)
    figures = Counter(cpu=psutil.Process().memory_info().rss)
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            figures[f"cuda:{index}"] = torch.cuda.memory_allocated(index)
    return Reading(+figures, tensors)  # Unary plus drops the devices with no bytes.


def _packed(root: nn.Module, prefix: str) -> Iterator[NamedTensor]:
    """Yield unpacked copies of torch.ao's quantized weights, which it keeps in objects that are not tensors."""
    for name, module in root.named_modules(prefix=prefix):
        for number, tensor in enumerate(unpacked_weights(module)):
            yield NamedTensor(f"{name}.packed.{number}".lstrip("."), tensor, "attribute", module)


def _tensors_of(modules: Any) -> Iterator[NamedTensor]:
    """Yield every tensor that `modules` hold, including gradients and packed weights."""
    if callable(modules) and not isinstance(modules, nn.Module):
        modules = modules()
    by_name = modules if isinstance(modules, Mapping) else {"": modules}
    for name, module in by_name.items():
        if not isinstance(module, nn.Module):
            raise TypeError(f"residency takes modules, and {name or 'this'} is a {type(module).__name__}")
        for item in named_tensors(module, name and f"{name}."):
            yield item
            if item.kind == "parameter" and item.tensor.is_leaf and item.tensor.grad is not None:
                yield NamedTensor(f"{item.name}.grad", item.tensor.grad, "attribute", item.owner)
        yield from _packed(module, name)


def _shares(storage: UntypedStorage, views: list[tuple[str, Span]]) -> Counter[str]:
    """Divide a storage's bytes among the names that view it, counting each byte once.

    Bytes that no view covers go to the first name, since it keeps them alive.
    """
    shares: Counter[str] = Counter()
    reached = 0
    for name, span in sorted(views, key=lambda view: view[1].start):
        stop = min(span.stop, storage.nbytes())  # FSDP frees a storage and keeps its tensors.
        shares[name] += max(0, stop - max(reached, span.start))
        reached = max(reached, stop)
    shares[views[0][0]] += storage.nbytes() - shares.total()
    return shares


def fill(report: Residency, modules: Any, reads: Reads, since: Reading | None) -> None:
    """Fill in `report` with the bytes of each tensor, the unread tensors and, given `since`, each device's balance."""
    views: dict[UntypedStorage, list[tuple[str, Span]]] = defaultdict(list)
    read, optional = set(), set()
    items = list(_tensors_of(modules))  # Unpacked copies must live until the balance is taken.
    for item in items:
        if parts := [span for span in spans(item.tensor) if span.storage.device.type != "meta"]:
            report.tensors[item.name] = 0
            for span in parts:
                views[span.storage].append((item.name, span))
            if any(map(reads.overlaps, parts)):
                read.add(item.name)
            elif item.kind == "attribute" or item.name.endswith("num_batches_tracked"):
                optional.add(item.name)
    on_device: Counter[str] = Counter()
    for storage, named in views.items():
        on_device[str(storage.device)] += storage.nbytes()
        for name, count in _shares(storage, named).items():
            report.tensors[name] += count
    # Plain attributes (often caches) and BatchNorm's training counter are unused only if their whole module is.
    unread_weights = report.tensors.keys() - read - optional
    unread: set[str] = set()
    for group in by_module(unread_weights | optional, read).values():
        if unread_weights.intersection(group):
            unread.update(group)
    report.unread = [name for name in report.tensors if name in unread]
    if since is not None:
        now = in_use()
        for device, count in now.in_use.items():
            others = now.tensors[device] - since.tensors[device] - on_device[device]
            report.devices[device] = Balance(count, since.in_use[device], on_device[device], others)
    report.is_filled = True
