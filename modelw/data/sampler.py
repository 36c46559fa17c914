"""The sampler: MIDI and session windows are blended at a ratio, augmented, and packed without padding."""

from __future__ import annotations

import functools
import math
import random
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch

from common.cli.errors import UserError
from common.data.sampler import Batch, StepIndices, chunks, pack, permutation, seed_of
from common.train.run import Run
from modelw.data.cache import SongCache, Tokenising, cached
from modelw.data.encoding import UNPITCHED, Encoding
from modelw.data.encoding_original import Original
from modelw.settings import Augmentation, Data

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


def open_sources(run: Run, data: Data, encoding: Encoding) -> list[Source]:
    """Tokenises each data folder unless it is cached, and splits it into training and validation windows."""
    if len(data.folders) == 2 and not data.data_dir.is_dir():
        raise UserError(f"--data_dir {data.data_dir} is not a folder. For sessions alone, use --session_blend_ratio 1.")
    scratch = None  # a dry run must leave the output folder untouched
    if run.options.dry_run and data.cache_dir.resolve().is_relative_to(run.folder.resolve()):
        scratch = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory()))

    sources = []
    for kind, folder in data.folders.items():
        tokenising = Tokenising(kind, encoding, longest=data.max_seq_len, shortest=data.min_seq_len)
        tokenise = functools.partial(cached, folder, tokenising, data.cache_dir, data.num_workers, scratch)
        songs = SongCache(run.group.on_main(tokenise))
        songs.tell_warnings(run.log.warn)
        train, held_out = songs.split(data.train_split)
        index = songs.index
        run.log.info(
            f"{folder}: {index['files']:,} files, {index['skipped']:,} skipped; {index['tokens']:,} tokens of "
            f"{encoding.name}; {len(train):,} windows train and {len(held_out):,} validate."
        )
        if len(train) == 0:
            raise UserError(
                f"{folder} gives nothing to train on. Add files, lower --min_seq_len or raise --train_split."
            )
        sources.append(Source(kind, songs, train, held_out))
    return sources


def fingerprint(sources: Sequence[Source]) -> str:
    """A name for the data by its content, so that a resumed run notices a change."""
    names = [f"{one.songs.index['files']} {one.kind} files ({one.songs.index['digest']})" for one in sources]
    return " and ".join(names)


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
    """How many samples each source has given before `position`. `start` is that count when `ratio` took effect."""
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
            windows.append(augmented(window, self.encoding, self.augmentation, rng))
        return as_batch(windows)
