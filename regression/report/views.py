"""Expected, actual and difference for one output, with a plain statement of what they were made from."""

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
"""A text, and whether to mark it."""


@dataclass
class View:
    name: str
    summary: str
    basis: str = ""
    figures: list[list[Figure]] = field(default_factory=list)
    texts: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """By caption, pieces that are `same`, `del` or `ins`."""
    tables: dict[str, list[list[Cell]]] = field(default_factory=dict)


def _uri(pixels: np.ndarray) -> str:
    """`pixels` is [height, width, 3] in [0, 1]."""
    from PIL import Image

    image = Image.fromarray((pixels * 255).round().astype(np.uint8))
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _moved(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """A NaN that both have is no difference."""
    return (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))


def _figures(expected: np.ndarray, actual: np.ndarray, suffix: str) -> list[Figure]:
    levels = preview.value_range(expected)
    with np.errstate(invalid="ignore"):
        gap = np.abs(expected.astype(np.float64) - actual) / (levels[1] - levels[0])
    gap = np.nan_to_num(gap, nan=1, posinf=1) * _moved(expected, actual)
    largest = float(gap.max())
    scale = f"white is {largest:.2g} of the range" if largest else "none"
    return [
        (f"Expected{suffix}", _uri(preview.unit(expected, *levels))),
        (f"Actual{suffix}", _uri(preview.unit(actual, *levels))),
        (f"Difference: {scale}", _uri(gap / (largest or 1))),
    ]


def _alone(caption: str, pixels: np.ndarray) -> list[Figure]:
    levels, chosen = preview.value_range(pixels), preview.chosen_frames(len(pixels), preview.MAX_FRAMES)
    return [(caption + f", frame {i}" * (len(pixels) > 1), _uri(preview.unit(pixels[i], *levels))) for i in chosen]


def _texts(expected: str, actual: str) -> dict[str, list[tuple[str, str]]]:
    shown = [x if len(x) <= MAX_CHARACTERS else f"{x[:MAX_CHARACTERS]} [cut here]" for x in (expected, actual)]
    one, other = (re.findall(r"\w+|\W", text) for text in shown)
    pieces = []
    for tag, a, b, c, d in SequenceMatcher(None, one, other).get_opcodes():
        old, new = "".join(one[a:b]), "".join(other[c:d])
        pieces += [("same", old)] if tag == "equal" else [("del", old), ("ins", new)]
    return {"Expected": [("same", shown[0])], "Actual": [("same", shown[1])], "Difference": [x for x in pieces if x[1]]}


def _number(value: Any, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float | np.floating) else str(value)


def _grid(values: np.ndarray, marks: np.ndarray, corner: tuple[int, int] = (0, 0), digits: int = 5) -> list[list[Cell]]:
    rows, columns = (
        range(x, min(x + n, end)) for x, n, end in zip(corner, (MAX_ROWS, MAX_COLUMNS), values.shape, strict=True)
    )
    body = [[(str(i), False), *((_number(values[i, j], digits), bool(marks[i, j])) for j in columns)] for i in rows]
    return [[("", False), *((str(j), False) for j in columns)], *body]


def _as_table(array: np.ndarray) -> np.ndarray:
    array = array.squeeze()
    return array.reshape(-1, 1) if array.ndim < 2 else array.reshape(-1, array.shape[-1])


def _tables(expected: np.ndarray, actual: np.ndarray) -> dict[str, list[list[Cell]]]:
    """Small tables, such as actions, side by side from the first difference on. Of others, the largest differences."""
    with np.errstate(invalid="ignore"):
        gap = actual.astype(np.float64) - expected
    marks = _moved(expected, actual)
    if expected.squeeze().ndim != 2:
        moved = np.flatnonzero(marks)
        worst = moved[np.argsort(-np.nan_to_num(np.abs(gap.ravel()[moved]), nan=np.inf), kind="stable")[:12]]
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
    part = f" (part of {len(gap)} x {gap.shape[1]})" * (len(gap) > MAX_ROWS or gap.shape[1] > MAX_COLUMNS)
    return {
        f"Expected{part}": _grid(expected, marks, corner),
        f"Actual{part}": _grid(actual, marks, corner),
        f"Difference{part}": _grid(gap, marks, corner, 2),
    }


