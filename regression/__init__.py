"""Prove that a change to a PyTorch inference path changed nothing else. Importing this does not import torch."""

from typing import TYPE_CHECKING

from .checkpoint import CheckpointError
from .digest import digest
from .keys import KeyReport, Rule, check_keys, find_unfilled, save_digests
from .portable import UnsupportedOp, portable
from .residency import Residency, memory_in_use, residency
from .trace import stage

if TYPE_CHECKING:
    from .tolerance import NativeReport, check_native

__all__ = [
    "CheckpointError",
    "KeyReport",
    "NativeReport",
    "Residency",
    "Rule",
    "UnsupportedOp",
    "check_keys",
    "check_native",
    "digest",
    "find_unfilled",
    "memory_in_use",
    "portable",
    "residency",
    "save_digests",
    "stage",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These two need NumPy, which takes longer to import than a key check takes to run."""
        if name not in ("NativeReport", "check_native"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import tolerance

        return getattr(tolerance, name)
