"""The sampler: MIDI and session windows are blended at a ratio, augmented, and packed without padding."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

from common.data.sampler import Batch, StepIndices, chunks, pack, permutation, seed_of
from modelw.data.cache import SongCache
from modelw.data.encoding import UNPITCHED, Encoding
from modelw.data.encoding_infill import Infill
from modelw.data.encoding_original import Original
from modelw.settings import Augmentation

AUGMENTED_SHARE = 0.5
OPTIONAL_LABELS = ("MOOD", "STYLE", "KEY", "ROLE", "SECTION")

# A source's number, and a window of it. In training, the second is instead the count of the source's earlier samples.
Pick = tuple[int, int]


def _within(ids: np.ndarray, block: range) -> np.ndarray:
    return (ids >= block.start) & (ids < block.stop)


def transposed(ids: np.ndarray, encoding: Encoding, semitones: int) -> np.ndarray:
    """All pitched notes and the key moved together, as far as the highest and lowest note allow."""
    ids = ids.copy()
    pitches = encoding.block("PITCH")
    is_pitch = _within(ids, pitches)
    if is_pitch.any():
        lowest_shift = pitches[0] - ids[is_pitch].min()
        highest_shift = pitches[-1] - ids[is_pitch].max()
        semitones = min(max(semitones, lowest_shift), highest_shift)
    ids[is_pitch] += semitones

    keys = encoding.block("KEY")
    is_key = _within(ids, keys)
    if is_key.any():
        ids[is_key] = keys.start + (ids[is_key] - keys.start + 2 * semitones) % len(keys)  # major and minor alternate
    return ids


def augmented(ids: np.ndarray, encoding: Encoding, augmentation: Augmentation, rng: random.Random) -> np.ndarray:
    """A copy of a window after random transposition, tempo scaling and label dropout."""
    semitones = 0
    if augmentation.pitch_augment and rng.random() < AUGMENTED_SHARE:
        semitones = rng.randint(*augmentation.pitch_range)
    ids = transposed(ids, encoding, semitones)

    if augmentation.tempo_augment and rng.random() < AUGMENTED_SHARE:
        factor = rng.uniform(*augmentation.tempo_range)
        is_tempo = _within(ids, encoding.block("TEMPO"))
        ids[is_tempo] = [encoding.tempo_id(factor * encoding.bpm(int(tempo_id))) for tempo_id in ids[is_tempo]]

    if not isinstance(encoding, Original):
        for kind in OPTIONAL_LABELS:
            if rng.random() < augmentation.label_dropout:
                ids = ids[~_within(ids, encoding.block(kind))]
    return ids


def as_batch(windows: Sequence[np.ndarray]) -> Batch:
    sequences = [torch.from_numpy(window & ~UNPITCHED) for window in windows]
    return pack(ids=[ids[:-1] for ids in sequences], labels=[ids[1:] for ids in sequences])


@dataclass(frozen=True)
class Source:
    """A tokenised folder, split into training and validation windows."""

    kind: str  # midi or session
    songs: SongCache
    train: np.ndarray  # numbers of windows
    held_out: np.ndarray
    held_out_up_to: int | None = None  # the highest digest of a held-out song; None under MODEL-W's split


def validation_batches(sources: Sequence[Source], batch_size: int) -> list[list[Pick]]:
    """The validation windows of all sources, as micro-batches."""
    picks = []
    for number, source in enumerate(sources):
        picks += [(number, int(window)) for window in source.held_out]
    return chunks(picks, batch_size)


def load_plain(sources: Sequence[Source], micro_batch: Sequence[Pick]) -> Batch:
    """A micro-batch without augmentation."""
    return as_batch([sources[source].songs.window(window) for source, window in micro_batch])


@functools.lru_cache(4)
def _order(count: int, seed: int) -> np.ndarray:
    return permutation(count, seed).numpy()


def samples_before(position: int, ratio: Fraction, start: tuple[int, int]) -> tuple[int, int]:
    """The samples that each source has given before `position`. `start` is that count when `ratio` took effect."""
    since = position - sum(start)
    from_second = start[1] + math.floor(since * ratio)
    return (position - from_second, from_second)


@dataclass(frozen=True)
class WindowSampler:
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
    max_seq_len: int
    start: tuple[int, int] = (0, 0)  # the samples that each source had given when the ratio last changed

    def _pick(self, position: int) -> Pick:
        from_first, from_second = samples_before(position, self.ratio, self.start)
        _, from_second_after = samples_before(position + 1, self.ratio, self.start)
        if from_second_after > from_second:
            return (1, from_second)
        return (0, from_first)

    @property
    def mean_length(self) -> float:
        """The tokens of an average window."""
        indices = [source.songs.index for source in self.sources]
        return sum(index["tokens"] for index in indices) / sum(index["windows"] for index in indices)

    def epochs(self, position: int) -> float:
        """Passes over the first source."""
        since = position - sum(self.start)
        return float(self.start[0] + since * (1 - self.ratio)) / len(self.sources[0].train)

    def indices(self, position: int) -> StepIndices:
        end = position + self.batch_size * self.micro_batches
        picks = [self._pick(sample) for sample in range(position, end)]
        epoch = int(self.epochs(position))
        ends_epoch = int(self.epochs(end)) > epoch
        return StepIndices(
            micro_batches=chunks(picks, self.batch_size), position=end, epoch=epoch, ends_epoch=ends_epoch
        )

    def load(self, micro_batch: Sequence[Pick]) -> Batch:
        windows = []
        for number, count in micro_batch:
            source = self.sources[number]
            epoch, index = divmod(count, len(source.train))
            order = _order(len(source.train), seed_of(self.seed, number, epoch))
            window = source.songs.window(source.train[order[index]])
            rng = random.Random(seed_of(self.seed, "augment", number, count))
            window = augmented(window, self.encoding, self.augmentation, rng)
            if isinstance(self.encoding, Infill) and rng.random() < self.augmentation.infill_share:
                window = np.array(self.encoding.reordered(window.tolist(), self.max_seq_len, rng))
            windows.append(window)
        return as_batch(windows)
