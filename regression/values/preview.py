"""The little that a golden keeps of a value, so that a failure can show how much it moved."""

import base64
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..digest import is_tensor, plain, unobserved

if TYPE_CHECKING:
    from torch import Tensor

STAGE_VALUES = 9
BUDGET = 5400
"""Characters for the sketches of all outputs."""
MAX_VALUES, MIN_SIDE, MAX_SIDE, MAX_FRAMES = 512, 16, 32, 3
_STRIDE = (math.sqrt(5) - 1) / 2  # Falls into step with no row or channel.


def _leaves(value: Any) -> Iterator[Any]:
    value = value if is_numeric_array(value) else plain(value)
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif isinstance(value, int | float) or _is_plain_tensor(value) or is_numeric_array(value):
        yield value


def is_numeric_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biuf"


def _is_plain_tensor(value: Any) -> bool:
    return is_tensor(value) and type(value).__name__ in ("Tensor", "Parameter")


def _host(x: "Tensor") -> np.ndarray:
    """A copy in a type that NumPy has."""
    import torch

    x = x.detach().cpu().resolve_conj().resolve_neg()
    narrow = x.is_floating_point() and x.element_size() < 4
    return (x.float() if narrow else (torch.view_as_real(x) if x.is_complex() else x).clone()).numpy()


def as_array(value: Any) -> np.ndarray | None:
    """A tensor, an image, a number or a table of numbers; None for anything else."""
    if is_numeric_array(value):
        return value
    value = plain(value)
    if _is_plain_tensor(value):
        with unobserved():
            return _host(value)
    if isinstance(value, list | tuple) and any(map(is_tensor, _leaves(value))):
        parts = [as_array(item) for item in value]
        alike = all(part is not None and part.shape == parts[0].shape for part in parts)  # type: ignore[union-attr]
        return np.stack(parts) if alike else None  # type: ignore[arg-type]
    try:
        array = np.array(value if isinstance(value, int | float | list | tuple) else None)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def _positions(size: int, count: int) -> np.ndarray:
    return np.arange(size) if size <= count else np.sort(np.arange(1, count + 1) * _STRIDE % 1 * size).astype(np.int64)


def sample(value: Any, count: int) -> np.ndarray:
    """Up to `count` of the numbers in a nest, from places that depend on its shapes alone."""
    parts = [np.zeros(0)]
    for leaf in _leaves(value):
        if is_tensor(leaf):
            with unobserved():
                parts.append(_host(leaf.detach().flatten()[_positions(leaf.numel(), count)]).ravel())
        elif isinstance(leaf, np.ndarray):
            parts.append(leaf.flat[_positions(leaf.size, count)])
        else:
            parts.append(np.array([leaf if isinstance(leaf, float) or abs(leaf) < 1 << 63 else math.inf]))
    numbers = np.concatenate(parts)
    with np.errstate(over="ignore"):
        return numbers[_positions(len(numbers), count)].astype("<f4")


def pack(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def unpack(text: str, dtype: str = "<f4") -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


def frames(array: np.ndarray, alpha: bool = False) -> np.ndarray | None:
    """[frames, height, width, 3] if the shape is that of a colour picture or a video, or of grey uint8 pixels.

    With `alpha`, a fourth channel is kept.
    """
    while array.ndim > 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 2 and array.dtype == np.uint8:
        array = array[..., None].repeat(3, -1)
    if array.ndim == 3:
        array = array[None]
    if array.ndim == 4 and array.size:
        for axis in (3, 0, 1):
            if array.shape[axis] == 3 or (array.shape[axis] == 4 and array.dtype in (np.uint8, np.uint16)):
                moved = np.moveaxis(array, axis, 3)[..., : 4 if alpha else 3]
                if min(moved.shape[1:3]) >= MIN_SIDE:
                    return moved
    return None


def value_range(pixels: np.ndarray) -> tuple[float, float]:
    """What stands for black and white."""
    if pixels.dtype in (np.uint8, np.uint16):
        return 0, np.iinfo(pixels.dtype).max
    finite = pixels[np.isfinite(pixels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    return next(((a, b) for a, b in ((0, 1), (-1, 1)) if a <= low and high <= b), (low, max(high, low + 1)))


def unit(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.nan_to_num((pixels.astype(np.float64) - low) / (high - low)).clip(0, 1)


def chosen_frames(total: int, count: int) -> list[int]:
    count = min(count, total)
    return [i * (total - 1) // max(count - 1, 1) for i in range(count)]


def thumbnail(pixels: np.ndarray, shape: tuple[int, ...], low: float, high: float) -> np.ndarray:
    """uint8 means over blocks, of the first, middle and last frames."""
    small = unit(pixels[chosen_frames(len(pixels), shape[0])], low, high)
    for axis in (1, 2):
        edges = np.arange(shape[axis] + 1) * small.shape[axis] // shape[axis]
        widths = np.diff(edges).reshape([-1 if i == axis else 1 for i in range(4)])
        small = np.add.reduceat(small, edges[:-1], axis) / widths
    return (small * 255).round().astype(np.uint8)


@dataclass(frozen=True)
class Sketch:
    kind: str
    """`text`, `text-start`, `thumbnail`, `values` (all, as float32) or `sample`."""
    data: Any
    shape: tuple[int, ...] = ()
    """Of the whole value; for a thumbnail, of its frames."""
    levels: tuple[float, float] = (0, 1)

    @classmethod
    def loads(cls, text: str) -> "Sketch":
        kind, _, rest = text.partition(" ")
        if kind in ("text", "text-start"):
            return cls(kind, rest)
        sizes, *details, data = rest.split(" ")
        shape = tuple(int(size) for size in sizes.split("x") if size)
        if kind == "thumbnail":
            small, low, high = details
            pixels = unpack(data, "u1").reshape(*map(int, small.split("x")), 3)
            return cls(kind, pixels, shape, (float(low), float(high)))
        return cls(kind, unpack(data).reshape(shape) if kind == "values" else unpack(data), shape)


def _sizes(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _sketch(value: Any, room: int) -> str:
    if isinstance(value, str):
        return f"text {value}" if len(value) <= room // 2 else f"text-start {value[: room // 2]}"
    if (array := as_array(value)) is None:
        return f"sample  {pack(sample(value, STAGE_VALUES))}"
    if (pixels := frames(array)) is not None:
        count, longest = min(len(pixels), MAX_FRAMES), max(pixels.shape[1:3])
        side = min(MAX_SIDE, longest, math.isqrt(room // 4 // count))
        if side >= 8:
            shape = (count, *(max(1, size * side // longest) for size in pixels.shape[1:3]))
            low, high = value_range(pixels)
            data = pack(thumbnail(pixels, shape, low, high))
            return f"thumbnail {_sizes(pixels.shape[:3])} {_sizes(shape)} {low} {high} {data}"
    if array.size <= min(MAX_VALUES, room * 3 // 16):
        return f"values {_sizes(array.shape)} {pack(sample(array, array.size))}"
    return f"sample {_sizes(array.shape)} {pack(sample(array, min(48, room * 3 // 16)))}"


def sketches(outputs: Mapping[str, Any]) -> dict[str, str]:
    """What the small ones leave of their shares goes to the large ones."""
    result, room = {}, BUDGET
    needs = {name: len(_sketch(value, BUDGET)) if len(outputs) > 1 else 0 for name, value in outputs.items()}
    for i, name in enumerate(sorted(outputs, key=needs.__getitem__)):
        result[name] = _sketch(outputs[name], max(room, 0) // (len(outputs) - i))
        room -= len(result[name])
    return {name: result[name] for name in outputs}
