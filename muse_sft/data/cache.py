"""A data file, tokenised once into a cache on disk.

An entry is a folder, named by a hash of the file, the tokenizer and the template:

    tokens.bin    int32; a token without loss is stored as ~id
    weights.bin   float32, only if some row is weighted: that row's weights, at its place in tokens.bin; 0 elsewhere
    rows.bin      an `INDEX` record for each row of the file, the malformed ones too
    about.json    the format's version, why rows are malformed, and the remarks on rows and on the file
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.cli import log
from common.cli.errors import UserError
from common.data.disk_cache import DiskCache
from common.io import files
from common.io.process_map import ordered_map
from common.io.text import read_json_object, suffix
from muse_sft.data.sources import BadRow, Record, read_records
from muse_sft.data.tokenizer import Encoder, Row
from muse_sft.settings import DataFlags

FORMAT = 3  # 1 had looser rules of reading and no remarks; 2 dropped rows with tools, reasoning or weights
# `first` and `last` are the positions of tokens with loss, 0 if there is none.
# `fault` is 0 for a good row, or else the number of its reason in about.json, counted from 1.
INDEX = np.dtype([(name, "<i4") for name in ("line", "length", "first", "last", "controls", "unknown", "fault")])
ROWS_A_TASK = 16
LINES_SHOWN = 5
MOST_REMARKS = 20  # different ones for a file


class Outcome(NamedTuple):
    """One tokenised row, or why it is malformed."""

    entry: tuple[int, ...]  # an INDEX record without its fault
    tokens: bytes
    reason: str = ""
    message: str = ""
    remarks: tuple[str, ...] = ()
    weights: bytes = b""


def _encode(encoder: Encoder, record: Record) -> Outcome:
    try:
        conversation, remarks = encoder.read(record)
    except BadRow as bad:
        return Outcome(entry=(record.line, 0, 0, 0, 0, 0), tokens=b"", reason=bad.reason, message=str(bad))
    row = encoder.row(conversation)
    labelled = np.flatnonzero(row.labels >= 0)
    first = int(labelled[0]) if len(labelled) else 0
    last = int(labelled[-1]) if len(labelled) else 0
    controls, unknown = encoder.oddities(conversation, row)
    stored = np.where(row.loss, row.ids, ~row.ids).astype("<i4")
    entry = (record.line, len(row.ids), first, last, controls, unknown)
    weights = row.loss.astype("<f4").tobytes() if row.weighted else b""
    return Outcome(entry=entry, tokens=stored.tobytes(), remarks=tuple(remarks), weights=weights)


def _strict_error(path: Path, line: int, message: str) -> UserError:
    return UserError(f"{path}:{line}: {message}. Without --strict such rows are dropped and counted.")


def _write(folder: Path, path: Path, encoder: Encoder, flags: DataFlags) -> None:
    faults: dict[str, str] = {}  # each reason, with its first row's message
    row_remarks: Counter[str] = Counter()
    file_remarks: list[str] = []
    records = read_records(path, file_remarks.append)
    outcomes = ordered_map(lambda record: _encode(encoder, record), records, flags.dataset_num_proc, ROWS_A_TASK)
    outcomes = log.progress(outcomes, f"Rows of {path.name} tokenised")
    with (
        open(folder / "tokens.bin", "wb") as tokens,
        open(folder / "weights.bin", "wb") as weights,
        open(folder / "rows.bin", "wb") as rows,
    ):
        for entry, data, reason, message, remarks, row_weights in outcomes:
            for remark in remarks:
                has_room = remark in row_remarks or len(row_remarks) < MOST_REMARKS
                row_remarks[remark if has_room else "with yet other columns or fields"] += 1
            fault = 0
            if reason:
                if flags.strict:
                    raise _strict_error(path, entry[0], message)
                faults.setdefault(reason, message)
                fault = list(faults).index(reason) + 1
            if row_weights:
                weights.seek(tokens.tell())
                weights.write(row_weights)
            tokens.write(data)
            rows.write(np.array((*entry, fault), INDEX).tobytes())
        weighted = weights.tell() > 0
        if weighted:
            weights.truncate(tokens.tell())
    if not weighted:
        (folder / "weights.bin").unlink()
    rows_read = (folder / "rows.bin").stat().st_size // INDEX.itemsize
    lines = [f"{count:,} of {rows_read:,} rows {remark}" for remark, count in row_remarks.items()]
    if file_remarks:
        more = f"; and {len(file_remarks) - LINES_SHOWN:,} more" if len(file_remarks) > LINES_SHOWN else ""
        lines.append(f"not rows: {'; '.join(file_remarks[:LINES_SHOWN])}{more}")
    about = {"format": FORMAT, "source": path.name, "faults": faults, "remarks": lines, "weighted": weighted}
    files.write_json(folder / "about.json", about)


def _key(rules: str, path: Path) -> str:
    digest = hashlib.sha256(rules.encode())
    with open(path, "rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()[:24]


def cache_key(path: Path, encoder: Encoder) -> str:
    return _key(f"{FORMAT} {suffix(path)} {encoder.fingerprint()} {encoder.model.listed_tokens_text()}", path)


def format_2_key(path: Path, encoder: Encoder) -> str:
    """The key of the runs that began before rows with tools were read."""
    return _key(f"2 {suffix(path)} {encoder.fingerprint()} {encoder.model.listed_tokens_text()}", path)


def format_1_key(path: Path, encoder: Encoder) -> str:
    """The key under which the first release cached the file, and by which its runs name their data."""
    return _key(f"1 {suffix(path)} {encoder.fingerprint()}", path)


class Finding(NamedTuple):
    """A problem, with the line numbers of the rows that have it."""

    what: str
    lines: NDArray[np.int32]
    dropped: bool


@dataclass(frozen=True)
class Corpus:
    """The rows of one file under a length limit. Only their index is in memory, 36 bytes a row."""

    path: Path
    folder: Path
    index: NDArray[np.void]
    starts: NDArray[np.int64]
    faults: dict[str, str]
    flags: DataFlags
    remarks: tuple[str, ...] = ()  # which columns became what, and what was not used
    weighted: bool = False
    variant: str = ""  # the rewrite that its rows got

    @property
    def limit(self) -> int:
        assert self.flags.max_length
        return self.flags.max_length

    @property
    def lengths(self) -> NDArray[np.int32]:
        return np.minimum(self.index["length"], min(self.limit, 2**31 - 1))

    @property
    def usable(self) -> NDArray[np.bool_]:
        """A mask of the rows that are neither malformed nor dropped for their length."""
        usable = self.index["fault"] == 0
        if self.flags.truncation_strategy == "delete":
            usable &= self.index["length"] <= self.limit
        return usable

    @property
    def labelled(self) -> NDArray[np.bool_]:
        """A mask of the rows that still have a token with loss after truncation."""
        if self.flags.truncation_strategy == "left":
            return self.index["last"] > self.index["length"] - self.lengths
        return (self.index["first"] > 0) & (self.index["first"] < self.limit)

    def row(self, number: int) -> Row:
        offset = 4 * int(self.starts[number])  # int32
        count = int(self.index["length"][number])
        stored = np.fromfile(self.folder / "tokens.bin", "<i4", count, offset=offset)
        ids = np.where(stored < 0, ~stored, stored)
        row = Row(ids, loss=stored >= 0)
        if self.weighted:
            weights = np.fromfile(self.folder / "weights.bin", "<f4", count, offset=offset)
            if weights.any():
                row = Row(ids, loss=weights)
        return row.cut(self.limit, self.flags.truncation_strategy)

    def findings(self) -> Iterator[Finding]:
        """What was dropped or is unusual, by reason."""
        index = self.index
        usable = self.usable
        lines = index["line"]

        # Malformed rows.
        for number, message in enumerate(self.faults.values(), 1):
            yield Finding(f"dropped: {message}", lines[index["fault"] == number], dropped=True)

        # Rows over the length limit.
        too_long = index["length"] > self.limit
        if too_long.any():
            strategy = self.flags.truncation_strategy
            dropped = strategy == "delete"
            action = "dropped" if dropped else f"cut on the {strategy}"
            cause = f"longer than --max_length {self.limit} (up to {index['length'].max()} tokens)"
            yield Finding(f"{action}: {cause}", lines[too_long], dropped=dropped)

        # Rows that are kept, but may not be what the user meant.
        treatment = "kept as text (see --control_tokens)" if self.flags.control_tokens == "text" else "read as tokens"
        controls = np.where(usable, index["controls"], 0)
        unknown = np.where(usable, index["unknown"], 0)
        masks = {
            "without a labelled token, so adding nothing to the loss": usable & ~self.labelled,
            f"with {controls.sum():,} control tokens inside messages, {treatment}": controls > 0,
            f"with {unknown.sum():,} audio codes that the tokenizer lacks (see muse_sft.add_tokens)": unknown > 0,
        }
        for what, mask in masks.items():
            if mask.any():
                yield Finding(what, lines[mask], dropped=False)

    def report(self) -> list[str]:
        """A log line for each finding."""
        messages = [f"{self.path}: {remark}." for remark in self.remarks]
        for what, lines, _ in self.findings():
            shown = ", ".join(str(line) for line in lines[:LINES_SHOWN])
            if len(lines) > LINES_SHOWN:
                shown += ", ..."
            messages.append(f"{self.path}:{shown}: {len(lines):,} of {len(self.index):,} rows {what}.")
        return messages


def _is_whole(folder: Path) -> bool:
    if not all((folder / name).exists() for name in ("tokens.bin", "rows.bin", "about.json")):
        return False
    tokens = np.fromfile(folder / "rows.bin", INDEX)["length"].sum(dtype=np.int64)
    names = ["tokens.bin"]
    if b'"weighted": true' in (folder / "about.json").read_bytes():
        names.append("weights.bin")
    return all((folder / name).exists() and (folder / name).stat().st_size == 4 * tokens for name in names)


def token_cache(folder: Path, scratch: Path | None = None) -> DiskCache:
    """The cache of tokenised files in `folder`."""
    return DiskCache(folder, _is_whole, scratch)


def open_corpus(path: Path, folder: Path, encoder: Encoder, flags: DataFlags) -> Corpus:
    """The file's rows from the cache entry `folder`, which is written first unless it is there and whole."""
    token_cache(folder.parent).get(folder.name, lambda into: _write(into, path, encoder, flags))
    index = np.fromfile(folder / "rows.bin", INDEX)
    about = read_json_object(folder / "about.json")
    faults = about["faults"]
    if faults and flags.strict:
        bad_lines = index["line"][index["fault"] > 0]
        first_message = next(iter(faults.values()))
        raise _strict_error(path, bad_lines[0], first_message)
    starts = np.cumsum(index["length"], dtype=np.int64) - index["length"]
    remarks = tuple(about.get("remarks", ()))
    corpus = Corpus(
        path=path,
        folder=folder,
        index=index,
        starts=starts,
        faults=faults,
        flags=flags,
        remarks=remarks,
        weighted=about.get("weighted", False),
        variant=encoder.variant,
    )
    if not corpus.usable.any():
        raise UserError("\n".join([f"{path} has no row that can be used.", *corpus.report()]))
    return corpus
