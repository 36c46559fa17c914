"""The rows of a data file, one at a time, whatever its type."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError, nearest
from common.files import user_path
from common.text import MAX_LINE, parse_json, read_lines, suffix

MAX_ROWS = 10**8  # of PATH#N
GAP = re.compile(r"\s*")
Lines = Iterator[tuple[int, str]]


class BadRow(Exception):
    """A row that cannot be used. Rows are counted by `reason`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason


class Record(NamedTuple):
    """JSON is left as text, so that the workers parse it."""

    line: int  # in Parquet, the row's number from 1
    content: str | dict[str, Any] | None  # None: a CSV line whose cells do not match the header

    def columns(self) -> dict[str, Any]:
        if self.content is None:
            raise BadRow("cells that do not match the header")
        try:
            value = parse_json(self.content, Path()) if isinstance(self.content, str) else self.content
        except UserError as error:
            raise BadRow("not valid JSON", str(error).split(": ", 2)[-1].rstrip(".")) from None
        if not isinstance(value, dict):
            raise BadRow("not a JSON object")
        return value


class Source(NamedTuple):
    path: Path
    take: int | None  # the N of PATH#N


def _source(word: str) -> Source:
    match = None if user_path(word).exists() else re.fullmatch(r"(.+)#(\d{1,18})", word)
    return Source(user_path(match[1]), int(match[2])) if match else Source(user_path(word), None)


def sources(words: Sequence[str], flag: str) -> list[Source]:
    """The files that a flag names. A comma separates them, unless it is part of a file's name."""
    found = []
    for word in words:
        parts = [word] if _source(word).path.is_file() else [part.strip() for part in word.split(",")]
        found += [_source(part) for part in parts if part]
    for path, take in found:
        if not path.is_file():
            hint = nearest(path.name, [near.name for near in itertools.islice(path.parent.glob("*.*"), 1000)])
            raise UserError(f"--{flag}: {path} is not a file.{hint}")
        if suffix(path) not in READERS:
            raise UserError(f"--{flag}: {path} must end in one of {', '.join(READERS)}.")
        if take is not None and not 0 < take <= MAX_ROWS:
            raise UserError(f"--{flag}: {path}#{take} must take from 1 to {MAX_ROWS:,} rows.")
    if words and not found:
        raise UserError(f"--{flag} names no file.")
    return found


class _Window:
    """The unread part of a JSON file whose rows span lines. It holds little more than one row."""

    def __init__(self, path: Path, line: int, lines: Lines) -> None:
        self.path, self.line, self.lines, self.text, self.at = path, line, lines, "", 0

    def _more(self) -> bool:
        """Doubles what is unread, so that a long row is scanned only a few times."""
        rest, parts, size = self.text[self.at :], [], 0
        for _, line in self.lines:
            parts.append(line)
            if (size := size + len(line)) > len(rest):
                break
        self.text, self.at = rest + "".join(parts), 0
        return bool(parts)

    def take(self, count: int) -> str:
        taken, self.at = self.text[self.at : self.at + count], self.at + count
        self.line += taken.count("\n")
        return taken

    def peek(self) -> str:
        """The next character that is not blank; nothing at the end of the file."""
        while True:
            gap = GAP.match(self.text, self.at)
            self.take(len(gap[0]) if gap else 0)
            if self.at < len(self.text) or not self._more():
                return self.text[self.at : self.at + 1]

    def value(self) -> Record:
        self.peek()
        while True:
            try:
                return Record(self.line, self.take(json.JSONDecoder().raw_decode(self.text, self.at)[1] - self.at))
            except (ValueError, RecursionError) as error:
                rest = self.text[self.at :]
                cut_short = isinstance(error, json.JSONDecodeError) and error.pos == len(self.text)
                if len(rest) > MAX_LINE:
                    raise self.fault(f"this row is over the limit of {MAX_LINE:,} characters") from None
                if not (cut_short and self._more()):
                    parse_json(rest, self.path, self.line)  # raises, in its own words
                    raise self.fault("not valid JSON") from None

    def fault(self, cause: str) -> UserError:
        return UserError(f"{self.path}:{self.line}: {cause}.")


def _spanning(window: _Window) -> Iterator[Record]:
    """Arrays of rows, or indented rows one after another."""
    while opening := window.peek():
        if opening != "[":
            yield window.value()
            continue
        window.take(1)
        while window.peek() != "]":
            yield window.value()
            if window.peek() == ",":
                window.take(1)
            elif window.peek() != "]":
                raise window.fault("not valid JSON: a comma or the closing ] is missing")
        window.take(1)


def json_records(path: Path) -> Iterator[Record]:
    lines = read_lines(path)
    for number, first in lines:
        if start := first.strip():
            rest = itertools.chain([(number, first)], lines)
            if start == "{" or start.startswith("["):
                yield from _spanning(_Window(path, number, rest))
            else:
                yield from (Record(number, line) for number, line in rest if line.strip())


def _header(cells: list[str], where: str) -> list[str]:
    if any(name[:1] == " " for name in cells[1:]) or (len(cells) == 1 and re.search("[;\t]", cells[0])):
        found = ",".join(cells)[:80]
        raise UserError(f"{where}: the header is {found!r}, but cells must be separated by a comma and nothing else.")
    names = [name.strip() for name in cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{where}: the column {twice[0]} appears twice.")
    return names


def _csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    reader, start = csv.reader((line for _, line in read_lines(path)), strict=True), 1
    header: list[str] = []
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass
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
    return (Record(number, {"text": line.removesuffix("\n")}) for number, line in read_lines(path) if line.strip())


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        batches = ParquetFile(path, buffer_size=2**20, pre_buffer=False).iter_batches(64, use_threads=False)
        yield from itertools.starmap(Record, enumerate((row for batch in batches for row in batch.to_pylist()), 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: damaged, or not a Parquet file ({error}).") from None


READERS = {".jsonl": json_records, ".json": json_records, ".csv": _csv, ".txt": _text, ".parquet": _parquet}


def read_records(path: Path) -> Iterator[Record]:
    return READERS[suffix(path)](path)
