"""Parquet shards as Hugging Face's `datasets` writes them: images as {bytes, path}, and a ClassLabel.

pyarrow reads a row group at a time, which in a shuffled order would unpack a hundred images for each one. So the
pages are walked here, as apache/parquet-format describes them, to find where each image lies.
"""

from __future__ import annotations

import bisect
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from common.cli.errors import UserError, nearest
from data2vec.data.shard_index import CODECS, Columns, Place, ShardIndex, unpack

LABEL_COLUMNS = ("label", "labels")
DAMAGE = (ValueError, KeyError, IndexError, TypeError, OSError, OverflowError, RecursionError, AttributeError)
MAX_ROWS = 2**24
MAX_PAGE_BYTES = 2**30
LARGE_PAGE_BYTES = 2**28  # a larger page may unpack to at most MAX_EXPANSION times its stored size
MAX_EXPANSION = 4
MAX_TEXT = 4096  # characters of an image's name or label
NOWHERE = Place.plain(0, 0)
CODEC_NAMES = {0: "none", 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}  # by Parquet's numbers
SNAPPY_BLOCK = 2**16
# Kinds of page, and the field of a page's header that describes each.
DATA = 0
DICTIONARY = 2
DATA_V2 = 3
DETAILS = {DATA: 5, DICTIONARY: 7, DATA_V2: 8}
# Encodings of values.
PLAIN = 0
BY_DICTIONARY = (2, 8)


class OverLimit(UserError):
    """A limit on size is passed. The message lacks the file's name."""


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number has no end")


def _read_field(file: BinaryIO, kind: int) -> Any:
    """A value in Thrift's compact protocol. Text, as in statistics, and floats are skipped."""
    if kind == 3:  # a byte
        return file.read(1)[0]
    if kind in (4, 5, 6):  # integers, whose lowest bit is the sign; none that is used here is negative
        return _read_varint(file) // 2
    if kind in (7, 8):
        file.seek(8 if kind == 7 else _read_varint(file), io.SEEK_CUR)
        return None
    if kind == 9:  # a list
        count, item_kind = divmod(file.read(1)[0], 16)
        count = _read_varint(file) if count == 15 else count
        if item_kind == 7 or count > MAX_ROWS:
            raise ValueError("a header has a list that Parquet does not define")
        return [_read_field(file, item_kind) for _ in range(count)]
    if kind == 12:
        return _read_struct(file)
    raise ValueError(f"a header has a field of type {kind}")


def _read_struct(file: BinaryIO) -> dict[int, Any]:
    """A Thrift struct, by the numbers of its fields."""
    fields: dict[int, Any] = {}
    number = 0
    while True:
        step, kind = divmod(file.read(1)[0], 16)
        if kind == 0:
            return fields
        number = number + step if step else _read_varint(file) // 2
        fields[number] = kind == 1 if kind in (1, 2) else _read_field(file, kind)  # kinds 1 and 2 are true and false


class Chunk(NamedTuple):
    """One column of one row group."""

    codec: int  # by Parquet's numbers
    rows: int
    unpacked_size: int
    stored_size: int
    start: int


def _read_chunks(file: BinaryIO) -> list[list[Chunk]]:
    """Each row group's columns, from the footer. pyarrow's view of them aborts the process on an unknown codec."""
    file.seek(-8, io.SEEK_END)
    footer_size = int.from_bytes(file.read(4), "little")
    file.seek(-8 - footer_size, io.SEEK_END)
    groups = []
    for group in _read_struct(io.BytesIO(file.read(footer_size)))[4]:
        columns = [column[3] for column in group[1]]
        groups.append([Chunk(one[4], one[5], one[6], one[7], start=one.get(11) or one[9]) for one in columns])
    return groups


