"""Reads safetensors headers. The library's reader would reject a short file without saying which keys it held."""

import json
from collections.abc import Iterable
from math import prod
from pathlib import Path

from .entries import CheckpointError, Chunk, Contents, Entry, inside, shape_of

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {
    "BOOL": ("bool", 1),
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}


def _header(path: Path) -> dict[str, Entry]:
    with path.open("rb", buffering=0) as file:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        if length > MAX_HEADER_BYTES:
            raise ValueError("it does not start with a header")
        if len(prefix) < 8 or len(text := file.read(length)) < length:
            raise ValueError("it is short, and ends within its header")
    entries = {}
    for key, item in json.loads(text).items():
        if key != "__metadata__":
            shape, (begin, end) = shape_of(item["shape"]), shape_of(item["data_offsets"])
            dtype, width = _DTYPES.get(item["dtype"], (item["dtype"], None))
            if width and end - begin != prod(shape) * width:
                raise ValueError(f"{key} has {end - begin} bytes for {dtype} {list(shape)}")
            chunk = Chunk((0,) * len(shape), shape, path, 8 + length + begin, end - begin, archived=False)
            entries[key] = Entry(shape, dtype, (chunk,))
    return entries


def read_files(paths: Iterable[Path]) -> Contents:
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


def weight_map(index: Path) -> dict[str, Path]:
    try:
        names = json.loads(index.read_bytes())["weight_map"]
        files = {name: inside(index.parent, name) for name in set(names.values())}
    except CheckpointError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{index} is not a safetensors index: {error!r}") from None
    return {key: files[name] for key, name in names.items()}


def read_index(index: Path) -> Contents:
    """The shards' headers say what exists. Where the index disagrees with them, that is a fault."""
    promised = weight_map(index)
    contents = read_files(sorted(set(promised.values())))
    found = {key: entry.chunks[0].file for key, entry in contents.entries.items()}
    readable = set(found.values())
    for key, file in promised.items():
        if file in readable and found.get(key) != file:
            contents.faults.append(f"{index} places {key} in {file.name}, which does not hold it")
    return contents
