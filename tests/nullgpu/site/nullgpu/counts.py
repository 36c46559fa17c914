"""What the host has asked of the device, as dicts and as JSON lines."""

import ctypes
import json
import os
import resource
import sys
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# In the order of `enum Counter` in device.cpp.
NAMES = [
    *("torch_launches", "triton_launches", "blas_launches", "graph_launches", "graph_captures"),
    *("nccl_calls", "nccl_bytes", "syncs", "pageable_copies", "download_bytes", "tma_maps"),
]
GIB = 2**30

tally = (ctypes.c_long * len(NAMES)).in_dll(ctypes.CDLL("libcuda.so.1"), "nullgpu_counters")
compiles = []  # (kernel's name, CPU seconds) of each variant that this process needed, from Triton's cache or not
attentions = []  # (backend, whether the shapes were new) of each call of scaled_dot_product_attention
_shown_warnings = set()


class Mark(NamedTuple):
    """A moment in the process. The default is its start."""

    tally: tuple = (0,) * len(NAMES)
    compiles: int = 0
    attentions: int = 0
    seconds: float = 0.0


def setting(name, default=0):
    return int(os.environ.get(f"NULLGPU_{name}") or default)


def count(name):
    tally[NAMES.index(name)] += 1


def cpu_seconds():
    """Of all threads, and of the child processes that have ended, such as compilers."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def since(start):
    """What was used after a `Mark`. The two peaks of memory are those of the process so far."""
    import torch

    compiled = compiles[start.compiles :]
    attended = attentions[start.attentions :]
    compile_seconds = sum(seconds for _, seconds in compiled)
    used = {name: now - before for name, now, before in zip(NAMES, tally, start.tally)}
    return {
        "launches": sum(number for name, number in used.items() if name.endswith("_launches")),
        **used,
        "triton_compiles": len(compiled),
        "compile_seconds": round(compile_seconds, 2),
        "host_seconds": round(cpu_seconds() - start.seconds - compile_seconds, 4),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 2),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 2),
        "compiled": dict(Counter(name for name, _ in compiled)),
        "sdpa_calls": dict(Counter(backend for backend, _ in attended)),
        "sdpa_new_shapes": dict(Counter(backend for backend, new in attended if new)),
    }


@contextmanager
def measure():
    """Yields a dict, which is filled when the block ends. `sync_sites` has the lines at which torch saw a wait."""
    import torch

    used = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("warn")
        start = Mark(tuple(tally), len(compiles), len(attentions), cpu_seconds())
        try:
            yield used
        finally:
            torch.cuda.set_sync_debug_mode("default")
    used.update(since(start))
    sites = Counter()
    for one in caught:
        if "called a synchronizing" in str(one.message):
            sites[f"{'/'.join(Path(one.filename).parts[-2:])}:{one.lineno}"] += 1
        elif str(one.message) not in _shown_warnings:
            _shown_warnings.add(str(one.message))
            warnings.showwarning(one.message, one.category, one.filename, one.lineno)
    used["sync_sites"] = dict(sites)


def report(event, **values):
    """One JSON line, appended to NULLGPU_LOG, or else on stderr."""
    line = json.dumps({"nullgpu": event, "rank": int(os.environ.get("RANK", 0)), **values}) + "\n"
    path = os.environ.get("NULLGPU_LOG")
    if path:
        with open(path, "a", encoding="utf-8") as file:
            file.write(line)
    else:
        os.write(2, line.encode())


def report_exit():
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        report("exit", **since(Mark()))
