"""Files that hold many transcripts by utterance id: a metadata.csv, or LibriTTS's, LibriSpeech's and Kaldi's."""

from __future__ import annotations

import csv
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from common.cli.errors import UserError
from common.data.records import BadRecord, plain_name, read_records
from common.io.text import read_lines
from common.models.codec import AUDIO_SUFFIXES

MAX_LINE = 100_000
SAMPLED_ROWS = 200  # tell what the columns of a table without a header hold
# A header's names for the recording and for its text. Of each, the first that the table has counts.
ID_COLUMNS = (
    *("file_name", "filename", "wav_filename", "audio_filepath", "audio_file", "audio_path", "path", "file"),
    *("wav", "audio", "id", "utt", "name"),
)
TEXT_COLUMNS = ("normalized_text", "normalized_transcription", "text", "transcription", "transcript", "sentence")
NAME_THE_COLUMNS = "Add a first line that names the columns, such as `id{0}text{0}speaker`."
Row = tuple[int, str, str]  # the line's number, an utterance's id, and its value


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """The numbered lines that are neither blank nor comments."""
    for number, line in read_lines(path, MAX_LINE, encoding):
        if line.strip() and not line.startswith("#"):
            yield number, line.strip(" \n")


def first_line(path: Path, encoding: str | None = None) -> str:
    return next((line.strip() for _, line in _lines(path, encoding)), "")


def audio_named(utt: str, folder: Path) -> str:
    """The recording of a table's id: beside the table, or in wavs/ or clips/. If there is none, indexing says so."""
    stems = [os.path.join(folder, subfolder, utt) for subfolder in ("wavs", "", "clips")]
    suffixes = ("",) if utt.lower().endswith(AUDIO_SUFFIXES) else AUDIO_SUFFIXES
    candidates = [stem + suffix for suffix in suffixes for stem in stems]
    return next(filter(os.path.exists, candidates), candidates[0])


def _is_kaldi_style(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(".trans.txt") or (name == "text" and path.with_name("wav.scp").exists())


def _separator(path: Path, encoding: str | None) -> str:
    """The separator of a table's cells, or "" if the file is no such table. A .txt is one only if it has bars."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".txt") or _is_kaldi_style(path) or not path.is_file():
        return ""
    line = first_line(path, encoding)
    if os.path.exists(line.strip('"')):  # a list of paths
        return ""
    if "|" in line and suffix != ".tsv":
        return "|"
    found = re.search("\t", line) or re.search("[;,]", re.sub('"[^"]*"', "", line))
    return found[0] if found and suffix != ".txt" else ""


def is_table(path: Path, encoding: str | None = None) -> bool:
    return _is_kaldi_style(path) or bool(_separator(path, encoding))


def _cells(line: str, separator: str) -> list[str]:
    """In LJSpeech and LibriTTS, quotes are part of the text. They are CSV's only where nothing else would put them."""
    cells = line.split(separator)
    if separator in ",;" or line.startswith('"') or '""' in line:
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, strict=True))
    return [cell.strip() for cell in cells]


def _named_row(values: Mapping[str, object], where: str) -> tuple[str, str]:
    """The id and the text of a row under a header."""
    by_name = {plain_name(name): str(value).strip() for name, value in values.items() if value}
    utt = next((by_name[name] for name in ID_COLUMNS if name in by_name), "")
    if not utt:
        raise UserError(f"{where}: this row names no recording.")
    return utt, next((by_name[name] for name in TEXT_COLUMNS if name in by_name), "")


def _rows_under_header(path: Path, encoding: str | None, separator: str) -> Iterator[Row]:
    if separator == "|" or path.suffix.lower() == ".tsv":  # whose quotes need not be CSV's
        lines = ((number, _cells(line, separator)) for number, line in _lines(path, encoding))
        _, header = next(lines)
        for number, cells in lines:
            if any(cells[len(header) :]):
                raise UserError(f"{path}:{number}: this row has more cells than the header.")
            yield number, *_named_row(dict(zip(header, cells)), f"{path}:{number}")
        return
    for record in read_records(path, encoding=encoding, known_columns=ID_COLUMNS + TEXT_COLUMNS):
        try:
            yield record.line, *_named_row(record.columns(), f"{path}:{record.line}")
        except BadRecord as bad:
            raise UserError(
                f"{path}:{record.line}: {bad}. Put quotes around a text that holds {separator!r}."
            ) from None


