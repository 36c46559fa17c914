"""A run's training and validation rows: their files, PATH#N, the validation split, and the first shuffle."""

from __future__ import annotations

import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.cli import log
from common.cli.errors import UserError
from common.data.cache import DiskCache
from common.data.datasets import DatasetName, find_dataset
from common.data.dropped import require_enough_kept
from common.data.held_out import digest, not_held_out, refuse_shared_files, split_by_hash
from common.data.records import SUFFIXES
from common.io.files import user_path
from muse_sft.data.cache import PairFile, TokenizedFile, checksum_of, earlier_usable, open_file, records_of, token_cache
from muse_sft.data.columns import SELF_COGNITION_SUBSETS, variant_of
from muse_sft.data.pairs import Pair, read_pair
from muse_sft.data.tokenizer import Encoder, Row
from muse_sft.settings import DataFlags, Flags

MAX_ROWS = 10**8  # of PATH#N
# The ModelScope ids of swift's examples, and the same data sets on Hugging Face.
MIRRORS = {
    "swift/self-cognition": "modelscope/self-cognition",
    "AI-ModelScope/alpaca-gpt4-data-zh": "llm-wizard/alpaca-gpt4-data-zh",
    "AI-ModelScope/alpaca-gpt4-data-en": "vicgalle/alpaca-gpt4",
    "AI-ModelScope/alpaca-cleaned": "yahma/alpaca-cleaned",
    "AI-ModelScope/LongAlpaca-12k": "Yukang/LongAlpaca-12k",
    "AI-ModelScope/function-calling-chatml": "Locutusque/function-calling-chatml",
}
Numbers = NDArray[np.int64]
OnMain = Callable[[Callable[[], Any]], Any]  # runs a function on rank 0, and gives all ranks its result


@dataclass(frozen=True)
class Source:
    """One value of --dataset: a file, or the files of a folder, a pattern or a hub id."""

    paths: tuple[Path, ...]
    take: int | None  # the N of PATH#N, which counts over all the files
    variant: str  # the rewrite that its rows need


def _split_take(word: str) -> tuple[str, int | None]:
    """Reads NAME or NAME#N. A file whose name really ends in #N is taken whole."""
    match = re.fullmatch(r"(.+)#(\d{1,18})", word)
    if os.path.exists(user_path(word)) or not match:
        return word, None
    return match[1], int(match[2])


def _source(word: str, flag: str, tell: Callable[[str], object]) -> Source:
    name, take = _split_take(word)
    if take is not None and not 0 < take <= MAX_ROWS:
        raise UserError(f"{flag}: {word} must take from 1 to {MAX_ROWS:,} rows.")
    wanted = DatasetName.parse(name)
    variant = variant_of(user_path(wanted.name).name, wanted.subsets)
    if variant in SELF_COGNITION_SUBSETS:
        wanted = replace(wanted, subsets=())
    repository = wanted.name.rpartition("::")[2]
    if repository in MIRRORS and not os.path.exists(wanted.name):
        wanted = replace(wanted, name=f"hf::{MIRRORS[repository]}")
    paths = find_dataset(wanted, SUFFIXES, flag, for_validation=flag == "--val_dataset", notes=[".txt"], tell=tell)
    return Source(tuple(paths), take, variant)


def find_sources(words: Sequence[str], flag: str, tell: Callable[[str], object] = log.note) -> list[Source]:
    """The data that a flag names, fetched if need be. A comma separates names, unless it is part of one."""
    found = []
    for word in words:
        is_one_name = os.path.exists(user_path(_split_take(word)[0]))
        parts = [word] if word and is_one_name else [part.strip() for part in word.split(",")]
        found += [_source(part, flag, tell) for part in parts if part]
    if words and not found:
        raise UserError(f"{flag} names no file.")
    return found


