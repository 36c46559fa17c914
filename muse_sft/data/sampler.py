"""The sampler: which rows a step holds, how they are packed, and how they are balanced over micro-batches and ranks."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from common.cli.errors import UserError
from common.data.sampler import Batch, StepIndices, pack, permutation
from common.train.run import Run
from muse_sft.data.dataset import Dataset, Numbers
from muse_sft.data.replay import Replay
from muse_sft.data.tokenizer import Row
from muse_sft.settings import Flags

T = TypeVar("T")
DEFAULT_STEP_ROWS = 16  # the global batch, without --gradient_accumulation_steps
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
    """The indices of the samples in each pack of up to `capacity` tokens. None attends to another."""
    packs: list[list[int]] = []
    for start in range(0, len(lengths), WINDOW):
        carried = packs.pop() if packs else []  # a window's last pack is seldom full, so it is packed again
        window = range(start, min(start + WINDOW, len(lengths)))
        packs += _fill([*carried, *window], lengths, capacity)
    return packs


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


def split_step(rows: Sequence[int], cost: Callable[[int], float], batch_size: int, ranks: int) -> list[list[int]]:
    """Splits a step's rows into micro-batches so that all ranks finish together. Rank r takes `result[r::ranks]`.

    Each rank starts with its costliest, so that long rows also meet long rows under FSDP2, which syncs at each one.
    """
    per_rank = math.ceil(len(rows) / batch_size / ranks)
    count = min(len(rows), per_rank * ranks)
    micro_batches = balance(rows, cost, room=[batch_size] * count)
    room_by_rank = [len(range(rank, count, ranks)) for rank in range(ranks)]
    by_rank = balance(micro_batches, lambda micro_batch: sum(map(cost, micro_batch)), room=room_by_rank)
    return [by_rank[index % ranks][index // ranks] for index in range(count)]


def load_rows(data: Dataset, indices: Sequence[int], sequence_means: bool = False) -> Batch:
    return pack_rows([data[index] for index in indices], sequence_means)


def pack_rows(rows: Sequence[Row], sequence_means: bool = False) -> Batch:
    """Packs these rows into one batch, with the labels shifted to be next-token targets."""
    ids = []
    labels = []
    for row in rows:
        ids.append(torch.from_numpy(row.ids))
        labels.append(torch.from_numpy(np.roll(row.labels, -1)))  # the first label, always ignored, comes last
    weights = None
    if any(row.weighted for row in rows):
        weights = [torch.from_numpy(np.roll(row.loss, -1)).float() for row in rows]
    return pack(ids, labels, sequence_means, weights)


@dataclass
class RowSampler:
    """The sampler of training rows. A position is epoch x rows + the rows of that epoch that are done.

    With `packs`, a row is a pack of samples: batch size, steps and epochs all count those.
    """

    data: Dataset
    batch_size: int
    step_rows: int
    epoch_multiple: int  # above 1, an epoch's last short batch is dropped
    ranks: int
    seed: int | None  # None keeps the order
    flops: Callable[[float], float]  # for one token in a row of this length
    packs: Sequence[Sequence[int]] | None = None
    _orders: dict[int, Numbers] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return len(self.data if self.packs is None else self.packs)

    @property
    def row_lengths(self) -> Numbers:
        lengths = self.data.lengths
        return lengths if self.packs is None else np.array([lengths[samples].sum() for samples in self.packs])

    @property
    def max_tokens(self) -> int:
        """In a micro-batch."""
        return int(np.sort(self.row_lengths)[-self.batch_size :].sum())

    def samples(self, rows: Sequence[int]) -> list[int]:
        return list(rows) if self.packs is None else [sample for row in rows for sample in self.packs[row]]

    @property
    def epoch_rows(self) -> int:
        return self.row_count - self.row_count % self.epoch_multiple

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_rows / self.step_rows)

    def _order(self, epoch: int) -> Numbers:
        if epoch not in self._orders:
            self._orders = {epoch: self._new_order(self.row_count, epoch)}
        return self._orders[epoch]

    def _new_order(self, count: int, epoch: int) -> Numbers:
        return np.arange(count) if self.seed is None else permutation(count, self.seed + epoch).numpy()

    def cost(self, row: int) -> float:
        """The row's FLOPs."""
        lengths = [int(self.data.lengths[sample]) for sample in self.samples([row])]
        return sum(length * self.flops(length) for length in lengths)

    def indices(self, position: int) -> StepIndices:
        epoch, start = divmod(position, self.row_count)
        end = min(start + self.step_rows, max(self.epoch_rows, start + 1))
        rows = self._order(epoch)[start:end].tolist()
        micro_batches = split_step(rows, self.cost, self.batch_size, self.ranks)
        ends_epoch = end >= self.epoch_rows
        if ends_epoch:
            end = self.row_count  # past the rows of a dropped last batch
        return StepIndices(micro_batches, position=epoch * self.row_count + end, epoch=epoch, ends_epoch=ends_epoch)

    def load(self, micro_batch: Sequence[int]) -> Batch:
        return load_rows(self.data, self.samples(micro_batch))

    def epochs_at(self, position: int) -> float:
        """swift's fractional epoch, which counts micro-batches."""
        epoch, rows_done = divmod(position, self.row_count)
        rows_per_pass = self.batch_size * self.ranks
        passes_done = math.ceil(rows_done / rows_per_pass)
        passes_per_epoch = math.ceil(self.epoch_rows / rows_per_pass)
        return epoch + passes_done / passes_per_epoch