def _letter_pairs(text: str) -> set[str]:
    letters = "".join(filter(str.isalpha, unicodedata.normalize("NFKC", text).casefold()))
    return {letters[start : start + 2] for start in range(len(letters) - 1)}


def _is_normal_form(text: str, normalised: str) -> bool:
    """A normalised text spells out numbers and abbreviations, and so keeps most of the letters."""
    pairs = _letter_pairs(text)
    return any(map(str.isalpha, normalised)) and len(pairs & _letter_pairs(normalised)) >= len(pairs) / 2


def _id_column(path: Path, top: Sequence[list[str]]) -> int:
    """The first column that names a recording which exists."""
    for cells in top[:5]:
        for column, cell in enumerate(cells):
            if cell and os.path.isfile(audio_named(cell, path.parent)):
                return column
    return 0


def _rows_by_position(path: Path, encoding: str | None, separator: str, top: Sequence[list[str]]) -> Iterator[Row]:
    """An id, a text, and perhaps its normalised form, which then counts. Further columns are not read."""
    id_column = _id_column(path, top)
    advice = NAME_THE_COLUMNS.format(separator)
    top_texts = [cells[:id_column] + cells[id_column + 1 :] for cells in top]
    alike = [_is_normal_form(*texts[:2]) for texts in top_texts if len(texts) > 1 and texts[1]]
    if sum(alike) < len(alike) / 2 and not path.name.lower().endswith(".trans.tsv"):
        raise UserError(
            f"{path}: its third column is no normalised form of the second, and may be a speaker or a text. {advice}"
        )
    for number, line in _lines(path, encoding):
        texts = _cells(line, separator)
        # Unless the top rows show what a further cell is, it may be the rest of a text that holds the separator.
        is_ragged = len(texts) != len(top[0]) if separator in ",;" else any(texts[2:]) and not alike
        if len(texts) < max(2, id_column + 1) or is_ragged:
            raise UserError(
                f"{path}:{number}: expected an id, a text and perhaps its normalised form, parted by {separator!r}."
            )
        utt = texts.pop(id_column)
        yield number, utt, "".join(texts[1:2]) or texts[0]


def _rows(path: Path, encoding: str | None) -> Iterator[Row]:
    separator = _separator(path, encoding)
    if not separator:  # Kaldi's form: an id, a space, the rest
        for number, line in _lines(path, encoding):
            utt, *rest = line.split(maxsplit=1)
            yield number, utt, "".join(rest).strip()
        return
    top = [_cells(line, separator) for _, line in itertools.islice(_lines(path, encoding), SAMPLED_ROWS)]
    names = set(map(plain_name, top[0]))
    if names.isdisjoint(ID_COLUMNS) or names.isdisjoint(TEXT_COLUMNS):
        yield from _rows_by_position(path, encoding, separator, top)
    else:
        yield from _rows_under_header(path, encoding, separator)


def rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    """Each row of a table. A file of no known kind is read as Kaldi's are."""
    seen: dict[str, str] = {}
    for number, utt, value in _rows(path, encoding):
        if seen.setdefault(utt, value) != value:
            raise UserError(f"{path}:{number}: the id {utt} appears twice, with different values.")
        yield number, utt, value


def read_table(path: Path, encoding: str | None = None) -> dict[str, str]:
    return {utt: value for _, utt, value in rows(path, encoding)}


@functools.lru_cache(4)
def _cached_table(path: Path, encoding: str | None, size: int, modified: int) -> dict[str, str]:
    return read_table(path, encoding)


def transcript_in(path: Path, utt: str, encoding: str | None) -> str:
    """An utterance's text, or nothing if the table lacks it. The file is read once, unless it changes."""
    status = os.stat(path)
    return _cached_table(path, encoding, status.st_size, status.st_mtime_ns).get(utt, "")
