"""Reads each utterance once, into Arrow files that later runs map. A file's name hashes all that it was made from."""

from __future__ import annotations

import hashlib
import itertools
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer

from common.cli import log
from common.cli.errors import UserError
from common.data.cache import DiskCache
from common.io.process_map import ordered_map
from common.io.tensors import load_pt
from common.io.text import read_text
from speech_llm.compat.config import CodecChoice
from speech_llm.data import audio, transcripts
from speech_llm.data.sources import Recording, located, with_tokens_of
from speech_llm.data.tokenizer import encode, one_line

FORMAT = (
    2  # 1, of an earlier release, let cut WAVs in, and left out MP3s without a length and transcripts of other names
)
CHUNK = 1000  # recordings in one index file
SHARD_COLUMNS = ("utt", "spk", "audio_data", "text", "speech_token")
ROWS_READ = 8  # from a shard at a time
BUFFER_BYTES = 2**22  # of a shard's file, and of audio that waits to be written
MAX_TRANSCRIPT = 100_000
NO_TOKENS = "no speech tokens"
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("wav", "utt", "spk", "problem", "detail"), pa.string()),
        **dict.fromkeys(("samples", "rate", "top_text", "top_speech", "checksum"), pa.int64()),
        **dict.fromkeys(("text", "speech"), pa.large_list(pa.int32())),
        "audio": pa.large_binary(),  # a shard's own: Parquet cannot give one row without decoding its neighbours
    }
)
BLANK = dict(problem="", detail="", samples=0, rate=1, top_text=0, top_speech=0, checksum=0, text=[], speech=[])
Chunk = list[Recording] | Path


def token_list(value: Any, source: object) -> list[int]:
    """Speech tokens as a list, from a list or a tensor [T] or [1, T]. `source` names them in an error."""
    if isinstance(value, torch.Tensor):
        if value.ndim == 2 and len(value) == 1:
            value = value[0]
        value = value.tolist()
    if not isinstance(value, list) or not all(type(token) is int and 0 <= token < 2**31 for token in value):
        raise UserError(f"{source}: expected one row of whole numbers from 0 on.")
    return value


def _transcript(path: Path, utt: str) -> str:
    if path.exists() and transcripts.is_table(path):
        return transcripts.transcript_in(path, utt)
    return read_text(path, MAX_TRANSCRIPT)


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
            with suppress(pa.ArrowException, OSError):  # indexing names a damaged shard
                unused.update(name for name in pq.read_schema(item).names if name not in SHARD_COLUMNS)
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
    index_format: int = FORMAT  # a run keeps the one that it began with, as it decides what is usable
    codec: CodecChoice = CodecChoice()

    @property
    def _disk_cache(self) -> DiskCache:
        return DiskCache(self.cache, _is_whole, self.scratch)

    def _row(self, names: dict[str, Any], data: bytes | None, text: Any, speech: Any) -> dict[str, Any]:
        """One utterance's row. `text` and `speech` are values, or the paths of the files that hold them."""
        row = {**BLANK, **names}
        reason = "unreadable audio"  # at each point, the problem that an error would mean
        try:
            with audio.opened(row["wav"], data, measure_mp3=self.index_format > 1) as sound:
                is_whole = audio.is_whole(sound) if self.index_format > 1 else audio.decodes(sound)
                if not is_whole:
                    raise UserError(f"{row['wav']} is empty, cut short or not finite.")
                row |= {"samples": sound.frames, "rate": sound.samplerate}

            if isinstance(text, Path):
                reason = "unreadable transcript" if text.exists() else "no transcript"
                text = _transcript(text, row["utt"])
            reason = "no transcript"
            if not isinstance(text, str):
                text = ""
            if self.index_format > 1:
                text = text.replace("\ufeff", "")  # the BOM of a file that was joined to another
            text = one_line(text)
            if not text:
                raise UserError(f"{row['wav']} has an empty transcript.")

            if isinstance(speech, Path):
                reason = "unreadable speech tokens" if speech.exists() else NO_TOKENS
                speech = token_list(load_pt(speech), speech)
            else:
                reason = "unreadable speech tokens"
                speech = token_list(speech, row["wav"])
            reason = NO_TOKENS
            if not speech:
                raise UserError(f"{row['wav']} has an empty list of tokens.")
            reason = "tokens of another codec"
            self.codec.check(speech, row["wav"])
        except UserError as error:
            return row | {"problem": reason, "detail": str(error)}

        ids = encode(self.tokenizer, text) if self.tokenizer else []
        row |= {"text": ids, "speech": speech, "top_text": max(ids, default=0), "top_speech": max(speech)}
        checksum = zlib.crc32(repr((ids, speech, row["samples"])).encode())
        return row | {"checksum": checksum, "audio": data if self.keep_audio else None}

    def _shard_rows(self, path: Path) -> Iterator[dict[str, Any]]:
        try:
            shard = pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)  # a page at a time
            names = shard.schema_arrow.names
            for name in ("audio_data", "text"):
                if name not in names:
                    raise UserError(f"{path} has no column {name}, so it is not a CosyVoice shard.")
            columns = [name for name in SHARD_COLUMNS if name in names]
            batches = shard.iter_batches(ROWS_READ, columns=columns, use_threads=False)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                given = {"wav": f"{path} row {number}", "utt": str(row.get("utt", "")), "spk": str(row.get("spk", ""))}
                data = row["audio_data"] if isinstance(row["audio_data"], bytes) else b""
                yield self._row(given, data, text=row["text"], speech=row.get("speech_token") or [])
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{path}: a damaged Parquet file: {error}") from None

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
            if self.index_format > 1:
                chunk = [located(recording) for recording in chunk]
            chunk = [with_tokens_of(recording, self.codec) for recording in chunk]
            stamps = []
            for recording in chunk:
                paths = (recording.wav, recording.text_path, recording.token_path)
                stamps.append((recording, [_stamp(path) for path in paths]))
        digest = hashlib.sha256(ascii((salt, stamps)).encode()).hexdigest()
        name = f"index-{self.index_format}-{digest[:32]}.arrow"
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
