"""What a DCP or safetensors checkpoint holds, from its metadata alone. Nothing that is read can run code."""

import os
from pathlib import Path

from . import dcp, safetensors
from .entries import CheckpointError, Contents, Entry

__all__ = ["CheckpointError", "Contents", "Entry", "read_contents"]


def read_contents(path: str | os.PathLike[str]) -> Contents:
    """Read a DCP folder (or the one above its `model/`), a safetensors file or index, or a folder of those."""
    path = Path(path).expanduser()
    if path.is_file():
        if path.name == dcp.METADATA:
            return dcp.read(path.parent)
        return safetensors.read_index(path) if path.suffix == ".json" else safetensors.read_files([path])
    if not path.is_dir():
        raise CheckpointError(f"{path} does not exist")
    for folder in (path, path / "model"):
        if (folder / dcp.METADATA).is_file():
            return dcp.read(folder)
    indexes = sorted(path.glob("*.safetensors.index.json"))
    if len(indexes) > 1:
        raise CheckpointError(f"{path} has several index files; name one of {', '.join(i.name for i in indexes)}")
    if indexes:
        return safetensors.read_index(indexes[0])
    if files := sorted(path.glob("*.safetensors")):
        return safetensors.read_files(files)
    if any(path.glob(f"__*{dcp.METADATA}")):
        raise CheckpointError(f"{path} has metadata for each rank, from use_collectives=False, which is not supported")
    if any(path.glob("*.distcp")):
        raise CheckpointError(f"{path} has .distcp files but no {dcp.METADATA}; the save or the copy did not finish")
    raise CheckpointError(f"{path} holds neither a DCP checkpoint ({dcp.METADATA}) nor safetensors files")
