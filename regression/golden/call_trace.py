"""The module calls of a run: short fingerprints of what went in and came out, and which call went wrong first.

They only explain. Whether a case passes never depends on them.
"""

import ctypes
import string
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote

from ..digest import tensor_bytes
from .record import Record

if TYPE_CHECKING:
    from torch import Tensor

END = "(outputs)"
"""Stands for the stage that follows the last calls."""
MAX_CALLS, MAX_NAME_BYTES = 1400, 6000
"""What a golden keeps. Beyond them, the later calls of each module go, and the deepest modules."""
MAX_REPEATS, MAX_BYTES = 64, 2 << 30
"""Where fingerprinting stops, for one module and in all, so that a long run is not slowed down throughout."""
_CALLS_TO_RECOVER = 2
_LETTERS = string.ascii_letters + string.digits + "+/"


class Call(NamedTuple):
    module: str
    given: str
    returned: str


Calls = dict[str, list[Call]]
"""By the stage that followed them, in the order in which they returned."""


def _bytes(x: "Tensor") -> Any:
    """Those of a contiguous tensor. On the host they are read in place, which is far cheaper."""
    plain = x.is_cpu and not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg())
    if plain and x.data_ptr() and x.untyped_storage().nbytes() >= x.nbytes:
        return (ctypes.c_char * x.nbytes).from_address(x.data_ptr())
    return tensor_bytes(x)


@dataclass
class CallLog:
    _closed: Calls = field(default_factory=dict)
    _open: list[Call] = field(default_factory=list)
    _repeats: Counter[str] = field(default_factory=Counter)
    _spent: int = 0

    def add(self, module: str, given: list["Tensor"], returned: list["Tensor"]) -> None:
        self._repeats[module] += 1
        if self._repeats[module] <= MAX_REPEATS and self._spent < MAX_BYTES:
            self._open.append(Call(module, self._fingerprint(given), self._fingerprint(returned)))

    def _fingerprint(self, tensors: list["Tensor"]) -> str:
        """12 bits. One change in 4096 is missed, and the next module is named instead."""
        crc = 0
        for x in tensors:
            x = x.contiguous()  # It must outlive the view of its bytes.
            crc = zlib.crc32(_bytes(x), crc)
            self._spent += x.nbytes
        return _LETTERS[crc & 63] + _LETTERS[crc >> 6 & 63]

    def close(self, stage: str) -> None:
        self._closed.setdefault(stage, []).extend(self._open)
        self._open = []

    @property
    def calls(self) -> Calls:
        return self._closed | {END: list(self._open)}


def _name_lines(names: list[str]) -> list[str]:
    """Neighbours with one parent share a line: `parent: child child`."""
    parts = (quote(name).rpartition(".") for name in names)
    return [f"{parent}: {' '.join(x[2] for x in group)}" for parent, group in groupby(parts, lambda x: x[0])]


def ranges(numbers: list[int]) -> str:
    """Return `1-3,7` for 1, 2, 3 and 7."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def encode(calls: Calls) -> tuple[list[str], dict[str, str]]:
    """The modules' names, and for each stage the modules' numbers followed by four letters for each call."""
    counts = Counter(call.module for group in calls.values() for call in group)
    names = list(counts)
    while sum(map(len, _name_lines(names))) > MAX_NAME_BYTES:
        depth = max(name.count(".") for name in names)
        shallower = [name for name in names if name.count(".") < depth]
        # In a deep stack of layers, the first ones are worth more than the stack's name alone.
        names = shallower if len(shallower) >= 32 else names[: len(names) * 3 // 4]
    repeats = next((n for n in range(MAX_REPEATS, 1, -1) if sum(min(counts[x], n) for x in names) <= MAX_CALLS), 1)
    numbers, seen, lines = {name: i for i, name in enumerate(names)}, Counter[str](), {}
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


def decode(record: Record) -> Calls:
    """Empty if the trace is damaged: the digests still decide."""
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
    """The position of each call in `now` that returned something new, and whether it was given the same tensors."""
    before, seen = defaultdict(list), Counter[str]()
    for call in then:
        before[call.module].append(call)
    values = {call[1:] for call in then}
    renamed = None  # The first call since the last good one that the golden knows by neither name nor value.
    for i, call in enumerate(now):
        seen[call.module] += 1
        own = before[call.module]
        if any(call.returned == other.returned for other in own) or (not own and call[1:] in values):
            renamed = None
        elif not own:
            renamed = i if renamed is None else renamed
        elif seen[call.module] <= len(own):
            if renamed is not None:
                yield renamed, any(now[renamed].given == other.given for other in then)
                renamed = None
            yield i, any(call.given == other.given for other in own)
    if renamed is not None and {call.module for call in then} - seen.keys():
        yield renamed, any(now[renamed].given == other.given for other in then)


def _place(now: list[Call], found: list[tuple[int, bool]]) -> str | None:
    """The module within which the first of the `found` differences arose, if there is one."""
    first = now[found[0][0]].module
    if found[0][1]:
        return f"{first} (given the same tensors, it returns others)"
    holder = next((now[i].module for i, same in found if same and first.startswith(f"{now[i].module}.")), None)
    return holder and f"{holder} (before it calls {first[len(holder) + 1 :]})"


def _culprit(then: list[Call], now: list[Call]) -> tuple[bool, list[str]]:
    """Whether the difference arose inside a module, and the lines that say where."""
    if not (found := list(differing(then, now))):
        return False, []
    # A harmless change since the golden was recorded leaves differences that die out. Those are passed over.
    starts = [0, *(n for n in range(1, len(found)) if found[n][0] - found[n - 1][0] > _CALLS_TO_RECOVER)]
    start, place = next(((n, place) for n in starts if (place := _place(now, found[n:]))), (0, None))
    first = now[found[start][0]].module
    line = place or f"{first} (it is given other tensors, so the cause lies before it)"
    earlier = list(takewhile(lambda call: call.module != first, then))
    return bool(place), [f"first module that differs: {line}", *_gone(earlier, now)]


def _gone(then: list[Call], now: list[Call]) -> list[str]:
    """The first module that ran then and not now, under any name. One that is too deep to be kept now may have run."""
    names, values = {call.module for call in now}, {call[1:] for call in now}
    depth = max((name.count(".") for name in names), default=0)
    gone = (x.module for x in then if x.module not in names and x[1:] not in values and x.module.count(".") <= depth)
    return [f"no longer called: {name}" for name in islice(gone, 1)]


def blame(golden: Record, record: Record, stage: str = END) -> list[str]:
    """Where the calls that led up to `stage`, the first that differs, went wrong."""
    then, now, stages = decode(golden), decode(record), [*record.stages, END]
    if not (then and now) or stage not in stages:
        return []
    inside, lines = _culprit(then.get(stage, []), now.get(stage, []))
    if not inside:  # An earlier stage may have let a difference through, by not covering it.
        for earlier in stages[: stages.index(stage)]:
            before, after = then.get(earlier, []), now.get(earlier, [])
            lasted = len(after) - 1 in dict(differing(before, after))
            if lasted and (found := _culprit(before, after)[1]):
                return found
    return lines or _gone(then.get(stage, []), now.get(stage, [])) or ["no traced module differs up to there"]
