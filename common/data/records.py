"""The records of one data file, streamed: JSON lines, other JSON, CSV, plain text, Parquet or Arrow.

    for record in read_records(path, encoding=settings.text_encoding, known_columns=["text"]):
        try:
            text = record.columns()["text"]  # JSON is parsed here, so a worker process can do it
        except BadRecord as bad:
            dropped.append(f"{path}:{record.line}: {bad}")

A bad record spoils no other. A file that does not decode, or whose structure is broken, raises UserError.
Text may be compressed. A .txt that holds JSON or a table is read as that.
"""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import UserError
from common.io.text import MAX_LINE, lines_with_faults, parse_json, read_lines, suffix

JSON = (".jsonl", ".ndjson", ".json")
CSV = (".csv", ".tsv")
TABLES = (".parquet", ".arrow")
SUFFIXES = (*JSON, *CSV, ".txt", *TABLES)
MAX_DEPTH = 500  # of a row in a JSON array
# A \u escape of half a character, which ijson would turn into a question mark.
HALF_CHARACTER = re.compile(r"(?i)\\ud[89ab]..\\ud[c-f]..|\\\\|(\\ud[89a-f])")
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "train")  # keys that may hold all the rows
SEPARATORS = (",", ";", "\t")
HEADER_LINES = 5  # a CSV file's header is looked for in this many
Remark = Callable[[str], object]  # takes a sentence about something in a file that is no record


class BadRecord(Exception):
    """A record that cannot be used. Such records are counted by `reason`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason


class Record(NamedTuple):
    """One row or document as it was read."""

    line: int  # where it starts; in a table, or inside one JSON object, its number from 1
    content: str | dict[str, Any] = ""  # its JSON text, or its values
    fault: str = ""  # why it cannot be used

    def columns(self) -> dict[str, Any]:
        """The values by column name. Raises BadRecord."""
        if self.fault:
            raise BadRecord(self.fault)
        if not isinstance(self.content, str):
            return self.content
        try:
            value = parse_json(self.content, Path())
        except UserError as error:
            cause = str(error).split(": ", 2)[-1]  # without the place and the words "not valid JSON"
            raise BadRecord("not valid JSON", cause.rstrip(".")) from None
        if not isinstance(value, dict):
            raise BadRecord("not a JSON object")
        return value


def plain_name(name: object) -> str:
    """A column's name without its case and padding."""
    return str(name).strip().lower()


