"""The rows of each step, and how they are dealt to micro-batches and ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from common.feed import Batch, Draw, permutation
from common.packing import pack
from muse_sft.dataset import Dataset, Numbers

T = TypeVar("T")


def balance(items: Sequence[T], cost: Callable[[T], float], room: Sequence[int]) -> list[list[T]]:
    """Bins of about equal cost, with at most `room` items each: the dearest item goes to the cheapest bin with room."""
    bins: list[list[T]] = [[] for _ in room]
    loads = [0.0] * len(room)
    for item in sorted(items, key=cost, reverse=True):
        at = min((at for at, size in enumerate(room) if len(bins[at]) < size), key=loads.__getitem__)
        bins[at].append(item)
        loads[at] += cost(item)
    return bins


def deal(rows: Sequence[int], cost: Callable[[int], float], batch_size: int, ranks: int) -> list[list[int]]:
    """Micro-batches, of which rank r takes every `ranks`-th from the r-th on, so that all ranks finish together.

    Each rank starts with its dearest, so that long rows also meet long rows under FSDP2, which syncs at each one.
    """
    count = min(len(rows), math.ceil(len(rows) / batch_size / ranks) * ranks)
    parts = balance(rows, cost, [batch_size] * count)
    hands = balance(parts, lambda part: sum(map(cost, part)), [len(range(r, count, ranks)) for r in range(ranks)])
    return [hands[place % ranks][place // ranks] for place in range(count)]


def load_rows(data: Dataset, part: Sequence[int], row_means: bool = False) -> Batch:
    rows = [data[at] for at in part]
    targets = [np.roll(row.labels, -1) for row in rows]  # the first label, which is never set, comes last
    return pack([torch.from_numpy(row.ids) for row in rows], [torch.from_numpy(x) for x in targets], row_means)


@dataclass
class Songs:
    """The feed. A position is epoch x rows + the rows of that epoch that are done."""

    data: Dataset
    batch_size: int
    step_rows: int
    epoch_rows: int  # all, unless the last short batch is dropped
    ranks: int
    seed: int | None  # None keeps the order
    flops: Callable[[float], float]  # for one token in a row of this length
    _orders: dict[int, Numbers] = field(default_factory=dict)

    @property
    def steps_an_epoch(self) -> int:
        return math.ceil(self.epoch_rows / self.step_rows)

    def _order(self, epoch: int) -> Numbers:
        if epoch not in self._orders:
            count = len(self.data)
            order = np.arange(count) if self.seed is None else permutation(count, self.seed + epoch).numpy()
            self._orders = {epoch: order}
        return self._orders[epoch]

    def cost(self, row: int) -> float:
        length = int(self.data.lengths[row])
        return length * self.flops(length)

    def draw(self, position: int) -> Draw:
        epoch, start = divmod(position, len(self.data))
        end = min(start + self.step_rows, max(self.epoch_rows, start + 1))
        parts, ends = deal(self._order(epoch)[start:end].tolist(), self.cost, self.batch_size, self.ranks), False
        if end >= self.epoch_rows:
            end, ends = len(self.data), True
        return Draw(parts, epoch * len(self.data) + end, epoch, ends)

    def load(self, part: Sequence[int]) -> Batch:
        return load_rows(self.data, part)

    def epochs_at(self, position: int) -> float:
        """swift's fractional epoch, which counts micro-batches."""
        (epoch, done), rows = divmod(position, len(self.data)), self.batch_size * self.ranks
        return epoch + math.ceil(done / rows) / math.ceil(self.epoch_rows / rows)
