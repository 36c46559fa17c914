"""Parquet and Arrow files, in batches of bounded size. `records.py` makes records of them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from common.cli.errors import UserError

MAX_ROW_BYTES = 64 * 2**20
BATCH_BYTES = 64 * 2**20  # at worst; a usual batch is far smaller
BATCH_ROWS = 256


def _is_parquet(path: Path) -> bool:
    """By its name or its first bytes, because some tools give their shards other names."""
    with open(path, "rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(4) == b"PAR1"


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """The file. The library's errors inside become messages."""
    kind = "a Parquet" if _is_parquet(path) else "an Arrow"
    with open(path, "rb") as file:
        try:
            yield file
        except MemoryError:  # pyarrow's own is an ArrowException too, but no sign of damage
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise UserError(f"{path}: damaged, or not {kind} file ({str(error).strip()}).") from None


def _arrow_reader(file: BinaryIO) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches. `datasets` writes Arrow's stream form, and pandas its file form."""
    is_stream = file.read(6) != b"ARROW1"
    mapped = pa.memory_map(file.name)
    if is_stream:
        stream = pa.ipc.open_stream(mapped)
        return stream.schema, iter(stream)
    reader = pa.ipc.open_file(mapped)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def column_names(path: Path) -> list[str]:
    with _opened(path) as file:
        is_parquet = _is_parquet(path)
        return (pa.parquet.read_schema(path) if is_parquet else _arrow_reader(file)[0]).names


def _dictionary_bytes(file: BinaryIO, chunk: Any) -> int:
    """The size of a column chunk's dictionary, any entry of which may stand for every row.

    Only the page's header has it, as a zigzag varint after three bytes.
    """
    if not chunk.has_dictionary_page:
        return 0
    file.seek(chunk.dictionary_page_offset + 3)
    zigzag = 0
    for place, byte in enumerate(file.read(5)):
        zigzag |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return zigzag >> 1


def _parquet_batches(path: Path, file: BinaryIO, columns: Sequence[str]) -> Iterator[Any]:
    parquet = pa.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)  # a page at a time
    prefixes = tuple(f"{name}." for name in columns)
    leaves = [index for index, leaf in enumerate(parquet.schema) if f"{leaf.path}.".startswith(prefixes)]
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        count = max(1, group.num_rows)
        if len(leaves) == group.num_columns and group.total_byte_size // count > MAX_ROW_BYTES:
            raise UserError(f"{path}: its rows are over the limit of {MAX_ROW_BYTES:,} bytes.")
        # Reading a row raises if a column's metadata is damaged. Asking for that metadata would end the process.
        if next(parquet.iter_batches(1, [number], list(columns), use_threads=False), None) is None:
            continue
        chunks = [group.column(index) for index in leaves]
        row_bytes = sum(chunk.total_uncompressed_size // count + _dictionary_bytes(file, chunk) for chunk in chunks)
        rows = min(BATCH_ROWS, max(1, BATCH_BYTES // max(1, row_bytes)))
        yield from parquet.iter_batches(rows, [number], list(columns), use_threads=False)


def _arrow_batches(file: BinaryIO, columns: Sequence[str]) -> Iterator[Any]:
    for batch in _arrow_reader(file)[1]:
        batch = batch.select(list(columns))
        batch.validate(full=True)  # offsets that point outside of the file would end the process
        has_dictionary = any(pa.types.is_dictionary(field.type) for field in batch.schema)
        rows = 1 if has_dictionary else BATCH_ROWS
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows)


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """A function that makes pyarrow's value of this type the one that was saved, or None if it is that already.

    Values of the JSON type are parsed. A struct loses its nulls: the table gave it the keys of all other rows.
    """
    if getattr(kind, "extension_name", "") == "arrow.json":
        return lambda text: text and json.loads(text)
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type) or _unchanged for field in kind}
        return lambda row: row and {name: fields[name](value) for name, value in row.items() if value is not None}
    if pa.types.is_map(kind):
        convert_item = _converter(kind.item_type) or _unchanged
        return lambda pairs: None if pairs is None else {str(key): convert_item(value) for key, value in pairs}
    convert = _converter(kind.value_type) if pa.types.is_nested(kind) and hasattr(kind, "value_type") else None
    return convert and (lambda items: items and [convert(item) for item in items])


def _unchanged(value: Any) -> Any:
    return value


def _rows(batch: Any) -> Iterator[dict[str, Any] | str]:
    if batch.nbytes > MAX_ROW_BYTES:
        if len(batch) == 1:
            yield f"this row is over the limit of {MAX_ROW_BYTES:,} bytes"
        else:
            for index in range(len(batch)):
                yield from _rows(batch.slice(index, 1))
        return
    converters = {field.name: _converter(field.type) or _unchanged for field in batch.schema}
    for row in batch.to_pylist():
        try:
            yield {name: converters[name](value) for name, value in row.items()}
        except (ValueError, RecursionError):
            yield "a value of the JSON type is not valid JSON"


def read_table(path: Path, columns: Sequence[str]) -> Iterator[dict[str, Any] | str]:
    """Each row's values in these columns, or else a sentence on what is wrong with it."""
    with _opened(path) as file:
        is_parquet = _is_parquet(path)
        for batch in _parquet_batches(path, file, columns) if is_parquet else _arrow_batches(file, columns):
            try:
                yield from _rows(batch)
            except UnicodeDecodeError as error:
                raise UserError(f"{path}: a row's text is not UTF-8 ({error}).") from None
