"""Reads each utterance once, into Arrow files that later runs map. A file's name hashes all that it was made from."""

from __future__ import annotations

import hashlib
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer

from common.cli import log
from common.cli.errors import UserError
from common.data.disk_cache import DiskCache
from common.io.process_map import ordered_map
from common.io.tensors import load_pt
from common.io.text import read_text
from speech_llm.data import audio
from speech_llm.data.sources import Recording
from speech_llm.data.tokenizer import encode, one_line

FORMAT, CHUNK, MAX_TRANSCRIPT = 1, 1000, 100_000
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
    if isinstance(value, torch.Tensor):
        value = (value[0] if value.ndim == 2 and len(value) == 1 else value).tolist()
    if not isinstance(value, list) or not all(type(x) is int and 0 <= x < 2**31 for x in value):
        raise UserError(f"{source}: expected one row of whole numbers from 0 on.")
    return value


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
    for shards, run in itertools.groupby(items, lambda item: isinstance(item, Path)):
        rest: Any = run
        yield from rest if shards else iter(lambda: list(itertools.islice(rest, CHUNK)), [])  # noqa: B023


@dataclass(frozen=True)
class Indexer:
    tokenizer: Tokenizer | None  # without one, transcripts are checked but not tokenised
    keep_audio: bool  # of shards; only the speaker encoder listens to it
    cache: Path
    spare: Path | None = None  # where new files go if `cache` must not be written
    workers: int = 1

    @property
    def _disk_cache(self) -> DiskCache:
        return DiskCache(self.cache, _is_whole, self.spare)

    def _row(self, names: dict[str, Any], data: bytes | None, text: Any, speech: Any) -> dict[str, Any]:
        """`text` and `speech` are values, or the paths of the files that hold them."""
        row, reason = {**BLANK, **names}, "unreadable audio"
        try:
            with audio.opened(row["wav"], data) as sound:
                if not audio.is_whole(sound):
                    raise UserError(f"{row['wav']} is empty, cut short or not finite.")
                row |= {"samples": sound.frames, "rate": sound.samplerate}
            reason = "no transcript" if isinstance(text, Path) and not text.exists() else "unreadable transcript"
            text = read_text(text, MAX_TRANSCRIPT) if isinstance(text, Path) else text
            reason = "no transcript"
            if not isinstance(text, str) or not (text := one_line(text)):
                raise UserError(f"{row['wav']} has an empty transcript.")
            reason = NO_TOKENS if isinstance(speech, Path) and not speech.exists() else "unreadable speech tokens"
            speech = token_list(load_pt(speech), speech) if isinstance(speech, Path) else token_list(speech, row["wav"])
            reason = NO_TOKENS
            if not speech:
                raise UserError(f"{row['wav']} has an empty list of tokens.")
        except UserError as error:
            return row | {"problem": reason, "detail": str(error)}
        ids = encode(self.tokenizer, text) if self.tokenizer else []
        row |= {"text": ids, "speech": speech, "top_text": max(ids, default=0), "top_speech": max(speech)}
        checksum = zlib.crc32(repr((ids, speech, row["samples"])).encode())
        return row | {"checksum": checksum, "audio": data if self.keep_audio else None}

    def _shard_rows(self, path: Path) -> Iterator[dict[str, Any]]:
        try:
            shard = pq.ParquetFile(path)
            names = shard.schema_arrow.names
            if missing := [name for name in ("audio_data", "text") if name not in names]:
                raise UserError(f"{path} has no column {missing[0]}, so it is not a CosyVoice shard.")
            columns = [name for name in ("utt", "spk", "audio_data", "text", "speech_token") if name in names]
            batches = shard.iter_batches(64, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                given = {"wav": f"{path} row {number}", **{key: str(row.get(key, "")) for key in ("utt", "spk")}}
                data = row["audio_data"] if isinstance(row["audio_data"], bytes) else b""
                yield self._row(given, data, row["text"], row.get("speech_token") or [])
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{path}: a damaged Parquet file: {error}") from None

    def _rows(self, chunk: Chunk) -> Iterator[dict[str, Any]]:
        if isinstance(chunk, Path):
            yield from self._shard_rows(chunk)
            return
        for one in chunk:
            if any("\udc80" <= letter <= "\udcff" for letter in one.wav):
                raise UserError(f"{one.wav!r}: this name is not UTF-8. Rename the file.")
            names = {"wav": one.wav, "utt": one.utt, "spk": one.spk}
            yield self._row(names, None, Path(one.text_path), Path(one.token_path))

    def _file(self, chunk: Chunk, salt: str) -> Path:
        if isinstance(chunk, Path):
            stamps: Any = (str(chunk), _stamp(chunk), self.keep_audio)
        else:
            stamps = [(one, [_stamp(path) for path in one[:3]]) for one in chunk]
        name = f"index-{FORMAT}-{hashlib.sha256(ascii((salt, stamps)).encode()).hexdigest()[:32]}.arrow"
        return self._disk_cache.fill(name, lambda path: self._write(path, chunk), is_folder=False)

    def _write(self, path: Path, chunk: Chunk) -> None:
        table = pa.Table.from_pylist(list(self._rows(chunk)), SCHEMA)
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, SCHEMA) as writer:
            writer.write_table(table)

    def build(self, items: Iterable[Recording | Path]) -> list[Path]:
        """The index files of these recordings and shards. An unchanged file is looked up, but not opened."""
        salt = hashlib.sha256(self.tokenizer.to_str().encode()).hexdigest() if self.tokenizer else ""
        chunks = _chunks(items)
        first = list(itertools.islice(chunks, 2))
        workers = self.workers if len(first) > 1 else 1
        with self._disk_cache.locked():  # once for all the workers, which write side by side
            made = ordered_map(lambda chunk: self._file(chunk, salt), itertools.chain(first, chunks), workers)
            return list(log.progress(made, f"Indexing, in parts of about {CHUNK:,} utterances"))


def open_index(paths: Iterable[Path]) -> pa.Table:
    tables = [SCHEMA.empty_table()]
    for path in paths:
        try:
            with pa.memory_map(str(path)) as file:
                tables.append(pa.ipc.open_file(file).read_all())
        except pa.ArrowInvalid:
            raise UserError(f"{path} is damaged. Delete it, and it is made again.") from None
    return pa.concat_tables(tables)
