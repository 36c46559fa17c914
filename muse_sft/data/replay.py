"""Replay: windows of pretraining text among the chats, so that fine-tuning forgets less."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import numpy as np

from common.cli.errors import UserError
from common.data import token_file
from common.data.held_out import not_held_out, refuse_shared_files
from common.io.files import user_path
from muse_sft.data import scored_text
from muse_sft.data.dataset import Dataset, Numbers, OnMain, find_sources, open_files, run_cache, select
from muse_sft.data.opening import text_encoder
from muse_sft.data.tokenizer import Encoder, Row
from muse_sft.settings import Flags

FLAG = "--pretrain_data"
NO_LIMIT = 2**31 - 1
CHECKED_TOKENS = 2**20  # of a token file at the start; the others are checked as they are read
GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


class Stream(Protocol):
    """Token ids end to end."""

    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> Numbers: ...


@dataclass(frozen=True)
class Documents:
    """Tokenised documents, each with its end token."""

    rows: Dataset

    @cached_property
    def ends(self) -> Numbers:
        return self.rows.lengths.cumsum()

    def __len__(self) -> int:
        return int(self.ends[-1])

    def read(self, start: int, count: int) -> Numbers:
        parts = []
        stop = start + count
        while start < stop:
            index = int(self.ends.searchsorted(start, side="right"))
            file_number, row_number = self.rows.picks[index]
            offset = int(start - self.ends[index] + self.rows.lengths[index])
            taken = int(min(stop, self.ends[index]) - start)
            parts.append(self.rows.files[file_number].tokens(row_number, offset, taken).ids)
            start += taken
        return np.concatenate(parts)


@dataclass(frozen=True)
class Tokens:
    """A token file, as korean_llm.prepare or the Korean original writes it."""

    file: token_file.TokenFile
    vocab_size: int

    def __len__(self) -> int:
        return len(self.file)

    def read(self, start: int, count: int) -> Numbers:
        ids = self.file[start : start + count]
        if error := token_file.stray_id(self.file.path, ids, self.vocab_size, start):
            raise UserError(error)
        return ids


@dataclass(frozen=True)
class Replay:
    """The streams cut into windows of `length` tokens, all of which have loss."""

    streams: Sequence[Stream]
    length: int
    ratio: float  # the windows' share of all rows
    seed: int
    checksums: Sequence[str]
    remarks: Sequence[str]

    @cached_property
    def _ends(self) -> Numbers:
        return np.cumsum([len(stream) // self.length for stream in self.streams])

    def __len__(self) -> int:
        return int(self._ends[-1])

    @cached_property
    def _stride(self) -> int:
        stride = round(GOLDEN_SECTION * len(self))
        while math.gcd(stride, len(self)) != 1:
            stride += 1
        return stride

    def __getitem__(self, draw: int) -> Row:
        """A run's windows in order. A stride spreads them over the corpus, and repeats none before all have come."""
        window = (self.seed + draw) * self._stride % len(self)
        number = int(self._ends.searchsorted(window, side="right"))
        before = int(self._ends[number - 1]) if number else 0
        ids = self.streams[number].read((window - before) * self.length, self.length)
        return Row(ids.astype(np.int32), loss=np.ones(self.length, bool))

    @property
    def identity(self) -> list[object]:
        return [*self.checksums, f"{len(self):,} windows of {self.length} tokens", self.ratio]


def _is_token_file(word: str) -> bool:
    path = user_path(word)
    return path.suffix.lower() == ".bin" or (os.path.isfile(path) and token_file.sidecar(path).exists())


def _open_tokens(path: Path, encoder: Encoder, remarks: list[str]) -> Tokens:
    """The file must have been made with the model's tokenizer, which may have gained tokens since."""
    if not path.exists():
        raise UserError(f"{FLAG}: {path} does not exist.")
    tokens = Tokens(token_file.open_tokens(path, least=2), encoder.model.size("vocab_size"))
    described = token_file.described(path)
    if described.get("pieces"):
        vocabulary = encoder.tokenizer.get_vocab()
        pieces = sorted(vocabulary, key=vocabulary.__getitem__)
        sizes = {described.get("vocab_size"), encoder.tokenizer.get_vocab_size(with_added_tokens=False), len(pieces)}
        own = {token_file.pieces_checksum(pieces[:size]) for size in sizes if isinstance(size, int)}
        if described["pieces"] not in own:
            raise UserError(
                f"{FLAG}: {path} was made with another tokenizer than that of {encoder.model.path}, so its ids mean "
                "other text. Name its text files instead."
            )
    else:
        remarks.append(f"{path} does not record its tokenizer, which must be that of {encoder.model.path}.")
    tokens.read(0, CHECKED_TOKENS)
    return tokens


@contextmanager
def open_replay(
    encoder: Encoder, flags: Flags, on_main: OnMain, train: Dataset, val: Dataset, scored: Sequence[str]
) -> Iterator[Replay | None]:
    """The windows of --pretrain_data, if there is any. They hold no document of `val`, and none that is `scored`."""
    words = flags.train.pretrain_data
    if not words or not flags.train.pretrain_mix_ratio:
        yield None
        return
    remarks: list[str] = []
    token_files = [_open_tokens(user_path(word), encoder, remarks) for word in words if _is_token_file(word)]
    reader = text_encoder(encoder.model, flags.data)
    for tokens in token_files:
        on_main(partial(scored_text.refuse_in_tokens, scored, tokens.file, reader))
    streams: list[Stream] = list(token_files)
    checksums = [token_file.fingerprint(tokens.file) for tokens in token_files]

    sources = on_main(lambda: find_sources([word for word in words if not _is_token_file(word)], FLAG))
    with run_cache(flags) as cache:
        if sources:
            paths = [path for source in sources for path in source.paths]
            val_paths = [file.path for file in val.files] if flags.train.val_dataset else []
            on_main(lambda: refuse_shared_files(paths, val_paths, FLAG, "--val_dataset"))
            whole = replace(flags.data, max_length=NO_LIMIT, truncation_strategy="delete")
            documents, _ = select(sources, open_files(sources, cache, reader, whole, on_main), flags.data.data_seed)
            documents.require_enough_kept(FLAG, NO_LIMIT)
            remarks += documents.report()
            documents = documents.where(not_held_out(documents.digests, val.digests, "documents", remarks.append))
            scored_text.refuse_in_rows(scored, documents)
            streams.append(Documents(documents))
            checksums += [file.checksum for file in documents.files]

        # Windows are as long as the other rows, so that the ratio is the text's share of the tokens too.
        length = flags.train.pretrain_length or flags.pack_length or max(2, round(train.lengths.mean()))
        assert flags.data.max_length
        if flags.train.pretrain_length and length > flags.data.max_length:
            raise UserError(f"--pretrain_length is {length}, over the {flags.data.max_length} of --max_length.")
        length = min(length, flags.data.max_length, *map(len, streams))
        yield Replay(streams, length, flags.train.pretrain_mix_ratio, flags.data.data_seed, checksums, remarks)
