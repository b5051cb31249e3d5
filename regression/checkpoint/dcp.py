"""Reads the `.metadata` of a torch.distributed.checkpoint folder.

The file is a pickle. Each name that it may use is mapped to an inert stand-in, so no real class is ever called.
"""

import pickle
import re
from math import prod
from pathlib import Path
from typing import Any

from .entries import MAX_METADATA_BYTES, CheckpointError, Chunk, Contents, Entry, inside, shape_of

METADATA = ".metadata"

_PACKAGE = "torch.distributed.checkpoint"
_RECORDS = "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties"
_ALLOWED = {
    *((f"{_PACKAGE}.metadata", name) for name in (*_RECORDS.split(), "TensorStorageMetadata", "_MEM_FORMAT_ENCODING")),
    (f"{_PACKAGE}.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("builtins", "getattr"),  # How early releases of Python 3.11 pickle an enum. It too gets a stand-in.
    *((module, f"{kind}Path") for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
}
_DTYPE = re.compile(r"bool|(b?float|u?int|complex)\d+\w*")


class _Inert:
    """A stand-in for a pickled class. It ignores its arguments and keeps whatever state the pickle gives it."""

    state: Any = None

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED:
            return type(name, (_Inert,), {})
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and _DTYPE.fullmatch(name):
            return name
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which checkpoint metadata has no use for")


def _entries(folder: Path, metadata: dict[str, Any]) -> dict[str, Entry]:
    """Convert the state of DCP's unpickled `Metadata` object to an `Entry` for each key."""
    places: dict[tuple[str, Any], tuple[Path, int, int]] = {}  # (key, offsets) -> (file, start, length)
    files: dict[str, Path] = {}
    for index, info in metadata["storage_data"].items():
        name = info.state["relative_path"]
        if info.state.get("transform_descriptors"):
            raise ValueError(f"its data is stored with {info.state['transform_descriptors']}, which is not supported")
        if name not in files:
            files[name] = inside(folder, name)
        start, length = shape_of((info.state["offset"], info.state["length"]))
        places[index.state["fqn"], index.state.get("offset")] = files[name], start, length

    def chunks(key: str, boxes: list[tuple[Any, Any]]) -> tuple[Chunk, ...]:
        """Return a chunk for each (offsets, sizes) box. One with no stored bytes is left out, and shows as a gap."""
        stored = [(offsets, sizes, places[key, offsets]) for offsets, sizes in boxes if (key, offsets) in places]
        return tuple(
            Chunk(shape_of(offsets or ()), shape_of(sizes), *place, archived=True) for offsets, sizes, place in stored
        )

    entries = {}
    for key, item in metadata["state_dict_metadata"].items():
        if type(item).__name__ == "BytesStorageMetadata":
            entries[str(key)] = Entry((), "object", chunks(key, [(None, ())]))
        else:
            properties = item.state["properties"].state
            boxes = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in item.state["chunks"]]
            entries[str(key)] = Entry(shape_of(item.state["size"]), str(properties[0]), chunks(key, boxes))
    return entries


def _is_raw(entries: dict[str, Entry]) -> bool:
    """Return whether every chunk is exactly as long as its elements, leaving no room for a `torch.save` archive."""

    def has_no_archive(chunk: Chunk, dtype: str) -> bool:
        bits = re.search(r"\d+", dtype)
        return 8 * chunk.length == prod(chunk.sizes) * max(int(bits[0]) if bits else 0, 8)

    tensors = [entry for entry in entries.values() if entry.dtype != "object" and entry.chunks]
    return bool(tensors) and all(has_no_archive(chunk, entry.dtype) for entry in tensors for chunk in entry.chunks)


def read(folder: Path) -> Contents:
    """Read the metadata of the DCP checkpoint in `folder`, and check that its data files are long enough."""
    path = folder / METADATA
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_METADATA_BYTES} bytes")
    try:
        with path.open("rb") as file:
            contents = Contents(_entries(folder, _Unpickler(file).load().state))
    except CheckpointError:
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise CheckpointError(f"{path} is not readable DCP metadata: {error}") from None
    if _is_raw(contents.entries):
        raise CheckpointError(f"{folder} was saved with SerializationFormat.SAFETENSORS, which `dcp.load` cannot read")
    contents.check_files()
    return contents
