"""What became of each case between base and head."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from ..digest import digest
from ..environment import differences
from ..golden.record import Record
from ..golden.store import in_any_environment
from ..golden.verdict import changes, media_changes
from ..rerun.probe import Result
from ..residency.report import BUDGET
from .reach import Reach


class State(StrEnum):
    """From the worst to the best."""

    FAILS = "fails on head"
    FAILS_OTHERWISE = "fails in another way"
    CHANGED = "changed"
    NOT_REPEATABLE = "base does not repeat"
    LESS = "checks less on head"
    BROKEN = "not collected"
    FAILS_ALIKE = "fails the same way on both"
    FIXED = "fails on base only"
    SKIPPED = "not run"
    NEW = "new"
    REMOVED = "removed"
    PASSES = "passes on both"
    MORE = "unchanged, with new outputs"
    IDENTICAL = "identical"


REGRESSIONS = (State.FAILS, State.FAILS_OTHERWISE, State.CHANGED)
UNDECIDED = (State.NOT_REPEATABLE, State.LESS, State.BROKEN)
HELD = (State.IDENTICAL, State.MORE)


@dataclass
class Finding:
    """One test under one arithmetic."""

    state: State
    base: Result | None
    head: Result | None
    details: list[str] = field(default_factory=list)
    """For a case that held, what could not be set against anything."""

    @property
    def was_compared(self) -> bool:
        """Whether a wrong value in the lines that it ran could have shown."""
        return self.state in (*HELD, State.CHANGED, State.FAILS)


def _records(result: Result | None) -> dict[str, Record]:
    """By the golden's name, less the environment in a native one's: a side may have changed a flag."""
    return {
        in_any_environment(Path(path)).removesuffix(".json"): record
        for path, record in (result.records if result else {}).items()
    }


def _outputs(record: Record) -> dict[str, str]:
    """A budget is no output here. It is judged as memory, where less is no fault."""
    return {name: md5 for name, md5 in record.outputs.items() if not (record.memory and name in BUDGET)}


def md5(result: Result | None) -> str:
    """The digest of the case's one output, or of all of them."""
    every = [value for _, record in sorted(_records(result).items()) for _, value in sorted(_outputs(record).items())]
    return digest(every) if len(every) > 1 else "".join(every)


def memory(result: Result | None) -> dict[str, int]:
    return {name: count for record in _records(result).values() for name, count in record.memory.items()}


def keys(result: Result | None) -> dict[str, str]:
    return {name: entry for record in _records(result).values() for name, entry in record.keys.items()}


def gist(result: Result) -> tuple[object, ...]:
    records = {name: (record.results, record.memory, record.media) for name, record in _records(result).items()}
    return result.outcome, result.message, records


def _explain(base: Result, head: Result) -> list[str]:
    then, now = _records(base), _records(head)
    lines = [f"{result.outcome}: {result.message}" for result in (base, head) if result.message]
    for name in (name for name in now if name in then):
        if found := changes(then[name], now[name]):
            lines += [f"in {name}:"] * (len(now) > 1) + found
            lines += [f"environment: {line}" for line in differences(then[name].environment, now[name].environment)]
    return lines


def _has_changed(then: Record, now: Record) -> bool:
    """An output that is gone has changed too. Other weights alone are no change: pruning gives the same bytes."""
    new = _outputs(now)
    return (
        any(new.get(name) != md5 for name, md5 in _outputs(then).items())
        or any(now.stages.get(name, md5) != md5 for name, md5 in then.stages.items())
        or bool(media_changes(then, replace(now, media={k: x for k, x in now.media.items() if k in then.media})))
    )


def _beyond(ours: Result, theirs: Result) -> dict[str, list[str]]:
    """Return, by kind, the names of what only `ours` checks."""
    own, other = _records(ours), _records(theirs)
    shared = [(record, other[name]) for name, record in own.items() if name in other]
    found = {
        "golden": [name for name in own if name not in other],
        "output": [name for one, twin in shared for name in _outputs(one) if name not in twin.outputs],
        "stage": [name for one, twin in shared for name in one.stages if name not in twin.stages],
        "memory of": list(memory(ours)) if not memory(theirs) else [],
    }
    return {kind: names for kind, names in found.items() if names}


