"""Overlap with NCCL: how many programs a persistent matmul starts while gradients or weights are being exchanged.

NCCL takes a whole multiprocessor for each of its channels. With a program for every multiprocessor, some would wait
for a second wave, and the matmul would take up to twice as long. As in `weights`, the switch is module state.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

_overlapping = False


@contextmanager
def overlap_with_nccl(enabled: bool = True) -> Iterator[None]:
    """Inside, our matmuls leave NCCL its multiprocessors. That changes neither their binaries nor their sums."""
    global _overlapping
    before = _overlapping
    _overlapping = enabled
    try:
        yield
    finally:
        _overlapping = before


def matmul_programs(shares: int, processors: int) -> int:
    """The number of programs that divide `shares` of work among themselves."""
    if not _overlapping:
        return min(shares, processors)
    channels = os.environ.get("NCCL_MAX_NCHANNELS", "")
    if channels.isdecimal() and 0 < int(channels) < processors:
        return min(shares, processors - int(channels))
    # NCCL does not tell how many it takes. With a program for each share, the GPU hands them to whichever are free.
    return shares
