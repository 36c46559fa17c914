"""Reading users' text files: UTF-8 unless told otherwise, any line ending, plain or compressed, within limits."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from common.cli.errors import UserError

MAX_LINE = 64 * 2**20  # characters
MAX_FILE = 2**30  # characters of a file that is read whole
UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that does not decode
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def _open_zstd(path: Path, mode: str, **text_options: Any) -> Any:
    """Like `gzip.open`, for reading."""
    import pyarrow

    stream = io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))
    return stream if "b" in mode else io.TextIOWrapper(stream, **text_options)


OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open, ".zst": _open_zstd}


def suffix(path: Path) -> str:
    """The lower-case extension under any compression: `.jsonl` for `a.JSONL.xz`."""
    if path.suffix.lower() in OPENERS:
        path = Path(path.stem)
    return path.suffix.lower()


def _encoding_advice(encoding: str | None) -> str:
    if encoding is None:
        return "Save the file as UTF-8."
    return "Name the file's encoding with --text_encoding: cp949 for Korean Excel's, utf-16 for Excel's Unicode text."


def _line_fault(line: str, limit: int, encoding: str | None) -> str:
    if len(line) > limit:
        return f"this line is over the limit of {limit:,} characters."
    return f"this line holds a NUL, as UTF-16 does. {_encoding_advice(encoding)}" if "\0" in line else ""


def lines_with_faults(path: Path, limit: int = MAX_LINE, encoding: str | None = None) -> Iterator[tuple[int, str, str]]:
    """As `read_lines`, for a reader that goes on past a bad line: each comes with what is wrong with it, or "".

    Text that does not decode is an error here too, because the rest of such a file would be misread.
    """
    number = 0
    not_text = f"this is not {(encoding or 'utf-8').upper()} text"
    try:
        opener = OPENERS.get(path.suffix.lower(), open)
        with opener(path, "rt", encoding=encoding or "utf-8", errors="surrogateescape") as file:
            while line := file.readline(limit + 1):
                number += 1
                found = UNDECODED.search(line)
                if found:
                    byte = f"byte {ord(found[0]) & 0xFF:#04x} in column {found.start() + 1}"
                    raise UserError(f"{path}:{number}: {not_text} ({byte}). {_encoding_advice(encoding)}")
                yield number, line.lstrip("\ufeff"), _line_fault(line, limit, encoding)
                while len(line) > limit and not line.endswith("\n"):  # the rest of a line that is too long
                    line = file.readline(limit + 1)
    except UnicodeError as error:  # UTF-16 cannot escape what it does not decode
        raise UserError(f"{path}: {not_text} ({error}). {_encoding_advice(encoding)}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        if "too much memory for decoding" in str(error):  # pyarrow cannot raise zstd's limit on the window
            raise UserError(
                f"{path} was compressed with a window of over 128 MiB, which is not read. "
                "Compress it again: `zstd -dc --long=31 FILE | zstd -o NEW_FILE`."
            ) from None
        cause = getattr(error, "strerror", None) or f"damaged or cut short after line {number} ({error})"
        raise UserError(f"{path}: {cause}.") from None


def read_lines(path: Path, limit: int = MAX_LINE, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1. Whatever its ending was, it is now a newline; the last may have none.

    A BOM is dropped from the start of any line, because files that are joined with `cat` each bring their own.
    `encoding` is the value of --text_encoding, for a file that the flag covers.
    """
    for number, line, fault in lines_with_faults(path, limit, encoding):
        if fault:
            raise UserError(f"{path}:{number}: {fault}")
        yield number, line


def read_text(path: Path, limit: int = MAX_FILE, encoding: str | None = None) -> str:
    lines = []
    size = 0
    for _, line in read_lines(path, limit, encoding):
        lines.append(line)
        size += len(line)
        if size > limit:
            raise UserError(f"{path}: this file is over the limit of {limit:,} characters.")
    return "".join(lines)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object's pairs as a dict. A key may be repeated only with the same value."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        first = found.setdefault(key, value)
        if first is not value and first != value:  # NaN is not equal to itself
            raise ValueError(f"the key {key!r} appears twice, with different values")
    return found


def parse_json(text: str, path: Path, line: int = 1) -> Any:
    """The JSON value of `text`, which starts at `line` of `path`."""
    try:
        value = json.loads(text.rstrip(), object_pairs_hook=_without_conflicts)
        if SURROGATE_ESCAPE.search(text) and LONE_SURROGATE.search(json.dumps(value, ensure_ascii=False)):
            raise ValueError("a \\u escape is half of a character")
        return value
    except json.JSONDecodeError as error:
        where = f"{path}:{line + error.lineno - 1}"
        raise UserError(f"{where}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except RecursionError:
        raise UserError(f"{path}:{line}: this JSON is nested too deeply (the limit is about 1,000 levels).") from None
    except ValueError as error:
        raise UserError(f"{path}:{line}: not valid JSON: {error}.") from None


def read_json(path: Path, limit: int = MAX_FILE) -> Any:
    return parse_json(read_text(path, limit), path)


def read_json_object(path: Path, limit: int = MAX_FILE) -> dict[str, Any]:
    value = read_json(path, limit)
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object, found {type(value).__name__}.")
    return value


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value of a JSONL file with its line number. Blank lines are skipped."""
    for number, line in read_lines(path):
        if line.strip():
            yield number, parse_json(line, path, number)


def text_pieces(decode: Callable[[list[int]], str], before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    """The text of `before` and then `ids`, for streaming: in pieces, each as soon as its characters are whole."""
    so_far = list(before)
    shown = 0
    text = decode(so_far)
    for token in ids:
        so_far.append(token)
        text = decode(so_far)
        whole = text.rstrip("\ufffd")  # what a tokenizer decodes half of a character to
        if len(whole) > shown:
            yield whole[shown:]
            shown = len(whole)
    yield text[shown:]