def _notes(side: str, beyond: dict[str, list[str]]) -> list[str]:
    return [
        f"only {side} has the {kind} {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        for kind, names in beyond.items()
    ]


def _compare(base: Result, head: Result) -> Finding:
    then, now = _records(base), _records(head)
    if any(_has_changed(record, now[name]) for name, record in then.items() if name in now):
        return Finding(State.CHANGED, base, head, _explain(base, head))
    if lost := _beyond(base, head):
        return Finding(State.LESS, base, head, _notes("base", lost))
    gained = _beyond(head, base)
    state = State.PASSES if not md5(base) else State.IDENTICAL if md5(base) == md5(head) else State.MORE
    return Finding(state, base, head, _notes("head", gained))


def judge(base: Result | None, again: Result | None, head: Result | None) -> Finding:
    """`again` is base's second run."""

    def found(state: State, *details: str) -> Finding:
        return Finding(state, base, head, list(details))

    base_checked = base is not None and (base.outcome == "passed" or bool(base.records))
    if head is None:
        return found(State.LESS, "head does not run it") if base_checked else found(State.REMOVED)
    if head.outcome == "failed" and (base is None or "failed" not in (base.outcome, (again or base).outcome)):
        return found(State.FAILS, head.message)
    if base is None:
        return found(State.NEW if head.outcome == "passed" else State.SKIPPED, *filter(None, [head.message]))
    if head.outcome == "skipped" and base.outcome == "passed":
        return found(State.LESS, f"head skips it: {head.message}")
    if "skipped" in (base.outcome, head.outcome) and not base.records:
        side = "" if base.outcome == head.outcome else "on base: " if base.outcome == "skipped" else "on head: "
        return found(State.SKIPPED, side + (head if head.outcome == "skipped" else base).message)
    if again is None or gist(again) != gist(base):
        return found(State.NOT_REPEATABLE, *(_explain(base, again) if again else ["it was not collected again"]))
    if base.outcome == head.outcome == "failed" and base.message != head.message:
        return found(State.FAILS_OTHERWISE, f"base: {base.message}", f"head: {head.message}")
    finding = _compare(base, head)
    if base.outcome != "failed" or finding.state in (State.CHANGED, State.LESS):
        return finding
    return found(State.FAILS_ALIKE, head.message) if head.outcome == "failed" else found(State.FIXED, base.message)


@dataclass
class Case:
    test: str
    written: Finding
    """With the arithmetic that the test asks for."""
    native: Finding | None = None
    """With `portable()` switched off, if the test uses it."""

    @property
    def findings(self) -> list[Finding]:
        return [self.written, *filter(None, [self.native])]

    @property
    def growth(self) -> int:
        """Bytes more on head. 0 unless both sides state their memory."""
        then, now = memory(self.written.base), memory(self.written.head)
        return sum(now.values()) - sum(then.values()) if then and now and self.written.state not in UNDECIDED else 0

    @property
    def regressed(self) -> bool:
        return self.growth > 0 or any(finding.state in REGRESSIONS for finding in self.findings)


@dataclass
class Comparison:
    base: str
    head: str
    """How to call each side."""
    cases: list[Case]
    cached: bool
    gaps: list[tuple[str, list[str]]]
    """What else was not covered: a sentence, and the names that it is about."""
    reach: Reach = field(default_factory=Reach)
    require_coverage: bool = False

    @property
    def status(self) -> int:
        """For `git bisect run`: 0 good, 1 bad, 125 cannot tell."""
        if any(case.regressed for case in self.cases):
            return 1
        states = {finding.state for case in self.cases for finding in case.findings}
        held = not states.isdisjoint(HELD) or any(
            case.written.state is State.PASSES and memory(case.written.base) and memory(case.written.head)
            for case in self.cases
        )
        is_unproven = self.reach.shares_a_stale_build or (self.require_coverage and not self.reach.is_complete)
        return 0 if held and states.isdisjoint(UNDECIDED) and not is_unproven else 125
