"""How far apart two values are."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from .._internal.extras import MissingExtra, import_from_media_extra
from . import preview
from .closeness import error_between, scale_of

SSIM_FRAMES = 16
_WINDOW = 7


@dataclass(frozen=True)
class Measure:
    summary: str
    psnr: float | None = None
    """In dB; for pictures and videos only."""
    worst_psnr: float | None = None
    """That of the frame that differs most."""


def _ssim(expected: np.ndarray, actual: np.ndarray, levels: tuple[float, float]) -> str:
    try:
        structural_similarity = import_from_media_extra("skimage.metrics").structural_similarity
    except MissingExtra as error:
        return f"SSIM not measured ({error})"
    if min(expected.shape[1:3]) < _WINDOW:
        return "too small for SSIM"
    chosen = preview.chosen_frames(len(expected), SSIM_FRAMES)
    pairs = ((preview.unit(expected[i], *levels), preview.unit(actual[i], *levels)) for i in chosen)
    mean = np.mean([structural_similarity(*pair, data_range=1, channel_axis=-1) for pair in pairs])
    return f"SSIM {mean:.4f}" + (f" over {len(chosen)} frames" if len(chosen) < len(expected) else "")


def _decibels(mean_square: float) -> float:
    mean_square = float(np.nan_to_num(mean_square, nan=math.inf, posinf=math.inf))
    return -10 * math.log10(mean_square) if mean_square else math.inf


def measure_frames(expected: np.ndarray, actual: np.ndarray) -> Measure:
    """Both are [frames, height, width, channels]. One frame at a time, so that a long video needs little memory."""
    low, high = preview.value_range(expected)
    peak = high - low
    if expected.dtype.kind == "f" and peak > 2:  # It has no nominal range, and an outlier must not pass for one.
        peak = min(peak, 2 * scale_of(expected))
    pairs = zip(expected, actual, strict=True)
    squares = np.array([np.square((a.astype(np.float64) - b) / peak).mean() for a, b in pairs])
    psnr = _decibels(squares.mean())
    summary = f"PSNR {psnr:.1f} dB, {_ssim(expected, actual, (low, high))}"
    if len(squares) > 1 and squares.any():
        summary += f", from frame {np.flatnonzero(squares)[0]} on"
    return Measure(summary, psnr, _decibels(squares.max()))


def measure(expected: Any, actual: Any) -> Measure:
    """For two values that are known to differ."""
    if isinstance(expected, str) and isinstance(actual, str):
        at = next((i for i, (a, b) in enumerate(zip_longest(expected, actual)) if a != b), len(expected))
        return Measure(f"from character {at}: {expected[at : at + 40]!r} -> {actual[at : at + 40]!r}")
    one, other = preview.as_array(expected), preview.as_array(actual)
    if one is None or other is None:
        return Measure("the contents differ")
    if one.shape != other.shape:
        return Measure(f"shape {list(one.shape)} -> {list(other.shape)}")
    pixels, moved = preview.frames(one, alpha=True), preview.frames(other, alpha=True)
    is_light = one.dtype.kind == "f" or one.dtype.name in ("uint8", "uint16")  # Other integers are ids.
    if is_light and pixels is not None and moved is not None and not np.array_equal(pixels, moved):
        return measure_frames(pixels, moved)
    places = (one != other) & ~((one != one) & (other != other))
    if not places.any():
        return Measure("equal numbers, in another type or with zeros of another sign")
    first = [int(i) for i in np.unravel_index(places.argmax(), places.shape)]
    summary = f"{places.sum()} of {one.size} values differ, the first at {first}"
    if one.dtype.kind == other.dtype.kind == "f":
        summary += f"; relative error {error_between(one, other):.2g}"
    return Measure(summary)
