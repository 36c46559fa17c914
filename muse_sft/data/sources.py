"""Streams the rows of a data file: JSON lines, JSON arrays, CSV, plain text or Parquet."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from common.cli.errors import UserError, nearest
from common.io.files import user_path
from common.io.text import MAX_LINE, parse_json, read_lines, suffix
from muse_sft.data.columns import KNOWN, plain_name

MAX_ROWS = 10**8  # of PATH#N
MAX_DEPTH = 500  # of a row in a JSON array
GAP = re.compile(r"\s*")
# A \u escape of half a character, which ijson would turn into a question mark.
HALF_CHARACTER = re.compile(r"(?i)\\ud[89ab]..\\ud[c-f]..|\\\\|(\\ud[89a-f])")
SEPARATORS = (",", ";", "\t")
HEADER_LINES = 5  # a CSV file's header is looked for in this many
Lines = Iterator[tuple[int, str]]
Remark = Callable[[str], object]  # takes a sentence about something in a file that is no row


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


def _json_events(path: Path, lines: Lines) -> Iterator[tuple[int, str, Any]]:
    """ijson's events, each with the number of its line."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    number = 0
    try:
        for number, line in lines:
            if any(HALF_CHARACTER.findall(line)):
                raise UserError(f"{path}:{number}: not valid JSON: a \\u escape is half of a character.")
            for start in range(0, len(line), 2**16):  # a whole array may be one line
                parser.send(line[start : start + 2**16].encode())
                for event, value in events:
                    yield number, event, value
                events.clear()
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UserError(f"{path}:{number}: not valid JSON: {cause}.") from None


class _Object(dict[str, Any]):
    """Refuses a key that comes again with another value, as `parse_json` does."""

    def __setitem__(self, key: str, value: Any) -> None:
        if self.get(key, value) != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
        super().__setitem__(key, value)


def _multiline_records(path: Path, lines: Lines) -> Iterator[Record]:
    """Arrays of rows, or indented rows one after another. One row is in memory at a time."""
    depth = 0  # within the row
    in_array = False
    for number, event, value in _json_events(path, lines):
        if depth == 0:
            if event == ("end_array" if in_array else "start_array"):
                in_array = not in_array
                continue
            builder = ijson.ObjectBuilder(map_type=_Object)
            first_line = number
            size = 0
        if event in ("start_map", "start_array"):
            depth += 1
        elif event in ("end_map", "end_array"):
            depth -= 1
        size += len(value) if isinstance(value, str) else 1
        try:
            if depth > MAX_DEPTH:
                raise ValueError(f"this row is nested too deeply (the limit is {MAX_DEPTH} levels)")
            if size > MAX_LINE:
                raise ValueError(f"this row is over the limit of {MAX_LINE:,} characters")
            builder.event(event, value)
        except ValueError as error:
            raise UserError(f"{path}:{first_line}: {error}.") from None
        if depth == 0:
            yield Record(first_line, json.dumps(builder.value, ensure_ascii=False, default=float))


def json_records(path: Path) -> Iterator[Record]:
    """The first line that is not blank decides whether the file has a row a line, or rows that span lines."""
    lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), read_lines(path))
    first = next(lines, None)
    if first is None:
        return
    all_lines = itertools.chain([first], lines)
    start = first[1].strip()
    if start == "{" or start.startswith("["):
        yield from _multiline_records(path, all_lines)
    else:
        for number, line in all_lines:
            if line.strip():
                yield Record(number, line)


def _separator(first_lines: list[str]) -> str:
    """The one under which the top of a file has the most known column names, or else the most cells."""

    def score(separator: str) -> tuple[int, int]:
        rows = [next(csv.reader([line], delimiter=separator), []) for line in first_lines if line.strip()]
        known = [sum(1 for cell in cells if plain_name(cell) in KNOWN) for cells in rows]
        return max(known, default=0), len(rows[0]) if rows else 0

    return max(SEPARATORS, key=score)


def _is_title(cells: list[str], following: list[str]) -> bool:
    """Whether a row before the header is a title: one cell that names no column, above a row that does."""
    filled = [cell for cell in cells if cell.strip()]
    if len(filled) != 1 or plain_name(filled[0]) in KNOWN:
        return False
    return any(plain_name(cell) in KNOWN for line in following for cell in re.split('[,;\t"]', line))


def _header(cells: list[str], where: str) -> list[str]:
    """The column names of a CSV file."""
    names = [name.strip() for name in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{where}: the column {name} appears twice.")
    return names


def _csv(path: Path, remark: Remark = lambda text: None) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    lines = (line for _, line in read_lines(path))
    top = list(itertools.islice(lines, HEADER_LINES))
    declared = re.fullmatch(r'(?i)"?sep=([^"\n])"?[,;\t]*\n', top[0]) if top else None  # as Excel reads it
    if declared:
        top[0] = "\n"
    separator = declared[1] if declared else _separator(top)

    # Find the header. A space after each of its separators belongs to the separator.
    for number, line in enumerate(top):
        cells = next(csv.reader([line], delimiter=separator), [])
        if _is_title(cells, top[number + 1 :]):
            remark(f"line {number + 1} is taken for a title")
            top[number] = "\n"
        elif any(map(str.strip, cells)):
            break
    spaced = bool(top) and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])

    reader = csv.reader(itertools.chain(top, lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    start = 1  # the line on which the next row starts: a quoted cell may span several
    header: list[str] = []
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass  # a blank row
            elif not header:
                header = _header(cells, f"{path}:{start}")
            elif [cell.strip() for cell in cells] == header:  # where two files were joined
                remark(f"line {start} repeats the header")
            elif len(cells) < len(header) or any(cells[len(header) :]):
                yield Record(start, None)
            else:
                yield Record(start, {name: cell or None for name, cell in zip(header, cells)})
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{start}: not valid CSV: {error}. Cells are separated by {separator!r}.") from None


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


READERS: dict[str, Callable[..., Iterator[Record]]] = {
    ".jsonl": json_records,
    ".ndjson": json_records,
    ".json": json_records,
    ".csv": _csv,
    ".tsv": _csv,
    ".txt": _text,
    ".parquet": _parquet,
}


def read_records(path: Path, remark: Remark = lambda text: None) -> Iterator[Record]:
    reader = READERS[suffix(path)]
    return _csv(path, remark) if reader is _csv else reader(path)
