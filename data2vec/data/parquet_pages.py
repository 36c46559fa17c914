"""Finds where each value of a binary Parquet column lies, so that one image can be read without its neighbours.

pyarrow reads a row group at a time, which in a shuffled order would unpack a hundred images for each one. So the
pages are walked here, as apache/parquet-format describes them. Damage raises one of `DAMAGE`.
"""

from __future__ import annotations

import bisect
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from data2vec.data.shard_index import CODECS, Place, unpack

DAMAGE = (ValueError, KeyError, IndexError, TypeError, OSError, OverflowError, RecursionError)
NOWHERE = Place.plain(0, 0)
CODEC_NAMES = {"UNCOMPRESSED": "none", "LZ4": "lz4_raw"}  # the others differ only in case
SNAPPY_BLOCK = 2**16
# Kinds of page, and the field of a page's header that describes each.
DATA = 0
DICTIONARY = 2
DATA_V2 = 3
DETAILS = {DATA: 5, DICTIONARY: 7, DATA_V2: 8}
# Encodings of values.
PLAIN = 0
BY_DICTIONARY = (2, 8)


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number has no end")


def _read_struct(file: BinaryIO) -> dict[int, Any]:
    """A struct in Thrift's compact protocol, by the numbers of its fields. Text, as in statistics, is skipped."""
    fields: dict[int, Any] = {}
    number = 0
    while True:
        step, kind = divmod(file.read(1)[0], 16)
        if kind == 0:
            return fields
        number = number + step if step else _read_varint(file) // 2
        if kind in (1, 2):  # true and false
            fields[number] = kind == 1
        elif kind in (4, 5, 6):  # integers, whose lowest bit is the sign; none that is used here is negative
            fields[number] = _read_varint(file) // 2
        elif kind == 8:
            file.seek(_read_varint(file), io.SEEK_CUR)
        elif kind == 12:
            fields[number] = _read_struct(file)
        else:
            raise ValueError(f"a page's header has a field of type {kind}")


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


def value_places(file: BinaryIO, chunk: Any, max_level: int) -> Iterator[Place]:
    """The place of each row's value in a column chunk, which is pyarrow's metadata of it. A null is `NOWHERE`.

    `max_level` is the definition level of a value that is not null.
    """
    codec_name = CODEC_NAMES.get(chunk.compression, chunk.compression.lower())
    if codec_name not in CODECS:
        raise ValueError(f"its compression, {chunk.compression}, is not supported")
    codec = CODECS.index(codec_name)
    file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
    dictionary: list[Place] = []
    rows_left = chunk.num_values
    while rows_left > 0:
        header = _read_struct(file)
        kind = header[1]
        size = header[2]
        stored_size = header[3]
        details = header[DETAILS[kind]]
        count = details[1]
        too_many_rows = count > rows_left and kind != DICTIONARY
        if too_many_rows or stored_size > chunk.total_compressed_size or size > chunk.total_uncompressed_size:
            raise ValueError("a page is larger than its row group")

        # The definition levels come first: inside the compressed data, or in version 2 before it.
        levels = b""
        if kind == DATA_V2:
            encoding = details[4]
            levels = file.read(details[5])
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
