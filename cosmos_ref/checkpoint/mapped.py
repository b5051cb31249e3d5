"""Weights that stay in their files, and take up the process's memory only while a stage of the run reads them."""

import mmap
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import BinaryIO

import torch
from torch import Tensor

from regression import CheckpointError
from regression.checkpoint import Entry

MIN_BYTES = 1 << 20


@dataclass(frozen=True)
class _File:
    handle: BinaryIO
    pages: mmap.mmap
    stamp: tuple[int, int]


def _stamp(handle: BinaryIO) -> tuple[int, int]:
    status = os.fstat(handle.fileno())
    return status.st_size, status.st_mtime_ns


class MappedFiles:
    """`release` undoes any write to its tensors, so they must never reach a user's code."""

    def __init__(self) -> None:
        self._files: dict[Path, _File] = {}
        self._lock = Lock()

    def tensor(self, entry: Entry, dtype: torch.dtype) -> Tensor | None:
        """None if it must be copied. float32 always is: MKL's sums depend on alignment, and so would on the file."""
        if sys.platform != "linux" or (entry.dtype, dtype, len(entry.chunks)) != ("bfloat16", torch.bfloat16, 1):
            return None
        (chunk,) = entry.chunks
        if chunk.archived or chunk.start % 4 or chunk.length < MIN_BYTES:
            return None
        with self._lock:
            if chunk.file not in self._files:
                stamp = _stamp(handle := chunk.file.open("rb"))
                self._files[chunk.file] = _File(handle, mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_COPY), stamp)
        pages = self._files[chunk.file].pages
        return torch.frombuffer(pages, dtype=dtype, offset=chunk.start, count=chunk.length // 2).view(entry.shape)

    def release(self) -> None:
        """Hand every page back to the system's file cache. The tensors stay valid, and fetch what they next read."""
        with self._lock:
            for file in self._files.values():
                file.pages.madvise(mmap.MADV_DONTNEED)

    def check(self) -> None:
        """The weights' digests were taken at loading, and hold only while nothing writes to the files."""
        for path, file in self._files.items():
            if _stamp(file.handle) != file.stamp:
                raise CheckpointError(f"{path} was written to during the run")

    def __del__(self) -> None:
        for file in self._files.values():
            file.handle.close()
