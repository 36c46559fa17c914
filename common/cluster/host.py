"""Host tuning: NUMA binding of a rank to its GPU's CPUs, and memory reuse for training on a CPU."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from pathlib import Path
from typing import Any

PCI_DEVICES = Path("/sys/bus/pci/devices")
# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "GLIBC_TUNABLES")


def _cpu_set(cpu_list: str) -> set[int]:
    """The CPUs of a list such as `0-35,72-107`."""
    cpus: set[int] = set()
    for span in cpu_list.replace(",", " ").split():
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def bind_to_gpu(properties: Any) -> str:
    """Binds this process, given torch's properties of its GPU. Returns the list of CPUs, or "" if nothing changed.

    A process that may not use all of the node's CPUs was placed by its launcher, and is left there.
    """
    try:
        address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
        cpu_list = (PCI_DEVICES / address / "local_cpulist").read_text().strip()
    except (AttributeError, OSError):  # an old torch gives no address, and a container may hide the device
        return ""
    cpus = _cpu_set(cpu_list)
    if not cpus or not cpus < os.sched_getaffinity(0):
        return ""
    for thread in os.listdir("/proc/self/task"):  # new threads inherit it, but CUDA and OpenMP have started some
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    return cpu_list


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, so every step would fault in all its activations again.

    Afterwards the process stays at its peak size. A user's own settings of malloc are left alone.
    """
    if platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in USERS_SETTINGS):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)  # large blocks come from the heap too
    libc.mallopt(M_TRIM_THRESHOLD, -1)  # and the heap never shrinks