def of_values(name: str, expected: Any, actual: Any, basis: str = WHOLE) -> View:
    view = View(name, measure(expected, actual).summary, basis)
    one, other = preview.as_array(expected), preview.as_array(actual)
    if one is None or other is None:
        view.texts = _texts(str(expected), str(actual))
    elif (pixels := preview.frames(one)) is not None and (moved := preview.frames(other)) is not None:
        if pixels.shape != moved.shape:
            view.figures = [_alone("Expected", pixels), _alone("Actual", moved)]
            return view
        first = next((i for i in range(len(pixels)) if _moved(pixels[i], moved[i]).any()), 0)
        chosen = sorted({first, *preview.chosen_frames(len(pixels), MAX_FRAMES - 1)})
        view.figures = [_figures(pixels[i], moved[i], f", frame {i}" * (len(pixels) > 1)) for i in chosen]
    elif one.shape == other.shape and one.size:
        view.tables = _tables(one, other)
    else:
        view.texts = _texts(np.array2string(one, threshold=200), np.array2string(other, threshold=200))
    return view


def _of_thumbnails(name: str, then: Sketch, now: Sketch, whole: np.ndarray | None) -> View:
    count, height, width, _ = then.data.shape
    basis = (
        f"The golden keeps only a {width} x {height} thumbnail, so these figures describe thumbnails, not the output."
    )
    full = [] if whole is None else [_alone("Actual, the output itself", whole)]
    if then.shape != now.shape:
        rows = [_alone("Expected thumbnail", then.data), *(full or [_alone("Actual thumbnail", now.data)])]
        return View(name, f"frames, height and width {list(then.shape)} -> {list(now.shape)}", basis, rows)
    if whole is None and (then.data.shape, then.levels) != (now.data.shape, now.levels):
        rows = [_alone("Expected thumbnail", then.data), _alone("Actual thumbnail", now.data)]
        return View(name, "the thumbnails have other sizes or ranges", basis, rows)
    small = now.data if whole is None else preview.thumbnail(whole, then.data.shape, *then.levels)
    numbers = preview.chosen_frames(then.shape[0], count)
    suffixes = [" thumbnail" + f", frame {number}" * (count > 1) for number in numbers]
    rows = [_figures(then.data[i], small[i], suffix) for i, suffix in enumerate(suffixes)]
    summary = f"thumbnails: {measure_frames(then.data, small).summary.partition(', from frame')[0]}"
    if np.array_equal(then.data, small):
        summary = "the thumbnails are equal: any difference is too fine for them"
    return View(name, summary, basis, [rows[0] + full[0]] if full and count == 1 else rows + full)


def _unpaired(name: str, summary: str, caption: str, kept: Sketch, whole: Any = None) -> View:
    value = kept.data if whole is None else whole
    view = View(name, summary, f"From what a golden keeps: {kept.kind}." if whole is None else "")
    pixels = kept.data if kept.kind == "thumbnail" and whole is None else None
    if isinstance(whole, np.ndarray):
        pixels = preview.frames(whole)
    if pixels is not None:
        view.figures = [_alone(caption, pixels)]
    elif isinstance(value, str):
        view.texts = {caption: [("same", value[:MAX_CHARACTERS])]}
    elif value.size:
        view.tables = {caption: _grid(table := _as_table(value), np.zeros(table.shape, bool))}
    return view


def of_sketch(name: str, expected: str | None, actual: str | None, whole: Any) -> View:
    """For an output whose expected value is not on this machine. `whole` is the actual one, if it was kept."""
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
    return _unpaired(
        name, f"{then.kind} of {list(then.shape)} -> {now.kind} of {list(now.shape)}", "Actual", now, whole
    )
