"""Training data: windows of a token file, in the order of the original's DistributedSampler."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from common.data.sampler import Batch, StepIndices, chunks, permutation
from common.data.token_file import TokenFile
from korean_llm.data.tokenizer import Vocabulary, text_bytes
from quintet_kernels import Rows


class Windows:
    """The sampler. With T = `length`, window i has the inputs [iT, iT + T) and the targets one token further.

    A position counts the windows drawn so far. Epochs follow each other without a gap, so every step is full.
    Given `eos`, the id that ends a document, attention stays inside documents.
    """

    def __init__(
        self,
        tokens: TokenFile | np.ndarray,
        length: int,
        batch_size: int,
        micro_batches: int = 1,
        seed: int = 0,
        eos: int | None = None,
    ) -> None:
        self.tokens = tokens
        self.length = length
        self.batch_size = batch_size
        self.seed = seed
        self.eos = eos
        self.held_out = np.empty(0, np.int64)  # the start and the end of each document to leave out, in order
        self.count = len(tokens) // length
        self.per_step = batch_size * micro_batches
        self._epoch_order = functools.lru_cache(maxsize=2)(permutation)  # a step may span two epochs

    def window_at(self, position: int) -> int:
        epoch, index = divmod(position, self.count)
        return int(self._epoch_order(self.count, self.seed + epoch)[index])

    def indices(self, position: int) -> StepIndices:
        end = position + self.per_step
        windows = [self.window_at(sample) for sample in range(position, end)]
        return StepIndices(micro_batches=chunks(windows, self.batch_size), position=end, epoch=(end - 1) // self.count)

    def in_file_order(self, max_tokens: int | None = None) -> list[Sequence[int]]:
        """The windows as micro-batches, unshuffled, for evaluation. Under a cap they are spread evenly."""
        if max_tokens is None or max_tokens >= self.count * self.length:
            return chunks(range(self.count), self.batch_size)
        kept = max(1, max_tokens // self.length)
        return chunks([number * self.count // kept for number in range(kept)], self.batch_size)

    def target_bytes(self, vocabulary: Vocabulary, max_tokens: int | None = None) -> int:
        """The size of the text that the windows of `in_file_order` predict. Neighbours are decoded together."""
        windows = np.concatenate(self.in_file_order(max_tokens))
        runs = np.split(windows, np.flatnonzero(np.diff(windows) > 1) + 1)
        spans = [(run[0] * self.length, (run[-1] + 1) * self.length + 1) for run in runs]
        return sum(text_bytes(self.tokens[start:end], vocabulary) for start, end in spans)

    def read(self, window: int) -> np.ndarray:
        """A window's inputs and its last target, [T + 1]. Past the file's end it is padded with -1.

        Held-out documents are cut out of the window, not out of the file, so the order does not depend on them.
        """
        row = np.full(self.length + 1, -1, np.int64)
        start = window * self.length
        tokens = self.tokens[start : start + self.length + 1]
        if len(self.held_out):
            bounds_passed = np.searchsorted(self.held_out, np.arange(start, start + len(tokens)), side="right")
            tokens = tokens[bounds_passed % 2 == 0]
        row[: len(tokens)] = tokens
        return row

    def load(self, micro_batch: Sequence[int]) -> Batch:
        return collate([self.read(window) for window in micro_batch], self.eos)


def document_lengths(ids: np.ndarray, eos: int) -> list[int]:
    """The lengths of the pieces of windows [B, T], if each is cut after every end token."""
    is_last = ids == eos
    is_last[:, -1] = True
    return np.diff(np.flatnonzero(is_last), prepend=-1).tolist()


def collate(windows: Sequence[np.ndarray], eos: int | None) -> Batch:
    """With `eos`, each document is a packed sequence of its own, which attention does not leave."""
    rows = np.stack(windows)
    ids = rows[:, :-1].clip(min=0)  # padding comes last, so no target sees it
    labels = rows[:, 1:].copy()
    inputs: dict[str, object] = {"ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}
    if eos is not None:
        inputs["sequences"] = Rows.of(document_lengths(ids, eos))
    return Batch(inputs, denominator=int((labels >= 0).sum()), items=ids.size)
