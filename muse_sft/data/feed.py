"""The sampler: which rows a step holds, and how they are balanced over micro-batches and ranks."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from common.data.feed import Batch, Draw, permutation
from common.data.packing import pack
from muse_sft.data.selection import Dataset, Numbers

T = TypeVar("T")


def balance(items: Sequence[T], cost: Callable[[T], float], room: Sequence[int]) -> list[list[T]]:
    """Greedy bin packing into bins of about equal cost, where bin i holds at most `room[i]` items.

    Items are placed from the costliest down, each in the lightest bin that has room.
    """
    bins: list[list[T]] = [[] for _ in room]
    open_bins = [(0.0, index) for index, size in enumerate(room) if size]  # a heap, by load
    for item in sorted(items, key=cost, reverse=True):
        load, lightest = heapq.heappop(open_bins)
        bins[lightest].append(item)
        if len(bins[lightest]) < room[lightest]:
            heapq.heappush(open_bins, (load + cost(item), lightest))
    return bins


def deal(rows: Sequence[int], cost: Callable[[int], float], batch_size: int, ranks: int) -> list[list[int]]:
    """Splits a step's rows into micro-batches so that all ranks finish together. Rank r takes `result[r::ranks]`.

    Each rank starts with its costliest, so that long rows also meet long rows under FSDP2, which syncs at each one.
    """
    per_rank = math.ceil(len(rows) / batch_size / ranks)
    count = min(len(rows), per_rank * ranks)
    micro_batches = balance(rows, cost, room=[batch_size] * count)
    room_by_rank = [len(range(rank, count, ranks)) for rank in range(ranks)]
    by_rank = balance(micro_batches, lambda part: sum(map(cost, part)), room=room_by_rank)
    return [by_rank[index % ranks][index // ranks] for index in range(count)]


def load_rows(data: Dataset, part: Sequence[int], row_means: bool = False) -> Batch:
    """Packs these rows into one batch, with the labels shifted to be next-token targets."""
    ids = []
    targets = []
    rows = [data[index] for index in part]
    for row in rows:
        ids.append(torch.from_numpy(row.ids))
        targets.append(torch.from_numpy(np.roll(row.labels, -1)))  # the first label, always ignored, comes last
    weights = None
    if any(row.weighted for row in rows):
        weights = [torch.from_numpy(np.roll(row.loss, -1)).float() for row in rows]
    return pack(ids, targets, row_means, weights)


@dataclass
class Songs:
    """The feed. A position is epoch x rows + the rows of that epoch that are done.

    With `packs`, a row is a pack of samples: batch size, steps and epochs all count those.
    """

    data: Dataset
    batch_size: int
    step_rows: int
    epoch_rows: int  # all, unless the last short batch is dropped
    ranks: int
    seed: int | None  # None keeps the order
    flops: Callable[[float], float]  # for one token in a row of this length
    _orders: dict[int, Numbers] = field(default_factory=dict)
    packs: Sequence[Sequence[int]] | None = None

    @property
    def row_count(self) -> int:
        return len(self.data if self.packs is None else self.packs)

    @property
    def row_lengths(self) -> Numbers:
        lengths = self.data.lengths
        return lengths if self.packs is None else np.array([lengths[samples].sum() for samples in self.packs])

    def _samples(self, row: int) -> Sequence[int]:
        return [row] if self.packs is None else self.packs[row]

    @property
    def steps_an_epoch(self) -> int:
        return math.ceil(self.epoch_rows / self.step_rows)

    def _order(self, epoch: int) -> Numbers:
        if epoch not in self._orders:
            count = self.row_count
            order = np.arange(count) if self.seed is None else permutation(count, self.seed + epoch).numpy()
            self._orders = {epoch: order}
        return self._orders[epoch]

    def cost(self, row: int) -> float:
        """The row's FLOPs."""
        lengths = [int(self.data.lengths[sample]) for sample in self._samples(row)]
        return sum(length * self.flops(length) for length in lengths)

    def draw(self, position: int) -> Draw:
        epoch, start = divmod(position, self.row_count)
        end = min(start + self.step_rows, max(self.epoch_rows, start + 1))
        rows = self._order(epoch)[start:end].tolist()
        parts = deal(rows, self.cost, self.batch_size, self.ranks)
        ends_epoch = end >= self.epoch_rows
        if ends_epoch:
            end = self.row_count  # past the rows of a dropped last batch
        return Draw(parts=parts, position=epoch * self.row_count + end, epoch=epoch, ends_epoch=ends_epoch)

    def load(self, part: Sequence[int]) -> Batch:
        return load_rows(self.data, [sample for row in part for sample in self._samples(row)])

    def epochs_at(self, position: int) -> float:
        """swift's fractional epoch, which counts micro-batches."""
        epoch, rows_done = divmod(position, self.row_count)
        rows_per_pass = self.batch_size * self.ranks
        passes_done = math.ceil(rows_done / rows_per_pass)
        passes_per_epoch = math.ceil(self.epoch_rows / rows_per_pass)
        return epoch + passes_done / passes_per_epoch
