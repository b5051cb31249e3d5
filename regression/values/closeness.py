"""The one rule for how close two values are. `check_native` and `regress diff --tolerance` both use it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..digest import digest, is_tensor, plain
from .preview import as_array, is_numeric_array

SPREAD = 16
"""The cap on the scale, in multiples of the lower quartile. The largest of a million normal values is about there."""
_MASK_LEVELS = 4
_BLOCK = 1 << 22


def scale_of(values: np.ndarray) -> float:
    """Return the magnitude against which differences are measured.

    It is the largest finite magnitude, capped at SPREAD times the lower quartile so that an outlier or a mask value
    cannot inflate it.
    """
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not magnitudes.size:
        return 0.0
    largest = float(magnitudes.max())
    # Drop the few largest distinct magnitudes. Mask values may outnumber all others, but few of them are distinct.
    for _ in range(_MASK_LEVELS):
        lower = magnitudes[magnitudes < magnitudes.max()]
        magnitudes = lower if lower.size else magnitudes
    quartile = (magnitudes.size - 1) // 4
    return min(largest, SPREAD * float(np.partition(magnitudes, quartile)[quartile]))


def relative_error(expected: np.ndarray, actual: np.ndarray, scale: float | None = None) -> float:
    """Return the maximum of `|expected - actual| / max(|expected|, scale)` over all elements.

    `scale` defaults to `scale_of(expected)`. The error is infinite if the shapes differ, or if only one side has a NaN
    or an infinity at some position.
    """
    if expected.shape != actual.shape:
        return math.inf
    expected, actual, worst = expected.reshape(-1), actual.reshape(-1), 0.0
    for start in range(0, expected.size, _BLOCK):
        one, other = (x[start : start + _BLOCK].astype(np.float64) for x in (expected, actual))
        differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
        if differs.any():
            scale = scale_of(expected) if scale is None else scale
            with np.errstate(all="ignore"):
                errors = np.abs(one[differs] - other[differs]) / np.maximum(np.abs(one[differs]), scale)
            worst = max(worst, math.inf if np.isnan(errors).any() else float(errors.max()))
    return worst


def _array_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the relative error of two float arrays. Other arrays must be equal, or the error is infinite."""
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
        yield _array_error(one, other)
    else:
        yield 0.0 if digest(expected) == digest(actual) else math.inf


def error_between(expected: Any, actual: Any) -> float:
    """Return the largest relative error in a nest of values. It is infinite if anything but a float differs."""
    numbers: list[tuple[float, float]] = []
    worst = max(_errors(expected, actual, numbers), default=0.0)
    expected_numbers, actual_numbers = np.array(numbers, np.float64).reshape(-1, 2).T
    return max(worst, relative_error(expected_numbers, actual_numbers))
