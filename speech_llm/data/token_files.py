"""Token files: a recording's speech tokens, with a record of the recording and the codec that they came from."""

from __future__ import annotations

import functools
import importlib
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.cli import log
from common.cli.errors import UserError
from common.data.held_out import file_digest
from common.io import files
from common.io.tensors import load_pt
from speech_llm.compat.config import CodecChoice
from speech_llm.data import audio
from speech_llm.data.sources import Recording
from speech_llm.models.codec import Encoder
from speech_llm.models.pretrained import encoder_checksum

MIN_SECONDS = 0.1
MIN_PEAK = 1e-4  # three steps of 16 bits
MAX_PEAK = 4.0  # a float file with more holds integer samples that were never scaled
LFS_POINTER = b"version https://git-lfs"
S3_CLASSES = {"1": "S3Tokenizer", "2": "S3TokenizerV2", "3": "S3TokenizerV3"}


def _load_s3(s3: ModuleType, name: str) -> Any:
    """A model by its name, or from an ONNX file. For a file, `s3.load_model` would take a `v3` in any folder's name."""
    if not os.path.isfile(name):
        return s3.load_model(name)
    with open(name, "rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError("it is a Git LFS pointer, not the model. Run `git lfs pull` in its folder.")
    file_name = os.path.basename(name)
    version = re.search(r"tokenizer_v([123])", file_name)
    model = getattr(s3, S3_CLASSES[version[1] if version else "2"])(file_name)
    model.init_from_onnx(name)
    return model


class S3Encoder:
    """CosyVoice's encoder, from the optional s3tokenizer package. The decoder is CosyVoice's own."""

    sample_rate = 16000
    max_seconds = 30

    def __init__(self, name: str, device: torch.device) -> None:
        try:
            self.s3 = importlib.import_module("s3tokenizer")
        except ImportError as error:
            raise UserError(f"--make_tokens needs s3tokenizer ({error}): pip install s3tokenizer.") from None
        try:
            self.model = _load_s3(self.s3, name).to(device).eval()
        except Exception as error:  # onnx and protobuf raise types of their own
            raise UserError(f"--s3_model {name} cannot be loaded: {error}") from None
        self.device = device
        self.checksum = encoder_checksum(self.model)

    @torch.no_grad()
    def encode(self, waves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        padded, frames = self.s3.padding([self.s3.log_mel_spectrogram(wave) for wave in waves])
        codes, lengths = self.model.quantize(padded.to(self.device), frames.to(self.device))
        return [row[:length] for row, length in zip(codes.cpu(), lengths.tolist())]


def token_list(value: Any, source: object) -> list[int]:
    """Speech tokens as a list, from a list or a tensor [T] or [1, T]. `source` names them in an error."""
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
    """The checksums of a token file's recording and of its codec's weights."""

    recording: str
    codec: str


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
        return Origin(str(record["recording"]), str(record["codec"]))
    except (OSError, zipfile.BadZipFile, NotImplementedError, ValueError, KeyError, TypeError):
        return None


def has_other_length(tokens: int, seconds: float, codec: CodecChoice) -> bool:
    """Checks if there are too many or too few tokens for a recording of this length."""
    return abs(tokens - codec.tokens_per_second * seconds) > (0.12 + 0.1 * seconds) * codec.tokens_per_second


def _is_outdated(recording: Recording, codec: CodecChoice, encoder: Callable[[], Encoder]) -> bool:
    """Checks if an existing token file is of another recording or codec. Only Mimi's are ours without an origin."""
    origin = origin_of(recording.token_path)
    if origin:
        return origin != (recording_checksum(recording.wav), encoder().checksum)
    if not codec.is_mimi:
        return False
    try:
        tokens = token_list(load_pt(Path(recording.token_path)), recording.token_path)
        with audio.opened(recording.wav) as sound:
            seconds = sound.frames / sound.samplerate
            cancels = sound.channels > 1 and audio.cancels(torch.from_numpy(sound.read(dtype="float32")))
    except UserError:  # indexing names it
        return False
    is_older = os.path.getmtime(recording.token_path) < os.path.getmtime(recording.wav)
    return is_older or cancels or has_other_length(len(tokens), seconds, codec)


def _remove_partials(recordings: Sequence[Recording]) -> None:
    """Deletes what a killed run left of these token files."""
    paths = {Path(recording.token_path) for recording in recordings}
    for folder in {path.parent for path in paths}:
        for partial in list(folder.glob(f"{files.PARTIAL}*")):
            if folder / partial.name.split("-", 2)[-1] in paths:
                files.remove(partial)


def _file_size(recording: Recording) -> int:
    return os.path.getsize(recording.wav) if os.path.exists(recording.wav) else 0


def _wave(path: str, encoder: Encoder) -> Tensor:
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


def _waves(recordings: Iterable[Recording], encoder: Encoder) -> Iterator[tuple[Recording, Tensor]]:
    """Each recording with its samples. One that cannot be used is skipped with a note."""
    for recording in recordings:
        try:
            yield recording, _wave(recording.wav, encoder)
        except UserError as error:
            log.note(str(error))


def _batches(
    waves: Iterable[tuple[Recording, Tensor]], batch_size: int, max_samples: float
) -> Iterator[dict[Recording, Tensor]]:
    """Up to `batch_size` waves at a time, and fewer if they would be padded to over `max_samples` in all."""
    batch: dict[Recording, Tensor] = {}
    for recording, wave in waves:
        longest = max(len(one) for one in (wave, *batch.values()))
        if batch and (len(batch) == batch_size or longest * (len(batch) + 1) > max_samples):
            yield batch
            batch = {}
        batch[recording] = wave
    if batch:
        yield batch


def write_token_files(
    recordings: Sequence[Recording],
    codec: CodecChoice,
    open_encoder: Callable[[], Encoder],
    batch_size: int,
    batch_seconds: float,
) -> int:
    """Writes those that are missing or outdated, so a second run goes on where one stopped. Returns their number."""
    encoder = functools.cache(open_encoder)
    missing = []
    for recording in dict.fromkeys(recordings):
        is_missing = not os.path.exists(recording.token_path)
        if is_missing or (os.path.isfile(recording.wav) and _is_outdated(recording, codec, encoder)):
            missing.append(recording)
    if not missing:
        return 0
    _remove_partials(missing)
    missing.sort(key=_file_size)  # similar lengths need little padding
    waves = _waves(log.progress(missing, "Tokenising", len(missing)), encoder())
    made = 0
    for batch in _batches(waves, batch_size, batch_seconds * encoder().sample_rate):
        for recording, tokens in zip(batch, encoder().encode(list(batch.values()))):
            origin = Origin(recording_checksum(recording.wav), encoder().checksum)
            save_tokens(Path(recording.token_path), tokens, origin)
        made += len(batch)
    return made
