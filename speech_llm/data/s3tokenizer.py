"""Makes missing speech token files, `_fsq.pt`, with the optional s3tokenizer package."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from common.cli import log
from common.cli.errors import UserError
from common.io import files
from speech_llm.data import audio
from speech_llm.data.sources import Recording

RATE = 16000  # Hz
MAX_SECONDS = 30
LFS_POINTER = b"version https://git-lfs"
CLASSES = {"1": "S3Tokenizer", "2": "S3TokenizerV2", "3": "S3TokenizerV3"}


def _load(s3: ModuleType, name: str) -> Any:
    """A model by its name, or from an ONNX file. For a file, `s3.load_model` would take a `v3` in any folder's name."""
    if not os.path.isfile(name):
        return s3.load_model(name)
    with open(name, "rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError("it is a Git LFS pointer, not the model. Run `git lfs pull` in its folder.")
    file_name = os.path.basename(name)
    version = re.search(r"tokenizer_v([123])", file_name)
    model = getattr(s3, CLASSES[version[1] if version else "2"])(file_name)
    model.init_from_onnx(name)
    return model


def _read_mels(s3: ModuleType, recordings: Sequence[Recording]) -> dict[str, torch.Tensor]:
    """Each recording's log-mel, by the path of its token file. One that cannot be used is skipped with a note."""
    mels = {}
    for recording in recordings:
        try:
            with audio.opened(recording.wav) as sound:
                seconds = sound.frames / sound.samplerate
                if not 0.1 <= seconds <= MAX_SECONDS or not audio.is_whole(sound):
                    raise UserError(f"{recording.wav}: only whole clips of 0.1 to {MAX_SECONDS} s are tokenised.")
                mels[recording.token_path] = s3.log_mel_spectrogram(audio.read(sound, RATE))
        except UserError as error:
            log.note(str(error))
    return mels


def make_tokens(recordings: Sequence[Recording], name: str, device: torch.device, batch_size: int) -> int:
    """Returns how many files it wrote. Those that exist are left alone, so a second run goes on where one stopped."""
    missing = [recording for recording in dict.fromkeys(recordings) if not os.path.exists(recording.token_path)]
    if not missing:
        return 0
    try:
        s3 = importlib.import_module("s3tokenizer")
    except ImportError as error:
        raise UserError(f"--make_tokens needs s3tokenizer ({error}): pip install s3tokenizer.") from None
    try:
        model = _load(s3, name).to(device).eval()
    except Exception as error:  # onnx and protobuf raise types of their own
        raise UserError(f"--s3_model {name} cannot be loaded: {error}") from None

    made = 0
    starts = range(0, len(missing), batch_size)
    for start in log.progress(starts, "Tokenising batches", len(starts)):
        mels = _read_mels(s3, missing[start : start + batch_size])
        if not mels:
            continue
        with torch.no_grad():
            padded, frames = s3.padding(list(mels.values()))
            codes, lengths = model.quantize(padded.to(device), frames.to(device))
        for path, row, length in zip(mels, codes.cpu(), lengths.tolist()):
            with files.atomic(Path(path)) as temporary, open(temporary, "wb") as file:
                torch.save(row[:length].clone(), file)
        made += len(mels)
    return made
