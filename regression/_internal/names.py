"""Dotted names, grouped by the modules that hold them."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate


def lineage(name: str) -> list[str]:
    """`a.b.c` -> `a`, `a.b`, `a.b.c`."""
    return list(accumulate(name.split("."), lambda above, segment: f"{above}.{segment}"))


def starred(name: str) -> str:
    """`layers.3.mlp` -> `layers.*.mlp`."""
    return ".".join("*" if segment.isdecimal() else segment for segment in name.split("."))


def by_module(names: Iterable[str], others: Iterable[str]) -> dict[str, list[str]]:
    """Put each name under its outermost module that holds none of `others`; if there is none, it stands alone.

    Modules that differ only in their numbers are one group, with `*` where they differ.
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
