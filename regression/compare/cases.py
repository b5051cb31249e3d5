"""Judges each case by its results on base and on head."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from ..digest import digest
from ..environment import differences
from ..golden.record import Record
from ..golden.store import in_any_environment
from ..golden.verdict import changes, media_changes
from ..rerun.probe import ProbeResult
from ..residency.report import BUDGET
from .reach import Reach


class State(StrEnum):
    """How a case fared between base and head, ordered from the worst to the best."""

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
UNCHANGED = (State.IDENTICAL, State.MORE)


@dataclass
class Finding:
    """The result of comparing one test under one arithmetic."""

    state: State
    base: ProbeResult | None
    head: ProbeResult | None
    details: list[str] = field(default_factory=list)
    """Lines that explain the state. If the outputs held, they name what only head checks."""

    @property
    def was_compared(self) -> bool:
        """Whether the two sides were compared, so that a bug in the lines that the test ran could have shown."""
        return self.state in (*UNCHANGED, State.CHANGED, State.FAILS)


def _records(result: ProbeResult | None) -> dict[str, Record]:
    """Return a result's records by the name of their golden.

    The environment is dropped from a native golden's name, because one side may have changed a flag.
    """
    return {
        in_any_environment(Path(path)).removesuffix(".json"): record
        for path, record in (result.records if result else {}).items()
    }


def _outputs(record: Record) -> dict[str, str]:
    """Return a record's output digests, without a memory budget. That is judged as memory, where less is fine."""
    return {name: md5 for name, md5 in record.outputs.items() if not (record.memory and name in BUDGET)}


def md5(result: ProbeResult | None) -> str:
    """Return the digest of the case's only output, a digest over all of several, or "" if it has none."""
    every = [value for _, record in sorted(_records(result).items()) for _, value in sorted(_outputs(record).items())]
    return digest(every) if len(every) > 1 else "".join(every)


def memory(result: ProbeResult | None) -> dict[str, int]:
    """Return the bytes by module that the test gave to `golden.memory`."""
    return {name: count for record in _records(result).values() for name, count in record.memory.items()}


def keys(result: ProbeResult | None) -> dict[str, str]:
    """Return the dtype and shape of each state-dict key that the test reported."""
    return {name: entry for record in _records(result).values() for name, entry in record.keys.items()}


def comparable_parts(result: ProbeResult) -> tuple[object, ...]:
    """Return the parts of a result that must be equal for two runs to count as the same."""
    records = {name: (record.results, record.memory, record.media) for name, record in _records(result).items()}
    return result.outcome, result.message, records


def _explain(base: ProbeResult, head: ProbeResult) -> list[str]:
    then, now = _records(base), _records(head)
    lines = [f"{result.outcome}: {result.message}" for result in (base, head) if result.message]
    for name in (name for name in now if name in then):
        if found := changes(then[name], now[name]):
            if len(now) > 1:
                lines.append(f"in {name}:")
            lines += found
            lines += [f"environment: {line}" for line in differences(then[name].environment, now[name].environment)]
    return lines


def _has_changed(then: Record, now: Record) -> bool:
    """Whether an output differs or is gone, or a stage or a file's properties differ.

    Other inputs or weights alone are no change, because a pruned model gives the same outputs.
    """
    new = _outputs(now)
    if any(new.get(name) != md5 for name, md5 in _outputs(then).items()):
        return True
    if any(name in now.stages and now.stages[name] != md5 for name, md5 in then.stages.items()):
        return True
    shared_media = {name: text for name, text in now.media.items() if name in then.media}
    return bool(media_changes(then, replace(now, media=shared_media)))


def _checked_only_by(ours: ProbeResult, theirs: ProbeResult) -> dict[str, list[str]]:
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


