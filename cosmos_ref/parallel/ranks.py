"""Process groups, and messages between ranks. With one process, nothing here calls torch.distributed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import InputError
from .dims import ParallelDims

# The timeout of collectives is long, because a rank that has finished waits for the slowest. A rank that dies is
# still noticed, by torchrun and through its closed sockets.
TIMEOUT = timedelta(days=1)
Value = TypeVar("Value")


def world_size() -> int:
    if not (size := os.environ.get("WORLD_SIZE") or "1").isdecimal():
        raise InputError(f"WORLD_SIZE is {size!r}, which is not a number")
    return max(int(size), 1)


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


@contextmanager
def process_group(size: int, device: torch.device) -> Iterator[None]:
    """Run the block in a process group, and create one unless there is a single rank or the caller already has."""
    if size == 1 or dist.is_initialized():
        yield
        return
    if "RANK" not in os.environ:
        raise InputError(f"WORLD_SIZE is {size}, but RANK is not set; start the ranks with torchrun")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend_for(device), timeout=TIMEOUT)
    yield
    dist.destroy_process_group()  # Skipped after an error, as it would wait for ranks that are still working.


def all_gather_objects(value: Value, size: int, group: Any = None) -> list[Value]:
    """All-gather a picklable `value` from each of the `size` ranks of `group`."""
    values = [value] * size
    if size > 1:
        dist.all_gather_object(values, value, group)
    return values


class Replica:
    """The cp x cfgp consecutive ranks that work on the same samples.

    The first of them is the leader, which decodes, runs the guardrails and writes the outputs.
    """

    def __init__(self, dims: ParallelDims) -> None:
        self.rank = dist.get_rank() if dims.world_size > 1 else 0
        self.size = dims.cp * dims.cfgp
        self.index, self.count = self.rank // self.size, dims.world_size // self.size
        self.is_leader = self.rank % self.size == 0
        self._group = dist.new_subgroups(self.size, timeout=TIMEOUT, backend="gloo")[0] if self.size > 1 else None

    def broadcast(self, value: Value) -> Value:
        """Return the leader's `value` on every rank of the replica."""
        return all_gather_objects(value, self.size, self._group)[0]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise on every rank of the replica if any of them fails in this block. The block must not communicate."""
        try:
            yield
        except Exception as error:
            all_gather_objects(f"{type(error).__name__}: {error}", self.size, self._group)
            if self.size == 1:
                raise
            raise SampleError(f"{type(error).__name__}: {error}") from error
        if messages := [*filter(None, all_gather_objects("", self.size, self._group))]:
            raise SampleError(messages[0])


class SampleError(RuntimeError):
    """A failure that every rank of the replica knows of, so that they can go on together."""
