"""Makes the small previews that a golden stores, so that a failure can show how much a value changed."""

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
"""The number of characters that the sketches of all of a golden's outputs share."""
MAX_VALUES, MIN_SIDE, MAX_SIDE, MAX_FRAMES = 512, 16, 32, 3
_STRIDE = (math.sqrt(5) - 1) / 2  # The golden ratio, so that samples never line up with a row or a channel.


def _leaves(value: Any) -> Iterator[Any]:
    """Yield the numbers, numeric arrays and plain tensors in a nest of values."""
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


def _to_numpy(x: "Tensor") -> np.ndarray:
    """Copy a tensor to a NumPy array. Narrow floats become float32, and complex numbers become pairs of reals."""
    import torch

    x = x.detach().cpu().resolve_conj().resolve_neg()
    if x.is_floating_point() and x.element_size() < 4:
        return x.float().numpy()
    if x.is_complex():
        x = torch.view_as_real(x)
    return x.clone().numpy()


def as_array(value: Any) -> np.ndarray | None:
    """Convert a tensor, an image, a number or a table of numbers to a NumPy array. Return None for anything else."""
    if is_numeric_array(value):
        return value
    value = plain(value)
    if _is_plain_tensor(value):
        with unobserved():
            return _to_numpy(value)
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
    """Return up to `count` sorted indices, spread over `range(size)`."""
    if size <= count:
        return np.arange(size)
    return np.sort(np.arange(1, count + 1) * _STRIDE % 1 * size).astype(np.int64)


def sample(value: Any, count: int) -> np.ndarray:
    """Return up to `count` of the numbers in a nest, as float32. Their positions depend only on the shapes."""
    parts = [np.zeros(0)]
    for leaf in _leaves(value):
        if is_tensor(leaf):
            with unobserved():
                parts.append(_to_numpy(leaf.detach().flatten()[_positions(leaf.numel(), count)]).ravel())
        elif isinstance(leaf, np.ndarray):
            parts.append(leaf.flat[_positions(leaf.size, count)])
        else:
            parts.append(np.array([leaf if isinstance(leaf, float) or abs(leaf) < 1 << 63 else math.inf]))
    numbers = np.concatenate(parts)
    with np.errstate(over="ignore"):
        return numbers[_positions(len(numbers), count)].astype("<f4")


def pack(array: np.ndarray) -> str:
    """Encode the bytes of an array as base64."""
    return base64.b64encode(array.tobytes()).decode()


def unpack(text: str, dtype: str = "<f4") -> np.ndarray:
    """Decode the text from `pack` to a flat array."""
    return np.frombuffer(base64.b64decode(text), dtype)


def frames(array: np.ndarray, alpha: bool = False) -> np.ndarray | None:
    """Return the array as [frames, height, width, 3], or None if it does not look like pixels.

    It must have the shape of a colour picture or a video, or be a 2-D uint8 picture in grey. With `alpha`, a fourth
    channel is kept.
    """
    while array.ndim > 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 2 and array.dtype == np.uint8:
        array = array[..., None].repeat(3, -1)
    if array.ndim == 3:
        array = array[None]
    if array.ndim == 4 and array.size:
        for axis in (3, 0, 1):  # The channel axis of THWC, CTHW and TCHW.
            if array.shape[axis] == 3 or (array.shape[axis] == 4 and array.dtype in (np.uint8, np.uint16)):
                moved = np.moveaxis(array, axis, 3)[..., : 4 if alpha else 3]
                if min(moved.shape[1:3]) >= MIN_SIDE:
                    return moved
    return None


def value_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return the values that stand for black and for white."""
    if pixels.dtype in (np.uint8, np.uint16):
        return 0, np.iinfo(pixels.dtype).max
    finite = pixels[np.isfinite(pixels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    for black, white in ((0, 1), (-1, 1)):
        if black <= low and high <= white:
            return black, white
    return low, max(high, low + 1)


def unit(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """Rescale pixels from [low, high] to [0, 1], clipping what lies outside."""
    return np.nan_to_num((pixels.astype(np.float64) - low) / (high - low)).clip(0, 1)


def chosen_frames(total: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced frame indices, from the first frame to the last."""
    count = min(count, total)
    return [i * (total - 1) // max(count - 1, 1) for i in range(count)]


def thumbnail(pixels: np.ndarray, shape: tuple[int, ...], low: float, high: float) -> np.ndarray:
    """Shrink pixels to uint8 of `shape` (frames, height, width), averaging blocks of evenly spaced frames."""
    small = unit(pixels[chosen_frames(len(pixels), shape[0])], low, high)
    for axis in (1, 2):
        edges = np.arange(shape[axis] + 1) * small.shape[axis] // shape[axis]
        widths = np.diff(edges).reshape([-1 if i == axis else 1 for i in range(4)])
        small = np.add.reduceat(small, edges[:-1], axis) / widths
    return (small * 255).round().astype(np.uint8)


@dataclass(frozen=True)
class Sketch:
    """The preview of one output, parsed from its text in a golden."""

    kind: str
    """One of `text`, `text-start`, `thumbnail`, `values` (every value, as float32) and `sample` (some values)."""
    data: Any
    shape: tuple[int, ...] = ()
    """The shape of the whole value. For a thumbnail, it is the (frames, height, width) of the original."""
    levels: tuple[float, float] = (0, 1)
    """For a thumbnail, the original values that stand for black and for white."""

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


def _shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _sketch(value: Any, room: int) -> str:
    """Encode the most informative preview of `value` that fits in about `room` characters."""
    if isinstance(value, str):
        return f"text {value}" if len(value) <= room // 2 else f"text-start {value[: room // 2]}"
    if (array := as_array(value)) is None:
        return f"sample  {pack(sample(value, STAGE_VALUES))}"
    if (pixels := frames(array)) is not None:
        count, longest = min(len(pixels), MAX_FRAMES), max(pixels.shape[1:3])
        side = min(MAX_SIDE, longest, math.isqrt(room // 4 // count))  # An RGB pixel is 4 base64 characters.
        if side >= 8:
            shape = (count, *(max(1, size * side // longest) for size in pixels.shape[1:3]))
            low, high = value_range(pixels)
            data = pack(thumbnail(pixels, shape, low, high))
            return f"thumbnail {_shape_text(pixels.shape[:3])} {_shape_text(shape)} {low} {high} {data}"
    if array.size <= min(MAX_VALUES, room * 3 // 16):  # Three float32 values are 16 base64 characters.
        return f"values {_shape_text(array.shape)} {pack(sample(array, array.size))}"
    return f"sample {_shape_text(array.shape)} {pack(sample(array, min(48, room * 3 // 16)))}"


def sketches(outputs: Mapping[str, Any]) -> dict[str, str]:
    """Encode a preview of each output, in about BUDGET characters in all.

    Small outputs go first, and pass their unused room on to the large ones.
    """
    result, room = {}, BUDGET
    needs = {name: len(_sketch(value, BUDGET)) if len(outputs) > 1 else 0 for name, value in outputs.items()}
    for i, name in enumerate(sorted(outputs, key=needs.__getitem__)):
        result[name] = _sketch(outputs[name], max(room, 0) // (len(outputs) - i))
        room -= len(result[name])
    return {name: result[name] for name in outputs}
