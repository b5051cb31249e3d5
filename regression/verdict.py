"""Whether a result matches its golden and, if not, why."""

from dataclasses import dataclass
from enum import StrEnum

from .environment import differences
from .record import Record


class Kind(StrEnum):
    IDENTICAL = "identical"
    CODE = "code changed"
    INPUTS = "inputs or weights changed"
    ENVIRONMENT = "environment changed"
    NOT_REPEATABLE = "not repeatable"
    NO_GOLDEN = "no golden"


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n  ".join((self.kind, *self.details))


def _changed(then: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name in {**now, **then} if then.get(name) != now.get(name)]


def _line(what: str, name: str, then: dict[str, str], now: dict[str, str]) -> str:
    return f"{what} {name!r}: {then.get(name, 'absent')} -> {now.get(name, 'absent')}"


def changes(then: Record, now: Record) -> list[str]:
    """Each input that differs, the first stage that does, and each output."""
    lines = [f"seed: {then.seed} -> {now.seed}"] if then.seed != now.seed else []
    lines += [_line("input", name, then.inputs, now.inputs) for name in _changed(then.inputs, now.inputs)]
    if stages := _changed(then.stages, now.stages):
        lines.append(_line("first stage that differs:", stages[0], then.stages, now.stages))
    for name in _changed(then.outputs, now.outputs):
        lines.append(_line("output", name, then.outputs, now.outputs))
        lines += [f"  was {then.previews.get(name)}", f"  now {now.previews.get(name)}"]
    return lines


def _arithmetic(record: Record) -> str:
    return "native" if record.portable is None else f"portable version {record.portable}"


def judge(golden: Record | None, now: Record) -> Verdict:
    if golden is None:
        return Verdict(Kind.NO_GOLDEN, ("record one with `pytest --snapshot-update`",))
    if golden.results == now.results and golden.seed == now.seed:
        return Verdict(Kind.IDENTICAL)
    details = changes(golden, now)
    if golden.inputs != now.inputs or golden.seed != now.seed:
        return Verdict(Kind.INPUTS, tuple(details))
    if golden.portable != now.portable:
        return Verdict(Kind.ENVIRONMENT, (f"arithmetic: {_arithmetic(golden)} -> {_arithmetic(now)}", *details))
    if now.portable is None and (moved := differences(golden.environment, now.environment)):
        advice = "native bits hold in one environment only, so a code change cannot be ruled out; see portable()"
        return Verdict(Kind.ENVIRONMENT, (*moved, advice, *details))
    return Verdict(Kind.CODE, tuple(details))
