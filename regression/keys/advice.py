"""Why keys do not pair up: a wrapper's segment, a prefix, a rename, or a tie that is not real."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from difflib import SequenceMatcher
from itertools import count, islice

from .._internal.names import starred
from ..checkpoint import Entry
from .report import KeyReport

Entries = Mapping[str, Entry]
Edit = tuple[bool, str, str]
"""Whether it is at the start of the key; the segments before and after, with `*` for a number that both keep."""

WRAPPERS = {
    "_orig_mod": "torch.compile",
    "_checkpoint_wrapped_module": "activation checkpointing",
    "_fsdp_wrapped_module": "FSDP",
    "_forward_module": "Lightning",
    "base_layer": "PEFT",
    "module": "DistributedDataParallel",
}
MAX_RENAMES = 12
MAX_PAIRS = 20_000
_TRIALS = 8


def _unwrapped(key: str) -> str:
    return ".".join(segment for segment in key.split(".") if segment not in WRAPPERS)


def _wrappers(report: KeyReport) -> set[str]:
    """Hint at each wrapper segment that only one side has. Returns the keys that differ in nothing else."""
    stored = {_unwrapped(key): key for key in report.unexpected}
    pairs = {key: stored[bare] for key in report.missing if (bare := _unwrapped(key)) in stored}
    for side, ours, theirs, twins in (
        ("model", report.missing, report.unexpected, pairs),
        ("checkpoint", report.unexpected, report.missing, {twin: key for key, twin in pairs.items()}),
    ):
        their_segments = {segment for key in theirs for segment in key.split(".")}
        for segment, wrapper in WRAPPERS.items():
            keys = [
                key for key, twin in twins.items() if key.split(".").count(segment) > twin.split(".").count(segment)
            ]
            if theirs and segment.startswith("_") and segment not in their_segments:  # No model has such a name.
                keys = [key for key in ours if segment in key.split(".")]
            if keys:
                report.hints.append(
                    f"{len(keys)} of the {side}'s keys, such as {keys[0]}, hold the wrapper segment {segment!r}, which "
                    f"{wrapper} adds. The real load would fail, or with strict=False leave them unloaded"
                )
    return {*pairs, *pairs.values()}


def _numbers(key: str) -> tuple[str, ...]:
    return tuple(filter(str.isdecimal, key.split(".")))


def _common(first: list[str], second: list[str]) -> int:
    for length, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return length
    return min(len(first), len(second))


def _edit(key: str, stored: str) -> Edit:
    old, new = key.split("."), stored.split(".")
    tail = _common(old[::-1], new[::-1])
    head = _common(old[: len(old) - tail], new[: len(new) - tail])
    if head and min(len(old), len(new)) == head + tail:  # An insertion or a deletion needs a neighbour to find it by.
        head, tail = (head, tail - 1) if tail else (head - 1, tail)
    before, after = ".".join(old[head : len(old) - tail]), ".".join(new[head : len(new) - tail])
    if (numbers := _numbers(before)) and numbers == _numbers(after):
        before, after = starred(before), starred(after)
    return not head, before, after


def _substitution(edit: Edit) -> tuple[str, str]:
    at_start, before, after = edit
    if at_start and not (before and after):
        return "^" + re.escape(before and f"{before}."), (after and f"{after}.").replace("\\", r"\\")
    groups = count(1)
    pattern = ("^" if at_start else r"\b") + re.escape(before).replace(r"\*", r"(\d+)") + r"\b"
    return pattern, re.sub(r"\*", lambda _: rf"\{next(groups)}", after.replace("\\", r"\\"))


def _pairs(wanted: Entries, stored: Entries, alike: Callable[[str, Entry], Hashable]) -> Iterator[tuple[str, str]]:
    buckets = defaultdict(list)
    for key, entry in stored.items():
        buckets[alike(key, entry)].append(key)
    return ((key, other) for key, entry in wanted.items() for other in buckets[alike(key, entry)])


def _fits(wanted: Entries, stored: Entries) -> int:
    return sum(key in stored and stored[key].shape == entry.shape for key, entry in wanted.items())


def _best_edit(wanted: Entries, stored: Entries, spare: set[str]) -> tuple[Edit, Entries, int] | None:
    """Pairs of equal shape vote for the edit between their names. The leaders are then tried on all the keys.

    Returns the edit, the keys after it, and how many more of them fit.
    """
    fitting = _fits(wanted, stored)
    missing = {key: entry for key, entry in wanted.items() if key not in stored}
    unexpected = {key: entry for key, entry in stored.items() if key in spare and key not in wanted}
    for alike in (
        lambda key, entry: (entry.shape, key.rpartition(".")[2], _numbers(key)),
        lambda key, entry: (entry.shape, key.rpartition(".")[2]),
        lambda key, entry: (entry.shape, key.rpartition(".")[0]),
    ):
        votes = Counter(_edit(*pair) for pair in islice(_pairs(missing, unexpected, alike), MAX_PAIRS))
        # A prefix comes first, as it leaves the whole name intact; then most votes; then the likest spelling.
        leaders = [
            (all(edit[1:]), -n, -SequenceMatcher(None, *edit[1:]).ratio(), edit) for edit, n in votes.most_common(500)
        ]
        for *_, edit in sorted(leaders)[:_TRIALS]:
            pattern, replacement = _substitution(edit)
            substitute = re.compile(pattern).sub
            renamed = {substitute(replacement, key): entry for key, entry in wanted.items()}
            if len(renamed) == len(wanted) and (gain := _fits(renamed, stored) - fitting) > 0:
                return edit, renamed, gain
    return None


def _untied(report: KeyReport, wanted: Entries, stored: Entries) -> None:
    matrices = defaultdict(list)
    for key, entry in wanted.items():
        if len(entry.shape) == 2:
            matrices[entry.shape, entry.dtype].append(key)
    for keys in matrices.values():
        if len(keys) == 2 and sum(key in stored for key in keys) == 1:
            absent, present = sorted(keys, key=stored.__contains__)
            if absent in report.missing:
                report.hints.append(
                    f"{absent} has the shape of {present}, but does not share its memory. Whatever a config says, "
                    "they are not tied, and loading one does not fill the other"
                )


def advise(report: KeyReport, wanted: Entries, stored: Entries, prefix: str | None, is_live: bool) -> None:
    """Fill the report's hints. `prefix` is the one in use, or None where another one cannot be suggested."""
    explained = _wrappers(report)
    wanted = {
        key: entry for key, entry in wanted.items() if key not in explained and (key in stored or key in report.missing)
    }
    spare = report.unexpected.keys() - explained
    while len(report.rename) < MAX_RENAMES and (best := _best_edit(wanted, stored, spare)):
        edit, renamed, gain = best
        at_start, before, after = edit
        pattern, replacement = _substitution(edit)
        old, new = (text and f"{text}." for text in (before, after))
        if at_start and prefix is not None and prefix.startswith(old):
            report.prefix = new + prefix.removeprefix(old)
            change = f"the prefix {report.prefix!r}"
        elif pattern not in report.rename:
            report.rename[pattern] = replacement
            change = f"the rename '{pattern}={replacement}'"
        else:
            break
        report.hints.append(f"with {change}, {gain} more would fit by name and shape")
        wanted, prefix = renamed, None
    if is_live:
        _untied(report, wanted, stored)
