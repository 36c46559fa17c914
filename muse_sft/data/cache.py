"""A data file, tokenised once into a cache on disk.

An entry is a folder, named by the format and a checksum of the file, the tokenizer and the template:

    tokens.bin    int32; a token without loss is stored as ~id
    weights.bin   float32, only if some row is weighted: that row's weights, at its place in tokens.bin; 0 elsewhere
    rows.bin      an `INDEX` record for each row of the file, the malformed ones too
    digests.bin   uint64: a hash of each row's conversation, by which held-out rows are chosen and recognised
    pairs.bin     only for preference pairs: a `PAIRS` record for each row, whose tokens are chosen's, then rejected's
    about.json    the format's version, why rows are malformed, and the remarks on rows and on the file
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.cli import log
from common.cli.errors import UserError
from common.data.cache import DiskCache
from common.data.held_out import digest
from common.data.records import BadRecord, Record, Remark, read_records
from common.io import files
from common.io.process_map import ordered_map
from common.io.text import read_json_object, suffix
from muse_sft.data.conversation import Conversation
from muse_sft.data.pairs import Pair, encode_pair, read_pair
from muse_sft.data.tokenizer import Encoder, Row
from muse_sft.settings import DataFlags

FORMAT = 4  # raise it when a file would give other rows than before
# `first` and `last` are the positions of tokens with loss, 0 if there is none.
# `fault` is 0 for a good row, or else the number of its reason in about.json, counted from 1.
INDEX = np.dtype([(name, "<i4") for name in ("line", "length", "first", "last", "controls", "unknown", "fault")])
# The `chosen` side's length, the tokens that both sides start with, the chosen side's labels, the longer side's length
# before any cut, and a hash of the stored tokens. A pair that is dropped for its length has only `longest`.
PAIRS = np.dtype([*((name, "<i4") for name in ("chosen", "shared", "labels", "longest")), ("digest", "<u8")])
ROWS_A_TASK = 16
LINES_SHOWN = 5
MAX_REMARKS = 20  # different ones for a file


class Outcome(NamedTuple):
    """One tokenised row, or why it is malformed."""

    entry: tuple[int, ...]  # an INDEX record without its fault
    tokens: bytes
    reason: str = ""
    message: str = ""
    remarks: tuple[str, ...] = ()
    weights: bytes = b""
    digest: int = 0
    pair: tuple[int, ...] = (0, 0, 0, 0, 0)  # a PAIRS record


def _stored(row: Row) -> bytes:
    return np.where(row.loss, row.ids, ~row.ids).astype("<i4").tobytes()


def _content(talk: Conversation) -> str:
    return json.dumps([talk.system or "", talk.tools, [turn[:2] for turn in talk.rounds]])


def conversation_digest(talk: Conversation) -> int:
    return digest(_content(talk).encode())


def _encode_row(encoder: Encoder, record: Record) -> Outcome:
    conversation, remarks = encoder.read(encoder.values(record))
    row = encoder.row(conversation)
    labelled = np.flatnonzero(row.labels >= 0)
    first = int(labelled[0]) if len(labelled) else 0
    last = int(labelled[-1]) if len(labelled) else 0
    entry = (record.line, len(row.ids), first, last, *encoder.count_stray_tokens(conversation, row))
    weights = row.loss.astype("<f4").tobytes() if row.weighted else b""
    row_digest = conversation_digest(conversation)
    return Outcome(entry, _stored(row), remarks=tuple(remarks), weights=weights, digest=row_digest)


def _encode_pair(encoder: Encoder, record: Record, flags: DataFlags) -> Outcome:
    """Unlike a row, a pair is cut before it is stored. Its digest is that of the pair with its replies swapped."""
    assert flags.max_length
    chosen, rejected, remarks = read_pair(encoder, encoder.values(record))
    whole = encode_pair(encoder, chosen, rejected)
    strays = np.add(
        encoder.count_stray_tokens(chosen, whole.chosen), encoder.count_stray_tokens(rejected, whole.rejected)
    )
    pair = whole.cut(flags.max_length, flags.truncation_strategy)
    tokens = b"".join(map(_stored, pair or ()))
    sizes = (len(pair.chosen.ids), pair.shared, int((pair.chosen.labels >= 0).sum())) if pair else (0, 0, 0)
    return Outcome(
        entry=(record.line, len(tokens) // 4, 0, 0, *strays),
        tokens=tokens,
        remarks=tuple(remarks),
        digest=digest("".join(sorted(map(_content, (chosen, rejected)))).encode()),
        pair=(*sizes, whole.longest, digest(tokens)),
    )


def _encode(encoder: Encoder, record: Record, flags: DataFlags) -> Outcome:
    try:
        return _encode_pair(encoder, record, flags) if encoder.reads_pairs else _encode_row(encoder, record)
    except BadRecord as bad:
        return Outcome(entry=(record.line, 0, 0, 0, 0, 0), tokens=b"", reason=bad.reason, message=str(bad))


def _strict_error(path: Path, line: int, message: str) -> UserError:
    return UserError(f"{path}:{line}: {message}. Without --strict such rows are dropped and counted.")


def records_of(path: Path, encoder: Encoder, flags: DataFlags, remark: Remark = lambda text: None) -> Iterator[Record]:
    return read_records(path, encoding=flags.text_encoding, known_columns=encoder.known_columns, remark=remark)


def _write(folder: Path, path: Path, encoder: Encoder, flags: DataFlags) -> None:
    faults: dict[str, str] = {}  # each reason, with its first row's message
    row_remarks: Counter[str] = Counter()
    file_remarks: list[str] = []
    records = records_of(path, encoder, flags, file_remarks.append)
    outcomes = ordered_map(lambda record: _encode(encoder, record, flags), records, flags.dataset_num_proc, ROWS_A_TASK)
    outcomes = log.progress(outcomes, f"Rows of {path.name} tokenised")
    with (
        open(folder / "tokens.bin", "wb") as tokens,
        open(folder / "weights.bin", "wb") as weights,
        open(folder / "rows.bin", "wb") as rows,
        open(folder / "digests.bin", "wb") as digests,
        open(folder / "pairs.bin", "wb") as pairs,
    ):
        for entry, data, reason, message, remarks, row_weights, row_digest, pair in outcomes:
            for remark in remarks:
                has_room = remark in row_remarks or len(row_remarks) < MAX_REMARKS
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
            digests.write(row_digest.to_bytes(8, "little"))
            if encoder.reads_pairs:
                pairs.write(np.array(pair, PAIRS).tobytes())
        weighted = weights.tell() > 0
        if weighted:
            weights.truncate(tokens.tell())
    if not weighted:
        (folder / "weights.bin").unlink()
    if not encoder.reads_pairs:
        (folder / "pairs.bin").unlink()
    rows_read = (folder / "rows.bin").stat().st_size // INDEX.itemsize
    lines = [f"{count:,} of {rows_read:,} rows {remark}" for remark, count in row_remarks.items()]
    if file_remarks:
        more = f"; and {len(file_remarks) - LINES_SHOWN:,} more" if len(file_remarks) > LINES_SHOWN else ""
        lines.append(f"not rows: {'; '.join(file_remarks[:LINES_SHOWN])}{more}")
    about = {"format": FORMAT, "source": path.name, "faults": faults, "remarks": lines, "weighted": weighted}
    files.write_json(folder / "about.json", about | {"pairs": encoder.reads_pairs})


def salted_checksum(salt: str, path: Path) -> str:
    hasher = hashlib.sha256(salt.encode())
    with open(path, "rb") as file:
        while block := file.read(2**22):
            hasher.update(block)
    return hasher.hexdigest()[:24]


def listed_tokens(encoder: Encoder) -> str:
    """The added tokens of the files beside tokenizer.json, which the encoder's fingerprint does not cover."""
    return repr([(token.content, token.special, token_id) for _, token, token_id in encoder.model.listed_tokens()])


