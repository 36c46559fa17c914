"""Reads each utterance once, into Arrow files that later runs map. A file's name hashes all that it was made from."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from tokenizers import Tokenizer

from common.cli import log
from common.cli.errors import UserError
from common.data import audio, tables
from common.data.cache import DiskCache
from common.data.token_files import origin_of, recording_checksum, token_list
from common.io.process_map import ordered_map
from common.io.tensors import load_pt
from common.io.text import read_text
from speech_llm.compat.config import CodecChoice
from speech_llm.data import transcripts
from speech_llm.data.sources import Recording, located, with_tokens_of
from speech_llm.data.tokenizer import encode, one_line

FORMAT = 3
CHUNK = 1000  # recordings in one index file
SHARD_COLUMNS = ("utt", "spk", "audio_data", "text", "speech_token")
BUFFER_BYTES = 2**22  # of audio that waits to be written
MAX_TRANSCRIPT = 100_000
NO_TOKENS = "no speech tokens"
OTHER_CODEC = "tokens of another codec"
OTHER_RECORDING = "tokens of another recording"
UNDECODABLE = "a transcript in another encoding"
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("wav", "utt", "spk", "problem", "detail"), pa.string()),
        **dict.fromkeys(("samples", "rate", "top_text", "top_speech", "checksum"), pa.int64()),
        **dict.fromkeys(("text", "speech"), pa.large_list(pa.int32())),
        "digest": pa.uint64(),  # of the sound, by which training and validation sets are compared
        "codec": pa.string(),  # the checksum that the token file records, if it does
        "corrected": pa.bool_(),  # an earlier release may have read this utterance in another way
        "audio": pa.large_binary(),  # a shard's own: Parquet cannot give one row without decoding its neighbours
    }
)
BLANK = {
    **dict.fromkeys(("utt", "spk", "problem", "detail", "codec"), ""),
    **dict.fromkeys(("samples", "top_text", "top_speech", "checksum", "digest"), 0),
    **{"rate": 1, "text": [], "speech": [], "corrected": False},
}
Chunk = list[Recording] | Path


class _Problem(Exception):
    """An utterance cannot be used. The arguments are the reason that it is counted under, and the details."""


@contextmanager
def _problem(reason: str) -> Iterator[None]:
    """Makes an error inside a problem of this one utterance."""
    try:
        yield
    except UserError as error:
        raise _Problem(UNDECODABLE if "--text_encoding" in str(error) else reason, str(error)) from None


def _transcript(path: Path, wav: str, utt: str, encoding: str) -> str:
    is_own = str(path).startswith(f"{os.path.splitext(wav)[0]}.")  # and so no table, whatever it holds
    if not is_own and path.exists() and transcripts.is_table(path, encoding):
        return transcripts.transcript_in(path, utt, encoding)
    return read_text(path, MAX_TRANSCRIPT, encoding)


def _spoken_text(text: str, samples: int) -> str:
    """A transcript as one line, without a joined file's BOM, and without TIMIT's first and last sample."""
    text = one_line(text.replace("\ufeff", ""))
    span = re.match(r"0 ([0-9]{4,9}) ", text)
    return text[span.end() :] if span and abs(int(span[1]) - samples) < samples / 10 else text


def _stamp(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _is_whole(path: Path) -> bool:
    """An Arrow file ends with its table of contents, so one that was cut short does not open."""
    try:
        with pa.memory_map(str(path)) as file:
            pa.ipc.open_file(file)
    except (pa.ArrowInvalid, OSError):
        return False
    return True


def _chunks(items: Iterable[Recording | Path]) -> Iterator[Chunk]:
    """The content of each index file: one shard, or up to CHUNK recordings that follow each other."""
    recordings: list[Recording] = []
    for item in items:
        if isinstance(item, Path):
            if recordings:
                yield recordings
                recordings = []
            yield item
        else:
            recordings.append(item)
            if len(recordings) == CHUNK:
                yield recordings
                recordings = []
    if recordings:
        yield recordings


def _record_batches(rows: Iterable[dict[str, Any]]) -> Iterator[pa.RecordBatch]:
    """Up to CHUNK rows at a time, and fewer if they hold audio."""
    waiting = []
    audio_bytes = 0
    for row in rows:
        waiting.append(row)
        audio_bytes += len(row.get("audio") or b"")
        if len(waiting) == CHUNK or audio_bytes >= BUFFER_BYTES:
            yield pa.RecordBatch.from_pylist(waiting, SCHEMA)
            waiting = []
            audio_bytes = 0
    if waiting:
        yield pa.RecordBatch.from_pylist(waiting, SCHEMA)


def _noting_unused_columns(items: Iterable[Recording | Path]) -> Iterator[Recording | Path]:
    """Passes the items on, and then names the shards' columns that are not read."""
    unused: Counter[str] = Counter()
    for item in items:
        if isinstance(item, Path):
            with suppress(UserError, OSError):  # indexing names a damaged shard
                unused.update(name for name in tables.column_names(item) if name not in SHARD_COLUMNS)
        yield item
    if unused:
        counts = ", ".join(f"{name} ({count:,})" for name, count in unused.items())
        log.note(f"Columns that are not used, each with its number of shards: {counts}.")


