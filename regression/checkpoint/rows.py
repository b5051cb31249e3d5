"""Reads a range of rows of a stored tensor, which is all that one rank of a sharded model needs."""

import io
import zipfile
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from .entries import CheckpointError, Chunk, Entry
from .tensors import read_tensor

_ZIP_HEADER = 30  # The bytes of a zip header before the member's name. The last four give the name and padding lengths.


class _Window(io.RawIOBase):
    """A read-only file object over the bytes of one chunk."""

    def __init__(self, file: Any, chunk: Chunk) -> None:
        self._file, self._start, self._stop = file, chunk.start, chunk.start + chunk.length
        self.seek(0)

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(max(origin + offset, self._start)) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(self._stop - self._file.tell(), 0)])


def _as_raw_chunk(chunk: Chunk, dtype: torch.dtype) -> Chunk:
    """Return a chunk that points at the raw elements inside a `torch.save` archive.

    If they are compressed, not contiguous or not what the metadata says, return `chunk` unchanged.
    """
    with chunk.file.open("rb", buffering=0) as file:
        window: Any = _Window(file, chunk)
        try:
            tensor = torch.load(window, map_location="meta", weights_only=True)
            (member,) = (info for info in zipfile.ZipFile(window).infolist() if "/data/" in info.filename)
            as_described = (tensor.shape, tensor.dtype, tensor.nbytes) == (chunk.sizes, dtype, member.file_size)
        except Exception as error:  # torch raises several kinds for a damaged archive.
            raise CheckpointError(f"{chunk.file} is damaged at byte {chunk.start} ({type(error).__name__})") from None
        if not (as_described and tensor.is_contiguous() and member.compress_type == zipfile.ZIP_STORED):
            return chunk
        window.seek(member.header_offset + _ZIP_HEADER - 4)
        skipped = _ZIP_HEADER + sum(int.from_bytes(window.read(2), "little") for _ in range(2))
    return replace(chunk, start=chunk.start + member.header_offset + skipped, length=member.file_size, archived=False)


def read_rows(entry: Entry, start: int, stop: int) -> Tensor:
    """Return `read_tensor(entry)[start:stop]`, for 0 <= start <= stop <= the number of rows.

    Other rows are read only if they are in the same archive and it does not store its elements raw.
    """
    dtype = getattr(torch, entry.dtype, None)
    if not isinstance(dtype, torch.dtype) or not entry.is_tiled():
        raise CheckpointError(f"cannot read {entry}: it is not a complete tensor of a known type")
    rows = torch.empty((stop - start, *entry.shape[1:]), dtype=dtype, device="cpu")
    for chunk in entry.chunks:
        first, last = max(start - chunk.offsets[0], 0), min(stop - chunk.offsets[0], chunk.sizes[0])
        if first >= last or not prod(chunk.sizes):
            continue
        offsets = (chunk.offsets[0] + first - start, *chunk.offsets[1:])
        sizes = (last - first, *chunk.sizes[1:])
        if chunk.archived:
            chunk = _as_raw_chunk(chunk, dtype)
        if not chunk.archived:  # Raw elements can be narrowed to the wanted rows before they are read.
            row_bytes = chunk.length // chunk.sizes[0]
            chunk = replace(chunk, sizes=sizes, start=chunk.start + first * row_bytes, length=sizes[0] * row_bytes)
            first = 0
        part = read_tensor(Entry(chunk.sizes, entry.dtype, (replace(chunk, offsets=(0,) * len(sizes)),)))
        box = tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
        rows[box] = part[first:][: sizes[0]]
    return rows
