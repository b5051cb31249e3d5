"""Prove that a change to a PyTorch inference path changed nothing else. Importing this does not import torch."""

from .checkpoint import CheckpointError
from .digest import digest
from .keys import KeyReport, Rule, check_keys, find_unfilled, save_digests
from .portable import UnsupportedOp, portable
from .residency import Residency, memory_in_use, residency
from .tolerance import NativeReport, check_native
from .trace import stage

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