def _compare(base: ProbeResult, head: ProbeResult) -> Finding:
    then, now = _records(base), _records(head)
    if any(_has_changed(record, now[name]) for name, record in then.items() if name in now):
        return Finding(State.CHANGED, base, head, _explain(base, head))
    if lost := _checked_only_by(base, head):
        return Finding(State.LESS, base, head, _notes("base", lost))
    gained = _checked_only_by(head, base)
    if not md5(base):
        state = State.PASSES
    elif md5(base) == md5(head):
        state = State.IDENTICAL
    else:
        state = State.MORE
    return Finding(state, base, head, _notes("head", gained))


def compare_results(base: ProbeResult | None, again: ProbeResult | None, head: ProbeResult | None) -> Finding:
    """Decide the state of one test. `again` is base's second run, and None means that a run lacks the test."""

    def found(state: State, *details: str) -> Finding:
        return Finding(state, base, head, list(details))

    base_checked = base is not None and (base.outcome == "passed" or bool(base.records))
    if head is None:
        return found(State.LESS, "head does not run it") if base_checked else found(State.REMOVED)
    base_failed = base is not None and "failed" in (base.outcome, (again or base).outcome)
    if head.outcome == "failed" and not base_failed:
        return found(State.FAILS, head.message)
    if base is None:
        return found(State.NEW if head.outcome == "passed" else State.SKIPPED, *filter(None, [head.message]))
    if head.outcome == "skipped" and base.outcome == "passed":
        return found(State.LESS, f"head skips it: {head.message}")
    if "skipped" in (base.outcome, head.outcome) and not base.records:
        if base.outcome == head.outcome:
            return found(State.SKIPPED, head.message)
        if base.outcome == "skipped":
            return found(State.SKIPPED, f"on base: {base.message}")
        return found(State.SKIPPED, f"on head: {head.message}")
    if again is None or comparable_parts(again) != comparable_parts(base):
        return found(State.NOT_REPEATABLE, *(_explain(base, again) if again else ["it was not collected again"]))
    if base.outcome == head.outcome == "failed" and base.message != head.message:
        return found(State.FAILS_OTHERWISE, f"base: {base.message}", f"head: {head.message}")
    finding = _compare(base, head)
    if base.outcome != "failed" or finding.state in (State.CHANGED, State.LESS):
        return finding
    return found(State.FAILS_ALIKE, head.message) if head.outcome == "failed" else found(State.FIXED, base.message)


@dataclass
class Case:
    """One test, with its finding under each arithmetic."""

    test: str
    written: Finding
    """The finding for the test as it is written, with the arithmetic that it asks for."""
    native: Finding | None = None
    """The finding with `portable()` switched off, if the test uses it."""

    @property
    def findings(self) -> list[Finding]:
        return [self.written, *filter(None, [self.native])]

    @property
    def growth(self) -> int:
        """How many more bytes head needs than base. It is 0 unless both state their memory and the case is decided."""
        then, now = memory(self.written.base), memory(self.written.head)
        return sum(now.values()) - sum(then.values()) if then and now and self.written.state not in UNDECIDED else 0

    @property
    def regressed(self) -> bool:
        return self.growth > 0 or any(finding.state in REGRESSIONS for finding in self.findings)


@dataclass
class Comparison:
    base: str
    head: str
    """`base` and `head` describe the two sides in Markdown."""
    cases: list[Case]
    cached: bool
    gaps: list[tuple[str, list[str]]]
    """What else was not covered: a sentence, and the names that it is about."""
    reach: Reach = field(default_factory=Reach)
    require_coverage: bool = False

    @property
    def status(self) -> int:
        """The exit status, as `git bisect run` reads it: 0 good, 1 bad, 125 cannot tell."""
        if any(case.regressed for case in self.cases):
            return 1
        states = {finding.state for case in self.cases for finding in case.findings}
        compared_memory_only = any(
            case.written.state is State.PASSES and memory(case.written.base) and memory(case.written.head)
            for case in self.cases
        )
        held = compared_memory_only or not states.isdisjoint(UNCHANGED)
        is_unproven = self.reach.shares_a_stale_build or (self.require_coverage and not self.reach.is_complete)
        return 0 if held and states.isdisjoint(UNDECIDED) and not is_unproven else 125
