"""The records of one corpus file, one at a time: lines of JSON, documents of a text file, rows of a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import UserError
from common.io.text import MAX_LINE, lines_with_faults

TABLE_ROWS = 256  # read at a time


class Record(NamedTuple):
    line: int  # in a table, the row's number from 1
    text: str = ""
    is_json: bool = False  # `text` is still to be parsed, which a worker process can do
    fault: str = ""  # why the line is of no use
    lines: int = 1  # how many it spans


def text_field(fields: Iterable[str], text_key: str) -> str | None:
    """--text_key, or else the one field that differs from it only in case or surrounding spaces."""
    names = list(fields)
    if text_key in names:
        return text_key
    alike = [name for name in names if name.strip().lower() == text_key.lower()]
    return alike[0] if len(alike) == 1 else None


def json_records(path: Path) -> Iterator[Record]:
    for number, line, fault in lines_with_faults(path):
        if fault:
            yield Record(number, fault=fault)
        elif line.strip():
            yield Record(number, line, is_json=True)


def text_records(path: Path, documents: str) -> Iterator[Record]:
    """`documents` says what ends one: a `blank_line`, each `line`, or the `file`."""
    lines: list[str] = []
    size = 0
    for number, line, fault in lines_with_faults(path):
        if fault:
            yield Record(number, fault=fault)
            continue
        if line.strip() or documents == "file":
            lines.append(line)
            size += len(line)
        if size > MAX_LINE:
            raise UserError(
                f"{path}:{number}: this document is over the limit of {MAX_LINE:,} characters. "
                "Put blank lines between documents, or pass --documents line."
            )
        ends_document = documents == "line" or (documents == "blank_line" and not line.strip())
        if lines and ends_document:
            yield Record(number, "".join(lines).rstrip("\n"), lines=len(lines))
            lines = []
            size = 0
    if lines:
        yield Record(number, "".join(lines).rstrip("\n"), lines=len(lines))


def _text_column(path: Path, schema: Any, text_key: str) -> str:
    import pyarrow

    name = text_field(schema.names, text_key)
    if name is None:
        raise UserError(f"{path} has no column {text_key!r}, but {', '.join(schema.names)}; --text_key chooses one.")
    kind = schema.field(name).type
    if pyarrow.types.is_dictionary(kind):
        kind = kind.value_type
    if not str(kind).removeprefix("large_").startswith(("string", "binary", "null")):
        raise UserError(f"{path}: the column {name!r} holds {kind}, not text; --text_key chooses another.")
    return name


def _column_pieces(path: Path, text_key: str) -> Iterator[Any]:
    """A table's text column, in arrays of at most TABLE_ROWS. Only a little of the file is in memory at a time."""
    import pyarrow.ipc
    import pyarrow.parquet

    if path.suffix.lower() == ".parquet":
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        name = _text_column(path, file.schema_arrow, text_key)
        for batch in file.iter_batches(TABLE_ROWS, columns=[name], use_threads=False):
            yield batch[name]
        return
    with open(path, "rb") as source:
        is_stream = source.read(6) != b"ARROW1"  # `datasets` writes Arrow's stream form, and pandas its file form
        source.seek(0)
        reader = pyarrow.ipc.open_stream(source) if is_stream else pyarrow.ipc.open_file(source)
        name = _text_column(path, reader.schema, text_key)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            for start in range(0, len(batch), TABLE_ROWS):
                yield batch[name][start : start + TABLE_ROWS]


def table_records(path: Path, text_key: str) -> Iterator[Record]:
    """The rows of a Parquet or Arrow file. A null is an empty document."""
    import pyarrow

    number = 0
    try:
        for column in _column_pieces(path, text_key):
            for value in column.cast(pyarrow.large_binary()).to_pylist():  # bytes, so that a bad row spoils no other
                number += 1
                try:
                    yield Record(number, (value or b"").decode())
                except UnicodeDecodeError as error:
                    yield Record(number, fault=f"this row is not UTF-8 text (byte {error.start + 1}).")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: damaged after row {number}, or not a {path.suffix} file ({error}).") from None
