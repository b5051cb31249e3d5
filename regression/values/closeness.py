"""The one rule for how close two values are. `check_native` and `regress diff --tolerance` both use it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..digest import digest, is_tensor, plain
from .preview import as_array, is_numeric_array

SPREAD = 16
"""The scale is at most this many lower quartiles. That is about the largest of a million normal values."""
_MASK_LEVELS = 4
_BLOCK = 1 << 22


def scale_of(values: np.ndarray) -> float:
    """Return the largest magnitude, unless it is far above the ordinary ones, as an outlier or a mask value is."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not magnitudes.size:
        return 0.0
    largest = float(magnitudes.max())
    for _ in range(_MASK_LEVELS):  # Mask values may outnumber all others, but there are few different ones.
        lower = magnitudes[magnitudes < magnitudes.max()]
        magnitudes = lower if lower.size else magnitudes
    quartile = (magnitudes.size - 1) // 4
    return min(largest, SPREAD * float(np.partition(magnitudes, quartile)[quartile]))


def relative_error(expected: np.ndarray, actual: np.ndarray, scale: float | None = None) -> float:
    """Return the largest difference, each as a share of the scale or of its own expected value if that is larger.

    It is infinite for another shape, and for a NaN or an infinity that only one side has.
    """
    if expected.shape != actual.shape:
        return math.inf
    expected, actual, worst = expected.reshape(-1), actual.reshape(-1), 0.0
    for start in range(0, expected.size, _BLOCK):
        one, other = (x[start : start + _BLOCK].astype(np.float64) for x in (expected, actual))
        moved = (one != other) & ~(np.isnan(one) & np.isnan(other))
        if moved.any():
            scale = scale_of(expected) if scale is None else scale
            with np.errstate(all="ignore"):
                shares = np.abs(one[moved] - other[moved]) / np.maximum(np.abs(one[moved]), scale)
            worst = max(worst, math.inf if np.isnan(shares).any() else float(shares.max()))
    return worst


def _of_arrays(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.dtype.kind == actual.dtype.kind == "f":
        return relative_error(expected, actual)
    return 0.0 if np.array_equal(expected, actual) else math.inf


def _errors(expected: Any, actual: Any, numbers: list[tuple[float, float]]) -> Iterator[float]:
    """Yield the error of each leaf. The Python floats of nested lists go to `numbers` instead, to share one scale."""
    expected, actual = (x if is_numeric_array(x) else plain(x) for x in (expected, actual))
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and expected.keys() == actual.keys():
        yield from (error_between(expected[key], actual[key]) for key in expected)
    elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple) and len(expected) == len(actual):
        for one, other in zip(expected, actual, strict=True):
            yield from _errors(one, other, numbers)
    elif {type(expected), type(actual)} in ({float}, {float, int}):  # JSON may write a float with no point.
        numbers.append((expected, actual))
    elif all(is_tensor(x) or isinstance(x, np.ndarray) for x in (expected, actual)) and (
        (one := as_array(expected)) is not None and (other := as_array(actual)) is not None
    ):
        yield _of_arrays(one, other)
    else:
        yield 0.0 if digest(expected) == digest(actual) else math.inf


def error_between(expected: Any, actual: Any) -> float:
    """Return the largest relative error in a nest of values. It is infinite if anything but a float differs."""
    numbers: list[tuple[float, float]] = []
    worst = max(_errors(expected, actual, numbers), default=0.0)
    return max(worst, relative_error(*np.array(numbers, np.float64).reshape(-1, 2).T))
