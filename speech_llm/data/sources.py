"""The sources that a list file names: recordings with their companions, and Parquet shards."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.cli import log
from common.cli.errors import UserError
from common.data.records import JSON, BadRecord, json_records
from common.io import text
from common.io.folder_walk import find_files
from common.io.text import MAX_LINE
from common.models.codec import AUDIO_SUFFIXES
from speech_llm.compat.config import COSYVOICE_SUFFIX, CodecChoice
from speech_llm.data import transcripts

TRANSCRIPTS = (".txt", ".TXT", ".Txt", ".normalized.txt", ".original.txt", ".lab")  # the first that exists counts
MAX_NESTING = 4  # of lists that name other lists
MAX_PATH = 4096


class Recording(NamedTuple):
    """An utterance's files, id and speaker. Paths are plain strings, as there may be millions.

    `text_path` is its own transcript, or a table of transcripts that has it under `utt`.
    """

    wav: str
    text_path: str
    token_path: str
    utt: str
    spk: str


def recording(path: str) -> Recording:
    """An audio file with its default companions. The speaker is its name up to the first underscore."""
    path = os.path.abspath(path)
    stem, _ = os.path.splitext(path)
    utt = os.path.basename(stem)
    token_path = stem + COSYVOICE_SUFFIX
    return Recording(wav=path, text_path=f"{stem}.txt", token_path=token_path, utt=utt, spk=utt.split("_")[0])


def with_tokens_of(item: Recording, codec: CodecChoice) -> Recording:
    """The recording with that codec's token file, unless a JSON index has named another."""
    stem, _ = os.path.splitext(item.wav)
    if item.token_path != stem + COSYVOICE_SUFFIX:
        return item
    return item._replace(token_path=stem + codec.suffix)


def located(item: Recording) -> Recording:
    """The recording as it lies on the disk: its path may have Windows' backslashes, and its transcript another name."""
    if item != recording(item.wav):  # a JSON index has named its files
        return item
    with_slashes = item.wav.replace("\\", "/")
    if with_slashes != item.wav and not os.path.exists(item.wav) and os.path.exists(with_slashes):
        item = recording(with_slashes)
    stem, _ = os.path.splitext(item.wav)
    candidates = [*(stem + suffix for suffix in TRANSCRIPTS), f"{item.wav}.txt"]
    return item._replace(text_path=next(filter(os.path.exists, candidates), item.text_path))


def _folder(root: str) -> Iterator[Recording]:
    for name in ("metadata.csv", "wav.scp"):
        if os.path.exists(os.path.join(root, name)):
            log.note(f"{root} is read as a folder of recordings. To use its {name}, name that file in its place.")
    for path in find_files(root, lambda name: name.lower().endswith(AUDIO_SUFFIXES)):
        yield recording(path)


def _index_rows(path: Path) -> list[Any]:
    if path.stat().st_size > MAX_LINE and text.suffix(path) == ".json":  # too large for one record
        whole = text.read_json(path)
        return list(whole.get("data") or [None]) if isinstance(whole, dict) else list(whole)
    rows = []
    for record in json_records(path, known_columns=Recording._fields):
        try:
            rows.append(record.columns())
        except BadRecord as bad:
            raise UserError(f"{path}:{record.line}: {bad}.") from None
    return rows


def _index(path: Path) -> Iterator[Recording]:
    """The recordings of a JSON index. An entry's own values replace the defaults."""
    rows = _index_rows(path)
    unused = Counter(key for row in rows if isinstance(row, dict) for key in row if key not in Recording._fields)
    if unused:
        counts = ", ".join(f"{key} ({count:,} entries)" for key, count in unused.most_common(20))
        log.note(f"{path}: not used: {counts}. An entry's keys are {', '.join(Recording._fields)}.")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or not isinstance(row.get("wav"), str):
            raise UserError(f'{path}: entry {number} has no "wav" path.')
        given = {key: str(row[key]) for key in Recording._fields if row.get(key) not in (None, "")}
        paths = {}
        for key in ("wav", "text_path", "token_path"):
            if key in given:
                paths[key] = os.path.abspath(os.path.expanduser(given[key]))
        if "wav" not in paths or any("\0" in value for value in paths.values()):
            raise UserError(f"{path}: entry {number} has an empty path, or one with a NUL.")
        yield recording(paths["wav"])._replace(**(given | paths))


