"""The pass over every token before training: each block's checksum, ids past the vocabulary, and held-out documents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common.data.held_out import digest
from common.data.token_file import BLOCK, TokenFile, block_checksum, described, stray_id

# Without a sidecar the end token is a guess, and shorter stretches between two of them may agree by chance.
SHORTEST_GUESSED = 8


class Documents(NamedTuple):
    """The documents that start in one block of a token file."""

    ids: np.ndarray  # from the first of them on
    offset: int  # of `ids` in the file
    ends: np.ndarray  # in `ids`; each document starts where the one before ends

    @classmethod
    def in_block(cls, tokens: TokenFile, block: int, eos: int, longest: int) -> Documents:
        """One that passes the block's end by more than `longest` tokens is not found."""
        start = block * BLOCK
        before = min(start, 1)  # that token tells whether a document starts with the block
        ids = tokens[start - before : start + BLOCK + longest]
        bounds = np.flatnonzero(ids == eos) + 1
        if not before:
            bounds = np.insert(bounds, 0, 0)
        bounds = bounds[: np.searchsorted(bounds, before + BLOCK) + 1]
        first = int(bounds[0]) if len(bounds) else 0
        return cls(ids[first:], start - before + first, bounds[1:] - first)

    @property
    def starts(self) -> np.ndarray:
        return self.ends - np.diff(self.ends, prepend=0)

    def quick_hashes(self) -> np.ndarray:
        """A number from each document's length and a few of its ids, which spares nearly all of them a digest."""
        starts = self.starts
        lengths = self.ends - starts
        hashes = lengths.astype(np.uint64)
        for eighth in range(8):
            hashes = hashes * np.uint64(1_000_003) + self.ids[starts + lengths * eighth // 8]
        return hashes

    def digests(self, starts: np.ndarray, ends: np.ndarray) -> Iterator[int]:
        for start, end in zip(starts, ends):
            yield digest(self.ids[start:end].astype("<u4").tobytes())


class HeldOutDocuments:
    """The documents of the validation files, by which their copies are found in other files."""

    def __init__(self, files: Iterable[TokenFile], eos: int, texts: Sequence[Sequence[int]] = ()) -> None:
        """`texts` are more documents, each with its end token."""
        self.eos = eos
        self.longest = 0
        self.digests: set[int] = set()
        self.quick_hashes = np.empty(0, np.uint64)
        for tokens in files:
            shortest = 2 if described(tokens.path).get("tokenizer") else SHORTEST_GUESSED
            for block in range(tokens.blocks):
                self._add(Documents.in_block(tokens, block, eos, longest=BLOCK), shortest)
        if texts:
            self._add(Documents(np.concatenate(texts).astype(np.uint32), 0, np.cumsum(list(map(len, texts)))), 2)

    def _add(self, documents: Documents, shortest: int) -> None:
        lengths = documents.ends - documents.starts
        kept = lengths >= shortest
        self.longest = max(self.longest, int(lengths.max(initial=0)))
        self.digests.update(documents.digests(documents.starts[kept], documents.ends[kept]))
        self.quick_hashes = np.union1d(self.quick_hashes, documents.quick_hashes()[kept])

    def copies_in(self, tokens: TokenFile, block: int) -> list[tuple[int, int, int]]:
        """The start, end and digest of each held-out document that starts in this block of a file."""
        if not self.digests:
            return []
        documents = Documents.in_block(tokens, block, self.eos, self.longest)
        likely = np.isin(documents.quick_hashes(), self.quick_hashes)
        starts = documents.starts[likely]
        ends = documents.ends[likely]
        found = zip(starts + documents.offset, ends + documents.offset, documents.digests(starts, ends))
        return [(int(start), int(end), value) for start, end, value in found if value in self.digests]


class ScannedBlock(NamedTuple):
    checksum: int
    error: str  # about an id past the vocabulary
    held_out: list[tuple[int, int]]  # the start and end of each such document


def scan_block(tokens: TokenFile, block: int, vocab_size: int, held_out: HeldOutDocuments | None) -> ScannedBlock:
    ids = tokens.block(block)
    copies = held_out.copies_in(tokens, block) if held_out else []
    return ScannedBlock(
        checksum=block_checksum(ids),
        error=stray_id(tokens.path, ids, vocab_size, offset=block * BLOCK),
        held_out=[(start, end) for start, end, _ in copies],
    )
