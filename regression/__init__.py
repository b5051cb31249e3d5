"""Prove that a change to a PyTorch inference path changed nothing else. Importing this does not import torch.

The names in `__all__` are the public interface, with those of `regression.portable` and `regression.residency`.
Those two packages can also be called, as the functions of the same names. Other modules may change in any release.
"""

from typing import TYPE_CHECKING

from .checkpoint import CheckpointError
from .digest import digest
from .keys import KeyReport, Rule, check_keys, find_unfilled, save_digests
from .portable import CompiledCodeBypassed, UnsupportedOp, is_active, register, register_exact
from .residency import Residency, bytes_by_module, memory_in_use
from .trace import stage

if TYPE_CHECKING:
    from .golden.native_check import NativeReport, check_native
    from .portable import portable
    from .residency import residency
else:

    def __getattr__(name: str) -> object:
        """Import the two names that need NumPy, which takes longer to import than a key check takes to run."""
        if name not in ("NativeReport", "check_native"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .golden import native_check

        return getattr(native_check, name)


__all__ = [
    "CheckpointError",
    "CompiledCodeBypassed",
    "KeyReport",
    "NativeReport",
    "Residency",
    "Rule",
    "UnsupportedOp",
    "bytes_by_module",
    "check_keys",
    "check_native",
    "digest",
    "find_unfilled",
    "is_active",
    "memory_in_use",
    "portable",
    "register",
    "register_exact",
    "residency",
    "save_digests",
    "stage",
]
