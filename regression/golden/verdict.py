"""Whether a result matches its golden and, if not, why."""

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


def origin(then: Record, now: Record) -> list[str]:
    """The first stage, step and module that differ."""
    if stages := _changed(then.stages, now.stages):
        first = stages[0]
        values = f"{then.stages.get(first, 'absent')} -> {now.stages.get(first, 'absent')}"
        return [
            f"first stage that differs: {step_of(first, then.stages | now.stages)}: {values}",
            *blame(then, now, first),
        ]
    if then.outputs == now.outputs:
        return []
    last = [f"every stage is equal; the last is {step_of(name, now.stages)}" for name in list(now.stages)[-1:]]
    return last + blame(then, now)


def media_changes(then: Record, now: Record) -> list[str]:
    """How the written pictures, videos and sounds differ. A golden of format 2 knows nothing of them."""
    return [f"file {name!r}: {how}" for name, how in lossy.moved(then.media, now.media).items()] if then.media else []


def is_same(then: Record, now: Record) -> bool:
    return then.results == now.results and then.seed == now.seed and not media_changes(then, now)


def changes(then: Record, now: Record) -> list[str]:
    """Each input that differs, where the run first does, and each output."""
    lines = [f"seed: {then.seed} -> {now.seed}"] if then.seed != now.seed else []
    lines += [_line("input", name, then.inputs, now.inputs) for name in _changed(then.inputs, now.inputs)]
    lines += origin(then, now)
    for name in _changed(then.outputs, now.outputs):
        lines.append(_line("output", name, then.outputs, now.outputs))
        was, is_now = then.previews.get(name), now.previews.get(name)
        lines += [f"  was {was}", f"  now {is_now}"] if was != is_now else [f"  both {was}"]
    lines += media_changes(then, now)
    if lines and then.memory and now.memory and sum(then.memory.values()) != sum(now.memory.values()):
        moved = {name: now.memory.get(name, 0) - then.memory.get(name, 0) for name in then.memory | now.memory}
        largest = sorted(filter(moved.get, moved), key=lambda name: -abs(moved[name]))[:MAX_MEMORY_LINES]
        lines += [f"memory of {name}: {moved[name]:+,} bytes" for name in largest]
    return lines


def _arithmetic(record: Record) -> str:
    return "native" if record.portable is None else f"portable version {record.portable}"


def judge(golden: Record | None, now: Record) -> Verdict:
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
