"""The sampler, which buckets by length. Each epoch holds every utterance once, in the same number of batches."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

import numpy as np

from common.data import audio
from common.data.sampler import Batch, StepIndices, permutation, seed_of
from speech_llm.compat.config import Hyperparameters
from speech_llm.data.mels import reference_mels
from speech_llm.data.selection import Utterances
from speech_llm.data.sequences import Example, collate

EPOCH = 2**32  # a position is epoch x EPOCH + the batches done in it
MicroBatch = tuple[int | None, Sequence[int]]  # the epoch, or None in validation, and the utterances


def batch_starts(lengths: np.ndarray, hparams: Hyperparameters) -> np.ndarray:
    """The index at which each batch starts, then the end. An utterance over the frame limit gets a batch to itself."""
    batching = hparams.batching
    if batching.batch_type == "static":
        return np.array([*range(0, len(lengths), batching.batch_size), len(lengths)])
    starts = [0]
    longest = 0
    for index, frames in enumerate((lengths * hparams.frames_per_token).tolist()):
        longest = max(longest, frames)
        rows = index + 1 - starts[-1]
        if index > 0 and longest * rows > batching.max_frames_in_batch:  # the limit is on the batch as if padded
            starts.append(index)
            longest = frames
    return np.array([*starts, len(lengths)])


def load_micro_batch(corpus: Utterances, hparams: Hyperparameters, micro_batch: MicroBatch) -> Batch:
    """Reads and collates a micro-batch. Validation is not random: it has the centre crop and the unistream layout."""
    epoch, numbers = micro_batch
    examples = []
    for number in numbers:
        row = corpus[number]
        rng = None
        bistream = False
        if epoch is not None:
            rng = random.Random(seed_of(hparams.train.seed, epoch, number))
            bistream = rng.random() < 0.5
        mels = []
        if hparams.lm.use_speaker_encoder:
            with audio.opened(row["wav"], row["audio"]) as sound:
                mels = reference_mels(sound, hparams.crop, hparams.mel, rng)
        dropped = set()
        if rng and hparams.train.token_dropout:
            dropped = {index for index in range(len(row["speech"])) if rng.random() < hparams.train.token_dropout}
        examples.append(Example(row["text"], row["speech"], mels, bistream, dropped))
    return collate(examples, hparams.lm)


def _micro_batches(epoch: int | None, batch: np.ndarray, count: int) -> list[MicroBatch]:
    """Splits a batch, in reverse order, into up to `count` micro-batches."""
    pieces = np.array_split(batch[::-1], min(count, len(batch)))
    return [(epoch, piece.tolist()) for piece in pieces]


def validation_batches(corpus: Utterances, hparams: Hyperparameters, pieces: int = 1) -> list[MicroBatch]:
    order = np.argsort(corpus.lengths, kind="stable")
    starts = batch_starts(corpus.lengths[order], hparams)
    micro_batches = []
    for batch in np.split(order, starts[1:-1]):
        micro_batches += _micro_batches(None, batch, pieces)
    return micro_batches


class BucketSampler:
    """The lengths in each batch are drawn once, the original's way: shuffle, sort in blocks, fill batches.

    That gives a list of slots, each for an utterance of a certain length. Each epoch assigns the utterances of a
    length anew to that length's slots, and shuffles the batches. So the number of steps is known without planning
    every epoch.
    """

    def __init__(self, corpus: Utterances, hparams: Hyperparameters, per_step: int, pieces: int = 1) -> None:
        self.corpus = corpus
        self.hparams = hparams
        self.per_step = per_step  # batches in an optimizer step
        self.pieces = pieces  # micro-batches in a batch

        shuffled = corpus.lengths[self._shuffled(len(corpus), "lengths")]
        sort_block = np.arange(len(corpus)) // hparams.batching.sort_size
        lengths = shuffled[np.lexsort((shuffled, sort_block))]  # by block, and within a block by length
        self.starts = batch_starts(lengths, hparams)
        self._slots_by_length = np.argsort(lengths, kind="stable")
        self.batches = len(self.starts) - 1
        self.most_utterances = int(np.diff(self.starts).max())
        self.most_speech = int(np.add.reduceat(lengths, self.starts[:-1]).max())
        self.mean_utterances = len(corpus) / self.batches
        self._plans: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # holds only the latest epoch's

    @property
    def mean_length(self) -> float:
        """The positions of an average sequence, with SOS, TASK and any SPK."""
        tokens = self.corpus.lengths + self.corpus.text_lengths
        return float(tokens.mean()) + 2 + self.hparams.lm.use_speaker_encoder

    @property
    def most_tokens(self) -> int:
        """The positions of the largest micro-batch, roughly."""
        return int(self.most_speech / self.pieces * self.mean_length / self.corpus.lengths.mean())

    def _shuffled(self, count: int, *purpose: object) -> np.ndarray:
        return permutation(count, seed_of(self.hparams.train.seed, *purpose)).numpy()

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The utterance in each slot, and the order of the batches."""
        if epoch not in self._plans:
            shuffled = self._shuffled(len(self.corpus), "utterances", epoch)
            by_length = shuffled[np.argsort(self.corpus.lengths[shuffled], kind="stable")]
            utterances = np.empty_like(self._slots_by_length)
            utterances[self._slots_by_length] = by_length
            batch_order = self._shuffled(self.batches, "batches", epoch)
            self._plans = {epoch: (utterances, batch_order)}
        return self._plans[epoch]

    def _place(self, position: int) -> tuple[int, int]:
        """The epoch and its batches done. An epoch that a corrected reading has shortened ends with its last batch."""
        epoch, done = divmod(position, EPOCH)
        return epoch, min(done, self.batches - 1)

    def steps_left(self, position: int) -> int:
        epoch, done = self._place(position)
        later_epochs = self.hparams.train.max_epoch - epoch - 1
        if later_epochs < 0:
            return 0
        in_this_epoch = math.ceil((self.batches - done) / self.per_step)
        per_epoch = math.ceil(self.batches / self.per_step)
        return in_this_epoch + later_epochs * per_epoch

    def indices(self, position: int) -> StepIndices:
        epoch, done = self._place(position)
        utterances, batch_order = self._plan(epoch)
        micro_batches = []
        for number in batch_order[done : done + self.per_step]:
            batch = utterances[self.starts[number] : self.starts[number + 1]]
            micro_batches += _micro_batches(epoch, batch, self.pieces)
        ends_epoch = done + self.per_step >= self.batches
        next_position = (epoch + 1) * EPOCH if ends_epoch else position + self.per_step
        return StepIndices(micro_batches=micro_batches, position=next_position, epoch=epoch, ends_epoch=ends_epoch)

    def load(self, micro_batch: MicroBatch) -> Batch:
        return load_micro_batch(self.corpus, self.hparams, micro_batch)