@dataclass
class ReplaySampler(RowSampler):
    """An epoch has each of the data's rows once, and windows of text at even intervals between them.

    The windows are numbered on from the data's last row, and through all epochs.
    """

    replay: Replay = field(kw_only=True)

    @property
    def data_rows(self) -> int:
        return super().row_count

    @property
    def windows(self) -> int:
        """In an epoch."""
        ratio = self.replay.ratio
        return max(1, round(self.data_rows * ratio / (1 - ratio)))

    @property
    def row_count(self) -> int:
        return self.data_rows + self.windows

    @property
    def row_lengths(self) -> Numbers:
        return np.append(super().row_lengths, np.full(self.windows, self.replay.length))

    def _new_order(self, count: int, epoch: int) -> Numbers:
        windows = np.arange(self.windows)
        places = (2 * windows + 1) * self.data_rows // (2 * self.windows)
        numbers = self.data_rows + epoch * self.windows + windows
        return np.insert(super()._new_order(self.data_rows, epoch), places, numbers)

    def cost(self, row: int) -> float:
        return super().cost(row) if row < self.data_rows else self.replay.length * self.flops(self.replay.length)

    def load(self, micro_batch: Sequence[int]) -> Batch:
        samples = self.samples([row for row in micro_batch if row < self.data_rows])
        windows = [self.replay[row - self.data_rows] for row in micro_batch if row >= self.data_rows]
        return pack_rows([*(self.data[sample] for sample in samples), *windows])


def accumulation_steps(run: Run, flags: Flags) -> int:
    """The flag's value, else that of the resumed run, else enough for DEFAULT_STEP_ROWS rows a step."""
    if flags.train.gradient_accumulation_steps:
        return flags.train.gradient_accumulation_steps
    batch_size = flags.train.per_device_train_batch_size
    saved = run.resumed.saved("split")
    if saved and saved["batch_size"] == batch_size:
        return saved["accumulation"]
    return math.ceil(DEFAULT_STEP_ROWS / batch_size / run.world.size)


def make_sampler(
    run: Run, rows: Dataset, replay: Replay | None, flags: Flags, flops: Callable[[float], float]
) -> RowSampler:
    train = flags.train
    batch_size = train.per_device_train_batch_size
    accumulation = accumulation_steps(run, flags)
    step_rows = batch_size * run.micro_batches(batch_size, accumulation)
    sampler = RowSampler(
        data=rows,
        batch_size=batch_size,
        step_rows=step_rows,
        epoch_multiple=max(1, step_rows // accumulation) if train.dataloader_drop_last else 1,
        ranks=run.world.size,
        seed=flags.data.data_seed if train.train_dataloader_shuffle else None,
        flops=flops,
        packs=make_packs(rows.lengths.tolist(), flags.pack_length) if flags.pack_length else None,
    )
    if replay:
        sampler = ReplaySampler(**vars(sampler), replay=replay)
    if not sampler.epoch_rows:
        sizes = f"there are {sampler.row_count} rows, and a batch has {sampler.epoch_multiple}"
        raise UserError(f"--dataloader_drop_last leaves nothing: {sizes}.")
    return sampler
