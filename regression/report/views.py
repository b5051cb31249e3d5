"""Shows one output as expected, actual and difference, and states which data each view was made from."""

import base64
import io
import re
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from ..values import preview
from ..values.metrics import measure, measure_frames
from ..values.preview import Sketch

MAX_SIDE, MAX_FRAMES, MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 512, 4, 24, 10, 20_000
WHOLE = "From the whole expected and actual values."
Figure = tuple[str, str]
"""A caption and a data URI."""
Cell = tuple[str, bool]
"""A table cell's text, and whether to highlight it."""


@dataclass
class View:
    """What the page shows for one output: a summary, and pictures, texts or tables."""

    name: str
    summary: str
    basis: str = ""
    """A sentence that says which data the view was made from."""
    figures: list[list[Figure]] = field(default_factory=list)
    texts: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """Caption -> the pieces of a text, each as (tag, text). The tag is `same`, `del` or `ins`."""
    tables: dict[str, list[list[Cell]]] = field(default_factory=dict)


def _png_uri(pixels: np.ndarray) -> str:
    """Encode pixels of shape [height, width, 3], in [0, 1], as a PNG data URI."""
    from PIL import Image

    image = Image.fromarray((pixels * 255).round().astype(np.uint8))
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _differs(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return a mask of the elements that differ. A NaN on both sides counts as equal."""
    return (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))


def _figures(expected: np.ndarray, actual: np.ndarray, suffix: str) -> list[Figure]:
    """Return the expected, actual and difference pictures of one frame."""
    levels = preview.value_range(expected)
    with np.errstate(invalid="ignore"):
        gap = np.abs(expected.astype(np.float64) - actual) / (levels[1] - levels[0])
    gap = np.nan_to_num(gap, nan=1, posinf=1) * _differs(expected, actual)
    largest = float(gap.max())
    scale = f"white is {largest:.2g} of the range" if largest else "none"
    return [
        (f"Expected{suffix}", _png_uri(preview.unit(expected, *levels))),
        (f"Actual{suffix}", _png_uri(preview.unit(actual, *levels))),
        (f"Difference: {scale}", _png_uri(gap / (largest or 1))),
    ]


def _frame_suffix(index: int, count: int) -> str:
    return f", frame {index}" if count > 1 else ""


def _frame_figures(caption: str, pixels: np.ndarray) -> list[Figure]:
    """Return pictures of a few frames of one value, with nothing to compare them to."""
    levels, chosen = preview.value_range(pixels), preview.chosen_frames(len(pixels), preview.MAX_FRAMES)
    return [(caption + _frame_suffix(i, len(pixels)), _png_uri(preview.unit(pixels[i], *levels))) for i in chosen]


def _texts(expected: str, actual: str) -> dict[str, list[tuple[str, str]]]:
    """Return both texts and their word-by-word diff."""
    shown = [x if len(x) <= MAX_CHARACTERS else f"{x[:MAX_CHARACTERS]} [cut here]" for x in (expected, actual)]
    one, other = (re.findall(r"\w+|\W", text) for text in shown)
    pieces = []
    for tag, old_start, old_stop, new_start, new_stop in SequenceMatcher(None, one, other).get_opcodes():
        old, new = "".join(one[old_start:old_stop]), "".join(other[new_start:new_stop])
        pieces += [("same", old)] if tag == "equal" else [("del", old), ("ins", new)]
    return {"Expected": [("same", shown[0])], "Actual": [("same", shown[1])], "Difference": [x for x in pieces if x[1]]}


def _number(value: Any, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float | np.floating) else str(value)


def _grid(values: np.ndarray, marks: np.ndarray, corner: tuple[int, int] = (0, 0), digits: int = 5) -> list[list[Cell]]:
    """Return a table, with row and column numbers, of the part of a 2-D array that starts at `corner`."""
    (top, left), (height, width) = corner, values.shape
    rows = range(top, min(top + MAX_ROWS, height))
    columns = range(left, min(left + MAX_COLUMNS, width))
    body = [[(str(i), False), *((_number(values[i, j], digits), bool(marks[i, j])) for j in columns)] for i in rows]
    return [[("", False), *((str(j), False) for j in columns)], *body]


def _as_table(array: np.ndarray) -> np.ndarray:
    array = array.squeeze()
    return array.reshape(-1, 1) if array.ndim < 2 else array.reshape(-1, array.shape[-1])


def _tables(expected: np.ndarray, actual: np.ndarray) -> dict[str, list[list[Cell]]]:
    """Return the tables that compare two arrays of the same shape.

    2-D arrays, such as actions, are shown side by side, in the window that holds the first difference. For other
    arrays, the largest differences are listed.
    """
    with np.errstate(invalid="ignore"):
        gap = actual.astype(np.float64) - expected
    marks = _differs(expected, actual)
    if expected.squeeze().ndim != 2:
        changed = np.flatnonzero(marks)
        magnitudes = np.nan_to_num(np.abs(gap.ravel()[changed]), nan=np.inf)
        worst = changed[np.argsort(-magnitudes, kind="stable")[:12]]
        places = [tuple(map(int, np.unravel_index(i, gap.shape))) for i in worst]
        head = [(text, False) for text in ("Place", "Expected", "Actual", "Difference")]
        rows = [
            [
                (str(list(i)), False),
                (_number(expected[i], 9), False),
                (_number(actual[i], 9), True),
                (f"{gap[i]:+.3g}", False),
            ]
            for i in places
        ]
        return {"Largest differences": [head, *rows]} if rows else {}
    expected, actual, gap, marks = map(_as_table, (expected, actual, gap, marks))
    row, column = map(int, np.unravel_index(marks.argmax(), marks.shape))
    corner = row // MAX_ROWS * MAX_ROWS, column // MAX_COLUMNS * MAX_COLUMNS
    height, width = gap.shape
    part = f" (part of {height} x {width})" if height > MAX_ROWS or width > MAX_COLUMNS else ""
    return {
        f"Expected{part}": _grid(expected, marks, corner),
        f"Actual{part}": _grid(actual, marks, corner),
        f"Difference{part}": _grid(gap, marks, corner, 2),
    }


def of_values(name: str, expected: Any, actual: Any, basis: str = WHOLE) -> View:
    """Build the view that compares two values. `basis` tells the reader which data they are."""
    view = View(name, measure(expected, actual).summary, basis)
    one, other = preview.as_array(expected), preview.as_array(actual)
    if one is None or other is None:
        view.texts = _texts(str(expected), str(actual))
    elif (pixels := preview.frames(one)) is not None and (other_pixels := preview.frames(other)) is not None:
        if pixels.shape != other_pixels.shape:
            view.figures = [_frame_figures("Expected", pixels), _frame_figures("Actual", other_pixels)]
            return view
        first = next((i for i in range(len(pixels)) if _differs(pixels[i], other_pixels[i]).any()), 0)
        chosen = sorted({first, *preview.chosen_frames(len(pixels), MAX_FRAMES - 1)})
        view.figures = [_figures(pixels[i], other_pixels[i], _frame_suffix(i, len(pixels))) for i in chosen]
    elif one.shape == other.shape and one.size:
        view.tables = _tables(one, other)
    else:
        view.texts = _texts(np.array2string(one, threshold=200), np.array2string(other, threshold=200))
    return view


def _of_thumbnails(name: str, then: Sketch, now: Sketch, whole: np.ndarray | None) -> View:
    """Build the view that compares two thumbnails. `whole` is the actual output's frames, if they were kept."""
    count, height, width, _ = then.data.shape
    basis = (
        f"The golden keeps only a {width} x {height} thumbnail, so these figures describe thumbnails, not the output."
    )
    full = [] if whole is None else [_frame_figures("Actual, the output itself", whole)]
    if then.shape != now.shape:
        rows = [
            _frame_figures("Expected thumbnail", then.data),
            *(full or [_frame_figures("Actual thumbnail", now.data)]),
        ]
        return View(name, f"frames, height and width {list(then.shape)} -> {list(now.shape)}", basis, rows)
    if whole is None and (then.data.shape, then.levels) != (now.data.shape, now.levels):
        rows = [_frame_figures("Expected thumbnail", then.data), _frame_figures("Actual thumbnail", now.data)]
        return View(name, "the thumbnails have other sizes or ranges", basis, rows)
    small = now.data if whole is None else preview.thumbnail(whole, then.data.shape, *then.levels)
    numbers = preview.chosen_frames(then.shape[0], count)
    suffixes = [" thumbnail" + _frame_suffix(number, count) for number in numbers]
    rows = [_figures(then.data[i], small[i], suffix) for i, suffix in enumerate(suffixes)]
    summary = f"thumbnails: {measure_frames(then.data, small).summary.partition(', from frame')[0]}"
    if np.array_equal(then.data, small):
        summary = "the thumbnails are equal: any difference is too fine for them"
    return View(name, summary, basis, [rows[0] + full[0]] if full and count == 1 else rows + full)


def _unpaired(name: str, summary: str, caption: str, kept: Sketch, whole: Any = None) -> View:
    """Build the view of a value that has no comparable counterpart, from `whole` if given, or else from its sketch."""
    value = kept.data if whole is None else whole
    view = View(name, summary, f"From what a golden keeps: {kept.kind}." if whole is None else "")
    pixels = kept.data if kept.kind == "thumbnail" and whole is None else None
    if isinstance(whole, np.ndarray):
        pixels = preview.frames(whole)
    if pixels is not None:
        view.figures = [_frame_figures(caption, pixels)]
    elif isinstance(value, str):
        view.texts = {caption: [("same", value[:MAX_CHARACTERS])]}
    elif value.size:
        table = _as_table(value)
        view.tables = {caption: _grid(table, np.zeros(table.shape, bool))}
    return view


def of_sketch(name: str, expected: str | None, actual: str | None, whole: Any) -> View:
    """Build the view of an output from its encoded sketches, for when the whole values are not both available.

    `whole` is the actual value, if it was kept.
    """
    then, now = (None if text is None else Sketch.loads(text) for text in (expected, actual))
    if now is None:
        return _unpaired(name, "there is no such output now", "Expected", then) if then else View(name, "")
    if then is None:
        return _unpaired(name, "no golden has this output", "Actual", now, whole)
    if then.kind == now.kind == "thumbnail":
        return _of_thumbnails(name, then, now, preview.frames(whole) if isinstance(whole, np.ndarray) else None)
    if isinstance(then.data, str) and isinstance(now.data, str):
        text = whole if isinstance(whole, str) else now.data
        if then.kind == "text":
            return of_values(name, then.data, text, "The golden keeps the whole text.")
        basis = f"The golden keeps only the first {len(then.data)} characters."
        if text.startswith(then.data):
            return View(name, "the difference lies after them", basis)
        return of_values(name, then.data, text[: len(then.data)], basis)
    if then.kind == now.kind == "values":
        basis = "The golden keeps every value, as float32."
        if np.array_equal(then.data, now.data):
            return View(name, "equal as float32: the type differs, or the difference is finer", basis)
        return of_values(name, then.data, now.data, basis)
    if then.kind == now.kind == "sample" and (then.shape, then.data.shape) == (now.shape, now.data.shape):
        basis = f"The golden keeps only {then.data.size} of the values; places are within that sample."
        if np.array_equal(then.data, now.data):
            return View(name, "the sampled values are equal: the difference lies in others", basis)
        return of_values(name, then.data, now.data, basis)
    summary = f"{then.kind} of {list(then.shape)} -> {now.kind} of {list(now.shape)}"
    return _unpaired(name, summary, "Actual", now, whole)
