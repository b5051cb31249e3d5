"""Judges pictures of the shape world from their pixels alone. Pictures are [3, height, width], from 0 to 255."""

import numpy as np

from cosmos_ref.train.world import COLOURS, DIRECTIONS, GREY

MIN_OVERLAP = 0.88
"""Intersection over union. A circle and a square of one area reach 0.83."""
# Whether a point is inside a shape of area 1 whose centroid is the origin. They are not the renderer's.
OUTLINES = {
    "circle": lambda x, y: x * x + y * y <= 1 / np.pi,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) <= 0.5,
    "triangle": lambda x, y: (y <= 2**0.5 / 3) & (2 * abs(x) <= y + 2 * 2**0.5 / 3),
}


def figure(picture):
    """The pixels that are not grey, or None unless they are between 3% and 30% of the picture."""
    mask = abs(picture - np.reshape(GREY, (3, 1, 1))).max(0) > 48
    return mask if 0.03 <= mask.mean() <= 0.3 else None


def centre(picture):
    """(x, y)"""
    return None if (mask := figure(picture)) is None else np.argwhere(mask).mean(0)[::-1] + 0.5


def colour(picture):
    """The one that is nearest to at least 90% of the figure's pixels."""
    if (mask := figure(picture)) is None:
        return None
    nearest = np.linalg.norm(picture[:, mask].T[:, None] - np.array([*COLOURS.values()]), axis=2).argmin(1)
    counts = np.bincount(nearest)
    return [*COLOURS][counts.argmax()] if counts.max() >= 0.9 * len(nearest) else None


def shape(picture):
    """The outline, of the same area and centre, that the figure fills best, if it fills it well."""
    if (mask := figure(picture)) is None:
        return None
    x, y = ((np.indices(mask.shape)[::-1] + 0.5) - centre(picture)[:, None, None]) / mask.sum() ** 0.5
    overlaps = {name: (inside(x, y) & mask).sum() / (inside(x, y) | mask).sum() for name, inside in OUTLINES.items()}
    best = max(overlaps, key=overlaps.get)
    return best if overlaps[best] >= MIN_OVERLAP else None


def direction(clip):
    """Of [3, frames, height, width]: 8 pixels or more, at most half of that sideways, and no jump of over 5."""
    path = [centre(clip[:, frame]) for frame in range(clip.shape[1])]
    if any(place is None for place in path) or np.linalg.norm(np.diff(path, axis=0), axis=1).max() > 5:
        return None
    moved = path[-1] - path[0]
    if abs(moved).max() < 8 or abs(moved).min() > abs(moved).max() / 2:
        return None
    return max(DIRECTIONS, key=lambda name: moved @ DIRECTIONS[name])
