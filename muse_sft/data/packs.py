"""--packing: which samples share a packed row. They stay separate sequences, so none attends to another."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

WINDOW = 1000  # swift packs this many samples at a time


def _fill(samples: Sequence[int], lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Worst-fit decreasing: from the longest down, each sample joins the emptiest pack, or opens a new one."""
    packs: list[list[int]] = []
    by_load: list[tuple[int, int]] = []  # a heap of (tokens, index of the pack)
    for sample in sorted(samples, key=lambda sample: lengths[sample], reverse=True):
        if by_load and by_load[0][0] + lengths[sample] <= capacity:
            load, index = heapq.heappop(by_load)
        else:
            load = 0
            index = len(packs)
            packs.append([])
        packs[index].append(sample)
        heapq.heappush(by_load, (load + lengths[sample], index))
    return packs


def make_packs(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The indices of the samples in each pack of up to `capacity` tokens."""
    packs: list[list[int]] = []
    for start in range(0, len(lengths), WINDOW):
        carried = packs.pop() if packs else []  # a window's last pack is seldom full, so it is packed again
        window = range(start, min(start + WINDOW, len(lengths)))
        packs += _fill([*carried, *window], lengths, capacity)
    return packs
