"""Training data: windows of a token file, in the order of the original's DistributedSampler."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from common.data.feed import Batch, Draw, chunks, permutation

_epoch_order = functools.lru_cache(maxsize=2)(permutation)  # a step may span two epochs


class Windows:
    """The feed. With T = `length`, window i has the inputs [iT, iT + T) and the targets one token further.

    A position counts the windows drawn so far. Epochs follow each other without a gap, so every step is full.
    """

    def __init__(self, tokens: np.ndarray, length: int, batch_size: int, micro_batches: int = 1, seed: int = 0) -> None:
        self.tokens = tokens
        self.length = length
        self.batch_size = batch_size
        self.seed = seed
        self.count = len(tokens) // length
        self.per_step = batch_size * micro_batches

    def draw(self, position: int) -> Draw:
        end = position + self.per_step
        windows = []
        for sample in range(position, end):
            epoch, index = divmod(sample, self.count)
            order = _epoch_order(self.count, self.seed + epoch)
            windows.append(int(order[index]))
        return Draw(parts=chunks(windows, self.batch_size), position=end, epoch=(end - 1) // self.count)

    def in_file_order(self) -> list[Sequence[int]]:
        """All windows as micro-batches, unshuffled, for evaluation."""
        return chunks(range(self.count), self.batch_size)

    def load(self, part: Sequence[int]) -> Batch:
        rows = np.full((len(part), self.length + 1), -1, np.int64)  # the file's last token has no target
        for row, window in zip(rows, part):
            tokens = self.tokens[window * self.length : (window + 1) * self.length + 1]
            row[: len(tokens)] = tokens
        ids = rows[:, :-1].copy()
        labels = rows[:, 1:].copy()
        inputs = {"ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}
        return Batch(inputs, weight=int((labels >= 0).sum()), items=ids.size)
