"""Training data: windows of a token file, in the order of the original's DistributedSampler."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from common.feed import Batch, Draw, chunks, permutation

_order = functools.lru_cache(2)(permutation)


class Windows:
    """Window i has inputs [iT, iT + T) and targets one further. Epochs follow each other without a gap."""

    def __init__(self, tokens: np.ndarray, length: int, batch_size: int, micro_batches: int = 1, seed: int = 0) -> None:
        self.tokens, self.length, self.batch_size, self.seed = tokens, length, batch_size, seed
        self.count, self.per_step = len(tokens) // length, batch_size * micro_batches

    def draw(self, position: int) -> Draw:
        places = [divmod(place, self.count) for place in range(position, position + self.per_step)]
        windows = [int(_order(self.count, self.seed + epoch)[index]) for epoch, index in places]
        return Draw(chunks(windows, self.batch_size), position + self.per_step, places[-1][0])

    def in_file_order(self) -> list[Sequence[int]]:
        return chunks(range(self.count), self.batch_size)

    def load(self, part: Sequence[int]) -> Batch:
        rows = np.full((len(part), self.length + 1), -1, np.int64)  # the file's last token has no target
        for row, window in zip(rows, part):
            tokens = self.tokens[window * self.length : (window + 1) * self.length + 1]
            row[: len(tokens)] = tokens
        ids, labels = torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())
        return Batch({"ids": ids, "labels": labels}, int((rows[:, 1:] >= 0).sum()), ids.numel())
