"""Finds the data files, and streams their rows: JSON lines, JSON arrays, CSV, plain text or Parquet."""

from __future__ import annotations

import csv
import functools
import glob
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from common.cli import log
from common.cli.errors import UserError, nearest
from common.io.files import user_path
from common.io.folder_walk import find_files
from common.io.hub import is_hub_id
from common.io.text import MAX_LINE, parse_json, read_lines, suffix
from muse_sft.data import folders, hub
from muse_sft.data.columns import KNOWN, plain_name
from muse_sft.data.rewrites import SELF_COGNITION_SUBSETS, variant_of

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


class _File(NamedTuple):
    path: Path
    take: int | None  # the N of PATH#N, which counts over all files of the data set


class Source(_File):
    """A data file. A folder, a pattern or a hub id is one data set of several files."""

    continues = False  # it belongs to the data set of the source before it
    variant = ""  # the rewrite that its rows need


def _split_take(word: str) -> tuple[str, int | None]:
    """Reads NAME or NAME#N. A file whose name really ends in #N is taken whole."""
    match = re.fullmatch(r"(.+)#(\d{1,18})", word)
    if os.path.exists(user_path(word)) or not match:
        return word, None
    return match[1], int(match[2])


@functools.cache
def _note_once(line: str) -> None:
    """Training looks for its files twice: before its workers start, and in each of them."""
    if os.environ.get("RANK", "0") == "0":
        log.note(line)


def _folder_files(folder: Path, subsets: Sequence[str], flag: str) -> list[Path]:
    found = [Path(path).relative_to(folder).as_posix() for path in find_files(folder, lambda name: True)]
    names = folders.data_files(found, READERS)
    if flag == "val_dataset" and not subsets:  # a folder of nothing but held-out files is meant as it is
        chosen = folders.held_out_only(names)
        if chosen:
            return [folder / name for name in chosen]
    chosen = folders.training_files(names, folder / folders.CARD, subsets, str(folder))
    left_out = sorted(set(names) - set(chosen))
    if left_out:
        shown = ", ".join(left_out[:5])
        _note_once(f"{folder}: {len(left_out):,} data files are not of the train split and are left out: {shown}.")
    return [folder / name for name in chosen]


def _is_hub_id(name: str) -> bool:
    """A mistyped path is none: its folder exists, or it ends as a data file does."""
    if name.lower().startswith("hf::") or name in hub.MIRRORS:
        return True
    return is_hub_id(name) and suffix(user_path(name)) not in READERS


def _files(word: str, flag: str) -> tuple[list[Path], str]:
    """The files of a path, a pattern, or a folder or hub id with its `:SUBSET/SUBSET`; and their rows' variant."""
    path = user_path(word)
    if os.path.isfile(path):
        return [path], ""
    if not os.path.isdir(path) and glob.has_magic(word):
        matches = [Path(name) for name in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(name)]
        if not matches:
            raise UserError(f"--{flag}: no file matches {word}.")
        return matches, ""

    name = word
    subsets: list[str] = []
    with_subsets = re.fullmatch(r"(.*[^:]):([^:]+)", word)
    if with_subsets and not os.path.isdir(path):
        name = with_subsets[1]
        subsets = with_subsets[2].split("/")
    variant = variant_of(user_path(name).name, subsets)
    if variant in SELF_COGNITION_SUBSETS:
        subsets = []
    if os.path.isdir(user_path(name)):
        return _folder_files(user_path(name), subsets, flag), variant
    if name.lower().startswith("ms::"):
        raise UserError(f"--{flag}: {name} is on ModelScope, which is not read. Download it, and name its folder.")
    if _is_hub_id(name):
        return hub.fetch(name.rpartition("::")[2], subsets, READERS), variant
    siblings = [sibling.name for sibling in itertools.islice(path.parent.glob("*.*"), 1000)]
    raise UserError(f"--{flag}: {path} is not a file.{nearest(path.name, siblings)}")


def _data_set(word: str, flag: str) -> list[Source]:
    name, take = _split_take(word)
    if take is not None and not 0 < take <= MAX_ROWS:
        raise UserError(f"--{flag}: {word} must take from 1 to {MAX_ROWS:,} rows.")
    paths, variant = _files(name, flag)
    found = []
    for index, path in enumerate(paths):
        if suffix(path) not in READERS:
            raise UserError(f"--{flag}: {path} must end in one of {', '.join(READERS)}.")
        source = Source(path, take)
        source.continues = index > 0
        source.variant = variant
        found.append(source)
    return found


def sources(words: Sequence[str], flag: str) -> list[Source]:
    """The files that a flag names, fetched if need be. A comma separates them, unless it is part of a name."""
    found = []
    for word in words:
        is_one_name = os.path.exists(user_path(_split_take(word)[0]))
        parts = [word] if word and is_one_name else [part.strip() for part in word.split(",")]
        for part in filter(None, parts):
            found += _data_set(part, flag)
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


def _without_padding(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others, as nulls. They would end up in tool calls."""
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return value


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        number = 0
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                yield Record(number, {name: _without_padding(cell) for name, cell in row.items()})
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
