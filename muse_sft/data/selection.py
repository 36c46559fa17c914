"""Which rows of which files a run uses: PATH#N, the validation split, and the first shuffle."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.cli.errors import UserError
from common.io import files
from muse_sft.data.cache import Corpus, cache_key, open_corpus
from muse_sft.data.sources import BadRow, Record, Source, read_records
from muse_sft.data.tokenizer import Encoder, Row
from muse_sft.settings import DataFlags

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Dataset:
    """Chosen rows of some tokenised files. A row may be chosen several times."""

    corpora: Sequence[Corpus]
    picks: Numbers  # [rows, 2]: a corpus, and a row of it

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, at: int) -> Row:
        corpus_number, row_number = self.picks[at]
        return self.corpora[corpus_number].row(row_number)

    def _column(self, name: str) -> Numbers:
        """The corpora's per-row array `name`, gathered for the chosen rows."""
        column = np.zeros(len(self), np.int64)
        for number, corpus in enumerate(self.corpora):
            in_corpus = self.picks[:, 0] == number
            column[in_corpus] = getattr(corpus, name)[self.picks[in_corpus, 1]]
        return column

    @cached_property
    def lengths(self) -> Numbers:
        return self._column("lengths")

    @cached_property
    def labelled_rows(self) -> int:
        return int(self._column("labelled").sum())

    def usable(self) -> Dataset:
        return Dataset(self.corpora, self.picks[self._column("usable") > 0])

    def require_labels(self, flag: str) -> None:
        if not self.labelled_rows:
            raise UserError("\n".join([f"--{flag} leaves no row with a labelled token.", *self.report()]))

    def report(self) -> list[str]:
        return [line for corpus in self.corpora for line in corpus.report()]

    def statistics(self) -> str:
        """The rows' lengths in tokens, as swift prints them."""
        lengths = self.lengths
        spread = f"{lengths.mean():.6f}±{lengths.std():.6f}"
        return f"{spread}, min={lengths.min():.6f}, max={lengths.max():.6f}, size={len(lengths)}"

    def write_messages(self, path: Path, encoder: Encoder) -> None:
        """Saves these rows as JSON lines, read again from their files."""
        with files.atomic(path) as temporary, open(temporary, "w", encoding="utf-8") as file:
            for number, corpus in enumerate(self.corpora):
                reader = encoder.for_variant(corpus.variant)
                wanted = set(self.picks[self.picks[:, 0] == number, 1].tolist())
                for row_number, record in enumerate(read_records(corpus.path)):
                    if row_number in wanted:
                        print(json.dumps(_as_messages(record, reader), ensure_ascii=False), file=file)


def _as_messages(record: Record, encoder: Encoder) -> dict[str, object]:
    try:
        talk = encoder.conversation(record)
    except BadRow:  # a row that the first release took, in a run that goes on from its cache
        return record.columns()
    row: dict[str, object] = {"messages": talk.as_messages()}
    if talk.tools:
        row["tools"] = list(talk.tools)
    return row


def cache_entries(named: Sequence[Source], cache: Path, encoder: Encoder) -> list[Path]:
    return [cache / cache_key(source.path, encoder.for_variant(source.variant)) for source in named]


def open_corpora(named: Sequence[Source], entries: Sequence[Path], encoder: Encoder, flags: DataFlags) -> list[Corpus]:
    corpora = []
    for source, entry in zip(named, entries):
        corpora.append(open_corpus(source.path, entry, encoder.for_variant(source.variant), flags))
    return corpora


def _take(rows: Numbers, count: int, rng: np.random.RandomState) -> Numbers:
    """`count` of the rows: as many whole repeats as fit, then a random remainder."""
    repeats, remainder = divmod(count, max(1, len(rows)))
    taken = np.tile(rows, repeats)
    if remainder:
        taken = np.concatenate([taken, rng.permutation(rows)[:remainder]])
    return taken


def _data_sets(named: Sequence[Source]) -> list[list[int]]:
    """The numbers of each data set's files."""
    groups: list[list[int]] = []
    for number, source in enumerate(named):
        if not source.continues:
            groups.append([])
        groups[-1].append(number)
    return groups


def _all_picks(corpora: Sequence[Corpus], numbers: Sequence[int]) -> Numbers:
    """The (corpus, row) pair of each row of these corpora."""
    pairs = []
    for number in numbers:
        rows = np.arange(len(corpora[number].index))
        pairs.append(np.stack([np.full_like(rows, number), rows], axis=1))
    return np.concatenate(pairs)


def select(
    named: Sequence[Source], corpora: Sequence[Corpus], seed: int, shuffle: bool = False, split: float = 0.0
) -> tuple[Dataset, Dataset]:
    """The training set and the validation set, which is the share `split` of each data set.

    A validation row is never a training row, even where PATH#N repeats the file.
    """
    rng = np.random.RandomState(seed)
    train_picks = [np.zeros((0, 2), np.int64)]  # there may be no corpus
    val_picks = [np.zeros((0, 2), np.int64)]
    for numbers in _data_sets(named):
        candidates = _all_picks(corpora, numbers)
        rows = np.arange(len(candidates))
        count = named[numbers[0]].take or len(rows)
        held_out = rows[:0]
        if split:
            usable = np.concatenate([corpora[number].usable for number in numbers])
            val_count = max(1, math.floor(min(count, len(rows)) * split))
            held_out = np.sort(rng.permutation(rows[usable])[:val_count])
        val_picks.append(candidates[held_out])
        train_picks.append(candidates[_take(np.setdiff1d(rows, held_out), count - len(held_out), rng)])

    picks = np.concatenate(train_picks)
    if shuffle:  # as swift seeds the `datasets` library, before long rows are dropped
        shuffle_rng = np.random.default_rng(rng.randint(0, 2**31 - 1))
        picks = picks[shuffle_rng.permutation(len(picks))]
    return Dataset(corpora, picks).usable(), Dataset(corpora, np.concatenate(val_picks))


def dropped_rows(corpora: Sequence[Corpus]) -> Iterator[dict[str, object]]:
    for corpus in corpora:
        for what, lines, dropped in corpus.findings():
            if not dropped:
                continue
            reason = what.removeprefix("dropped: ").partition(" (")[0]
            for line in lines:
                yield {"file": str(corpus.path), "line": int(line), "reason": reason}


def read_dataset(named: Sequence[Source], cache: Path, encoder: Encoder, flags: DataFlags) -> Dataset:
    """The rows in their files' order, without a validation split, for a command that runs as one process."""
    entries = cache_entries(named, cache, encoder)
    corpora = open_corpora(named, entries, encoder, flags)
    dataset, _ = select(named, corpora, flags.data_seed)
    return dataset
