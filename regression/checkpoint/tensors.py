"""Reads one tensor of a checkpoint, without reading the bytes of any other."""

import io

import torch
from torch import Tensor

from .entries import CheckpointError, Chunk, Entry


def _read_chunk(chunk: Chunk, dtype: torch.dtype) -> Tensor:
    with chunk.file.open("rb", buffering=0) as file:
        file.seek(chunk.start)
        data = torch.empty(chunk.length, dtype=torch.uint8, device="cpu")
        # Go through DLPack: `data.numpy()` would make the storage non-resizable, and FSDP resizes it.
        rest = memoryview(torch.from_dlpack(data).numpy())  # type: ignore[arg-type]
        whole = rest
        while rest:
            if not (count := file.readinto(rest)):
                raise CheckpointError(f"{chunk.file} is short")
            rest = rest[count:]
    if not chunk.archived:
        return data.view(dtype).view(chunk.sizes)
    try:
        tensor = torch.load(io.BytesIO(whole), map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises several kinds for a damaged archive.
        raise CheckpointError(f"{chunk.file} is damaged at byte {chunk.start} ({type(error).__name__})") from None
    if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (chunk.sizes, dtype):
        raise CheckpointError(f"{chunk.file} does not hold at byte {chunk.start} what its metadata says")
    return tensor.detach().contiguous()


def read_tensor(entry: Entry) -> Tensor:
    """Read the whole tensor into newly allocated CPU memory."""
    dtype = getattr(torch, entry.dtype, None)
    if not isinstance(dtype, torch.dtype) or not entry.is_tiled():
        raise CheckpointError(f"cannot read {entry}: it is not a complete tensor of a known type")
    chunks = [chunk for chunk in entry.chunks if 0 not in chunk.sizes]
    if len(chunks) == 1:
        return _read_chunk(chunks[0], dtype)
    whole = torch.empty(entry.shape, dtype=dtype, device="cpu")
    for chunk in chunks:
        box = tuple(slice(offset, offset + size) for offset, size in zip(chunk.offsets, chunk.sizes, strict=True))
        whole[box] = _read_chunk(chunk, dtype)
    return whole
