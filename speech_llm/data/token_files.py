"""Writes the token files that recordings lack, with any codec's encoder."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from common.cli import log
from common.cli.errors import UserError
from common.io import files
from speech_llm.data import audio
from speech_llm.data.sources import Recording
from speech_llm.models.codec import Encoder

MIN_SECONDS = 0.1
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

    @torch.no_grad()
    def encode(self, waves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        padded, frames = self.s3.padding([self.s3.log_mel_spectrogram(wave) for wave in waves])
        codes, lengths = self.model.quantize(padded.to(self.device), frames.to(self.device))
        return [row[:length] for row, length in zip(codes.cpu(), lengths.tolist())]


def save_tokens(path: Path, tokens: Tensor) -> None:
    with files.atomic(path) as temporary, open(temporary, "wb") as file:
        torch.save(tokens.clone(), file)  # a view would save its whole batch


def _file_size(recording: Recording) -> int:
    return os.path.getsize(recording.wav) if os.path.exists(recording.wav) else 0


def _waves(recordings: Iterable[Recording], encoder: Encoder) -> Iterator[tuple[str, Tensor]]:
    """The path of each token file, with its recording's samples. One that cannot be used is skipped with a note."""
    longest = encoder.max_seconds
    for recording in recordings:
        try:
            with audio.opened(recording.wav) as sound:
                seconds = sound.frames / sound.samplerate
                if not MIN_SECONDS <= seconds <= longest or not audio.is_whole(sound):
                    raise UserError(f"{recording.wav}: only whole clips of {MIN_SECONDS} to {longest} s are tokenised.")
                wave = audio.read(sound, encoder.sample_rate)
        except UserError as error:
            log.note(str(error))
            continue
        yield recording.token_path, wave


def _batches(waves: Iterable[tuple[str, Tensor]], batch_size: int, max_samples: float) -> Iterator[dict[str, Tensor]]:
    """Up to `batch_size` waves at a time, and fewer if they would be padded to over `max_samples` in all."""
    batch: dict[str, Tensor] = {}
    for path, wave in waves:
        longest = max(len(one) for one in (wave, *batch.values()))
        if batch and (len(batch) == batch_size or longest * (len(batch) + 1) > max_samples):
            yield batch
            batch = {}
        batch[path] = wave
    if batch:
        yield batch


def write_missing(
    recordings: Sequence[Recording], open_encoder: Callable[[], Encoder], batch_size: int, batch_seconds: float
) -> int:
    """Returns how many files it wrote. Those that exist are left alone, so a second run goes on where one stopped."""
    missing = [recording for recording in dict.fromkeys(recordings) if not os.path.exists(recording.token_path)]
    if not missing:
        return 0
    encoder = open_encoder()
    missing.sort(key=_file_size)  # similar lengths need little padding
    waves = _waves(log.progress(missing, "Tokenising", len(missing)), encoder)
    made = 0
    for batch in _batches(waves, batch_size, batch_seconds * encoder.sample_rate):
        for path, tokens in zip(batch, encoder.encode(list(batch.values()))):
            save_tokens(Path(path), tokens)
        made += len(batch)
    return made