@dataclass(frozen=True)
class Dataset:
    """Chosen rows of some tokenised files. A row may be chosen several times."""

    files: Sequence[TokenizedFile]
    picks: Numbers  # [rows, 2]: a file, and a row of it
    remarks: tuple[str, ...] = ()  # on rows that were left out
    earlier_split: Sequence[str] = ()  # as `open_datasets` was given it

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, index: int) -> Row:
        file_number, row_number = self.picks[index]
        return self.files[file_number].row(row_number)

    def pair(self, index: int) -> Pair:
        file_number, row_number = self.picks[index]
        file = self.files[file_number]
        assert isinstance(file, PairFile)
        return file.pair(row_number)

    @cached_property
    def pairs(self) -> NDArray[np.void]:
        """The PAIRS record of each row."""
        return self.gather([file.pairs for file in self.files if isinstance(file, PairFile)])

    def gather(self, by_file: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """The chosen rows' values, from an array for each file."""
        if not by_file:
            return np.zeros(0, np.int64)
        starts = np.cumsum([0, *map(len, by_file)])
        return np.concatenate(by_file)[starts[self.picks[:, 0]] + self.picks[:, 1]]

    def where(self, mask: NDArray[np.bool_]) -> Dataset:
        return replace(self, picks=self.picks[mask.astype(bool)])

    @property
    def digests(self) -> NDArray[np.uint64]:
        return self.gather([file.digests for file in self.files])

    @cached_property
    def lengths(self) -> Numbers:
        return self.gather([file.lengths for file in self.files]).astype(np.int64)

    @cached_property
    def labelled_rows(self) -> int:
        return int(self.gather([file.labelled for file in self.files]).sum())

    def usable(self) -> Dataset:
        return self.where(self.gather([file.usable for file in self.files]))

    def require_labels(self, flag: str) -> None:
        if not self.labelled_rows:
            raise UserError("\n".join([f"{flag} leaves no row with a labelled token.", *self.report()]))

    def require_enough_kept(self, flag: str, model_limit: object) -> None:
        """Raises if too many rows are malformed, or over the model's own length. A --max_length is a filter."""
        total = bad = 0
        causes: dict[str, int] = {}
        for file in self.files:
            total += len(file.index)
            for what, lines, dropped, by_length in file.findings():
                if dropped and (not by_length or file.limit == model_limit):
                    bad += len(lines)
                    causes[f"{file.path}:{lines[0]}: {what.removeprefix('dropped: ')}"] = len(lines)
        if bad:
            commonest = max(causes, key=lambda cause: causes[cause])
            require_enough_kept(bad, total, f"rows of {flag}", commonest, self.files[0].flags.max_bad_share)

    def report(self) -> list[str]:
        return [*(line for file in self.files for line in file.report()), *self.remarks]

    def statistics(self) -> str:
        """The rows' lengths in tokens, as swift prints them."""
        lengths = self.lengths
        spread = f"{lengths.mean():.6f}±{lengths.std():.6f}"
        return f"{spread}, min={lengths.min():.6f}, max={lengths.max():.6f}, size={len(lengths)}"

    def dropped_rows(self) -> Iterator[dict[str, object]]:
        """The file, line and reason of each row that was dropped."""
        for file in self.files:
            for what, lines, dropped, _ in file.findings():
                reason = what.removeprefix("dropped: ").partition(" (")[0]
                for line in lines if dropped else ():
                    yield {"file": str(file.path), "line": int(line), "reason": reason}

    def as_messages(self, encoder: Encoder) -> Iterator[dict[str, object]]:
        """The rows in swift's standard form, read again from their files."""
        for number, file in enumerate(self.files):
            reader = encoder.for_variant(file.variant)
            rows = self.picks[self.picks[:, 0] == number, 1]
            wanted = set((rows if file.records is None else file.records[rows]).tolist())
            for record_number, record in enumerate(records_of(file.path, encoder, file.flags)):
                if record_number not in wanted:
                    continue
                if reader.reads_pairs:
                    talk, rejected, _ = read_pair(reader, reader.values(record))
                    more: dict[str, object] = {"rejected_messages": rejected.as_messages()}
                else:
                    talk, _ = reader.read(reader.values(record))
                    more = {}
                yield {"messages": talk.as_messages(), **more, **({"tools": list(talk.tools)} if talk.tools else {})}


def open_files(
    sources: Sequence[Source],
    cache: DiskCache,
    encoder: Encoder,
    flags: DataFlags,
    on_main: OnMain = lambda work: work(),
) -> list[TokenizedFile]:
    """The sources' files. Rank 0 fills the cache, and then every rank opens it."""
    readers = [(path, encoder.for_variant(source.variant)) for source in sources for path in source.paths]

    def tokenise() -> list[str]:
        return [open_file(path, checksum_of(path, one, flags), cache, one, flags).checksum for path, one in readers]

    checksums = on_main(tokenise)
    return [open_file(path, checksum, cache, one, flags) for (path, one), checksum in zip(readers, checksums)]


def _take(rows: Numbers, count: int, rng: np.random.RandomState) -> Numbers:
    """`count` of the rows: as many whole repeats as fit, then a random remainder."""
    repeats, remainder = divmod(count, max(1, len(rows)))
    taken = np.tile(rows, repeats)
    if remainder:
        taken = np.concatenate([taken, rng.permutation(rows)[:remainder]])
    return taken


def _rows_by_source(sources: Sequence[Source], files: Sequence[TokenizedFile]) -> Iterator[Dataset]:
    """All rows of each source, the dropped ones too."""
    numbers = iter(range(len(files)))
    for source in sources:
        pairs = []
        for _, number in zip(source.paths, numbers):
            rows = np.arange(len(files[number].index))
            pairs.append(np.stack([np.full_like(rows, number), rows], axis=1))
        yield Dataset(files, np.concatenate(pairs))


def select(
    sources: Sequence[Source],
    files: Sequence[TokenizedFile],
    seed: int,
    shuffle: bool = False,
    split: float = 0.0,
    random_split_of: Sequence[NDArray[np.bool_]] = (),
) -> tuple[Dataset, Dataset]:
    """The training set and the validation set, which is the share `split` of each source, by the rows' hashes.

    A run that an earlier release began keeps its random split, of the rows that `random_split_of` marks in each file.
    """
    rng = np.random.RandomState(seed)
    train_picks = [np.zeros((0, 2), np.int64)]  # there may be no source
    val_picks = [np.zeros((0, 2), np.int64)]
    for source, whole in zip(sources, _rows_by_source(sources, files)):
        rows = np.arange(len(whole))
        count = source.take or len(rows)
        held_out = rows[:0]
        if split and random_split_of:
            val_count = max(1, math.floor(min(count, len(rows)) * split))
            held_out = np.sort(rng.permutation(rows[whole.gather(random_split_of)])[:val_count])
        elif split:
            usable = rows[whole.gather([file.usable for file in files])]
            seeded = whole.digests[usable] ^ np.uint64(digest(str(seed).encode()))
            held_out = usable[split_by_hash(seeded, split * min(1, count / len(rows)))]
        val_picks.append(whole.picks[held_out])
        train_picks.append(whole.picks[_take(np.setdiff1d(rows, held_out), max(0, count - len(held_out)), rng)])

    picks = np.concatenate(train_picks)
    if shuffle:  # as swift seeds the `datasets` library, before long rows are dropped
        shuffle_rng = np.random.default_rng(rng.randint(0, 2**31 - 1))
        picks = picks[shuffle_rng.permutation(len(picks))]
    return Dataset(files, picks).usable(), Dataset(files, np.concatenate(val_picks)).usable()


@contextmanager
def read_dataset(encoder: Encoder, flags: DataFlags) -> Iterator[Dataset]:
    """The rows of --dataset in their files' order, for a command that does not train."""
    sources = find_sources(flags.dataset, "--dataset")
    with tempfile.TemporaryDirectory() as scratch:
        files = open_files(sources, token_cache(flags.cache_dir or Path(scratch)), encoder, flags)
        yield select(sources, files, flags.data_seed)[0]


@contextmanager
def run_cache(flags: Flags) -> Iterator[DiskCache]:
    """A run's cache of tokenised files. A dry run adds nothing to the default one."""
    with tempfile.TemporaryDirectory() as scratch:
        is_read_only = flags.options.dry_run and not flags.data.cache_dir
        yield token_cache(flags.cache_dir, Path(scratch) if is_read_only else None)


@contextmanager
def open_datasets(
    encoder: Encoder, flags: Flags, on_main: OnMain, earlier_split: Sequence[str] = ()
) -> Iterator[tuple[Dataset, Dataset]]:
    """The training and validation rows, none of which is in both.

    A run that an earlier release began keeps its own two sets. `earlier_split` names its files' entries in the cache.
    """
    data = flags.data
    train = flags.train
    train_sources = on_main(lambda: find_sources(data.dataset, "--dataset"))
    val_sources = on_main(lambda: find_sources(train.val_dataset, "--val_dataset"))
    if not earlier_split:
        paths = [[path for source in sources for path in source.paths] for sources in (train_sources, val_sources)]
        on_main(lambda: refuse_shared_files(paths[0], paths[1], "--dataset", "--val_dataset"))

    with run_cache(flags) as cache:
        train_files = open_files(train_sources, cache, encoder, data, on_main)
        val_files = open_files(val_sources, cache, encoder, data, on_main)

        # The validation rows come from their own files, or else are split off.
        split = train.split_dataset_ratio
        usable_then = [
            earlier_usable(cache.folder / name, file) for name, file in zip(cycle(earlier_split), train_files)
        ]
        train_rows, val_rows = select(
            train_sources, train_files, data.data_seed, train.dataset_shuffle, split, usable_then
        )
        model_limit = encoder.model.config.get("max_position_embeddings")
        train_rows.require_enough_kept("--dataset", model_limit)
        if val_sources:
            val_rows, _ = select(val_sources, val_files, data.data_seed)
            val_rows.require_enough_kept("--val_dataset", model_limit)

        remarks: list[str] = []
        if not earlier_split:
            train_rows = train_rows.where(not_held_out(train_rows.digests, val_rows.digests, "rows", remarks.append))
        elif shared := np.isin(train_rows.digests, val_rows.digests).sum():
            remarks.append(f"This run keeps its own split, in which {shared:,} training rows are validation rows too.")
        train_rows = replace(train_rows, remarks=tuple(remarks), earlier_split=earlier_split)
        train_rows.require_labels("--dataset")
        if val_sources or split:
            val_rows.require_labels("--val_dataset" if val_sources else "--split_dataset_ratio")
        yield train_rows, val_rows
