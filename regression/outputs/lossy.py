"""Tells the noise of a lossy encoder from a wrong file. Encoders vary by build, so their bytes cannot be compared.

An outline is a coarse form of a picture, a video or a sound, which encoding hardly moves.
"""

import math
from collections.abc import Mapping

import numpy as np

from ..values import preview
from .decoding import Decoded

FINE, COARSE = "fine-outline", "coarse-outline"
"""The first word of an outline's text: `FINE` if the file was encoded at high quality, and `COARSE` otherwise."""
MAX_LEVELS = {FINE: (4, 1), COARSE: (20, 4)}
"""The largest and the mean difference allowed between two outlines, of 255 levels. For sound, a level is 0.25 dB."""
FINE_PSNR = 35
"""The lowest PSNR, in dB, allowed for any frame at high quality. It applies only where both files are available."""
_BLOCK_SIDE, _CELLS, _WINDOWS, _QUIETEST_DB = 8, 3200, 32, -60


def _picture_outline(pixels: np.ndarray) -> np.ndarray:
    """Return the mean colours of a grid over each frame. The more frames there are, the coarser it is."""
    max_cells_per_side = min(max(math.isqrt(_CELLS // len(pixels)), 2), 16)
    grid = [min(max(side // _BLOCK_SIDE, 1), max_cells_per_side) for side in pixels.shape[1:3]]
    white = np.iinfo(pixels.dtype).max
    return np.concatenate([preview.thumbnail(frame[None], (1, *grid), 0, white).ravel() for frame in pixels])


def _sound_outline(sound: np.ndarray) -> np.ndarray:
    """Return the loudness of each channel in successive windows of time."""
    full_scale = 1 if sound.dtype.kind == "f" else np.iinfo(sound.dtype).max
    windows = np.array_split(sound / full_scale, min(_WINDOWS, sound.shape[1]), 1)
    power = np.array([np.square(window).mean(1) for window in windows])
    decibels = 10 * np.log10(power.clip(10 ** (_QUIETEST_DB / 10), 1))
    return (4 * (decibels - _QUIETEST_DB)).round().astype(np.uint8).ravel()


def outlines(decoded: Decoded, is_fine: bool) -> dict[str, str]:
    """Describe each value of a lossy file as text: an array by its outline and shape. `moved` compares the results."""
    texts = {}
    for name, value in decoded.values.items():
        if not isinstance(value, np.ndarray):
            texts[name] = str(value)
            continue
        if name in decoded.sounds:
            outline = _sound_outline(value)
        else:
            pixels = np.atleast_3d(value)
            outline = _picture_outline(pixels[None] if pixels.ndim == 3 else pixels)
        texts[name] = f"{FINE if is_fine else COARSE} {preview.pack(outline)}"
        texts[f"{name}: shape"] = str(list(value.shape))
    return texts


def _difference(then: str, now: str) -> str:
    """Say how two unequal texts differ, or return "" if they are outlines within an encoder's noise."""
    one_kind, _, one = then.partition(" ")
    other_kind, _, other = now.partition(" ")
    if not {one_kind, other_kind} <= MAX_LEVELS.keys():
        return f"{then:.80} -> {now:.80}"
    if len(one) != len(other):
        return "it has another size"
    try:
        gaps = np.abs(preview.unpack(one, "u1").astype(int) - preview.unpack(other, "u1"))
    except ValueError:
        return "its outline is damaged"
    worst, mean = MAX_LEVELS[FINE if one_kind == other_kind == FINE else COARSE]
    if gaps.max(initial=0) <= worst and gaps.sum() <= mean * gaps.size:
        return ""
    return f"its outline moved by up to {gaps.max()} of 255 levels, which is more than an encoder's noise"


def moved(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Return how each entry differs. Outlines may differ by an encoder's noise, and other texts not at all."""
    names = [name for name in {**then, **now} if then.get(name) != now.get(name)]
    found = {name: _difference(then.get(name, "absent"), now.get(name, "absent")) for name in names}
    return {name: difference for name, difference in found.items() if difference}
