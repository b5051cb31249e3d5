"""Prove that a change to a PyTorch inference path changed nothing else. Importing this does not import torch."""

from .checkpoint import CheckpointError
from .digest import digest
from .keys import KeyReport, Rule, check_keys
from .portable import UnsupportedOp, portable
from .trace import stage

__all__ = ["CheckpointError", "KeyReport", "Rule", "UnsupportedOp", "check_keys", "digest", "portable", "stage"]
