"""Training batches: MIDI and session windows blended at a ratio, augmented, and packed without padding."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

from common.feed import Batch, Draw, chunks, permutation, seed_of
from common.packing import pack
from modelw.corpus import Corpus
from modelw.encoding import UNPITCHED, Encoding
from modelw.original import Original
from modelw.settings import Augmentation

AUGMENTED_SHARE = 0.5
OPTIONAL_LABELS = ("MOOD", "STYLE", "KEY", "ROLE", "SECTION")

Pick = tuple[int, int]  # a source and a window; in a training part, a source and how many it has given before


def _within(ids: np.ndarray, block: range) -> np.ndarray:
    return (ids >= block.start) & (ids < block.stop)


def transposed(ids: np.ndarray, encoding: Encoding, semitones: int) -> np.ndarray:
    """All pitched notes and the key moved together, as far as the highest and lowest note allow."""
    ids, pitches, keys = ids.copy(), encoding.block("PITCH"), encoding.block("KEY")
    if (pitched := _within(ids, pitches)).any():
        semitones = min(max(semitones, pitches[0] - ids[pitched].min()), pitches[-1] - ids[pitched].max())
    ids[pitched] += semitones
    if (key := _within(ids, keys)).any():
        ids[key] = keys.start + (ids[key] - keys.start + 2 * semitones) % len(keys)  # major and minor alternate
    return ids


def augmented(ids: np.ndarray, encoding: Encoding, how: Augmentation, rng: random.Random) -> np.ndarray:
    shifts = how.pitch_augment and rng.random() < AUGMENTED_SHARE
    ids = transposed(ids, encoding, rng.randint(*how.pitch_range) if shifts else 0)
    if how.tempo_augment and rng.random() < AUGMENTED_SHARE:
        factor, tempos = rng.uniform(*how.tempo_range), _within(ids, encoding.block("TEMPO"))
        ids[tempos] = [encoding.tempo_id(factor * encoding.bpm(int(tempo))) for tempo in ids[tempos]]
    for kind in () if isinstance(encoding, Original) else OPTIONAL_LABELS:
        if rng.random() < how.label_dropout:
            ids = ids[~_within(ids, encoding.block(kind))]
    return ids


def as_batch(windows: Sequence[np.ndarray]) -> Batch:
    rows = [torch.from_numpy(window & ~UNPITCHED) for window in windows]
    return pack([row[:-1] for row in rows], [row[1:] for row in rows])


@dataclass(frozen=True)
class Source:
    corpus: Corpus
    train: np.ndarray  # numbers of windows
    held_out: np.ndarray


def held_out(sources: Sequence[Source], batch_size: int) -> list[list[Pick]]:
    return chunks([(at, int(window)) for at, source in enumerate(sources) for window in source.held_out], batch_size)


def load_plain(sources: Sequence[Source], part: Sequence[Pick]) -> Batch:
    return as_batch([sources[source].corpus.window(window) for source, window in part])


@functools.lru_cache(4)
def _order(count: int, seed: int) -> np.ndarray:
    return permutation(count, seed).numpy()


@dataclass(frozen=True)
class Songs:
    """An endless stream in which `ratio` of the samples come from the second source, evenly spread.

    Each source goes through its own epochs, so every step is full however few windows there are.
    """

    sources: Sequence[Source]
    ratio: Fraction
    encoding: Encoding
    augmentation: Augmentation
    seed: int
    batch_size: int
    micro_batches: int

    def _pick(self, position: int) -> Pick:
        second = math.floor(position * self.ratio)
        return (1, second) if math.floor((position + 1) * self.ratio) > second else (0, position - second)

    def epochs(self, position: int) -> float:
        """Passes over the first source."""
        return float(position * (1 - self.ratio)) / len(self.sources[0].train)

    def draw(self, position: int) -> Draw:
        end = position + self.batch_size * self.micro_batches
        parts, epoch = chunks([self._pick(at) for at in range(position, end)], self.batch_size), self.epochs(position)
        return Draw(parts, end, int(epoch), int(self.epochs(end)) > int(epoch))

    def load(self, part: Sequence[Pick]) -> Batch:
        windows = []
        for number, count in part:
            source = self.sources[number]
            epoch, place = divmod(count, len(source.train))
            window = source.train[_order(len(source.train), seed_of(self.seed, number, epoch))[place]]
            rng = random.Random(seed_of(self.seed, "augment", number, count))
            windows.append(augmented(source.corpus.window(window), self.encoding, self.augmentation, rng))
        return as_batch(windows)
