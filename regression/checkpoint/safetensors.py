"""Reads safetensors headers. The library's reader would reject a truncated file without listing its keys."""

import json
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

from .entries import CheckpointError, Chunk, Contents, Entry, inside, shape_of

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {
    "BOOL": ("bool", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": ("F6_E2M3", 6),  # torch has no name for these two.
    "F6_E3M2": ("F6_E3M2", 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}


def _entry(key: str, item: dict[str, Any], path: Path, data_start: int) -> Entry:
    shape, (begin, end) = shape_of(item["shape"]), shape_of(item["data_offsets"])
    if item["dtype"] not in _DTYPES:
        raise ValueError(f"{key} has the unknown dtype {item['dtype']!r}")
    dtype, bits = _DTYPES[item["dtype"]]
    if 8 * (end - begin) != prod(shape) * bits:
        raise ValueError(f"{key} has {end - begin} bytes for {dtype} {list(shape)}")
    if bits == 4:  # torch packs two 4-bit numbers into one element, and safetensors counts each.
        if shape[-1] % 2:
            raise ValueError(f"{key} has rows of {shape[-1]} 4-bit numbers, which torch cannot hold")
        shape = (*shape[:-1], shape[-1] // 2)
    return Entry(shape, dtype, (Chunk((0,) * len(shape), shape, path, data_start + begin, end - begin, False),))


def _header(path: Path) -> dict[str, Entry]:
    """Return the entries of one file, and raise if its header is invalid."""
    with path.open("rb", buffering=0) as file:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        if length > MAX_HEADER_BYTES:
            raise ValueError("it does not start with a header")
        if len(prefix) < 8 or len(text := file.read(length)) < length:
            raise ValueError("it is short, and ends within its header")
    items, end = json.loads(text.decode()), 8 + length
    notes = items.pop("__metadata__", None)
    if notes is not None and not all(isinstance(note, str) for note in notes.values()):
        raise ValueError("its __metadata__ holds something other than text")
    entries = {key: _entry(key, item, path, end) for key, item in items.items()}
    # The library loads a file only if its tensors lie end to end and fill it.
    extents = sorted((entry.chunks[0].start, entry.chunks[0].length, key) for key, entry in entries.items())
    for start, size, key in extents:
        if start != end:
            raise ValueError(f"{key} starts at byte {start}, and what comes before it ends at {end}")
        end += size
    if (spare := path.stat().st_size - end) > 0:
        raise ValueError(f"it has {spare} bytes after its last tensor")
    return entries


def read_files(paths: Iterable[Path]) -> Contents:
    """Merge the headers of several files. An unreadable file or a repeated key is recorded as a fault."""
    contents = Contents()
    for path in paths:
        try:
            header = _header(path)
        except FileNotFoundError:
            contents.faults.append(f"{path} is missing")
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            contents.faults.append(f"{path} is not a readable safetensors file: {error}")
        else:
            if repeated := sorted(header.keys() & contents.entries.keys()):
                other = contents.entries[repeated[0]].chunks[0].file
                contents.faults.append(f"{path} repeats {len(repeated)} keys of {other}, such as {repeated[0]}")
            contents.entries |= header
    contents.check_files()
    return contents


def _weight_map(index: Path) -> dict[str, Path]:
    """Return the shard that the index names for each key."""
    try:
        names = json.loads(index.read_bytes())["weight_map"]
        files = {name: inside(index.parent, name) for name in set(names.values())}
    except CheckpointError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{index} is not a safetensors index: {error!r}") from None
    return {key: files[name] for key, name in names.items()}


def read_index(index: Path) -> Contents:
    """Read the shards that an index names.

    The entries come from the shards' headers. A key that is not in the shard where the index places it is a fault.
    """
    weight_map = _weight_map(index)
    contents = read_files(sorted(set(weight_map.values())))
    if not contents.faults:  # A damaged shard is named once, not for each of its keys.
        for key, file in weight_map.items():
            if key not in contents.entries or contents.entries[key].chunks[0].file != file:
                contents.faults.append(f"{index} places {key} in {file.name}, which does not hold it")
    return contents
