"""Files that hold many transcripts by utterance id: LJSpeech's, LibriTTS's, LibriSpeech's and Kaldi's."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from common.cli.errors import UserError
from common.io.text import read_lines

MAX_LINE = 100_000
Row = tuple[str, str]  # an utterance's id and its value


def first_line(path: Path) -> str:
    """The first that is neither blank nor a comment."""
    lines = (line.strip() for _, line in read_lines(path, MAX_LINE))
    return next((line for line in lines if line and not line.startswith("#")), "")


def _id_and_rest(line: str) -> Row:
    utt, *rest = line.split(maxsplit=1)
    return utt, "".join(rest)


def _id_and_normalized(line: str, separator: str) -> Row:
    """From `id, text` or `id, text, normalised text`. Quotes are part of the text, so this is not CSV."""
    utt, *texts = (field.strip() for field in line.split(separator))
    if len(texts) not in (1, 2):
        raise ValueError(f"expected an id, a text and perhaps its normalised form, parted by {separator!r}")
    if len(texts) == 2 and utt.lower().endswith(".wav"):
        raise ValueError("after a file's name, a third column may be a speaker or a text. Keep only name and text")
    return utt, texts[-1] or texts[0]


def _row_reader(path: Path) -> Callable[[str], Row] | None:
    name = path.name.lower()
    if name.endswith(".trans.tsv"):
        return functools.partial(_id_and_normalized, separator="\t")
    if name.endswith(".trans.txt") or (name == "text" and path.with_name("wav.scp").exists()):
        return _id_and_rest
    if name.endswith(".csv") and path.exists() and "|" in first_line(path):
        return functools.partial(_id_and_normalized, separator="|")
    return None


def is_table(path: Path) -> bool:
    return _row_reader(path) is not None


def rows(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each line's number, id and value. A file of no known kind is read as Kaldi's are: an id, a space, the rest."""
    read_row = _row_reader(path) or _id_and_rest
    seen: dict[str, str] = {}
    for number, line in read_lines(path, MAX_LINE):
        if not line.strip() or line.startswith("#"):
            continue
        try:
            utt, value = read_row(line.strip(" \n"))
        except ValueError as error:
            raise UserError(f"{path}:{number}: {error}.") from None
        if seen.setdefault(utt, value) != value:
            raise UserError(f"{path}:{number}: the id {utt} appears twice, with different values.")
        yield number, utt, value.strip()


def read_table(path: Path) -> dict[str, str]:
    return {utt: value for _, utt, value in rows(path)}


@functools.lru_cache(4)
def _cached_table(path: Path, size: int, modified: int) -> dict[str, str]:
    return read_table(path)


def transcript_in(path: Path, utt: str) -> str:
    """An utterance's text, or nothing if the table lacks it. The file is read once, unless it changes."""
    status = os.stat(path)
    return _cached_table(path, status.st_size, status.st_mtime_ns).get(utt, "")
