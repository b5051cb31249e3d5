"""The result of a key check, and its text form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from .._internal.names import by_module

Allowance = Literal["unexpected", "missing", "dtype", "unfilled"]
_TITLES = {
    "missing": "missing from the checkpoint",
    "unexpected": "unexpected in the checkpoint",
    "shape": "of another shape",
    "dtype": "of another dtype",
    "gaps": "with chunks that leave a gap or overlap",
    "unfilled": "that no checkpoint can fill",
    "values": "with other values",
}


@dataclass(frozen=True)
class Rule:
    """Excuses an intended difference. A rule that excuses no key fails the check, so stale rules cannot pile up."""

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
    """The result of `check_keys`. The fields from `missing` to `values` map each faulty key to a description."""

    matched: int = 0
    missing: dict[str, str] = field(default_factory=dict)
    unexpected: dict[str, str] = field(default_factory=dict)
    shape: dict[str, str] = field(default_factory=dict)
    dtype: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)
    unfilled: dict[str, str] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    """A message for each file that is missing, damaged or in conflict with another."""
    excused: dict[Rule, list[str]] = field(default_factory=dict)
    """The keys that each rule excused."""
    tied: dict[str, str] = field(default_factory=dict)
    """A key that is not stored -> the stored key whose memory it shares. Not a fault."""
    outside: list[str] = field(default_factory=list)
    """Allocated buffers and parameters outside the state dict. `find_unfilled` tells whether they were written."""
    verified: int | None = None
    """How many entries had the expected values, if values were checked."""
    unverified: list[str] = field(default_factory=list)
    """Entries whose values were not checked, because they are not tensors and the digest file omits them."""
    hints: list[str] = field(default_factory=list)
    prefix: str | None = None
    rename: dict[str, str] = field(default_factory=dict)
    """`prefix` and `rename` suggest arguments of `check_keys` with which more keys would fit. Neither is applied."""
    keys: set[str] = field(default_factory=set)
    """The keys of both sides."""

    @property
    def idle_rules(self) -> list[Rule]:
        """Return the rules that excused no key."""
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

    def groups(self, kind: str) -> dict[str, list[str]]:
        """Return the keys with this kind of fault, grouped by the outermost modules whose keys all have it."""
        keys = getattr(self, kind)
        return by_module(keys, self.keys - keys.keys())

    def text(self, limit: int | None = None) -> str:
        """Return the report as text, naming at most `limit` keys for each kind of fault."""
        verified = "" if self.verified is None else f", and {self.verified} have the expected values"
        lines = [f"{'ok' if self.ok else 'FAILED'}: {self.matched} keys match{verified}"]
        lines += [f"hint: {hint}" for hint in self.hints]
        for kind, title in _TITLES.items():
            if keys := getattr(self, kind):
                lines += [f"{len(keys)} {title}:", *self._listing(kind, limit)]
        lines += self.files
        lines += [f"{key} is not stored, and shares its memory with {twin}" for key, twin in self.tied.items()]
        if self.unverified:
            lines.append(f"no digest is on record, so not checked: {', '.join(by_module(self.unverified, self.keys))}")
        if self.outside:
            lines.append(f"outside the state dict, so not checked: {', '.join(by_module(self.outside, self.keys))}")
        for rule, keys in self.excused.items():
            outcome = f"allows {len(keys)} ({rule.allows})" if keys else f"matches no {rule.allows} key: {rule.pattern}"
            lines.append(f"rule {rule.name!r} {outcome}")
        return "\n".join(lines)

    def _listing(self, kind: str, limit: int | None) -> Iterator[str]:
        """Yield the lines for one kind of fault. The modules share `limit`, so a large one cannot hide the rest."""
        found = getattr(self, kind)
        groups = list(self.groups(kind).items())[:limit]
        per_module = None if limit is None else limit // max(len(groups), 1)
        for module, keys in groups:
            if len(keys) > 1:
                yield f"  {module} ({len(keys)} keys)"
            indent = "    " if len(keys) > 1 else "  "
            for key in keys[:per_module]:
                yield f"{indent}{key}: {found[key]}"
        if rest := len(found) - sum(len(keys[:per_module]) for _, keys in groups):
            yield f"  and {rest} more"
