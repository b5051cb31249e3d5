"""Key coverage: does a checkpoint hold exactly what a model needs? Importing this does not import torch."""

from .check import check_keys
from .live import find_unfilled
from .report import Allowance, KeyReport, Rule
from .values import save_digests

__all__ = ["Allowance", "KeyReport", "Rule", "check_keys", "find_unfilled", "save_digests"]
