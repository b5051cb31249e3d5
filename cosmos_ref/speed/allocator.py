"""Tunes glibc's allocator to reuse freed activations.

By default, glibc returns each freed activation to the system, and the next one page-faults its memory in again.
"""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def recycle_activations() -> None:
    """For the rest of the process, keep up to 256 MiB of freed memory, in blocks below glibc's limit of 32 MiB."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
