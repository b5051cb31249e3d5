"""Decides whether a result matches its golden and, if it does not, explains why."""

from dataclasses import dataclass
from enum import StrEnum

from ..environment import differences
from ..outputs import lossy
from ..trace import step_of
from .call_trace import blame
from .record import Record

MAX_MEMORY_LINES = 8


class Kind(StrEnum):
    IDENTICAL = "identical"
    CODE = "code changed"
    INPUTS = "inputs or weights changed"
    ENVIRONMENT = "environment changed"
    NOT_REPEATABLE = "not repeatable"
    NOT_PORTABLE = "not portable"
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


def first_difference(then: Record, now: Record) -> list[str]:
    """Return lines that name the first stage, step and module that differ."""
    if stages := _changed(then.stages, now.stages):
        first = stages[0]
        values = f"{then.stages.get(first, 'absent')} -> {now.stages.get(first, 'absent')}"
        return [
            f"first stage that differs: {step_of(first, then.stages | now.stages)}: {values}",
            *blame(then, now, first),
        ]
    if then.outputs == now.outputs:
        return []
    lines = []
    if now.stages:
        last = list(now.stages)[-1]
        lines.append(f"every stage is equal; the last is {step_of(last, now.stages)}")
    return lines + blame(then, now)


def media_changes(then: Record, now: Record) -> list[str]:
    """Return a line for each written picture, video or sound that differs. A golden of format 2 records none."""
    if not then.media:
        return []
    return [f"file {name!r}: {how}" for name, how in lossy.moved(then.media, now.media).items()]


def is_same(then: Record, now: Record) -> bool:
    """Return whether two records agree in all that is compared: digests, seed and media."""
    return then.results == now.results and then.seed == now.seed and not media_changes(then, now)


def changes(then: Record, now: Record) -> list[str]:
    """Return lines for all that differs: the seed, inputs, first stage and module, outputs, media and memory."""
    lines = [f"seed: {then.seed} -> {now.seed}"] if then.seed != now.seed else []
    lines += [_line("input", name, then.inputs, now.inputs) for name in _changed(then.inputs, now.inputs)]
    lines += first_difference(then, now)
    for name in _changed(then.outputs, now.outputs):
        lines.append(_line("output", name, then.outputs, now.outputs))
        was, is_now = then.previews.get(name), now.previews.get(name)
        lines += [f"  was {was}", f"  now {is_now}"] if was != is_now else [f"  both {was}"]
    lines += media_changes(then, now)
    if lines and then.memory and now.memory and sum(then.memory.values()) != sum(now.memory.values()):
        growth = {name: now.memory.get(name, 0) - then.memory.get(name, 0) for name in then.memory | now.memory}
        changed = [name for name in growth if growth[name]]
        largest = sorted(changed, key=lambda name: -abs(growth[name]))[:MAX_MEMORY_LINES]
        lines += [f"memory of {name}: {growth[name]:+,} bytes" for name in largest]
    return lines


def _arithmetic(record: Record) -> str:
    return "native" if record.portable is None else f"portable version {record.portable}"


def judge(golden: Record | None, now: Record) -> Verdict:
    """Compare a result with its golden, and name the cause of any difference."""
    if golden is None:
        return Verdict(Kind.NO_GOLDEN, ("record one with `pytest --snapshot-update`",))
    if is_same(golden, now):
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