def checksum_of(path: Path, encoder: Encoder, flags: DataFlags) -> str:
    """A checksum of the file, and of the settings by which it is tokenised. Runs name their data by it."""
    salt = f"{suffix(path)} {encoder.fingerprint()} {listed_tokens(encoder)} {flags.text_encoding}"
    if encoder.reads_pairs:
        salt += f" pairs {flags.max_length} {flags.truncation_strategy}"
    return salted_checksum(salt, path)


class Finding(NamedTuple):
    """A problem, with the line numbers of the rows that have it."""

    what: str
    lines: NDArray[np.int32]
    dropped: bool
    by_length: bool = False


@dataclass(frozen=True)
class TokenizedFile:
    """The rows of one file under a length limit. Only their index is in memory, 44 bytes a row."""

    path: Path
    checksum: str
    folder: Path
    digests: NDArray[np.uint64]
    index: NDArray[np.void]
    starts: NDArray[np.int64]
    faults: dict[str, str]
    flags: DataFlags
    remarks: tuple[str, ...]  # which columns became what, and what was not used
    weighted: bool
    variant: str  # the rewrite that its rows got
    records: NDArray[np.int64] | None = None  # where documents are split: each row's record in the file

    @property
    def limit(self) -> int:
        assert self.flags.max_length
        return self.flags.max_length

    @property
    def lengths(self) -> NDArray[np.int32]:
        return np.minimum(self.index["length"], min(self.limit, 2**31 - 1))

    @property
    def uncut_lengths(self) -> NDArray[np.int32]:
        return self.index["length"]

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
        return self.tokens(number, 0, int(self.index["length"][number])).cut(self.limit, self.flags.truncation_strategy)

    def tokens(self, number: int, start: int, count: int) -> Row:
        """A stretch of a row as it is stored."""
        offset = 4 * (int(self.starts[number]) + start)  # int32
        stored = np.fromfile(self.folder / "tokens.bin", "<i4", count, offset=offset)
        ids = np.where(stored < 0, ~stored, stored)
        row = Row(ids, loss=stored >= 0)
        if self.weighted:
            weights = np.fromfile(self.folder / "weights.bin", "<f4", count, offset=offset)
            if weights.any():
                row = Row(ids, loss=weights)
        return row

    def split(self) -> TokenizedFile:
        """The file with each long document as several rows. They keep its digest, and so its side of a split."""
        limit = min(self.limit, 2**31 - 1)
        counts = np.maximum(1, -((1 - self.index["length"]) // limit))  # a last row of one token would have no label
        if counts.max(initial=1) == 1:
            return self
        records = np.arange(len(counts)).repeat(counts)
        offsets = limit * (np.arange(len(records)) - (counts.cumsum() - counts)[records])
        index = self.index[records]
        index["length"] = np.minimum(index["length"] - offsets, limit)
        has_labels = index["last"] > offsets
        index["first"] = np.maximum(index["first"] - offsets, 1) * has_labels
        index["last"] = np.minimum(index["last"] - offsets, limit - 1) * has_labels
        for count in ("controls", "unknown"):
            index[count] *= offsets == 0
        long = counts > 1
        remark = f"{long.sum():,} documents longer than --max_length {limit} are split into {counts[long].sum():,} rows"
        return replace(
            self,
            index=index,
            starts=self.starts[records] + offsets,
            digests=self.digests[records],
            remarks=(*self.remarks, remark),
            records=records,
        )

    @property
    def too_long(self) -> str:
        """The finding of the rows that are over the length limit."""
        strategy = self.flags.truncation_strategy
        action = "dropped" if strategy == "delete" else f"cut on the {'left' if strategy == 'left' else 'right'}"
        return f"{action}: longer than --max_length {self.limit} (up to {self.uncut_lengths.max()} tokens)"

    def findings(self) -> Iterator[Finding]:
        """The rows that were dropped or are unusual, by reason."""
        index = self.index
        usable = self.usable
        lines = index["line"]

        # Malformed rows.
        for number, message in enumerate(self.faults.values(), 1):
            yield Finding(f"dropped: {message}", lines[index["fault"] == number], dropped=True)

        # Rows over the length limit.
        too_long = self.uncut_lengths > self.limit
        deletes = self.flags.truncation_strategy == "delete"
        cut_away = too_long & ~usable & (not deletes)
        if (too_long & ~cut_away).any():
            yield Finding(self.too_long, lines[too_long & ~cut_away], dropped=deletes, by_length=True)
        if cut_away.any():
            what = f"dropped: --max_length {self.limit} would cut away a reply, or all that tells the two apart"
            yield Finding(what, lines[cut_away], dropped=True, by_length=True)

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
        for what, lines, *_ in self.findings():
            shown = ", ".join(str(line) for line in lines[:LINES_SHOWN])
            if len(lines) > LINES_SHOWN:
                shown += ", ..."
            messages.append(f"{self.path}:{shown}: {len(lines):,} of {len(self.index):,} rows {what}.")
        return messages


@dataclass(frozen=True, kw_only=True)
class PairFile(TokenizedFile):
    """A file whose rows are preference pairs."""

    pairs: NDArray[np.void]

    @property
    def lengths(self) -> NDArray[np.int32]:
        """The tokens that are computed: those that both sides start with count once."""
        return self.index["length"] - self.pairs["shared"]

    @property
    def uncut_lengths(self) -> NDArray[np.int32]:
        return self.pairs["longest"]

    @property
    def usable(self) -> NDArray[np.bool_]:
        return self.pairs["chosen"] > 0

    @property
    def labelled(self) -> NDArray[np.bool_]:
        return self.usable

    def pair(self, number: int) -> Pair:
        chosen = int(self.pairs["chosen"][number])
        rejected = int(self.index["length"][number]) - chosen
        return Pair(self.tokens(number, 0, chosen), self.tokens(number, chosen, rejected))


def _is_whole(folder: Path) -> bool:
    if not all((folder / name).exists() for name in ("tokens.bin", "rows.bin", "digests.bin", "about.json")):
        return False
    lengths = np.fromfile(folder / "rows.bin", INDEX)["length"]
    if (folder / "digests.bin").stat().st_size != 8 * len(lengths):
        return False
    tokens = lengths.sum(dtype=np.int64)
    about = (folder / "about.json").read_bytes()
    sizes = {"tokens.bin": 4 * int(tokens)}
    if b'"weighted": true' in about:
        sizes["weights.bin"] = 4 * int(tokens)
    if b'"pairs": true' in about:
        sizes["pairs.bin"] = PAIRS.itemsize * len(lengths)
    return all((folder / name).exists() and (folder / name).stat().st_size == size for name, size in sizes.items())


def token_cache(folder: Path, scratch: Path | None = None) -> DiskCache:
    """The cache of tokenised files in `folder`."""
    return DiskCache(folder, _is_whole, scratch)


def open_file(path: Path, checksum: str, cache: DiskCache, encoder: Encoder, flags: DataFlags) -> TokenizedFile:
    """The file's rows from the cache, whose entry is written first unless it is there and whole."""
    folder = cache.get(f"{FORMAT}-{checksum}", lambda into: _write(into, path, encoder, flags))
    index = np.fromfile(folder / "rows.bin", INDEX)
    about = read_json_object(folder / "about.json")
    faults = about["faults"]
    if faults and flags.strict:
        bad_lines = index["line"][index["fault"] > 0]
        first_message = next(iter(faults.values()))
        raise _strict_error(path, bad_lines[0], first_message)
    starts = np.cumsum(index["length"], dtype=np.int64) - index["length"]
    file = TokenizedFile(
        path=path,
        checksum=checksum,
        digests=np.fromfile(folder / "digests.bin", "<u8"),
        folder=folder,
        index=index,
        starts=starts,
        faults=faults,
        flags=flags,
        remarks=tuple(about["remarks"]),
        weighted=about["weighted"],
        variant=encoder.variant,
    )
    if encoder.reads_pairs:
        file = PairFile(**vars(file), pairs=np.fromfile(folder / "pairs.bin", PAIRS))
    elif flags.truncation_strategy == "split":
        file = file.split()
    if not file.usable.any():
        raise UserError("\n".join([f"{path} has no row that can be used.", *file.report()]))
    return file


def earlier_usable(entry: Path, file: TokenizedFile) -> NDArray[np.bool_]:
    """`file.usable` as an earlier release found it, if its cache `entry` is still there and has as many rows."""
    index = np.fromfile(entry / "rows.bin", INDEX) if (entry / "rows.bin").exists() else file.index
    return (replace(file, index=index) if len(index) == len(file.index) else file).usable
