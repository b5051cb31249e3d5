"""The description of a checkpoint, common to DCP and safetensors."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path, PurePosixPath, PureWindowsPath

from .._internal.files import stamp

Shape = tuple[int, ...]
MAX_METADATA_BYTES = 1 << 30


class CheckpointError(ValueError):
    """A checkpoint is absent, damaged or not what was expected."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """A rectangular block of a tensor, and the range of bytes in a file that holds it."""

    offsets: Shape
    sizes: Shape
    file: Path
    start: int
    length: int
    archived: bool
    """True: the bytes are a `torch.save` archive. False: they are the raw elements."""


@dataclass(frozen=True, slots=True)
class Entry:
    """The shape, dtype and location of what is stored under one key."""

    shape: Shape
    dtype: str
    """torch's name for the dtype, without `torch.`, or `object` for a value that is not a tensor."""
    chunks: tuple[Chunk, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def is_tiled(self) -> bool:
        """Return whether the chunks cover every element exactly once.

        By inclusion-exclusion, a box is the signed sum of the orthants at its corners. So the boxes tile the tensor
        exactly when their signed corners cancel down to those of the whole tensor. The time is linear in the number of
        chunks.
        """
        if not prod(self.shape):
            return True
        boxes = {(chunk.offsets, chunk.sizes) for chunk in self.chunks if prod(chunk.sizes)}
        whole = ((0,) * len(self.shape), self.shape)
        if len(boxes) < 2 or any(len(part) != len(self.shape) for box in boxes for part in box):
            return boxes == {whole}
        split_dims = []
        for d, size in enumerate(self.shape):
            if any((offsets[d], sizes[d]) != (0, size) for offsets, sizes in boxes):
                split_dims.append(d)
        if len(split_dims) > 8:
            raise CheckpointError("a tensor is cut along more than 8 dimensions")
        corners: Counter[Shape] = Counter()
        for (offsets, sizes), weight in (*((box, 1) for box in boxes), (whole, -1)):
            for far in product((0, 1), repeat=len(split_dims)):  # 1 picks the far end of a dimension.
                corner = tuple(offsets[d] + sizes[d] * is_far for d, is_far in zip(split_dims, far, strict=True))
                corners[corner] += weight * (-1) ** sum(far)
        return not any(corners.values())


@dataclass
class Contents:
    """The entries of a checkpoint by key, and the faults found in its files."""

    entries: dict[str, Entry] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    """A message for each file that is missing, truncated or in conflict with another."""
    stamps: dict[Path, tuple[int, int] | None] = field(default_factory=dict, compare=False)
    """The size and modification time of each file when its metadata was read."""

    def check_files(self) -> None:
        """Add a fault for each file that is absent or ends before its last chunk does."""
        needed: dict[Path, int] = {}
        for entry in self.entries.values():
            for chunk in entry.chunks:
                needed[chunk.file] = max(needed.get(chunk.file, 0), chunk.start + chunk.length)
        self.stamps = {file: stamp(file) for file in needed}
        for file, length in sorted(needed.items()):
            if not file.is_file():
                self.faults.append(f"{file} is missing")
            elif (size := file.stat().st_size) < length:
                self.faults.append(f"{file} is short: {size} of {length} bytes")

    def check_unchanged(self) -> None:
        """Raise if a file has changed since its metadata was read. Tensors read meanwhile may mix two versions."""
        for file, before in self.stamps.items():
            if stamp(file) != before:
                raise CheckpointError(f"{file} was written to while it was being read")


def inside(folder: Path, name: str) -> Path:
    """Return `folder / name` for a file that metadata names, and raise if the name points outside `folder`.

    Symbolic links are not resolved, so those in a Hugging Face cache still work.
    """
    if PureWindowsPath(name).anchor or ".." in PurePosixPath(name.replace("\\", "/")).parts:
        raise CheckpointError(f"the metadata in {folder} points outside it, to {name!r}")
    return folder / name


def shape_of(values: object) -> Shape:
    """Return `values` as a tuple, and raise ValueError unless they are all non-negative integers."""
    if not isinstance(values, list | tuple) or not all(type(value) is int and value >= 0 for value in values):
        raise ValueError(f"{values!r:.80} is not a list of sizes")
    return tuple(values)