def _read_runs(file: BinaryIO, bits: int, count: int) -> list[int]:
    """`count` numbers of `bits` each, stored as runs of one value and as bit-packed groups of eight."""
    numbers: list[int] = []
    while len(numbers) < count:
        length, is_packed = divmod(_read_varint(file), 2)
        length = min(length, count)
        if is_packed:
            for _ in range(length):
                group = int.from_bytes(file.read(bits), "little")
                numbers += [group >> (bits * place) & (2**bits - 1) for place in range(8)]
        else:
            numbers += [int.from_bytes(file.read((bits + 7) // 8), "little")] * length
    return numbers[:count]


def _snappy_blocks(stored: bytes) -> tuple[list[int], list[int]]:
    """Where each block starts and the last ends, in `stored` and in what it unpacks to.

    Snappy compresses 64 KiB at a time, and writes each as literals and copies with no mark between the blocks.
    """
    stored_starts = [0]
    unpacked_starts = [0]
    position = 0
    unpacked = 0
    while position < len(stored):
        length, kind = divmod(stored[position], 4)
        if kind == 0 and length < 60:  # a literal
            position += length + 2
            unpacked += length + 1
        elif kind == 0:  # a long literal, whose length follows in one to four bytes
            data = position + length - 58
            length = int.from_bytes(stored[position + 1 : data], "little") + 1
            position = data + length
            unpacked += length
        elif kind == 1:  # a short copy
            position += 2
            unpacked += length % 8 + 4
        else:  # a copy with an offset of two or four bytes
            position += 3 if kind == 2 else 5
            unpacked += length + 1
        if unpacked % SNAPPY_BLOCK == 0 or position >= len(stored):
            stored_starts.append(position)
            unpacked_starts.append(unpacked)
    return stored_starts, unpacked_starts


@dataclass
class _Page:
    """A page's unpacked data, and the blocks of it that can be unpacked alone."""

    start: int  # in the file
    codec: int
    stored_starts: list[int]
    unpacked_starts: list[int]
    data: io.BytesIO

    @staticmethod
    def read(file: BinaryIO, stored_size: int, codec: int, size: int) -> _Page:
        if CODECS[codec] == "snappy":
            header_start = file.tell()
            _read_varint(file)
            stored_size -= file.tell() - header_start
        start = file.tell()
        stored = file.read(max(0, stored_size))
        if CODECS[codec] == "snappy":
            stored_starts, unpacked_starts = _snappy_blocks(stored)
            if unpacked_starts[-1] != size:
                raise ValueError("a page does not unpack to its stated size")
            data = io.BytesIO()
            try:
                for block in range(len(stored_starts) - 1):
                    part = stored[stored_starts[block] : stored_starts[block + 1]]
                    data.write(unpack(part, codec, unpacked_starts[block + 1] - unpacked_starts[block]))
                data.seek(0)
                return _Page(start, codec, stored_starts, unpacked_starts, data)
            except OSError:  # the format lets a writer copy from an earlier block, so take the page as one
                pass
        return _Page(start, codec, [0, len(stored)], [0, size], io.BytesIO(unpack(stored, codec, size)))

    def next_value(self) -> Place:
        """Steps over a plain value: four bytes of length, and then its bytes."""
        offset = self.data.tell() + 4
        size = int.from_bytes(self.data.read(4), "little")
        if self.data.seek(offset + size) > self.unpacked_starts[-1]:
            raise ValueError("a value reaches past its page")
        if CODECS[self.codec] == "none":
            return Place.plain(self.start + offset, size)
        first = bisect.bisect_right(self.unpacked_starts, offset) - 1
        end = bisect.bisect_left(self.unpacked_starts, offset + size)
        return Place(
            start=self.start + self.stored_starts[first],
            stored=self.stored_starts[end] - self.stored_starts[first],
            codec=self.codec,
            unpacked=self.unpacked_starts[end] - self.unpacked_starts[first],
            offset=offset - self.unpacked_starts[first],
            size=size,
        )


def _values(page: _Page, encoding: int, count: int, dictionary: list[Place]) -> list[Place]:
    if not count:
        return []
    if encoding == PLAIN:
        return [page.next_value() for _ in range(count)]
    if encoding in BY_DICTIONARY:
        bits = page.data.read(1)[0]
        return [dictionary[number] for number in _read_runs(page.data, bits, count)]
    raise ValueError(f"its images have the encoding {encoding}, and only plain and dictionary pages are read")


def value_places(file: BinaryIO, chunk: Chunk, max_level: int) -> Iterator[Place]:
    """The place of each row's value in a column chunk. A null is `NOWHERE`.

    `max_level` is the definition level of a value that is not null.
    """
    if chunk.codec not in CODEC_NAMES:
        raise ValueError(f"its compression, number {chunk.codec}, is not one of {', '.join(CODECS)}")
    codec = CODECS.index(CODEC_NAMES[chunk.codec])
    file.seek(chunk.start)
    dictionary: list[Place] = []
    rows_left = chunk.rows
    while rows_left > 0:
        header = _read_struct(file)
        kind = header[1]
        size = header[2]
        stored_size = header[3]
        details = header[DETAILS[kind]]
        count = details[1]
        too_many_rows = count > rows_left and kind != DICTIONARY
        if too_many_rows or stored_size > chunk.stored_size or size > chunk.unpacked_size:
            raise ValueError("a page is larger than its row group")
        if max(size, stored_size) > min(MAX_PAGE_BYTES, max(LARGE_PAGE_BYTES, MAX_EXPANSION * stored_size)):
            raise OverLimit(
                f"a page of {stored_size:,} bytes unpacks to {size:,}, over the limit of {MAX_PAGE_BYTES:,}, or of "
                f"{LARGE_PAGE_BYTES:,} at over {MAX_EXPANSION} times its size. Write it in smaller row groups"
            )

        # The definition levels come first: inside the compressed data, or in version 2 before it.
        levels = b""
        if kind == DATA_V2:
            encoding = details[4]
            levels = file.read(min(details[5], stored_size))
            page_codec = codec if details.get(7, True) and stored_size > len(levels) else 0
            page = _Page.read(file, stored_size - len(levels), page_codec, size - len(levels))
        else:
            encoding = details[2]
            page = _Page.read(file, stored_size, codec, size)
            if kind == DATA and max_level:
                levels = page.data.read(int.from_bytes(page.data.read(4), "little"))

        if kind == DICTIONARY:
            dictionary = _values(page, PLAIN, count, [])
        else:
            row_levels = _read_runs(io.BytesIO(levels), max_level.bit_length(), count) if max_level else [0] * count
            values = iter(_values(page, encoding, row_levels.count(max_level), dictionary))
            for level in row_levels:
                yield next(values) if level == max_level else NOWHERE
            rows_left -= count
        del page  # before the next is read


def _leaves(parquet: Any) -> dict[str, int]:
    """The number of each stored column by its path, such as `image.bytes`."""
    return {parquet.schema.column(number).path: number for number in range(len(parquet.schema))}


def _image_column(path: Path, parquet: Any, chosen: str | None) -> tuple[str, int]:
    """The column's name, and the number of the stored column that has its bytes."""
    candidates = {}
    for leaf, number in _leaves(parquet).items():
        column = parquet.schema.column(number)
        is_binary = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
        if is_binary and not column.max_repetition_level:  # a list would hold several images a row
            candidates[leaf.removesuffix(".bytes")] = number
    if not candidates:
        raise UserError(f"{path} has no column of image files among {', '.join(parquet.schema_arrow.names)}.")
    if chosen is None and len(candidates) > 1:
        raise UserError(
            f"{path} has the columns {' and '.join(candidates)}. Set task.image_column or --image_column to one."
        )
    name = chosen or next(iter(candidates))
    if name not in candidates:
        raise UserError(f"{path} has no column of image files named {name}.{nearest(name, candidates)}")
    return name, candidates[name]


def _class_names(parquet: Any) -> dict[str, list[str]]:
    """The names of the classes of each ClassLabel column."""
    metadata = parquet.schema_arrow.metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        column: [str(name) for name in feature["names"]]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _label_column(path: Path, parquet: Any, chosen: str | None) -> str | None:
    """The chosen column; else the one with a usual name; else the only ClassLabel."""
    import pyarrow as pa

    def holds_labels(kind: Any) -> bool:
        if pa.types.is_dictionary(kind):
            kind = kind.value_type
        return pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string(), pa.bool_())

    candidates = [field.name for field in parquet.schema_arrow if holds_labels(field.type)]
    if chosen:
        if chosen not in candidates:
            raise UserError(
                f"{path} has no column of whole numbers or text named {chosen}.{nearest(chosen, candidates)}"
            )
        return chosen
    for name in LABEL_COLUMNS:
        if name in candidates:
            return name
    named = [name for name in _class_names(parquet) if name in candidates]
    return named[0] if len(named) == 1 else None


def _small_values(parquet: Any, groups: list[list[Chunk]], leaf: str) -> list[Any]:
    """The values of a column of names or labels. A dictionary may repeat a huge cell, so batches count bytes."""
    number = _leaves(parquet)[leaf]
    values = []
    for group, chunks in enumerate(groups):
        chunk_bytes = chunks[number].unpacked_size
        if chunk_bytes > LARGE_PAGE_BYTES:
            raise OverLimit(f"a row group of the column {leaf} is over the limit of {LARGE_PAGE_BYTES:,} bytes")
        batch_size = min(2**16, max(1, LARGE_PAGE_BYTES // 4 // max(1, chunk_bytes)))  # no cell exceeds its chunk
        for batch in parquet.iter_batches(batch_size, [group], [leaf], use_threads=False):
            for value in batch.column(0).to_pylist():
                value = value["path"] if isinstance(value, dict) else value
                if len(str(value)) > MAX_TEXT:
                    raise OverLimit(f"a cell of the column {leaf} is over the limit of {MAX_TEXT:,} characters")
                values.append(value)
    return values


def _index(path: Path, file: BinaryIO, parquet: Any, columns: Columns) -> ShardIndex:
    rows = parquet.metadata.num_rows
    if rows > min(MAX_ROWS, max(2**16, path.stat().st_size)):
        raise OverLimit(f"its {rows:,} rows are over the limit of {MAX_ROWS:,}, or are more than its bytes")
    groups = _read_chunks(file)
    image, stored_column = _image_column(path, parquet, columns.image)
    label = _label_column(path, parquet, columns.label)

    if sum(chunks[stored_column].rows for chunks in groups) != rows:
        raise ValueError("its row groups do not add up to its rows")

    names = [""] * rows
    if f"{image}.path" in _leaves(parquet):
        names = [str(name or "") for name in _small_values(parquet, groups, f"{image}.path")]
    labels = _small_values(parquet, groups, label) if label else [None] * rows

    places: list[Place] = []
    max_level = parquet.schema.column(stored_column).max_definition_level
    for chunks in groups:
        places += value_places(file, chunks[stored_column], max_level)
    if not len(names) == len(labels) == len(places) == rows:
        raise ValueError("its columns differ in length")
    return ShardIndex(
        names=names,
        labels=labels,
        places=np.array(places, np.int64).reshape(rows, len(Place._fields)),
        class_names=_class_names(parquet).get(label or "", []),
    )


def index_parquet(path: Path, columns: Columns) -> ShardIndex:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path}: reading Parquet needs pyarrow. Run `pip install pyarrow`.") from None
    try:
        with open(path, "rb") as file:
            return _index(path, file, pyarrow.parquet.ParquetFile(file), columns)
    except OverLimit as error:
        raise UserError(f"{path}: {error}.") from None
    except (*DAMAGE, pyarrow.ArrowException) as error:
        raise UserError(f"{path} is damaged, or cannot be read as Parquet: {str(error).rstrip('.')}.") from None
