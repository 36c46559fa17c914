"""Streams the rows of a data file: JSON lines, JSON arrays, CSV, plain text or Parquet."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import UserError, nearest
from common.io.files import user_path
from common.io.text import MAX_LINE, parse_json, read_lines, suffix

MAX_ROWS = 10**8  # of PATH#N
GAP = re.compile(r"\s*")
Lines = Iterator[tuple[int, str]]


class BadRow(Exception):
    """A row that cannot be used. Rows are counted by `reason`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason


class Record(NamedTuple):
    """One row as it was read. JSON is left as text, so that the worker processes parse it."""

    line: int  # in Parquet, the row's number from 1
    content: str | dict[str, Any] | None  # None: a CSV line whose cells do not match the header

    def columns(self) -> dict[str, Any]:
        """The row's values by column name. Raises BadRow."""
        if self.content is None:
            raise BadRow("cells that do not match the header")
        if not isinstance(self.content, str):
            return self.content
        try:
            value = parse_json(self.content, Path())
        except UserError as error:
            cause = str(error).split(": ", 2)[-1]  # without the place and the words "not valid JSON"
            raise BadRow("not valid JSON", cause.rstrip(".")) from None
        if not isinstance(value, dict):
            raise BadRow("not a JSON object")
        return value


class Source(NamedTuple):
    path: Path
    take: int | None  # the N of PATH#N


def _source(word: str) -> Source:
    """Reads PATH or PATH#N. A file whose name really ends in #N is taken whole."""
    match = re.fullmatch(r"(.+)#(\d{1,18})", word)
    if user_path(word).exists() or not match:
        return Source(user_path(word), take=None)
    return Source(user_path(match[1]), take=int(match[2]))


def sources(words: Sequence[str], flag: str) -> list[Source]:
    """The files that a flag names. A comma separates them, unless it is part of a file's name."""
    found = []
    for word in words:
        parts = [word] if _source(word).path.is_file() else [part.strip() for part in word.split(",")]
        found += [_source(part) for part in parts if part]
    for path, take in found:
        if not path.is_file():
            siblings = [sibling.name for sibling in itertools.islice(path.parent.glob("*.*"), 1000)]
            raise UserError(f"--{flag}: {path} is not a file.{nearest(path.name, siblings)}")
        if suffix(path) not in READERS:
            raise UserError(f"--{flag}: {path} must end in one of {', '.join(READERS)}.")
        if take is not None and not 0 < take <= MAX_ROWS:
            raise UserError(f"--{flag}: {path}#{take} must take from 1 to {MAX_ROWS:,} rows.")
    if words and not found:
        raise UserError(f"--{flag} names no file.")
    return found


class _JsonStream:
    """Reads a JSON file whose rows span lines, with a buffer of little more than one row."""

    def __init__(self, path: Path, line: int, lines: Lines) -> None:
        self.path = path
        self.line = line  # of the next unread character
        self.lines = lines
        self.buffer = ""
        self.offset = 0  # of the next unread character in the buffer

    def _refill(self) -> bool:
        """Doubles the unread text, so that a long row is scanned only a few times. False at the end of the file."""
        unread = self.buffer[self.offset :]
        new_lines = []
        size = 0
        for _, line in self.lines:
            new_lines.append(line)
            size += len(line)
            if size > len(unread):
                break
        self.buffer = unread + "".join(new_lines)
        self.offset = 0
        return bool(new_lines)

    def take(self, count: int) -> str:
        """Consumes `count` characters."""
        taken = self.buffer[self.offset : self.offset + count]
        self.offset += count
        self.line += taken.count("\n")
        return taken

    def peek(self) -> str:
        """Skips whitespace, and returns the next character without consuming it; "" at the end of the file."""
        while True:
            gap = GAP.match(self.buffer, self.offset)
            if gap:
                self.take(len(gap[0]))
            if self.offset < len(self.buffer) or not self._refill():
                return self.buffer[self.offset : self.offset + 1]

    def value(self) -> Record:
        """Consumes the next JSON value."""
        self.peek()
        line = self.line
        while True:
            try:
                _, end = json.JSONDecoder().raw_decode(self.buffer, self.offset)
                return Record(line, self.take(end - self.offset))
            except (ValueError, RecursionError) as error:
                unread = self.buffer[self.offset :]
                if len(unread) > MAX_LINE:
                    raise self.error(f"this row is over the limit of {MAX_LINE:,} characters") from None
                cut_short = isinstance(error, json.JSONDecodeError) and error.pos == len(self.buffer)
                if cut_short and self._refill():
                    continue
                parse_json(unread, self.path, line)  # raises, with the exact line and column
                raise self.error("not valid JSON") from None

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.path}:{self.line}: {cause}.")


def _multiline_records(stream: _JsonStream) -> Iterator[Record]:
    """Arrays of rows, or indented rows one after another."""
    while opening := stream.peek():
        if opening != "[":
            yield stream.value()
            continue
        stream.take(1)
        while stream.peek() != "]":
            yield stream.value()
            if stream.peek() == ",":
                stream.take(1)
            elif stream.peek() != "]":
                raise stream.error("not valid JSON: a comma or the closing ] is missing")
        stream.take(1)


def json_records(path: Path) -> Iterator[Record]:
    """The first line that is not blank decides whether the file has a row a line, or rows that span lines."""
    lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), read_lines(path))
    first = next(lines, None)
    if first is None:
        return
    first_number, first_line = first
    all_lines = itertools.chain([first], lines)
    start = first_line.strip()
    if start == "{" or start.startswith("["):
        yield from _multiline_records(_JsonStream(path, first_number, all_lines))
    else:
        for number, line in all_lines:
            if line.strip():
                yield Record(number, line)


def _header(cells: list[str], where: str) -> list[str]:
    """The column names of a CSV file."""
    space_after_comma = any(name.startswith(" ") for name in cells[1:])
    other_separator = len(cells) == 1 and re.search("[;\t]", cells[0])
    if space_after_comma or other_separator:
        found = ",".join(cells)[:80]
        raise UserError(f"{where}: the header is {found!r}, but cells must be separated by a comma and nothing else.")
    names = [name.strip() for name in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{where}: the column {name} appears twice.")
    return names


def _csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader((line for _, line in read_lines(path)), strict=True)
    start = 1  # the line on which the next row starts: a quoted cell may span several
    header: list[str] = []
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass  # a blank row
            elif not header:
                header = _header(cells, f"{path}:{start}")
            elif len(cells) < len(header) or any(cells[len(header) :]):
                yield Record(start, None)
            else:
                yield Record(start, {name: cell or None for name, cell in zip(header, cells)})
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{start}: not valid CSV: {error}. Cells are separated by commas.") from None


def _text(path: Path) -> Iterator[Record]:
    for number, line in read_lines(path):
        if line.strip():
            yield Record(number, {"text": line.removesuffix("\n")})


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        number = 0
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                yield Record(number, row)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: damaged, or not a Parquet file ({error}).") from None


READERS = {".jsonl": json_records, ".json": json_records, ".csv": _csv, ".txt": _text, ".parquet": _parquet}


def read_records(path: Path) -> Iterator[Record]:
    return READERS[suffix(path)](path)
