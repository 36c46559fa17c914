"""Batches by length. Each epoch holds every utterance once, in the same number of batches."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from common.feed import Batch, Draw, permutation, seed_of
from speech_llm import audio
from speech_llm.corpus import Corpus
from speech_llm.recipe import Recipe
from speech_llm.sequences import Example, collate

EPOCH = 2**32  # a position is epoch x EPOCH + the batches done in it
Part = tuple[int | None, Sequence[int]]  # the epoch, or None in validation, and the utterances


def batch_starts(lengths: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Where each batch starts, and the end. An utterance over the limit gets a batch to itself."""
    b = recipe.batching
    if b.batch_type == "static":
        return np.array([*range(0, len(lengths), b.batch_size), len(lengths)])
    starts, longest = [0], 0
    for place, frames in enumerate((lengths * recipe.frames_per_token).tolist()):
        longest = max(longest, frames)
        if longest * (place + 1 - starts[-1]) > b.max_frames_in_batch and place:
            starts.append(place)
            longest = frames
    return np.array([*starts, len(lengths)])


def load_part(corpus: Corpus, recipe: Recipe, part: Part) -> Batch:
    """In validation nothing is random: the centre crop, and the unistream layout."""
    (epoch, numbers), examples = part, []
    for number in numbers:
        row, mels = corpus[number], []
        dice = None if epoch is None else random.Random(seed_of(recipe.train.seed, epoch, number))
        bistream = dice is not None and dice.random() < 0.5
        if recipe.lm.use_speaker_encoder:
            with audio.opened(row["wav"], row["audio"]) as sound:
                mels = audio.reference_mels(sound, recipe.crop, recipe.mel, dice)
        examples.append(Example(row["text"], row["speech"], mels, bistream))
    return collate(examples, recipe.lm)


def _pieces(epoch: int | None, batch: np.ndarray, count: int) -> list[Part]:
    return [(epoch, piece.tolist()) for piece in np.array_split(batch[::-1], min(count, len(batch)))]


def validation_parts(corpus: Corpus, recipe: Recipe, pieces: int = 1) -> list[Part]:
    order = np.argsort(corpus.lengths, kind="stable")
    batches = np.split(order, batch_starts(corpus.lengths[order], recipe)[1:-1])
    return [part for batch in batches for part in _pieces(None, batch, pieces)]


class Utterances:
    """The lengths in each batch are drawn once, the original's way: shuffle, sort in blocks, fill.

    Each epoch deals the utterances of a length anew among that length's places, and shuffles the batches. So the
    number of steps is known without planning every epoch.
    """

    def __init__(self, corpus: Corpus, recipe: Recipe, per_step: int, pieces: int = 1) -> None:
        self.corpus, self.recipe, self.per_step, self.pieces = corpus, recipe, per_step, pieces
        shuffled = corpus.lengths[self._shuffled(len(corpus), "lengths")]
        lengths = shuffled[np.lexsort((shuffled, np.arange(len(corpus)) // recipe.batching.sort_size))]
        self.starts, self._places = batch_starts(lengths, recipe), np.argsort(lengths, kind="stable")
        self.batches = len(self.starts) - 1
        self.most_rows = int(np.diff(self.starts).max())
        self.most_speech = int(np.add.reduceat(lengths, self.starts[:-1]).max())
        self._plan = (-1, self._places, self._places)

    def _shuffled(self, count: int, *purpose: object) -> np.ndarray:
        return permutation(count, seed_of(self.recipe.train.seed, *purpose)).numpy()

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The utterance at each place, and the order of the batches."""
        if self._plan[0] != epoch:
            mixed, utterances = self._shuffled(len(self.corpus), "utterances", epoch), np.empty_like(self._places)
            utterances[self._places] = mixed[np.argsort(self.corpus.lengths[mixed], kind="stable")]
            self._plan = (epoch, utterances, self._shuffled(self.batches, "batches", epoch))
        return self._plan[1:]

    def steps_left(self, position: int) -> int:
        epoch, done = divmod(position, EPOCH)
        later = self.recipe.train.max_epoch - epoch - 1
        return 0 if later < 0 else -((done - self.batches) // self.per_step) + later * -(-self.batches // self.per_step)

    def draw(self, position: int) -> Draw:
        epoch, done = divmod(position, EPOCH)
        (utterances, order), last = self._epoch(epoch), done + self.per_step >= self.batches
        batches = [utterances[self.starts[n] : self.starts[n + 1]] for n in order[done : done + self.per_step]]
        parts = [part for batch in batches for part in _pieces(epoch, batch, self.pieces)]
        return Draw(parts, (epoch + 1) * EPOCH if last else position + self.per_step, epoch, last)

    def load(self, part: Part) -> Batch:
        return load_part(self.corpus, self.recipe, part)