@dataclass(frozen=True)
class Indexer:
    """Builds the index files."""

    tokenizer: Tokenizer | None  # without one, transcripts are checked but not tokenised
    keep_audio: bool  # of shards; only the speaker encoder listens to it
    cache: Path
    scratch: Path | None = None  # where new files go if `cache` must not be written
    workers: int = 1
    codec: CodecChoice = CodecChoice()
    text_encoding: str = "utf-8"  # of transcripts

    @property
    def _disk_cache(self) -> DiskCache:
        return DiskCache(self.cache, _is_whole, self.scratch)

    def _speech(self, path: Path, wav: str, seconds: float) -> tuple[list[int], str]:
        """A token file's tokens, and its codec's checksum if it records one."""
        with _problem("unreadable speech tokens" if path.exists() else NO_TOKENS):
            tokens = token_list(load_pt(path), path)
        with _problem(OTHER_CODEC):
            self.codec.spec.check(tokens, path)
        origin = origin_of(path)
        if origin and not origin.is_of(self.codec.spec):
            raise _Problem(OTHER_CODEC, f"{path} holds the tokens of {origin.codec_name}, not {self.codec.spec.label}.")
        if origin and origin.recording:
            is_outdated = origin.recording != recording_checksum(wav)
        else:
            is_outdated = self.codec.is_mimi and self.codec.spec.has_other_length(len(tokens), seconds)
        if is_outdated:
            raise _Problem(OTHER_RECORDING, f"{path} was not made from {wav} as it is now. `prepare` makes it again.")
        return tokens, origin.codec if origin else ""

    def _read(self, row: dict[str, Any], data: bytes | None, text: Any, speech: Any) -> None:
        """Fills a row as far as it can. `text` and `speech` are values, or the paths of the files that hold them."""
        wav = row["wav"]
        with _problem("unreadable audio"), audio.opened(wav, data) as sound:
            scan = audio.scan(sound)
            if not scan.is_whole:
                raise UserError(f"{wav} is empty, cut short or not finite.")
            row |= {"samples": sound.frames, "rate": sound.samplerate, "digest": scan.digest}
            is_mp3 = sound.format == "MP3"

        has_other_name = isinstance(text, Path) and str(text) != f"{os.path.splitext(wav)[0]}.txt"
        if isinstance(text, Path):
            with _problem("unreadable transcript" if text.exists() else "no transcript"):
                text = _transcript(text, wav, row["utt"], self.text_encoding)
        spoken = _spoken_text(text, row["samples"]) if isinstance(text, str) else ""
        if not spoken:
            raise _Problem("no transcript", f"{wav} has an empty transcript.")

        if isinstance(speech, Path):
            speech, row["codec"] = self._speech(speech, wav, row["samples"] / row["rate"])
        else:
            with _problem("unreadable speech tokens"):
                speech = token_list(speech, wav)
            with _problem(OTHER_CODEC):
                self.codec.spec.check(speech, wav)
        if not speech:
            raise _Problem(NO_TOKENS, f"{wav} has an empty list of tokens.")

        ids = encode(self.tokenizer, spoken) if self.tokenizer else []
        row |= {"text": ids, "speech": speech, "top_text": max(ids, default=0), "top_speech": max(speech)}
        row["checksum"] = zlib.crc32(repr((ids, speech, row["samples"])).encode())
        row["audio"] = data if self.keep_audio else None
        row["corrected"] = is_mp3 or has_other_name or spoken != one_line(text)

    def _row(self, names: dict[str, Any], data: bytes | None, text: Any, speech: Any) -> dict[str, Any]:
        """One utterance's row, which names its problem if it has one."""
        row = {**BLANK, **names}
        try:
            self._read(row, data, text, speech)
        except _Problem as problem:
            reason, detail = problem.args
            row |= {"problem": reason, "detail": detail, "corrected": reason in ("unreadable audio", OTHER_RECORDING)}
        return row

    def _shard_rows(self, path: Path) -> Iterator[dict[str, Any]]:
        names = tables.column_names(path)
        for name in ("audio_data", "text"):
            if name not in names:
                raise UserError(f"{path} has no column {name}, so it is not a CosyVoice shard.")
        for number, row in enumerate(tables.read_table(path, [name for name in SHARD_COLUMNS if name in names]), 1):
            wav = f"{path} row {number}"
            if isinstance(row, str):
                yield {**BLANK, "wav": wav, "problem": "an unreadable row", "detail": f"{wav}: {row}."}
                continue
            given = {"wav": wav, "utt": str(row.get("utt", "")), "spk": str(row.get("spk", ""))}
            data = row["audio_data"] if isinstance(row["audio_data"], bytes) else b""
            yield self._row(given, data, text=row["text"], speech=row.get("speech_token") or [])

    def _rows(self, chunk: Chunk) -> Iterator[dict[str, Any]]:
        if isinstance(chunk, Path):
            yield from self._shard_rows(chunk)
            return
        for recording in chunk:
            if any("\udc80" <= letter <= "\udcff" for letter in recording.wav):  # Python's escapes of invalid bytes
                raise UserError(f"{recording.wav!r}: this name is not UTF-8. Rename the file.")
            names = {"wav": recording.wav, "utt": recording.utt, "spk": recording.spk}
            yield self._row(names, data=None, text=Path(recording.text_path), speech=Path(recording.token_path))

    def _file(self, chunk: Chunk, salt: str) -> Path:
        """The chunk's index file, written if it is missing. Its name hashes the sources' paths, sizes and times."""
        if isinstance(chunk, Path):
            stamps: Any = (str(chunk), _stamp(chunk), self.keep_audio)
        else:
            chunk = [with_tokens_of(located(recording), self.codec) for recording in chunk]
            stamps = []
            for recording in chunk:
                paths = (recording.wav, recording.text_path, recording.token_path)
                stamps.append((recording, [_stamp(path) for path in paths]))
        digest = hashlib.sha256(ascii((salt, self.text_encoding, stamps)).encode()).hexdigest()
        name = f"index-{FORMAT}-{digest[:32]}.arrow"
        return self._disk_cache.fill(name, lambda path: self._write(path, chunk), is_folder=False)

    def _write(self, path: Path, chunk: Chunk) -> None:
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, SCHEMA) as writer:
            for batch in _record_batches(self._rows(chunk)):
                writer.write_batch(batch)

    def build(self, items: Iterable[Recording | Path]) -> list[Path]:
        """The index files of these recordings and shards. An unchanged file is looked up, but not opened."""
        salt = hashlib.sha256(self.tokenizer.to_str().encode()).hexdigest() if self.tokenizer else ""
        if self.codec.is_mimi:
            salt += self.codec.suffix
        chunks = _chunks(_noting_unused_columns(items))
        first = list(itertools.islice(chunks, 2))  # a single chunk is not worth starting processes
        workers = self.workers if len(first) > 1 else 1
        with self._disk_cache.locked():  # once for all the workers, which write side by side
            made = ordered_map(lambda chunk: self._file(chunk, salt), itertools.chain(first, chunks), workers)
            return list(log.progress(made, f"Indexing, in parts of about {CHUNK:,} utterances"))


def open_index(paths: Iterable[Path]) -> pa.Table:
    """The index files as one memory-mapped table."""
    tables = [SCHEMA.empty_table()]
    for path in paths:
        try:
            with pa.memory_map(str(path)) as file:
                tables.append(pa.ipc.open_file(file).read_all())
        except pa.ArrowInvalid:
            raise UserError(f"{path} is damaged. Delete it, and it is made again.") from None
    return pa.concat_tables(tables)
