"""Memory-mapped weights, which count towards the process's memory only while a stage of the run reads them.

Reading a mapped page of a file that was truncated kills the process. So a file is mapped only under a read lease, with
which the kernel holds back any writer until the mapping has been detached from the file.
"""

import ctypes
import mmap
import signal
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock, Thread
from typing import BinaryIO

import torch
from torch import Tensor

from regression import CheckpointError
from regression.checkpoint import Entry

MIN_BYTES = 1 << 20
POLL_SECONDS = 0.05
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


def _take_lease(handle: BinaryIO) -> bool:
    """Try to take a read lease on an open file, and return whether that worked.

    Only Linux grants one: to the file's owner, if nothing has it open for writing and the file system has leases.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(handle, fcntl.F_SETSIG, signal.SIGURG)  # The default, SIGIO, would end the process.
            fcntl.fcntl(handle, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return True
    return False


class _Mapping:
    """The mapping of one leased file. A thread polls the lease, and detaches the mapping when a writer appears."""

    def __init__(self, handle: BinaryIO) -> None:
        self.pages = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_COPY)
        self.is_detached = False
        self._handle, self._closed = handle, Event()
        self._watcher = Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _watch(self) -> None:
        assert sys.platform == "linux"
        import fcntl

        with self._handle:
            while not self._closed.wait(POLL_SECONDS):
                if fcntl.fcntl(self._handle, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                    self._detach()
                    break
            with suppress(OSError):  # The kernel ends a lease itself if its holder takes too long.
                fcntl.fcntl(self._handle, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _detach(self) -> None:
        """Map zeros over the file's pages. One `mmap` call does it, since other threads may be reading them."""
        self.is_detached = True
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self.pages)))
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
        ctypes.CDLL(None).mmap(address, ctypes.c_size_t(len(self.pages)), mmap.PROT_READ, flags, -1, ctypes.c_long(0))

    def close(self) -> None:
        self._closed.set()


class MappedFiles:
    """Hands out tensors that are backed by their checkpoint files.

    `release` undoes any write to these tensors, so they must never reach a user's code.
    """

    def __init__(self) -> None:
        self._mappings: dict[Path, _Mapping] = {}
        self._without_lease: set[Path] = set()
        self._lock = Lock()

    def tensor(self, entry: Entry, dtype: torch.dtype) -> Tensor | None:
        """Return a stored tensor as a view of its file, or None if the caller must read a copy instead.

        Only large bfloat16 tensors are mapped. float32 is always copied: MKL's sums depend on memory alignment, so the
        results would depend on the tensor's offset in its file.
        """
        if (entry.dtype, dtype, len(entry.chunks)) != ("bfloat16", torch.bfloat16, 1):
            return None
        (chunk,) = entry.chunks
        if chunk.archived or chunk.start % 4 or chunk.length < MIN_BYTES:
            return None
        if (mapping := self._map(chunk.file)) is None:
            return None
        if len(mapping.pages) < chunk.start + chunk.length:
            raise CheckpointError(f"{chunk.file} is short")
        flat = torch.frombuffer(mapping.pages, dtype=dtype, offset=chunk.start, count=chunk.length // 2)
        return flat.view(entry.shape)

    def _map(self, path: Path) -> _Mapping | None:
        with self._lock:
            if path not in self._mappings and path not in self._without_lease:
                if _take_lease(handle := path.open("rb")):
                    self._mappings[path] = _Mapping(handle)
                    weakref.finalize(self, self._mappings[path].close)
                else:
                    handle.close()
                    self._without_lease.add(path)
            return self._mappings.get(path)

    def release(self) -> None:
        """Hand every page back to the system's file cache. The tensors stay valid, and are paged in when next read."""
        with self._lock:
            for mapping in self._mappings.values():
                mapping.pages.madvise(mmap.MADV_DONTNEED)

    def check(self) -> None:
        """Raise if a mapped file was opened for writing. Its tensors have read as zeros since, so results are void."""
        for path, mapping in self._mappings.items():
            if mapping.is_detached:
                raise CheckpointError(f"{path} was written to during the run")
