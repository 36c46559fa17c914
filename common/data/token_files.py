"""Token files: a recording's tokens, with a record of the recording and the codec that they came from."""

from __future__ import annotations

import functools
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.cli import log
from common.cli.errors import UserError
from common.cluster.host import keep_freed_memory
from common.data import audio
from common.data.held_out import digest, file_digest
from common.io import files
from common.io.tensors import load_pt
from common.models.codec import CodecSpec, Encoder

BATCH_SECONDS = 480  # of padded sound, at most
MIN_SECONDS = 0.1
MIN_PEAK = 1e-4  # three steps of 16 bits
MAX_PEAK = 4.0  # a float file with more holds integer samples that were never scaled


class TokenFile(NamedTuple):
    """The paths of a recording and of its tokens. They are plain strings, as there may be millions."""

    wav: str
    path: str


def path_under(token_dir: Path, wav: str, codec: CodecSpec) -> str:
    """A recording's token file in a folder of tokens. Each folder of recordings gets a folder there."""
    folder, name = os.path.split(os.path.abspath(wav))
    subfolder = f"{os.path.basename(folder)}-{digest(os.fsencode(folder)):016x}"
    return os.path.abspath(token_dir / subfolder / f"{name}_{codec.label}.pt")


def token_list(value: Any, source: object) -> list[int]:
    """Tokens as a list, from a list or a tensor [T] or [1, T]. `source` names them in an error."""
    if isinstance(value, torch.Tensor):
        if value.ndim == 2 and len(value) == 1:
            value = value[0]
        value = value.tolist()
    if not isinstance(value, list) or not all(type(token) is int and 0 <= token < 2**31 for token in value):
        raise UserError(f"{source}: expected one row of whole numbers from 0 on.")
    return value


def is_token_file(path: Path) -> bool:
    try:
        token_list(load_pt(path), path)
    except UserError:
        return False
    return True


class Origin(NamedTuple):
    """What a token file was made from."""

    recording: str  # the checksum of its bytes; empty for tokens that a model generated
    codec: str  # the checksum of its weights
    codec_name: str = ""  # such as mimi8; an earlier release recorded none

    def is_of(self, codec: CodecSpec) -> bool:
        """Checks the codec's name and weights, as far as both sides know them."""
        same_weights = self.codec == codec.checksum or "" in (self.codec, codec.checksum)
        return same_weights and self.codec_name in ("", codec.label)


def recording_checksum(path: str) -> str:
    return f"{file_digest(path):016x}"


def save_tokens(path: Path, tokens: Tensor, origin: Origin | None = None) -> None:
    """A torch file is a zip archive. The origin is its comment, so that other programs still load a bare tensor."""
    with files.atomic(path) as temporary:
        with open(temporary, "wb") as file:
            torch.save(tokens.clone(), file)  # a view would save its whole batch
        if origin:
            with zipfile.ZipFile(temporary, "a") as archive:
                archive.comment = json.dumps(origin._asdict()).encode()


def origin_of(path: Path | str) -> Origin | None:
    """None for a file that records none, as those of other programs and of earlier releases do."""
    try:
        with zipfile.ZipFile(path) as archive:
            record = json.loads(archive.comment)
        return Origin(str(record["recording"]), str(record["codec"]), str(record.get("codec_name", "")))
    except (OSError, zipfile.BadZipFile, NotImplementedError, ValueError, KeyError, TypeError):
        return None


def _is_outdated(recording: TokenFile, codec: CodecSpec, encoder: Callable[[], Encoder]) -> bool:
    """Checks if an existing token file is of another recording or codec. Only Mimi's are ours without an origin."""
    origin = origin_of(recording.path)
    if origin and origin.recording:
        is_same = origin.recording == recording_checksum(recording.wav) and origin.is_of(codec)
        return not is_same or origin.codec != encoder().checksum
    if not codec.is_mimi:
        return False
    try:
        tokens = token_list(load_pt(Path(recording.path)), recording.path)
        with audio.opened(recording.wav) as sound:
            seconds = sound.frames / sound.samplerate
            cancels = sound.channels > 1 and audio.cancels(torch.from_numpy(sound.read(dtype="float32")))
    except UserError:  # indexing names it
        return False
    is_older = os.path.getmtime(recording.path) < os.path.getmtime(recording.wav)
    return is_older or cancels or codec.has_other_length(len(tokens), seconds)


