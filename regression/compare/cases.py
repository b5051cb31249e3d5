"""What became of each case between base and head."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from ..digest import digest
from ..environment import differences
from ..plugin.probe import Result
from ..plugin.store import in_any_environment
from ..record import Record
from ..residency.report import BUDGET
from ..verdict import changes


class State(StrEnum):
    """From the worst to the best."""

    FAILS = "fails on head"
    FAILS_OTHERWISE = "fails in another way"
    CHANGED = "changed"
    NOT_REPEATABLE = "base does not repeat"
    BROKEN = "not collected"
    FAILS_ALIKE = "fails the same way on both"
    FIXED = "fails on base only"
    SKIPPED = "not run"
    NEW = "new"
    REMOVED = "removed"
    PASSES = "passes on both"
    IDENTICAL = "identical"


REGRESSIONS = (State.FAILS, State.FAILS_OTHERWISE, State.CHANGED)
UNDECIDED = (State.NOT_REPEATABLE, State.BROKEN)


@dataclass
class Finding:
    """One test under one arithmetic."""

    state: State
    base: Result | None
    head: Result | None
    details: list[str] = field(default_factory=list)
    """For an identical case, what could not be set against anything."""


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


def _gist(result: Result) -> tuple[object, ...]:
    records = {name: (record.results, record.memory) for name, record in _records(result).items()}
    return result.outcome, result.message, records


def _explain(base: Result, head: Result) -> list[str]:
    then, now = _records(base), _records(head)
    lines = [f"{result.outcome}: {result.message}" for result in (base, head) if result.message]
    for name in (name for name in now if name in then):
        if found := changes(then[name], now[name]):
            lines += [f"in {name}:"] * (len(now) > 1) + found
            lines += [f"environment: {line}" for line in differences(then[name].environment, now[name].environment)]
    return lines


def _compare(base: Result, head: Result) -> Finding:
    """The outputs and stages that both have decide. Other weights may give the same bytes, as after pruning."""
    then, now = _records(base), _records(head)
    notes = [
        f"only {'base' if name in then else 'head'} has the golden {name}" for name in sorted(then.keys() ^ now.keys())
    ]
    compared = 0
    for name in (name for name in now if name in then):
        old, new = _outputs(then[name]), _outputs(now[name])
        if old and new and not old.keys() & new.keys():  # Renamed, so they can only be told by their values.
            old, new = ({"outputs": digest(sorted(side.values()))} for side in (old, new))
        for what, before, after in (("output", old, new), ("stage", then[name].stages, now[name].stages)):
            if any(before[key] != after[key] for key in before.keys() & after.keys()):
                return Finding(State.CHANGED, base, head, _explain(base, head))
            for side, ours, theirs in (("base", before, after), ("head", after, before)):
                if alone := [key for key in ours if key not in theirs]:
                    notes.append(
                        f"only {side} has the {what} {alone[0]!r}" + f" and {len(alone) - 1} more" * (len(alone) > 1)
                    )
        compared += len(old.keys() & new.keys())
    return Finding(State.IDENTICAL if compared else State.PASSES, base, head, notes)


def judge(base: Result | None, again: Result | None, head: Result | None) -> Finding:
    """`again` is base's second run."""

    def found(state: State, *details: str) -> Finding:
        return Finding(state, base, head, list(details))

    if head is None:
        return found(State.REMOVED)
    if head.outcome == "failed" and (base is None or "failed" not in (base.outcome, (again or base).outcome)):
        return found(State.FAILS, head.message)
    if base is None:
        return found(State.NEW if head.outcome == "passed" else State.SKIPPED, *filter(None, [head.message]))
    if "skipped" in (base.outcome, head.outcome):
        side = "" if base.outcome == head.outcome else "on base: " if base.outcome == "skipped" else "on head: "
        return found(State.SKIPPED, side + (head if head.outcome == "skipped" else base).message)
    if again is None or _gist(again) != _gist(base):
        return found(State.NOT_REPEATABLE, *(_explain(base, again) if again else ["it was not collected again"]))
    if base.outcome == "failed" and head.outcome == "passed":
        return found(State.FIXED, base.message)
    if base.outcome == "failed" and base.message != head.message:
        return found(State.FAILS_OTHERWISE, f"base: {base.message}", f"head: {head.message}")
    finding = _compare(base, head)
    return (
        found(State.FAILS_ALIKE, head.message)
        if base.outcome == "failed" and finding.state is not State.CHANGED
        else finding
    )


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

    @property
    def status(self) -> int:
        """For `git bisect run`: 0 good, 1 bad, 125 cannot tell."""
        if any(case.regressed for case in self.cases):
            return 1
        states = {finding.state for case in self.cases for finding in case.findings}
        held = State.IDENTICAL in states or any(
            case.written.state is State.PASSES and memory(case.written.base) and memory(case.written.head)
            for case in self.cases
        )
        return 0 if held and not states & {*UNDECIDED} else 125
