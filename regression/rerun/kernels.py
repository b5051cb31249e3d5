"""Makes a fresh process compute as another machine would: with other kernels and another thread count."""

import os
import platform

import numpy as np

from ..environment import Environment

# torch, oneDNN, MKL and OpenBLAS each choose their kernels on their own.
_PLAINEST = {"ATEN_CPU_CAPABILITY": "default"}
_PLAINEST_X86 = {"ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE", "OPENBLAS_CORETYPE": "Nehalem"}
_PLAINEST_ARM = {"OPENBLAS_CORETYPE": "ARMV8"}
_NUMPY = "NPY_DISABLE_CPU_FEATURES"


def other_threads(environment: Environment) -> int:
    """Return a thread count that differs from that of `environment`."""
    return 2 if environment.get("threads") == 1 else 1


def other_kernels(environment: Environment) -> dict[str, str | None]:
    """Return environment variables that select other kernels and another thread count. None means to unset one."""
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])  # type: ignore[call-overload]
    plainest = _PLAINEST | (_PLAINEST_X86 if is_x86 else _PLAINEST_ARM) | {_NUMPY: " ".join(extensions)}
    is_plain_already = os.environ.get("ATEN_CPU_CAPABILITY") == "default"
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(other_threads(environment)))
    # Threads that spin while they wait make a busy machine ten times as slow.
    return {**(dict.fromkeys(plainest) if is_plain_already else plainest), **threads, "OMP_WAIT_POLICY": "passive"}