def _remove_partials(recordings: Sequence[TokenFile]) -> None:
    """Deletes what a killed run left of these token files."""
    paths = {Path(recording.path) for recording in recordings}
    for folder in {path.parent for path in paths}:
        for partial in list(folder.glob(f"{files.PARTIAL}*")):
            if folder / partial.name.split("-", 2)[-1] in paths:
                files.remove(partial)


def _file_size(recording: TokenFile) -> int:
    return os.path.getsize(recording.wav) if os.path.exists(recording.wav) else 0


def read_wave(path: str, encoder: Encoder) -> Tensor:
    """A recording's samples for the encoder. Raises for one whose tokens would not be those of its speech."""
    with audio.opened(path) as sound:
        seconds = sound.frames / sound.samplerate
        scan = audio.scan(sound) if MIN_SECONDS <= seconds <= encoder.max_seconds else None
        if not scan or not scan.is_whole:
            raise UserError(f"{path}: only whole clips of {MIN_SECONDS} to {encoder.max_seconds} s are tokenised.")
        if scan.peak < MIN_PEAK:
            raise UserError(f"{path} is silent, and is not tokenised.")
        if scan.peak > MAX_PEAK:
            raise UserError(
                f"{path} has samples of {scan.peak:,.0f} times full scale. Scale it to -1..1 to tokenise it."
            )
        return audio.read(sound, encoder.sample_rate)


def _waves(recordings: Iterable[TokenFile], encoder: Encoder) -> Iterator[tuple[TokenFile, Tensor]]:
    """Each recording with its samples. One that cannot be used is skipped with a note."""
    for recording in recordings:
        try:
            yield recording, read_wave(recording.wav, encoder)
        except UserError as error:
            log.note(str(error))


def _batches(
    waves: Iterable[tuple[TokenFile, Tensor]], batch_size: int, max_samples: float
) -> Iterator[dict[TokenFile, Tensor]]:
    """Up to `batch_size` waves at a time, and fewer if they would be padded to over `max_samples` in all."""
    batch: dict[TokenFile, Tensor] = {}
    for recording, wave in waves:
        longest = max(len(one) for one in (wave, *batch.values()))
        if batch and (len(batch) == batch_size or longest * (len(batch) + 1) > max_samples):
            yield batch
            batch = {}
        batch[recording] = wave
    if batch:
        yield batch


def write_token_files(
    recordings: Sequence[TokenFile],
    codec: CodecSpec,
    open_encoder: Callable[[], Encoder],
    batch_size: int,
) -> int:
    """Writes those that are missing or outdated, so a second run goes on where one stopped. Returns their number."""
    encoder = functools.cache(open_encoder)
    missing = []
    for recording in dict.fromkeys(recordings):
        is_missing = not os.path.exists(recording.path)
        if is_missing or (os.path.isfile(recording.wav) and _is_outdated(recording, codec, encoder)):
            missing.append(recording)
    if not missing:
        return 0
    _remove_partials(missing)
    keep_freed_memory()
    missing.sort(key=_file_size)  # similar lengths need little padding
    waves = _waves(log.progress(missing, "Tokenising", len(missing)), encoder())
    made = 0
    for batch in _batches(waves, batch_size, BATCH_SECONDS * encoder().sample_rate):
        for recording, tokens in zip(batch, encoder().encode(list(batch.values()))):
            origin = Origin(recording_checksum(recording.wav), encoder().checksum, codec.label)
            save_tokens(Path(recording.path), tokens, origin)
        made += len(batch)
    return made
