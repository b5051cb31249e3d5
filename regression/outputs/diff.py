"""Two output folders, compared value by value."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from ..digest import digest
from ..environment import differences
from ..values.closeness import error_between, relative_error
from ..values.metrics import measure
from . import lossy
from .decoding import Decoded, decode, file_md5, is_lossy
from .folders import Folder
from .upstream import DEBUG_FILE, INTEGER_OUTPUTS, LOCATION_FIELDS, SampleRecord

MAX_LEFT_OUT = 5


class State(StrEnum):
    IDENTICAL = "identical"
    CLOSE = "close"
    DIFFERS = "DIFFERS"
    NOT_COMPARED = "not compared"


@dataclass(frozen=True)
class Line:
    name: str
    state: State
    detail: str = ""
    values: tuple[Any, Any] | None = None

    def __str__(self) -> str:
        return f"{self.state:<12}  {self.name}{': ' * bool(self.detail)}{self.detail}"


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]


def _same(a: Any, b: Any) -> bool:
    """Whether their digests are equal. Arrays of numbers are compared directly, which needs no torch."""
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in (a, b)):
        return digest(a) == digest(b)
    is_float = a.dtype.kind == "f"
    if a.dtype.name != b.dtype.name or not np.array_equal(a, b, equal_nan=is_float):
        return False
    return not is_float or np.array_equal(np.signbit(a[a == 0]), np.signbit(b[a == 0]))


def _are_alike(one: Decoded, other: Decoded, records: list[SampleRecord]) -> bool:
    """Whether two lossy files differ by no more than two encoders would make of the same input."""
    is_fine = all(record.is_high_quality for record in records)
    if lossy.moved(lossy.outlines(one, is_fine), lossy.outlines(other, is_fine)):
        return False
    if not is_fine:
        return True
    found = (measure(value, other.values[name]).worst_psnr for name, value in one.values.items())
    return all(psnr is None or psnr >= lossy.FINE_PSNR for psnr in found)


def _reasons(one: SampleRecord, other: SampleRecord) -> list[str]:
    """Only the fields that both have: two programs do not record the same ones."""
    first, second = (dict(_flat(record.args | record.context)) for record in (one, other))
    shared = [name for name in first if name in second and name.rpartition(".")[2] not in LOCATION_FIELDS]
    return differences({name: first[name] for name in shared}, {name: second[name] for name in shared})


@dataclass
class FolderDiff:
    a: Folder
    b: Folder
    tolerance: float | None = None
    min_psnr: float | None = None
    sides: tuple[str, str] = ("A", "B")
    """What the lines call the two folders."""
    lines: list[Line] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Arguments and settings that differ. They only explain."""

    def __post_init__(self) -> None:
        for name in self.a.files | self.b.files:
            self._file(name)
        for prefix in self.a.records | self.b.records:
            self._record(prefix)
        for side, folder in zip(self.sides, (self.a, self.b), strict=True):
            self.lines += [
                Line(name, State.DIFFERS, f"in the record of {side}, but not there") for name in folder.absent
            ]
        self.lines.sort(key=lambda line: line.name)

    @property
    def ok(self) -> bool:
        states = {line.state for line in self.lines}
        return State.DIFFERS not in states and bool(states - {State.NOT_COMPARED})

    def __str__(self) -> str:
        counts = {x: sum(line.state == x for line in self.lines) for x in State}
        total = ", ".join(f"{count} {state.lower()}" for state, count in counts.items() if count)
        reasons = [] if self.ok else [f"possible cause: {reason}" for reason in self.reasons]
        lines = [*map(str, self.lines), *reasons, f"{'ok' if self.ok else 'FAILED'}: {total or 'nothing was compared'}"]
        if left_out := sorted({name.rpartition("/")[2] for name in self.a.left_out + self.b.left_out}):
            more = f" and {len(left_out) - MAX_LEFT_OUT} more" if len(left_out) > MAX_LEFT_OUT else ""
            lines.insert(len(self.lines), f"{'left out':<12}  {', '.join(left_out[:MAX_LEFT_OUT])}{more}")
        return "\n".join(lines)

    def _is_close(self, a: Any, b: Any, psnr: float | None, is_signal: bool) -> bool:
        if self.min_psnr is not None and psnr is not None and psnr >= self.min_psnr:
            return True
        if self.tolerance is None:
            return False
        if is_signal and all(isinstance(x, np.ndarray) and x.dtype.kind in "iu" for x in (a, b)):
            largest = max(float(a.max(initial=0)), -float(a.min(initial=0)))
            return relative_error(a, b, largest) <= self.tolerance
        return error_between(a, b) <= self.tolerance

    def _values(self, a: Decoded, b: Decoded, optional: bool = False, same: str = "") -> None:
        for name in a.values | b.values:
            if name not in a.values or name not in b.values:
                self._one_sided(name, name in a.values, optional)
            elif _same(*(pair := (a.values[name], b.values[name]))):
                self.lines.append(Line(name, State.IDENTICAL, same))
            else:
                found = measure(*pair)
                close = self._is_close(*pair, found.psnr, a.is_signal and b.is_signal)
                self.lines.append(Line(name, State.CLOSE if close else State.DIFFERS, found.summary, pair))

    def _one_sided(self, name: str, in_a: bool, optional: bool = False) -> None:
        self.lines.append(
            Line(name, State.NOT_COMPARED if optional else State.DIFFERS, f"only in {self.sides[not in_a]}")
        )

    def _file(self, name: str) -> None:
        a, b = self.a, self.b
        records = [record for record in (a.record_of(name), b.record_of(name)) if record]
        is_debug = len(records) == 2 and name.rpartition("/")[2] == DEBUG_FILE
        if name not in a.files or name not in b.files:
            self._one_sided(name, name in a.files, is_debug)
            return
        if file_md5(a.files[name]) == file_md5(b.files[name]):
            self.lines.append(Line(name, State.IDENTICAL))
            return
        one, other = decode(a.files[name], name), decode(b.files[name], name)
        self.lines += [
            Line(part, State.DIFFERS, how) for part, how in lossy.moved(one.properties, other.properties).items()
        ]
        is_vouched_for = is_lossy(name) and a.is_vouched_for(name) and b.is_vouched_for(name)
        if is_vouched_for and records[0].md5 == records[1].md5 and _are_alike(one, other, records):
            self.lines.append(
                Line(name, State.CLOSE, "identical before encoding, and within an encoder's noise after it")
            )
        else:  # Two programs do not keep the same tensors for debugging.
            self._values(one, other, is_debug and not all(record.md5 for record in records), "once decoded")

    def _record(self, prefix: str) -> None:
        one, other, name = self.a.records.get(prefix), self.b.records.get(prefix), f"{prefix}record"
        if one is None or other is None:
            self._one_sided(name, other is None)
            return
        if not one.status == other.status == "success":
            outcomes = " -> ".join(f"{record.status} {record.message}".strip() for record in (one, other))
            state = State.NOT_COMPARED if one.status == other.status == "skip" else State.DIFFERS
            self.lines.append(Line(f"{name}: status", state, outcomes))
        first, second = ({f"{name}: {key}": value for key, value in x.content.items()} for x in (one, other))
        self._values(Decoded(first), Decoded(second))
        self.reasons += [f"{prefix}{reason}" for reason in _reasons(one, other)]
        if one.md5 and other.md5:
            has_values = one.content or any(prefix + file in self.a.files for file in one.files)
            self._digests(name, one.md5, other.md5, bool(has_values))
        elif one.md5 or other.md5:
            self._one_sided(f"{name}: md5", bool(one.md5), optional=True)

    def _digests(self, record: str, a: dict[str, str], b: dict[str, str], has_values: bool) -> None:
        """A digest cannot be close. So with a tolerance the sample's values decide, if any of them were compared."""
        values_decide = has_values and (bool(self.tolerance) or self.min_psnr is not None)
        for key in a | b:
            name, detail = f"{record}: md5 of {key}", f"{a.get(key, 'absent')} -> {b.get(key, 'absent')}"
            if a.get(key) == b.get(key):
                self.lines.append(Line(name, State.IDENTICAL, a[key]))
            elif values_decide and key in a and key in b and key not in INTEGER_OUTPUTS:
                self.lines.append(Line(name, State.NOT_COMPARED, detail))
            else:
                self.lines.append(Line(name, State.DIFFERS, detail))
