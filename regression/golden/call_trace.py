"""Fingerprints the inputs and outputs of each module call, and finds the first call that differs from a golden.

The trace only explains a failure. Whether a case passes never depends on it.
"""

import ctypes
import string
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote

from ..digest import tensor_bytes
from .record import Record

if TYPE_CHECKING:
    from torch import Tensor

END = "(outputs)"
"""The stage name for the calls that come after the last real stage."""
MAX_CALLS = 1400
"""The limit on the calls that a golden keeps. Over it, the later calls of each module are dropped."""
MAX_NAME_BYTES = 6000
"""The limit on the size of the module names in a golden. Over it, the deepest or the last modules are dropped."""
MAX_REPEATS, MAX_BYTES = 64, 2 << 30
"""Fingerprinting stops after this many calls of one module, or bytes in all, so a long run is not slowed throughout."""
_CALLS_TO_RECOVER = 2
_LETTERS = string.ascii_letters + string.digits + "+/"


class Call(NamedTuple):
    """One call of a module, with fingerprints of the tensors that it was given and that it returned."""

    module: str
    given: str
    returned: str


Calls = dict[str, list[Call]]
"""Stage name -> the calls that led up to it, in the order in which they returned."""


def _bytes(x: "Tensor") -> Any:
    """Return the bytes of a contiguous tensor. On CPU they are read in place, which is far cheaper than a copy."""
    plain = x.is_cpu and not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg())
    if plain and x.data_ptr() and x.untyped_storage().nbytes() >= x.nbytes:
        return (ctypes.c_char * x.nbytes).from_address(x.data_ptr())
    return tensor_bytes(x)


@dataclass
class CallLog:
    """Collects the module calls of a run, grouped by the stage that follows them."""

    _closed: Calls = field(default_factory=dict)
    _open: list[Call] = field(default_factory=list)
    _repeats: Counter[str] = field(default_factory=Counter)
    _bytes_hashed: int = 0

    def add(self, module: str, given: list["Tensor"], returned: list["Tensor"]) -> None:
        self._repeats[module] += 1
        if self._repeats[module] <= MAX_REPEATS and self._bytes_hashed < MAX_BYTES:
            self._open.append(Call(module, self._fingerprint(given), self._fingerprint(returned)))

    def _fingerprint(self, tensors: list["Tensor"]) -> str:
        """Return 12 bits of the tensors' CRC, as two letters.

        One change in 4096 is missed, and the next module is then named instead.
        """
        crc = 0
        for x in tensors:
            x = x.contiguous()  # Keep a reference: `_bytes` may return a raw view of this memory.
            crc = zlib.crc32(_bytes(x), crc)
            self._bytes_hashed += x.nbytes
        return _LETTERS[crc & 63] + _LETTERS[crc >> 6 & 63]

    def close(self, stage: str) -> None:
        """File the calls made since the previous stage under `stage`."""
        self._closed.setdefault(stage, []).extend(self._open)
        self._open = []

    @property
    def calls(self) -> Calls:
        return self._closed | {END: list(self._open)}


def _name_lines(names: list[str]) -> list[str]:
    """Encode module names as lines of `parent: child child`, in which consecutive siblings share a line."""
    parts = (quote(name).rpartition(".") for name in names)
    lines = []
    for parent, siblings in groupby(parts, lambda part: part[0]):
        children = " ".join(child for _, _, child in siblings)
        lines.append(f"{parent}: {children}")
    return lines


