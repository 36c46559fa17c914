"""Memory reuse for training on a CPU, where torch has no caching allocator."""

from __future__ import annotations

import ctypes
import os
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "GLIBC_TUNABLES")


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, so every step would fault in all its activations again.

    Afterwards the process stays at its peak size. A user's own settings of malloc are left alone.
    """
    if platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in USERS_SETTINGS):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)  # large blocks come from the heap too
    libc.mallopt(M_TRIM_THRESHOLD, -1)  # and the heap never shrinks
