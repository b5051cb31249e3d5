"""Timers and peak memory for `--benchmark`."""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

WARMUP = "[warmup] "


class Stopwatch:
    """Times named blocks, and sums the seconds for each name. It synchronises CUDA, so queued work is counted."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds: dict[str, float] = defaultdict(float)

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self.seconds[name] += self._now() - start


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):  # Only Linux can reset the peak RSS. Elsewhere it covers the process's whole life.
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    """Return the peak memory in bytes: the CUDA allocator's on a GPU, and the process's resident set on CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Benchmark:
    """Collects the contents of `benchmark.json`: timers pooled over the run, as upstream's are, and each batch's."""

    def __init__(self, has_warmup: bool) -> None:
        self._has_warmup = has_warmup
        self.batches: list[dict[str, Any]] = []

    def add(self, names: Sequence[str], passes: Sequence[dict[str, float]], warmup: int, peak: int) -> None:
        """Record a batch: its sample names, timers and peak memory. The first `warmup` of `passes` are warm-ups."""
        timers = defaultdict(list)
        for index, seconds in enumerate(passes):
            for name, value in seconds.items():
                timers[WARMUP + name if index < warmup else name].append(value)
        self.batches.append({"samples": list(names), **self._summary(timers), "peak_memory_bytes": peak})

    def _summary(self, timers: dict[str, list[float]]) -> dict[str, Any]:
        """Return each timer's values and their average.

        If the run had no warm-up, the first of several values counts as one and is left out of the average.
        """
        counted = {name: values if self._has_warmup else values[1:] or values for name, values in timers.items()}
        return {"all": timers, "average": {name: statistics.fmean(values) for name, values in counted.items()}}

    def dumps(self) -> str:
        pooled: dict[str, list[float]] = defaultdict(list)
        for batch in self.batches:
            for name, values in batch["all"].items():
                pooled[name] += values
        return json.dumps({"format": 1, **self._summary(pooled), "batches": self.batches}, indent=2, sort_keys=True)
