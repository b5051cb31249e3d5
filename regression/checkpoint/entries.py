"""The description of a checkpoint that both formats share."""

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
    """A box of a tensor, and the bytes that hold it."""

    offsets: Shape
    sizes: Shape
    file: Path
    start: int
    length: int
    archived: bool
    """True: the bytes are a `torch.save` archive. False: they are the raw elements."""


@dataclass(frozen=True, slots=True)
class Entry:
    shape: Shape
    dtype: str
    """As torch names it, without `torch.`; `object` for what is not a tensor."""
    chunks: tuple[Chunk, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def is_tiled(self) -> bool:
        """Whether the chunks cover every element exactly once.

        A box is the signed sum of the orthants at its corners, so the boxes tile the tensor exactly when their signed
        corners cancel down to its own. That takes time in proportion to the number of chunks.
        """
        if not prod(self.shape):
            return True
        boxes = {(chunk.offsets, chunk.sizes) for chunk in self.chunks if prod(chunk.sizes)}
        whole = ((0,) * len(self.shape), self.shape)
        if len(boxes) < 2 or any(len(part) != len(self.shape) for box in boxes for part in box):
            return boxes == {whole}
        cut = [d for d, size in enumerate(self.shape) if any((box[0][d], box[1][d]) != (0, size) for box in boxes)]
        if len(cut) > 8:
            raise CheckpointError("a tensor is cut along more than 8 dimensions")
        corners: Counter[Shape] = Counter()
        for (offsets, sizes), weight in (*((box, 1) for box in boxes), (whole, -1)):
            for far in product((0, 1), repeat=len(cut)):
                corner = tuple(offsets[d] + sizes[d] * is_far for d, is_far in zip(cut, far, strict=True))
                corners[corner] += weight * (-1) ** sum(far)
        return not any(corners.values())


@dataclass
class Contents:
    entries: dict[str, Entry] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    """Missing, short or contradictory files."""
    stamps: dict[Path, tuple[int, int] | None] = field(default_factory=dict, compare=False)
    """The size and time of each file when its metadata was read."""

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
    """A file that metadata names. Only the name is judged, so the links in a Hugging Face cache still work."""
    if PureWindowsPath(name).anchor or ".." in PurePosixPath(name.replace("\\", "/")).parts:
        raise CheckpointError(f"the metadata in {folder} points outside it, to {name!r}")
    return folder / name


def shape_of(values: object) -> Shape:
    if not isinstance(values, list | tuple) or not all(type(value) is int and value >= 0 for value in values):
        raise ValueError(f"{values!r:.80} is not a list of sizes")
    return tuple(values)
