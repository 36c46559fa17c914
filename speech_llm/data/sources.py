"""What a list file names: recordings with their companions, and Parquet shards."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from common.cli import log
from common.cli.errors import UserError
from common.io import text
from common.io.folder_walk import find_files

AUDIO = (".wav", ".flac", ".ogg", ".opus", ".mp3")
MAX_NESTING, MAX_PATH = 4, 4096


class Recording(NamedTuple):
    """Paths are plain text, as there may be millions."""

    wav: str
    text_path: str
    token_path: str
    utt: str
    spk: str


def recording(path: str) -> Recording:
    stem = os.path.splitext(path := os.path.abspath(path))[0]
    utt = os.path.basename(stem)
    return Recording(path, f"{stem}.txt", f"{stem}_fsq.pt", utt, utt.split("_")[0])


def _folder(root: str) -> Iterator[Recording]:
    for path in find_files(root, lambda name: name.lower().endswith(AUDIO)):
        yield recording(path)


def _index(path: Path) -> Iterator[Recording]:
    if not isinstance(rows := text.read_json_object(path).get("data"), list):
        raise UserError(f'{path}: expected {{"data": [{{"wav": ...}}, ...]}}.')
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or not isinstance(row.get("wav"), str):
            raise UserError(f'{path}: entry {number} of "data" has no "wav" path.')
        given = {key: str(row[key]) for key in Recording._fields if row.get(key) not in (None, "")}
        paths = {key: os.path.abspath(os.path.expanduser(given[key])) for key in Recording._fields[:3] if key in given}
        if "wav" not in paths or any("\0" in value for value in paths.values()):
            raise UserError(f'{path}: entry {number} of "data" has an empty path, or one with a NUL.')
        yield recording(paths["wav"])._replace(**(given | paths))


def _is_parquet(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def expand(source: str, where: str, depth: int = 0) -> Iterator[Recording | Path]:
    """The recordings and shards of a source, in order. Relative paths start at the working directory."""
    empty = True
    for item in _expand(source, where, depth):
        empty = False
        yield item
    if empty:
        log.note(f"{where}: {source} holds no recordings.")


def _expand(source: str, where: str, depth: int) -> Iterator[Recording | Path]:
    source = os.path.expanduser(source)
    if source.lower().endswith(AUDIO) and not os.path.isdir(source):
        yield recording(source)
    elif os.path.isdir(source):
        yield from _folder(source)
    elif not os.path.isfile(source):
        raise UserError(f"{where}: {source} does not exist. Relative paths start at the working directory.")
    elif _is_parquet(path := Path(source)):
        yield path.absolute()
    elif text.suffix(path) == ".json":
        yield from _index(path)
    elif depth >= MAX_NESTING:
        raise UserError(f"{where}: lists name each other in a circle, or over {MAX_NESTING} deep.")
    else:
        for number, line in text.read_lines(path, MAX_PATH):
            if (line := line.strip()) and not line.startswith("#"):
                quoted = len(line) > 2 and line[0] == line[-1] == '"'
                yield from expand(line[1:-1] if quoted else line, f"{path}:{number}", depth + 1)
