"""Two output folders, compared value by value."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .digest import digest
from .environment import differences
from .folders import Folder, SampleRecord, decode, file_md5
from .measure import measure

_OPTIONAL = "output.safetensors"
_PLACES = ("output_dir", "name")


@dataclass(frozen=True)
class Line:
    name: str
    state: str
    """`identical`, `close`, `DIFFERS` or `not compared`."""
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


def _reasons(one: SampleRecord, other: SampleRecord) -> list[str]:
    """Only the fields that both have: two programs do not record the same ones."""
    first, second = (dict(_flat(record.args | record.context)) for record in (one, other))
    shared = [name for name in first if name in second and name.rpartition(".")[2] not in _PLACES]
    return differences({name: first[name] for name in shared}, {name: second[name] for name in shared})


@dataclass
class FolderDiff:
    a: Folder
    b: Folder
    tolerance: float | None = None
    min_psnr: float | None = None
    lines: list[Line] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Arguments and settings that differ. They only explain."""

    def __post_init__(self) -> None:
        for name in self.a.files | self.b.files:
            self._file(name)
        for prefix in self.a.records | self.b.records:
            self._record(prefix)
        for side, folder in (("A", self.a), ("B", self.b)):
            self.lines += [Line(name, "DIFFERS", f"in the record of {side}, but not there") for name in folder.absent]
        self.lines.sort(key=lambda line: line.name)

    @property
    def ok(self) -> bool:
        states = {line.state for line in self.lines}
        return "DIFFERS" not in states and bool(states - {"not compared"})

    def __str__(self) -> str:
        counts = {
            x: sum(line.state == x for line in self.lines) for x in ("identical", "close", "DIFFERS", "not compared")
        }
        total = ", ".join(f"{count} {state.lower()}" for state, count in counts.items() if count)
        reasons = [] if self.ok else [f"possible cause: {reason}" for reason in self.reasons]
        return "\n".join([*map(str, self.lines), *reasons, f"{'ok' if self.ok else 'FAILED'}: {total}"])

    def _values(self, a: Mapping[str, Any], b: Mapping[str, Any], optional: bool = False, same: str = "") -> None:
        for name in {**a, **b}:
            if name not in a or name not in b:
                self._one_sided(name, name in a, optional)
            elif _same(a[name], b[name]):
                self.lines.append(Line(name, "identical", same))
            else:
                found = measure(a[name], b[name])
                close = self.tolerance is not None and found.error <= self.tolerance
                close |= self.min_psnr is not None and found.psnr is not None and found.psnr >= self.min_psnr
                self.lines.append(Line(name, "close" if close else "DIFFERS", found.summary, (a[name], b[name])))

    def _one_sided(self, name: str, in_a: bool, optional: bool = False) -> None:
        self.lines.append(Line(name, "not compared" if optional else "DIFFERS", f"only in {'A' if in_a else 'B'}"))

    def _file(self, name: str) -> None:
        a, b = self.a, self.b
        one, other = a.record_of(name), b.record_of(name)
        debug = bool(one and other) and name.rpartition("/")[2] == _OPTIONAL
        if name not in a.files or name not in b.files:
            self._one_sided(name, name in a.files, debug)
        elif file_md5(a.files[name]) == file_md5(b.files[name]):
            self.lines.append(Line(name, "identical"))
        elif one and other and one.md5 == other.md5 and a.is_vouched_for(name) and b.is_vouched_for(name):
            self.lines.append(Line(name, "identical", "before encoding; the encoders or their settings differ"))
        else:
            self._values(decode(a.files[name], name), decode(b.files[name], name), debug, "once decoded")

    def _record(self, prefix: str) -> None:
        one, other, name = self.a.records.get(prefix), self.b.records.get(prefix), f"{prefix}record"
        if one is None or other is None:
            self._one_sided(name, other is None)
            return
        if one.status != other.status or one.status == "error":
            outcomes = (f"{record.status} {record.message}".strip() for record in (one, other))
            self.lines.append(Line(f"{name}: status", "DIFFERS", " -> ".join(outcomes)))
        first, second = ({f"{name}: {key}": value for key, value in x.content.items()} for x in (one, other))
        self._values(first, second)
        self.reasons += [f"{prefix}{reason}" for reason in _reasons(one, other)]
        if one.md5 and other.md5:
            self._digests(prefix, one.md5, other.md5)
        elif one.md5 or other.md5:
            self._one_sided(f"{name}: md5", bool(one.md5), optional=True)

    def _digests(self, prefix: str, a: dict[str, str], b: dict[str, str]) -> None:
        """With a tolerance the values decide, since a digest cannot be close."""
        for key in a | b:
            name, detail = f"{prefix}record: md5 of {key}", f"{a.get(key, 'absent')} -> {b.get(key, 'absent')}"
            if a.get(key) == b.get(key):
                self.lines.append(Line(name, "identical", a[key]))
            else:
                exact = not self.tolerance and self.min_psnr is None
                self.lines.append(Line(name, "DIFFERS" if exact else "not compared", detail))
