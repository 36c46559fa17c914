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

from common import files
from common.errors import UserError
from muse_sft.corpus import Corpus, cache_key, open_corpus
from muse_sft.encoder import Encoder, Row
from muse_sft.flags import DataFlags
from muse_sft.records import Source, read_records

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Dataset:
    corpora: Sequence[Corpus]
    picks: Numbers  # [rows, 2]: a corpus, and a row of it

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, at: int) -> Row:
        return self.corpora[self.picks[at, 0]].row(self.picks[at, 1])

    def _column(self, name: str) -> Numbers:
        column = np.zeros(len(self), np.int64)
        for number, corpus in enumerate(self.corpora):
            own = self.picks[:, 0] == number
            column[own] = getattr(corpus, name)[self.picks[own, 1]]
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
        x = self.lengths
        return f"{x.mean():.6f}±{x.std():.6f}, min={x.min():.6f}, max={x.max():.6f}, size={len(x)}"

    def write_messages(self, path: Path, encoder: Encoder) -> None:
        """Saves these rows as JSON lines, read again from their files."""
        with files.atomic(path) as aside, open(aside, "w", encoding="utf-8") as file:
            for number, corpus in enumerate(self.corpora):
                wanted = set(self.picks[self.picks[:, 0] == number, 1].tolist())
                for at, record in enumerate(read_records(corpus.path)):
                    if at in wanted:
                        messages = encoder.conversation(record).as_messages()
                        print(json.dumps({"messages": messages}, ensure_ascii=False), file=file)


def cache_entries(named: Sequence[Source], cache: Path, encoder: Encoder) -> list[Path]:
    return [cache / cache_key(source.path, encoder) for source in named]


def open_corpora(named: Sequence[Source], entries: Sequence[Path], encoder: Encoder, flags: DataFlags) -> list[Corpus]:
    return [open_corpus(source.path, entry, encoder, flags) for source, entry in zip(named, entries)]


def _take(rows: Numbers, count: int, random: np.random.RandomState) -> Numbers:
    """Whole repeats, then a random remainder."""
    repeats, rest = divmod(count, len(rows) or 1)
    return np.concatenate([np.tile(rows, repeats), random.permutation(rows)[:rest] if rest else rows[:0]])


def _picks(parts: Sequence[Numbers]) -> Numbers:
    pairs = [np.stack([np.full_like(rows, number), rows], 1) for number, rows in enumerate(parts)]
    return np.concatenate([np.zeros((0, 2), np.int64), *pairs])


def select(
    named: Sequence[Source], corpora: Sequence[Corpus], seed: int, shuffle: bool = False, split: float = 0.0
) -> tuple[Dataset, Dataset]:
    """The rows to use, and those held out. A held-out row is not among the others, even where PATH#N repeats."""
    random = np.random.RandomState(seed)
    used, held = [], []
    for source, corpus in zip(named, corpora):
        rows = np.arange(len(corpus.index))
        count = source.take or len(rows)
        spare = max(1, math.floor(min(count, len(rows)) * split)) if split else 0
        held.append(np.sort(random.permutation(rows[corpus.usable])[:spare]) if spare else rows[:0])
        used.append(_take(np.setdiff1d(rows, held[-1]), count - len(held[-1]), random))
    picks = _picks(used)
    if shuffle:  # as swift seeds the `datasets` library, before long rows are dropped
        picks = picks[np.random.default_rng(random.randint(0, 2**31 - 1)).permutation(len(picks))]
    return Dataset(corpora, picks).usable(), Dataset(corpora, _picks(held))


def dropped_rows(corpora: Sequence[Corpus]) -> Iterator[dict[str, object]]:
    for corpus in corpora:
        for what, lines, dropped in corpus.findings():
            reason = what.removeprefix("dropped: ").partition(" (")[0]
            yield from ({"file": str(corpus.path), "line": int(line), "reason": reason} for line in lines if dropped)


def read_dataset(named: Sequence[Source], cache: Path, encoder: Encoder, flags: DataFlags) -> Dataset:
    """Rows in their files' order, for a command that is one process."""
    return select(named, open_corpora(named, cache_entries(named, cache, encoder), encoder, flags), flags.data_seed)[0]
