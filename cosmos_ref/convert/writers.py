"""Writes weights one tensor at a time, so that memory does not grow with the model."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.export import save_dcp, write_json

SHARD_BYTES = 5 * 10**9
_DTYPE_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@dataclass(frozen=True)
class Lazy:
    """A tensor that is not read until it is written."""

    like: Tensor
    """A meta tensor with the shape and dtype to write."""
    read: Callable[[], Tensor]

    def get(self) -> Tensor:
        return self.read().to(self.like.dtype).contiguous()


def _write_shard(path: Path, tensors: Mapping[str, Lazy]) -> None:
    """Write one safetensors file, a tensor at a time. The safetensors library would need them all in memory."""
    # Writing the widest dtypes first keeps every tensor aligned.
    keys = sorted(tensors, key=lambda key: -tensors[key].like.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        like = tensors[key].like
        start, end = end, end + like.nbytes
        header[key] = {"dtype": _DTYPE_CODES[like.dtype], "shape": list(like.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            file.write(tensors[key].get().view(-1).view(torch.uint8).numpy().data)


def write_index(path: Path, files: Mapping[str, str], tensors: Mapping[str, Lazy]) -> None:
    """Write a safetensors index. `files` maps each key to the file that holds it."""
    size = sum(tensors[key].like.nbytes for key in files)
    write_json(path, {"metadata": {"total_size": size}, "weight_map": dict(files)})


def write_safetensors(folder: Path, stem: str, tensors: Mapping[str, Lazy]) -> None:
    """Write the tensors as one safetensors file, or as shards with an index if they exceed `SHARD_BYTES`."""
    shards: list[dict[str, Lazy]] = []
    room = -1
    for key, tensor in tensors.items():
        if tensor.like.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][key] = tensor
        room -= tensor.like.nbytes
    folder.mkdir(exist_ok=True)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        _write_shard(folder / name, shard)
        files |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        write_index(folder / f"{stem}.safetensors.index.json", files, tensors)


def write_dcp(folder: Path, tensors: Mapping[str, Lazy]) -> None:
    """Write the tensors as a torch distributed checkpoint (DCP), without a process group."""
    import torch.distributed.checkpoint as dcp

    class Planner(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item: Any) -> Tensor:
            return tensors[write_item.index.fqn].get()

    state = {key: tensor.like for key, tensor in tensors.items()}
    # The writer holds on to a file's tensors until it closes the file, so each tensor gets its own file.
    writing = {"single_file_per_rank": False, "sync_files": False, "per_thread_copy_ahead": 0}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # DCP warns that there is no process group.
        save_dcp(state, folder, Planner(), no_dist=True, **writing)