def _json_events(path: Path, encoding: str | None) -> Iterator[tuple[int, str, Any]]:
    """ijson's events, each with the number of its line."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    number = 0
    try:
        for number, line in read_lines(path, encoding=encoding):
            if any(HALF_CHARACTER.findall(line)):
                raise UserError(f"{path}:{number}: not valid JSON: a \\u escape is half of a character.")
            for start in range(0, len(line), 2**16):  # a whole array may be one line
                parser.send(line[start : start + 2**16].encode())
                for event, value in events:
                    yield number, event, value
                events.clear()
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"{path}:{number}: not valid JSON: {cause}.") from None


class _Object(dict):  # type: ignore[type-arg]
    """A JSON object that refuses a key which comes again with another value, as `parse_json` does."""

    def __setitem__(self, key: str, value: Any) -> None:
        if self.get(key, value) != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
        super().__setitem__(key, value)


def _multiline_records(path: Path, encoding: str | None) -> Iterator[Record]:
    """Arrays of rows, or indented rows one after another. One row is in memory at a time."""
    import ijson

    depth = 0  # within the row
    in_array = False
    for number, event, value in _json_events(path, encoding):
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
                raise ValueError(f"this object is over the limit of {MAX_LINE:,} characters. Save its rows as lines")
            builder.event(event, value)
        except ValueError as error:
            raise UserError(f"{path}:{first_line}: {error}.") from None
        if depth == 0:
            yield Record(first_line, json.dumps(builder.value, ensure_ascii=False, default=float))


def _rows_inside(whole: dict[str, Any], known: Collection[str]) -> list[Any] | None:
    """The rows of a file that is one object: `{"data": [...]}`, or a table as pandas writes it. Else None."""
    header = whole.get("columns")
    if isinstance(header, list) and isinstance(whole.get("data"), list):  # orient="split"
        fits = [row if isinstance(row, list) and len(row) == len(header) else None for row in whole["data"]]
        return [row and dict(zip(map(str, header), row)) for row in fits]
    if whole and all(isinstance(value, dict) for value in whole.values()):
        if all(key.isdecimal() for key in whole):  # orient="index"
            return list(whole.values())
        indices = list(next(iter(whole.values())))
        has_an_index = all(map(str.isdecimal, indices)) or any(plain_name(name) in known for name in whole)
        if indices and has_an_index and all(list(column) == indices for column in whole.values()):  # the default
            return [{name: column[index] for name, column in whole.items()} for index in indices]
    if not any(plain_name(name) in known for name in whole):
        for key in WRAPPERS:
            if isinstance(whole.get(key), list):
                return whole[key]
    return None


def _spans_lines(first: str, second: str) -> bool:
    """Whether the first line that is not blank opens a JSON value, rather than holding a whole or broken one."""
    if first == "{" or first.startswith("["):
        return True
    return first.endswith(("[", "{", ",")) and bool(second) and not (second.startswith("{") and second.endswith("}"))


def json_records(path: Path, encoding: str | None = None, known_columns: Collection[str] = ()) -> Iterator[Record]:
    """The records of JSON in any layout. The content tells which, and not the name."""
    lines = lines_with_faults(path, encoding=encoding)
    records = (
        Record(number, "" if fault else line, fault.rstrip(".")) for number, line, fault in lines if line.strip()
    )
    top = list(itertools.islice(records, 2))
    first, second = [*(str(record.content).strip() for record in top), "", ""][:2]
    if _spans_lines(first, second):
        records = (record for record in _multiline_records(path, encoding))
        top = list(itertools.islice(records, 2))
    if len(top) == 1:
        try:
            rows = _rows_inside(top[0].columns(), known_columns)
        except BadRecord:
            rows = None
        if rows is not None:
            for number, row in enumerate(rows, 1):
                yield Record(number, row) if isinstance(row, dict) else Record(number, fault="not a JSON object")
            return
    yield from top
    yield from records


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _known_count(cells: list[str], known: Collection[str]) -> int:
    return sum(plain_name(cell) in known for cell in cells)


def _separator(top: list[str], known: Collection[str]) -> str:
    """The separator under which the top of a file has the most known column names, or else the most cells."""

    def score(separator: str) -> tuple[int, int]:
        rows = [_cells(line, separator) for line in top if line.strip()]
        return max((_known_count(cells, known) for cells in rows), default=0), len(rows[0]) if rows else 0

    return max(SEPARATORS, key=score)


def _is_title(cells: list[str], following: list[str], known: Collection[str]) -> bool:
    """Whether a row before the header is a title: one cell that names no column, above a row that does."""
    filled = [cell for cell in cells if cell.strip()]
    if len(filled) != 1 or _known_count(filled, known):
        return False
    return any(_known_count(re.split('[,;\t"]', line), known) for line in following)


def _header(cells: list[str], where: str) -> list[str]:
    names = [name.strip() for name in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{where}: the column {name} appears twice.")
    return names


def _csv_records(path: Path, encoding: str | None, known: Collection[str], remark: Remark) -> Iterator[Record]:
    lines = (line for _, line in read_lines(path, encoding=encoding))
    top = list(itertools.islice(lines, HEADER_LINES))
    declared = re.fullmatch(r'(?i)"?sep=([^"\n ])"?[,;\t]*\n', top[0]) if top else None  # as Excel reads it
    if declared:
        top[0] = "\n"
    separator = declared[1] if declared else _separator(top, known)

    # Find the header. A space after each of its separators belongs to the separator.
    cells: list[str] = []
    for number, line in enumerate(top):
        cells = _cells(line, separator)
        if _is_title(cells, top[number + 1 :], known):
            remark(f"line {number + 1} is taken for a title")
            top[number] = "\n"
        elif any(map(str.strip, cells)):
            break
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])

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
                yield Record(start, fault="cells that do not match the header")
            else:
                yield Record(start, {name: cell or None for name, cell in zip(header, cells)})
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{start}: not valid CSV: {error}. Cells are separated by {separator!r}.") from None


def text_records(path: Path, encoding: str | None = None, documents: str = "line") -> Iterator[Record]:
    """Plain text, in the column `text`. `documents` says what ends a record: each `line`, a `blank_line`, the `file`.

    A bad line is the fault of its whole document, whose other lines would otherwise be joined.
    """
    lines: list[str] = []
    start = size = 0
    fault = ""
    end_of_file = [(0, "", "")]
    for number, line, line_fault in itertools.chain(lines_with_faults(path, encoding=encoding), end_of_file):
        if line.strip() or (documents == "file" and line):
            start = start if lines else number
            lines.append("" if line_fault else line)
            size += len(lines[-1])
            fault = fault or line_fault.rstrip(".")
        if size > MAX_LINE:
            raise UserError(
                f"{path}:{number}: this document is over the limit of {MAX_LINE:,} characters. "
                "Put blank lines between documents, or make each line one."
            )
        if lines and (not line or documents == "line" or (documents == "blank_line" and not line.strip())):
            yield Record(start, {"text": "".join(lines).rstrip("\n")}, fault)
            lines = []
            size = 0
            fault = ""


def _kind_of_txt(path: Path, encoding: str | None, known: Collection[str]) -> str:
    """The suffix that a .txt should have. Excel saves tables under that name, and people save JSON."""
    lines = (line[: 2**16] for _, line, fault in lines_with_faults(path, encoding=encoding) if not fault)
    top = list(itertools.islice(filter(str.strip, lines), HEADER_LINES))
    if JSON_START.match("".join(top)):
        return ".jsonl"
    if len(top) < 2:
        return ".txt"
    separator = _separator(top[:1], known)
    header = _cells(top[0], separator)
    is_words = len(header) > 1 and all(re.fullmatch(r"\s*[^\W\d][\w-]*\s*", cell) for cell in header)
    has_even_tabs = separator == "\t" and len({line.count("\t") for line in top}) == 1
    is_table = _known_count(header, known) > 1 or (is_words and (has_even_tabs or _known_count(header, known)))
    return ".csv" if is_table else ".txt"


def _table_records(path: Path, wanted: Callable[[str], bool]) -> Iterator[Record]:
    from common.data import tables

    names = tables.column_names(path)
    columns = list(filter(wanted, names)) or names  # so that the caller can say which there are
    for number, row in enumerate(tables.read_table(path, columns), 1):
        yield Record(number, fault=row) if isinstance(row, str) else Record(number, row)


def read_records(
    path: Path,
    *,
    encoding: str | None = None,
    known_columns: Collection[str] = (),
    only_known: bool = False,
    documents: str = "line",
    remark: Remark = lambda text: None,
) -> Iterator[Record]:
    """The records of a file that ends in one of SUFFIXES. `encoding` is the value of --text_encoding.

    `known_columns` are the names that the caller looks for, by which a header is found. With `only_known`, a Parquet
    or Arrow file's other columns are not read, unless it has none of them. `documents` is for `text_records`.
    """
    csv.field_size_limit(MAX_LINE)
    known = {plain_name(name) for name in known_columns}
    kind = suffix(path)
    if kind in TABLES:
        if path.suffix.lower() != kind:
            raise UserError(f"{path}: a {kind} file cannot be read while it is compressed. Unpack it.")
        return _table_records(path, lambda name: not only_known or plain_name(name) in known)
    if kind == ".txt":
        kind = _kind_of_txt(path, encoding, known)
        if kind == ".txt":
            return text_records(path, encoding, documents)
        remark(f"this .txt holds {'a table' if kind in CSV else 'JSON'}, and is read as that")
    return _csv_records(path, encoding, known, remark) if kind in CSV else json_records(path, encoding, known)
