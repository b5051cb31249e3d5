"""Summarizes how two values differ: PSNR and SSIM for pixels, and the first difference for text and numbers."""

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
    """A one-line summary of a difference, with its PSNR where there is one."""

    summary: str
    psnr: float | None = None
    """The PSNR in dB, for pictures and videos only."""
    worst_psnr: float | None = None
    """The PSNR of the frame that differs most."""


def _ssim(expected: np.ndarray, actual: np.ndarray, levels: tuple[float, float]) -> str:
    """Return a phrase that gives the mean SSIM over up to SSIM_FRAMES frames, or says why there is none."""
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
    """Convert a mean squared error, relative to the peak value, to a PSNR."""
    mean_square = float(np.nan_to_num(mean_square, nan=math.inf, posinf=math.inf))
    return -10 * math.log10(mean_square) if mean_square else math.inf


def measure_frames(expected: np.ndarray, actual: np.ndarray) -> Measure:
    """Return the PSNR and SSIM of two arrays of shape [frames, height, width, channels].

    Frames are compared one at a time, so that a long video needs little memory.
    """
    low, high = preview.value_range(expected)
    peak = high - low
    if expected.dtype.kind == "f" and peak > 2:  # The data has no nominal range, so keep an outlier from setting it.
        peak = min(peak, 2 * scale_of(expected))
    pairs = zip(expected, actual, strict=True)
    frame_mse = np.array([np.square((a.astype(np.float64) - b) / peak).mean() for a, b in pairs])
    psnr = _decibels(frame_mse.mean())
    summary = f"PSNR {psnr:.1f} dB, {_ssim(expected, actual, (low, high))}"
    if len(frame_mse) > 1 and frame_mse.any():
        summary += f", from frame {np.flatnonzero(frame_mse)[0]} on"
    return Measure(summary, psnr, _decibels(frame_mse.max()))


def measure(expected: Any, actual: Any) -> Measure:
    """Describe the difference between two values that are known to differ."""
    if isinstance(expected, str) and isinstance(actual, str):
        at = next((i for i, (a, b) in enumerate(zip_longest(expected, actual)) if a != b), len(expected))
        return Measure(f"from character {at}: {expected[at : at + 40]!r} -> {actual[at : at + 40]!r}")
    one, other = preview.as_array(expected), preview.as_array(actual)
    if one is None or other is None:
        return Measure("the contents differ")
    if one.shape != other.shape:
        return Measure(f"shape {list(one.shape)} -> {list(other.shape)}")
    pixels, other_pixels = preview.frames(one, alpha=True), preview.frames(other, alpha=True)
    may_be_pixels = one.dtype.kind == "f" or one.dtype.name in ("uint8", "uint16")  # Other integer types hold ids.
    if may_be_pixels and pixels is not None and other_pixels is not None and not np.array_equal(pixels, other_pixels):
        return measure_frames(pixels, other_pixels)
    both_nan = (one != one) & (other != other)
    differs = (one != other) & ~both_nan
    if not differs.any():
        return Measure("equal numbers, in another type or with zeros of another sign")
    first = [int(i) for i in np.unravel_index(differs.argmax(), differs.shape)]
    summary = f"{differs.sum()} of {one.size} values differ, the first at {first}"
    if one.dtype.kind == other.dtype.kind == "f":
        summary += f"; relative error {error_between(one, other):.2g}"
    return Measure(summary)
