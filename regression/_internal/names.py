"""Groups dotted names, such as state-dict keys, by the modules that hold them."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate


def lineage(name: str) -> list[str]:
    """Return every dotted prefix of a name: `a.b.c` gives `a`, `a.b` and `a.b.c`."""
    return list(accumulate(name.split("."), lambda parent, segment: f"{parent}.{segment}"))


def starred(name: str) -> str:
    """Replace each numeric segment with a star: `layers.3.mlp` gives `layers.*.mlp`."""
    return ".".join("*" if segment.isdecimal() else segment for segment in name.split("."))


def by_module(names: Iterable[str], others: Iterable[str]) -> dict[str, list[str]]:
    """Group each name under its outermost module that holds none of `others`, or alone if there is no such module.

    Modules that differ only in their numbers form one group, with `*` where they differ.
    """
    shared = {module for name in others for module in lineage(name)}
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module = next((module for module in lineage(name) if module not in shared), name)
        alike[starred(module)][name] = module
    groups = {}
    for members in alike.values():
        columns = zip(*(module.split(".") for module in set(members.values())), strict=True)
        groups[".".join(column[0] if len(set(column)) == 1 else "*" for column in columns)] = list(members)
    return groups