def _table(path: Path, encoding: str) -> Iterator[Recording]:
    """The recordings of a metadata.csv, which counts as one speaker's, or of a LibriTTS or LibriSpeech chapter."""
    for _, utt, _ in transcripts.rows(path, encoding):
        speaker = re.split("[_-]", utt)[0] if ".trans." in path.name.lower() else path.parent.name
        yield recording(transcripts.audio_named(utt, path.parent))._replace(text_path=str(path), utt=utt, spk=speaker)


def _has_ids(scp: Path, encoding: str) -> bool:
    """Checks that its lines are Kaldi's `ID PATH`, and not paths alone."""
    line = transcripts.first_line(scp, encoding)
    return len(line.split()) > 1 and not os.path.exists(line.strip('"'))


def _kaldi(scp: Path, encoding: str) -> Iterator[Recording]:
    """The recordings of a wav.scp, with the `text` and `utt2spk` beside it."""
    if scp.with_name("segments").exists():
        raise UserError(f"{scp.with_name('segments')} is not implemented. Cut the recordings into a file each.")
    utt2spk = scp.with_name("utt2spk")
    speakers = transcripts.read_table(utt2spk, encoding) if utt2spk.exists() else {}
    table = scp.with_name("text")
    has_table = table.exists() and transcripts.is_table(table)
    for number, utt, path in transcripts.rows(scp, encoding):
        if not path.lower().endswith(AUDIO_SUFFIXES):
            raise UserError(
                f"{scp}:{number}: expected an id and the path of a recording. Commands are not run and archives are "
                "not read: write their sound to files."
            )
        item = located(recording(os.path.expanduser(path)))
        text_path = str(table) if has_table else item.text_path
        yield item._replace(text_path=text_path, utt=utt, spk=speakers.get(utt, item.spk))


def _is_parquet(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def expand(source: str, where: str, encoding: str = "utf-8", depth: int = 0) -> Iterator[Recording | Path]:
    """The recordings and shards of a source, in order. Relative paths start at the working directory.

    `encoding` is that of tables. Lists and JSON indexes, which `prepare` writes, are always UTF-8.
    """
    empty = True
    for item in _expand(source, where, encoding, depth):
        empty = False
        yield item
    if empty:
        log.note(f"{where}: {source} holds no recordings.")


def _list_file(path: Path, encoding: str, depth: int) -> Iterator[Recording | Path]:
    """Expands each line, except blank ones and comments."""
    for number, line in text.read_lines(path, MAX_PATH):
        source = line.strip()
        if not source or source.startswith("#"):
            continue
        if len(source) > 2 and source.startswith('"') and source.endswith('"'):
            source = source[1:-1]
        yield from expand(source, f"{path}:{number}", encoding, depth + 1)


def _expand(source: str, where: str, encoding: str, depth: int) -> Iterator[Recording | Path]:
    source = os.path.expanduser(source)
    if os.path.isdir(source):
        yield from _folder(source)
        return
    if source.lower().endswith(AUDIO_SUFFIXES):
        yield recording(source)
        return
    if not os.path.isfile(source):
        raise UserError(f"{where}: {source} does not exist. Relative paths start at the working directory.")

    path = Path(source)
    if _is_parquet(path):
        yield path.absolute()
    elif text.suffix(path) in JSON:
        yield from _index(path)
    elif path.suffix.lower() == ".scp" and _has_ids(path, encoding):
        yield from _kaldi(path.absolute(), encoding)
    elif path.name == "text" and transcripts.is_table(path):
        yield from _kaldi(path.absolute().with_name("wav.scp"), encoding)
    elif transcripts.is_table(path, encoding):
        yield from _table(path.absolute(), encoding)
    elif depth >= MAX_NESTING:
        raise UserError(f"{where}: lists name each other in a circle, or over {MAX_NESTING} deep.")
    else:
        yield from _list_file(path, encoding, depth)
