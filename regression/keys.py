"""Key coverage: does a checkpoint hold exactly what a model needs? Judged in both directions, from metadata alone."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from .checkpoint import Contents, Entry, read_contents
from .digest import dtype_name, is_tensor

Allowance = Literal["unexpected", "missing", "dtype"]
Source = str | os.PathLike[str] | Contents
_TITLES = {
    "missing": "missing from the checkpoint",
    "unexpected": "unexpected in the checkpoint",
    "shape": "of another shape",
    "dtype": "of another dtype",
    "gaps": "with chunks that leave a gap or overlap",
}


@dataclass(frozen=True)
class Rule:
    """A difference that is meant. A rule that excuses no key fails the check, so stale ones cannot pile up."""

    name: str
    pattern: str
    """A regular expression that must match the whole key."""
    allows: Allowance = "unexpected"

    def __post_init__(self) -> None:
        if self.allows not in get_args(Allowance):
            raise ValueError(f"rule {self.name!r} allows {self.allows!r}; choose from {get_args(Allowance)}")
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"rule {self.name!r} has a bad regular expression: {error}") from None


@dataclass
class KeyReport:
    """Each kind of fault maps keys to what was found."""

    matched: int = 0
    missing: dict[str, str] = field(default_factory=dict)
    unexpected: dict[str, str] = field(default_factory=dict)
    shape: dict[str, str] = field(default_factory=dict)
    dtype: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    excused: dict[Rule, list[str]] = field(default_factory=dict)

    @property
    def idle_rules(self) -> list[Rule]:
        return [rule for rule, keys in self.excused.items() if not keys]

    @property
    def ok(self) -> bool:
        faults = any(getattr(self, kind) for kind in _TITLES) or self.files or self.idle_rules
        return self.matched > 0 and not faults

    def __bool__(self) -> bool:
        return self.ok  # So that `assert check_keys(...)` can fail.

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def text(self, limit: int | None = None) -> str:
        """The report, naming at most `limit` keys of each kind."""
        lines = [f"{'ok' if self.ok else 'FAILED'}: {self.matched} keys match"]
        for kind, title in _TITLES.items():
            if keys := getattr(self, kind):
                lines += [f"{len(keys)} {title}:", *(f"  {key}: {keys[key]}" for key in list(keys)[:limit])]
                if limit is not None and len(keys) > limit:
                    lines.append(f"  and {len(keys) - limit} more")
        lines += self.files
        for rule, keys in self.excused.items():
            outcome = f"allows {len(keys)} ({rule.allows})" if keys else f"matches no {rule.allows} key: {rule.pattern}"
            lines.append(f"rule {rule.name!r} {outcome}")
        return "\n".join(lines)


def _flatten(state: Mapping[Any, Any] | list[Any], prefix: str = "") -> Iterator[tuple[str, Entry]]:
    """Nested containers become dotted keys, as DCP makes them."""
    for name, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        if is_tensor(value):
            yield f"{prefix}{name}", Entry(tuple(value.shape), dtype_name(value.dtype))
        elif isinstance(value, Mapping) or (isinstance(value, list) and _holds_structure(value)):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", Entry((), "object")


def _holds_structure(items: list[Any]) -> bool:
    return any(is_tensor(x) or isinstance(x, Mapping) or (isinstance(x, list) and _holds_structure(x)) for x in items)


def _gaps(contents: Contents) -> dict[str, str]:
    return {key: str(entry) for key, entry in contents.entries.items() if not entry.is_tiled()}


def _contents(source: Source) -> Contents:
    return source if isinstance(source, Contents) else read_contents(source)


def check_keys(model: Any, checkpoint: Source, *, rules: Iterable[Rule] = (), prefix: str = "") -> KeyReport:
    """Compare a module, a state dict or another checkpoint with `checkpoint`. No tensor is read.

    `prefix` is put before each of the model's keys. Rules match keys as the checkpoint would name them.
    """
    stored = _contents(checkpoint)
    report = KeyReport(gaps=_gaps(stored), files=list(stored.faults), excused={rule: [] for rule in rules})
    if isinstance(model, str | os.PathLike | Contents):
        other = _contents(model)
        report.files += other.faults
        report.gaps |= _gaps(other)
        wanted = {prefix + key: entry for key, entry in other.entries.items()}
    else:
        wanted = dict(_flatten(model if isinstance(model, Mapping) else model.state_dict(), prefix))

    def note(kind: Allowance, key: str, found: str) -> None:
        excuses = [rule for rule in report.excused if rule.allows == kind and re.fullmatch(rule.pattern, key)]
        for rule in excuses:
            report.excused[rule].append(key)
        if not excuses:
            getattr(report, kind)[key] = found

    for key, entry in wanted.items():
        if (found := stored.entries.get(key)) is None:
            note("missing", key, str(entry))
            continue
        if found.shape != entry.shape:
            report.shape[key] = f"expected {list(entry.shape)}, stored {list(found.shape)}"
        if found.dtype != entry.dtype:
            note("dtype", key, f"expected {entry.dtype}, stored {found.dtype}")
        report.matched += key not in report.shape and key not in report.dtype and key not in report.gaps
    for key, entry in stored.entries.items():
        if key not in wanted:
            note("unexpected", key, str(entry))
    return report
