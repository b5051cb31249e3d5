"""Compares two output folders, value by value."""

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


class FileState(StrEnum):
    IDENTICAL = "identical"
    CLOSE = "close"
    DIFFERS = "DIFFERS"
    NOT_COMPARED = "not compared"


@dataclass(frozen=True)
class Line:
    """One line of a diff: the result of comparing one file, value or digest."""

    name: str
    state: FileState
    detail: str = ""
    values: tuple[Any, Any] | None = None

    def __str__(self) -> str:
        text = f"{self.state:<12}  {self.name}"
        return f"{text}: {self.detail}" if self.detail else text


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _same(a: Any, b: Any) -> bool:
    """Whether two values have the same digest. Arrays of numbers are compared directly, which needs no torch."""
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in (a, b)):
        return digest(a) == digest(b)
    is_float = a.dtype.kind == "f"
    if a.dtype.name != b.dtype.name or not np.array_equal(a, b, equal_nan=is_float):
        return False
    # 0.0 and -0.0 compare equal, but their digests differ.
    return not is_float or np.array_equal(np.signbit(a[a == 0]), np.signbit(b[a == 0]))


def _within_encoder_noise(one: Decoded, other: Decoded, records: list[SampleRecord]) -> bool:
    """Whether two lossy files differ by no more than two encoders would make of the same input."""
    is_fine = all(record.is_high_quality for record in records)
    if lossy.moved(lossy.outlines(one, is_fine), lossy.outlines(other, is_fine)):
        return False
    if not is_fine:
        return True
    found = (measure(value, other.values[name]).worst_psnr for name, value in one.values.items())
    return all(psnr is None or psnr >= lossy.FINE_PSNR for psnr in found)


def _possible_causes(one: SampleRecord, other: SampleRecord) -> list[str]:
    """List the arguments and settings that differ. Only shared fields count, since programs record different ones."""
    first, second = (dict(_flatten(record.args | record.context)) for record in (one, other))
    shared = [name for name in first if name in second and name.rpartition(".")[2] not in LOCATION_FIELDS]
    return differences({name: first[name] for name in shared}, {name: second[name] for name in shared})


@dataclass
class FolderDiff:
    """The differences between two folders. They are computed on construction, and `str()` gives the report."""

    a: Folder
    b: Folder
    tolerance: float | None = None
    min_psnr: float | None = None
    sides: tuple[str, str] = ("A", "B")
    """The names of the two folders in the printed lines."""
    lines: list[Line] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """The arguments and settings that differ. They may explain a failure, but never cause one."""

    def __post_init__(self) -> None:
        for name in self.a.files | self.b.files:
            self._compare_file(name)
        for prefix in self.a.records | self.b.records:
            self._compare_record(prefix)
        for side, folder in zip(self.sides, (self.a, self.b), strict=True):
            for name in folder.absent:
                self.lines.append(Line(name, FileState.DIFFERS, f"in the record of {side}, but not there"))
        self.lines.sort(key=lambda line: line.name)

    @property
    def ok(self) -> bool:
        """Whether something was compared and nothing differs."""
        states = {line.state for line in self.lines}
        return FileState.DIFFERS not in states and bool(states - {FileState.NOT_COMPARED})

    def __str__(self) -> str:
        counts = {x: sum(line.state == x for line in self.lines) for x in FileState}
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

    def _compare_values(self, a: Decoded, b: Decoded, optional: bool = False, identical_detail: str = "") -> None:
        """Add a line for each value. With `optional`, a value that only one side has is not a difference."""
        for name in a.values | b.values:
            if name not in a.values or name not in b.values:
                self._add_one_sided(name, name in a.values, optional)
                continue
            pair = a.values[name], b.values[name]
            if _same(*pair):
                self.lines.append(Line(name, FileState.IDENTICAL, identical_detail))
            else:
                found = measure(*pair)
                close = self._is_close(*pair, found.psnr, a.is_signal and b.is_signal)
                self.lines.append(Line(name, FileState.CLOSE if close else FileState.DIFFERS, found.summary, pair))

    def _add_one_sided(self, name: str, in_a: bool, optional: bool = False) -> None:
        side = self.sides[0] if in_a else self.sides[1]
        self.lines.append(Line(name, FileState.NOT_COMPARED if optional else FileState.DIFFERS, f"only in {side}"))

    def _compare_file(self, name: str) -> None:
        a, b = self.a, self.b
        records = [record for record in (a.record_of(name), b.record_of(name)) if record]
        is_debug = len(records) == 2 and name.rpartition("/")[2] == DEBUG_FILE
        if name not in a.files or name not in b.files:
            self._add_one_sided(name, name in a.files, optional=is_debug)
            return
        if file_md5(a.files[name]) == file_md5(b.files[name]):
            self.lines.append(Line(name, FileState.IDENTICAL))
            return
        one, other = decode(a.files[name], name), decode(b.files[name], name)
        for part, how in lossy.moved(one.properties, other.properties).items():
            self.lines.append(Line(part, FileState.DIFFERS, how))
        matches_its_record = is_lossy(name) and a.matches_its_record(name) and b.matches_its_record(name)
        if matches_its_record and records[0].md5 == records[1].md5 and _within_encoder_noise(one, other, records):
            detail = "identical before encoding, and within an encoder's noise after it"
            self.lines.append(Line(name, FileState.CLOSE, detail))
        else:
            # A record without digests is upstream's, and upstream keeps other tensors in its debug file.
            optional = is_debug and not all(record.md5 for record in records)
            self._compare_values(one, other, optional, identical_detail="once decoded")

    def _compare_record(self, prefix: str) -> None:
        one, other, name = self.a.records.get(prefix), self.b.records.get(prefix), f"{prefix}record"
        if one is None or other is None:
            self._add_one_sided(name, in_a=other is None)
            return
        if not one.status == other.status == "success":
            outcomes = " -> ".join(f"{record.status} {record.message}".strip() for record in (one, other))
            state = FileState.NOT_COMPARED if one.status == other.status == "skip" else FileState.DIFFERS
            self.lines.append(Line(f"{name}: status", state, outcomes))
        first, second = ({f"{name}: {key}": value for key, value in x.content.items()} for x in (one, other))
        self._compare_values(Decoded(first), Decoded(second))
        self.reasons += [f"{prefix}{reason}" for reason in _possible_causes(one, other)]
        if one.md5 and other.md5:
            has_values = one.content or any(prefix + file in self.a.files for file in one.files)
            self._compare_digests(name, one.md5, other.md5, bool(has_values))
        elif one.md5 or other.md5:
            self._add_one_sided(f"{name}: md5", bool(one.md5), optional=True)

    def _compare_digests(self, record: str, a: dict[str, str], b: dict[str, str], has_values: bool) -> None:
        """Add a line for each md5 of a record.

        A tolerance cannot apply to a digest. So if one is given and the sample's values were compared, they decide.
        """
        values_decide = has_values and (bool(self.tolerance) or self.min_psnr is not None)
        for key in a | b:
            name, detail = f"{record}: md5 of {key}", f"{a.get(key, 'absent')} -> {b.get(key, 'absent')}"
            if a.get(key) == b.get(key):
                self.lines.append(Line(name, FileState.IDENTICAL, a[key]))
            elif values_decide and key in a and key in b and key not in INTEGER_OUTPUTS:
                self.lines.append(Line(name, FileState.NOT_COMPARED, detail))
            else:
                self.lines.append(Line(name, FileState.DIFFERS, detail))
