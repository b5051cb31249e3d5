"""Finds why a case does not repeat.

The case runs with every suspected source of variation held fixed, and then with one of them changed at a time.
"""

from collections.abc import Mapping
from dataclasses import replace

from ..golden.record import Record
from ..golden.verdict import changes, first_difference
from .probe import Variant

_CONTROLLED = Variant(global_seed=1, deterministic=True, fill_memory=True)
_ANY_KERNEL = Variant(global_seed=1)
TRIALS = {
    "warm-up": _CONTROLLED,  # What is imported or built on first use may draw from the global RNG.
    "still": _CONTROLLED,
    "still again": _CONTROLLED,
    "other seed": replace(_CONTROLLED, global_seed=2),
    "unfilled": replace(_CONTROLLED, fill_memory=False),
    "untraced": replace(_CONTROLLED, traced=False),
    "any kernel": _ANY_KERNEL,
    "any kernel again": _ANY_KERNEL,
}
_CAUSES = {
    ("still", "other seed"): "the global RNG was used: the result follows the global seeds of torch, NumPy or `random`",
    ("still", "unfilled"): "uninitialised memory was read: the result changes when torch fills new tensors with NaN",
    ("still", "untraced"): "tracing the modules changes the result; set golden_trace = false",
}
_KERNEL = "a kernel is not deterministic: the result repeats under torch.use_deterministic_algorithms(True) only"
_UNCONTROLLED = (
    "a kernel with no deterministic form, or state that the test does not reset (a clock, a counter, an unseeded "
    "generator): the result varies with the global seeds fixed, memory filled and deterministic algorithms on"
)
_OUTSIDE = (
    "neither the global RNG, a kernel nor uninitialised memory was seen to matter within one process; "
    "look for an earlier test, the order of a set, or the process id"
)
_OUTSIDE_THE_BLOCK = (
    "some of it is computed outside portable(): weights or inputs that are drawn before the block, work that is handed "
    "to another thread, or arithmetic outside torch, such as NumPy's. Move that into the block, or use golden.native()"
)


def portability_cause(here: Record, elsewhere: Record) -> list[str]:
    """Explain why a case that repeats on this machine gave another result with other kernels."""
    cause = _OUTSIDE_THE_BLOCK
    if moved := [name for name in here.inputs if here.inputs[name] != elsewhere.inputs.get(name)]:
        cause = f"the input {moved[0]!r} depends on the machine; draw or build it inside portable()"
    return ["other kernels and another thread count gave another result", f"cause: {cause}", *changes(here, elsewhere)]


def causes(records: Mapping[str, Record | None]) -> list[str]:
    """Explain why a case does not repeat.

    `records` has an entry for each of `TRIALS`, which is None if the case did not get as far as its comparison.
    """

    def finding(first: str, second: str, cause: str) -> list[str]:
        """Return the lines that report `cause` if the two trials gave different results."""
        one, other = records[first], records[second]
        if (one and one.results) == (other and other.results):
            return []
        lines = [f"cause: {cause}"]
        if one and other:
            lines += [f"  {line}" for line in first_difference(one, other)]
        return lines

    if not any(records.values()):
        return ["the cause is unknown: the case did not finish when it was run to find it"]
    if found := finding("still", "still again", _UNCONTROLLED):
        return found
    if found := [line for pair, cause in _CAUSES.items() for line in finding(*pair, cause)]:
        return found
    return finding("any kernel", "any kernel again", _KERNEL) or [f"cause: {_OUTSIDE}"]