def ranges(numbers: list[int]) -> str:
    """Return `1-3,7` for 1, 2, 3 and 7."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def encode(calls: Calls) -> tuple[list[str], dict[str, str]]:
    """Encode calls for a golden: return the lines of module names, and one line for each stage.

    A stage's line holds the indices of the called modules, followed by four fingerprint letters for each call.
    """
    counts = Counter(call.module for group in calls.values() for call in group)
    names = list(counts)
    while sum(map(len, _name_lines(names))) > MAX_NAME_BYTES:
        depth = max(name.count(".") for name in names)
        shallower = [name for name in names if name.count(".") < depth]
        # In a deep stack of layers, the first ones are worth more than the stack's name alone.
        names = shallower if len(shallower) >= 32 else names[: len(names) * 3 // 4]
    # Keep as many calls of each module as fit in MAX_CALLS, and at least one.
    repeats = next((n for n in range(MAX_REPEATS, 1, -1) if sum(min(counts[x], n) for x in names) <= MAX_CALLS), 1)
    numbers = {name: i for i, name in enumerate(names)}
    seen = Counter[str]()
    lines = {}
    for stage, group in calls.items():
        kept = []
        for call in group:
            seen[call.module] += 1
            if call.module in numbers and seen[call.module] <= repeats:
                kept.append(call)
        if kept:
            letters = "".join(call.given + call.returned for call in kept)
            lines[stage] = f"{ranges([numbers[call.module] for call in kept])} {letters}"
    return _name_lines(names), lines


def read_calls(record: Record) -> Calls:
    """Return the calls that `encode` stored in a record, or none if they are damaged. The digests still decide."""
    lines = [line.partition(": ") for line in record.modules]
    names = [unquote(f"{parent}.{x}" if parent else x) for parent, _, children in lines for x in children.split()]
    calls = {}
    try:
        for stage, line in record.calls.items():
            numbers, letters = line.split(" ")
            bounds = [part.split("-") for part in numbers.split(",")]
            order = [name for ends in bounds for name in names[int(ends[0]) : int(ends[-1]) + 1]]
            starts = range(0, len(letters), 4)
            pairs = zip(order, starts, strict=True)
            calls[stage] = [Call(name, letters[i : i + 2], letters[i + 2 : i + 4]) for name, i in pairs]
    except ValueError:
        return {}
    return calls


def differing(then: list[Call], now: list[Call]) -> Iterator[tuple[int, bool]]:
    """Yield (index in `now`, whether its inputs are unchanged) for each call whose output is not in the golden."""
    before, seen = defaultdict(list), Counter[str]()
    for call in then:
        before[call.module].append(call)
    fingerprints = {(call.given, call.returned) for call in then}
    # The index of the first call, since the last matching one, that the golden knows by neither name nor fingerprint.
    renamed = None
    for i, call in enumerate(now):
        seen[call.module] += 1
        golden_calls = before[call.module]
        only_renamed = not golden_calls and (call.given, call.returned) in fingerprints
        if only_renamed or any(call.returned == other.returned for other in golden_calls):
            renamed = None
        elif not golden_calls:
            renamed = i if renamed is None else renamed
        elif seen[call.module] <= len(golden_calls):
            if renamed is not None:
                yield renamed, any(now[renamed].given == other.given for other in then)
                renamed = None
            yield i, any(call.given == other.given for other in golden_calls)
    if renamed is not None and {call.module for call in then} - seen.keys():
        yield renamed, any(now[renamed].given == other.given for other in then)


def _place(now: list[Call], found: list[tuple[int, bool]]) -> str | None:
    """Describe the module inside which the first of the `found` differences arose, or return None if there is none."""
    index, same_inputs = found[0]
    first = now[index].module
    if same_inputs:
        return f"{first} (given the same tensors, it returns others)"
    # Its inputs had already changed, so look for an enclosing module whose inputs had not.
    parent = next((now[i].module for i, same in found if same and first.startswith(f"{now[i].module}.")), None)
    return parent and f"{parent} (before it calls {first[len(parent) + 1 :]})"


def _culprit(then: list[Call], now: list[Call]) -> tuple[bool, list[str]]:
    """Return whether the difference arose inside a module, and the lines that say where."""
    if not (found := list(differing(then, now))):
        return False, []
    # A harmless change since the golden was recorded leaves differences that die out. Those are passed over.
    starts = [0, *(n for n in range(1, len(found)) if found[n][0] - found[n - 1][0] > _CALLS_TO_RECOVER)]
    start, place = next(((n, place) for n in starts if (place := _place(now, found[n:]))), (0, None))
    first = now[found[start][0]].module
    line = place or f"{first} (it is given other tensors, so the cause lies before it)"
    earlier = list(takewhile(lambda call: call.module != first, then))
    return bool(place), [f"first module that differs: {line}", *_no_longer_called(earlier, now)]


def _no_longer_called(then: list[Call], now: list[Call]) -> list[str]:
    """Return a line for the first module that ran in the golden and does not run now, even under another name.

    Modules deeper than any in `now` are skipped: they may have run and been trimmed from the trace.
    """
    names = {call.module for call in now}
    fingerprints = {(call.given, call.returned) for call in now}
    depth = max((name.count(".") for name in names), default=0)
    for module, given, returned in then:
        if module not in names and (given, returned) not in fingerprints and module.count(".") <= depth:
            return [f"no longer called: {module}"]
    return []


def blame(golden: Record, record: Record, stage: str = END) -> list[str]:
    """Return lines that name the module where the run first went wrong. `stage` is the first stage that differs."""
    then, now, stages = read_calls(golden), read_calls(record), [*record.stages, END]
    if not (then and now) or stage not in stages:
        return []
    inside, lines = _culprit(then.get(stage, []), now.get(stage, []))
    if not inside:  # The difference may have begun before an earlier stage whose value does not include it.
        for earlier in stages[: stages.index(stage)]:
            before, after = then.get(earlier, []), now.get(earlier, [])
            last_call_differs = len(after) - 1 in dict(differing(before, after))
            if last_call_differs and (found := _culprit(before, after)[1]):
                return found
    lines = lines or _no_longer_called(then.get(stage, []), now.get(stage, []))
    return lines or ["no traced module differs up to there"]
