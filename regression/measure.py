"""How far apart two values are."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from . import sketch

SSIM_FRAMES = 16
_WINDOW = 7


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The largest difference, as a share of the largest expected value. Infinite for another shape or a new NaN."""
    if expected.shape != actual.shape:
        return math.inf
    moved = (expected != actual) & ~((expected != expected) & (actual != actual))
    if not moved.any():
        return 0.0
    finite = expected[np.isfinite(expected)]
    largest = max(abs(float(finite.max(initial=0))), abs(float(finite.min(initial=0))))
    error = float(np.abs(expected[moved].astype(np.float64) - actual[moved]).max())
    return error / largest if largest and math.isfinite(error) else math.inf


@dataclass(frozen=True)
class Measure:
    summary: str
    error: float = math.inf
    psnr: float | None = None
    """In dB; for pictures and videos only."""


def _ssim(expected: np.ndarray, actual: np.ndarray, levels: tuple[float, float]) -> str:
    try:
        from skimage.metrics import structural_similarity
    except ImportError:
        return "SSIM not measured (it needs scikit-image)"
    if min(expected.shape[1:3]) < _WINDOW:
        return "too small for SSIM"
    chosen = sketch.chosen_frames(len(expected), SSIM_FRAMES)
    pairs = ((sketch.unit(expected[i], *levels), sketch.unit(actual[i], *levels)) for i in chosen)
    mean = np.mean([structural_similarity(*pair, data_range=1, channel_axis=-1) for pair in pairs])
    return f"SSIM {mean:.4f}" + (f" over {len(chosen)} frames" if len(chosen) < len(expected) else "")


def measure_frames(expected: np.ndarray, actual: np.ndarray) -> Measure:
    """Both are [frames, height, width, 3]. One frame at a time, so that a long video needs little memory."""
    low, high = sketch.value_range(expected)
    pairs = list(zip(expected, actual, strict=True))
    squares = np.array([np.square((a.astype(np.float64) - b) / (high - low)).mean() for a, b in pairs])
    mean = float(np.nan_to_num(squares.mean(), nan=math.inf, posinf=math.inf))
    psnr = -10 * math.log10(mean) if mean else math.inf
    summary = f"PSNR {psnr:.1f} dB, {_ssim(expected, actual, (low, high))}"
    if len(pairs) > 1 and mean:
        summary += f", from frame {np.flatnonzero(squares)[0]} on"
    return Measure(summary, max(relative_error(a, b) for a, b in pairs), psnr)


def measure(expected: Any, actual: Any) -> Measure:
    """For two values that are known to differ."""
    if isinstance(expected, str) and isinstance(actual, str):
        at = next((i for i, (a, b) in enumerate(zip_longest(expected, actual)) if a != b), len(expected))
        return Measure(f"from character {at}: {expected[at : at + 40]!r} -> {actual[at : at + 40]!r}")
    one, other = sketch.as_array(expected), sketch.as_array(actual)
    if one is None or other is None:
        return Measure("the contents differ")
    if one.shape != other.shape:
        return Measure(f"shape {list(one.shape)} -> {list(other.shape)}")
    pixels, moved = sketch.frames(one), sketch.frames(other)
    if pixels is not None and moved is not None and not np.array_equal(pixels, moved):
        return measure_frames(pixels, moved)
    error, places = relative_error(one, other), one != other
    if not error:
        return Measure("equal numbers, in another type or with zeros of another sign", 0.0)
    first = [int(i) for i in np.unravel_index(places.argmax(), places.shape)]
    return Measure(
        f"{places.sum()} of {one.size} values differ, the first at {first}; relative error {error:.2g}", error
    )
