"""Suggests why keys do not match: a wrapper's segment, a prefix, a rename, or weights that are not really tied."""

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
"""A change to a key: (is it at the start, old segments, new segments). `*` stands for a number that is kept."""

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


def _hint_wrappers(report: KeyReport) -> set[str]:
    """Add a hint for each wrapper segment that only one side has. Return the keys that differ only by wrappers."""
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
            # A segment such as `_orig_mod` can only come from a wrapper, so its keys need no twin on the other side.
            if theirs and segment.startswith("_") and segment not in their_segments:
                keys = [key for key in ours if segment in key.split(".")]
            if keys:
                report.hints.append(
                    f"{len(keys)} of the {side}'s keys, such as {keys[0]}, hold the wrapper segment {segment!r}, which "
                    f"{wrapper} adds. The real load would fail, or with strict=False leave them unloaded"
                )
    return {*pairs, *pairs.values()}


def _numbers(key: str) -> tuple[str, ...]:
    return tuple(filter(str.isdecimal, key.split(".")))


def _common_prefix_length(first: list[str], second: list[str]) -> int:
    for length, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return length
    return min(len(first), len(second))


def _edit(key: str, stored: str) -> Edit:
    """Return the edit that turns `key` into `stored`, without the segments that they share at either end."""
    old, new = key.split("."), stored.split(".")
    tail = _common_prefix_length(old[::-1], new[::-1])
    head = _common_prefix_length(old[: len(old) - tail], new[: len(new) - tail])
    if head and min(len(old), len(new)) == head + tail:  # An insertion or a deletion needs a neighbour to find it by.
        if tail:
            tail -= 1
        else:
            head -= 1
    before, after = ".".join(old[head : len(old) - tail]), ".".join(new[head : len(new) - tail])
    if (numbers := _numbers(before)) and numbers == _numbers(after):
        before, after = starred(before), starred(after)
    return not head, before, after


def _as_prefix(segments: str) -> str:
    return f"{segments}." if segments else ""


def _substitution(edit: Edit) -> tuple[str, str]:
    """Return the pattern and the replacement for `re.sub` that apply `edit`."""
    at_start, before, after = edit
    if at_start and not (before and after):
        return "^" + re.escape(_as_prefix(before)), _as_prefix(after).replace("\\", r"\\")
    groups = count(1)
    pattern = ("^" if at_start else r"\b") + re.escape(before).replace(r"\*", r"(\d+)") + r"\b"
    return pattern, re.sub(r"\*", lambda _: rf"\{next(groups)}", after.replace("\\", r"\\"))


def _pairs(wanted: Entries, stored: Entries, signature: Callable[[str, Entry], Hashable]) -> Iterator[tuple[str, str]]:
    """Return each pair of a wanted and a stored key for which `signature` gives the same value."""
    buckets = defaultdict(list)
    for key, entry in stored.items():
        buckets[signature(key, entry)].append(key)
    return ((key, other) for key, entry in wanted.items() for other in buckets[signature(key, entry)])


def _count_fitting(wanted: Entries, stored: Entries) -> int:
    """Count the wanted keys that are stored with the same shape."""
    return sum(key in stored and stored[key].shape == entry.shape for key, entry in wanted.items())


def _best_edit(wanted: Entries, stored: Entries, unclaimed: set[str]) -> tuple[Edit, Entries, int] | None:
    """Find an edit that makes more keys fit. Return it, the edited keys, and how many more of them fit.

    Each pair of a missing and an unexpected key of equal shape votes for the edit between their names. The leading
    edits are then tried on all the keys.
    """
    fitting = _count_fitting(wanted, stored)
    missing = {key: entry for key, entry in wanted.items() if key not in stored}
    unexpected = {key: entry for key, entry in stored.items() if key in unclaimed and key not in wanted}
    for signature in (  # Pair by shape and: the leaf name and layer numbers, the leaf name alone, or the parent module.
        lambda key, entry: (entry.shape, key.rpartition(".")[2], _numbers(key)),
        lambda key, entry: (entry.shape, key.rpartition(".")[2]),
        lambda key, entry: (entry.shape, key.rpartition(".")[0]),
    ):
        votes = Counter(_edit(*pair) for pair in islice(_pairs(missing, unexpected, signature), MAX_PAIRS))
        # Try adding or removing a prefix first, as it keeps the name intact. Then rank by votes, then by similarity.
        leaders = []
        for edit, vote_count in votes.most_common(500):
            _, before, after = edit
            is_replacement = bool(before and after)
            similarity = SequenceMatcher(None, before, after).ratio()
            leaders.append((is_replacement, -vote_count, -similarity, edit))
        for *_, edit in sorted(leaders)[:_TRIALS]:
            pattern, replacement = _substitution(edit)
            substitute = re.compile(pattern).sub
            renamed = {substitute(replacement, key): entry for key, entry in wanted.items()}
            if len(renamed) == len(wanted) and (gain := _count_fitting(renamed, stored) - fitting) > 0:
                return edit, renamed, gain
    return None


def _hint_untied(report: KeyReport, wanted: Entries, stored: Entries) -> None:
    """Add a hint for a missing matrix that looks tied to a stored one, as an LM head is to its embedding."""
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
    """Fill in the report's hints, and its suggested prefix and renames.

    `prefix` is the one in use, or None if no other prefix may be suggested.
    """
    explained = _hint_wrappers(report)
    wanted = {
        key: entry for key, entry in wanted.items() if key not in explained and (key in stored or key in report.missing)
    }
    unclaimed = report.unexpected.keys() - explained
    while len(report.rename) < MAX_RENAMES and (best := _best_edit(wanted, stored, unclaimed)):
        edit, renamed, gain = best
        at_start, before, after = edit
        pattern, replacement = _substitution(edit)
        old, new = _as_prefix(before), _as_prefix(after)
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
        _hint_untied(report, wanted, stored)
