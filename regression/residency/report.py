"""The result of a residency audit, and its text form."""

from collections import Counter
from dataclasses import dataclass, field

from .._internal.names import by_module, starred

BUDGET = ("resident bytes", "unused bytes")


def size(count: int) -> str:
    """Format a number of bytes, as in `1.50 GiB`."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(count) >> shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} B"


@dataclass(frozen=True)
class Reading:
    """A measurement of memory at one moment, in bytes by device."""

    in_use: Counter[str]
    """The process's resident set for `cpu`, and what torch has allocated for each GPU."""
    tensors: Counter[str]
    """The bytes in the storages of all the tensors that Python holds."""


@dataclass(frozen=True)
class Balance:
    """One device's memory, in bytes: `in_use = before + modules + other_tensors + remainder`."""

    in_use: int
    before: int
    modules: int
    other_tensors: int
    """The bytes of live tensors that no module holds, minus those of the tensors that were there before."""

    @property
    def remainder(self) -> int:
        return self.in_use - self.before - self.modules - self.other_tensors


@dataclass
class Residency:
    """The memory that modules hold, and how much of it a run never read."""

    tensors: dict[str, int] = field(default_factory=dict)
    """Name -> bytes. Memory that is shared counts for the first name, and 0 for the others."""
    unread: list[str] = field(default_factory=list)
    """The parameters and buffers that no op read."""
    devices: dict[str, Balance] = field(default_factory=dict)
    is_filled: bool = False

    def _require_filled(self) -> None:
        if not self.is_filled:
            raise RuntimeError("the report is filled when the `with residency(...)` block ends")

    @property
    def total(self) -> int:
        return sum(self.modules(1).values())

    def modules(self, depth: int = 2) -> dict[str, int]:
        """Return the bytes of each module, down to `depth` names.

        Numbers do not count towards the depth and are merged: `layers.*.mlp` is the sum over all layers.
        """
        self._require_filled()
        sums: Counter[str] = Counter()
        for name, count in self.tensors.items():
            *path, leaf = starred(name).split(".")
            named = [index for index, segment in enumerate(path) if segment != "*"]
            if len(named) >= depth:
                path = path[: named[depth - 1] + 1]
            sums[".".join(path) or leaf] += count
        return dict(+sums)  # Unary plus drops the modules with no bytes.

    @property
    def unused(self) -> dict[str, int]:
        """Return the bytes that were resident but never read, grouped by the outermost wholly unread modules."""
        self._require_filled()
        groups = by_module(self.unread, self.tensors.keys() - {*self.unread})
        sums = {module: sum(self.tensors[name] for name in names) for module, names in groups.items()}
        return {module: count for module, count in sums.items() if count}

    @property
    def budget(self) -> dict[str, int]:
        """Return the totals to compare with a golden. They name no module, so a rename does not change them."""
        return dict(zip(BUDGET, (self.total, sum(self.unused.values())), strict=True))

    @property
    def ok(self) -> bool:
        return self.total > 0 and not self.unused

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text() if self.is_filled else "not measured yet"

    __repr__ = __str__

    def text(self, depth: int = 2) -> str:
        sections = {"resident": self.modules(depth) | {"in all": self.total}}
        if unused := self.unused:
            sections["resident and unused"] = unused
        for device, balance in self.devices.items():
            meter = "the process's resident set" if device == "cpu" else "torch's allocator"
            sections[f"{device}, by {meter}"] = {
                "before loading": balance.before,
                "modules": balance.modules,
                "other tensors": balance.other_tensors,
                "remainder": balance.remainder,
                "in use": balance.in_use,
            }
        width = max(len(name) for rows in sections.values() for name in rows)
        lines = []
        for title, rows in sections.items():
            lines += [f"{title}:", *(f"  {name:<{width}} {n:>15,} {size(n):>12}" for name, n in rows.items())]
        verdict = f"{size(sum(unused.values()))} of {size(self.total)} is unused" if unused else "every weight was read"
        return "\n".join([*lines, verdict if self.total else "no tensor is resident"])
