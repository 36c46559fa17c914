"""Makes missing `_fsq.pt` files with the optional s3tokenizer package."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from common import files, log
from common.errors import UserError
from speech_llm import audio
from speech_llm.sources import Recording

RATE, MAX_SECONDS = 16000, 30


def make_tokens(recordings: Sequence[Recording], name: str, device: torch.device, batch_size: int) -> int:
    """Returns how many files it wrote. Those that exist are left alone, so a second run goes on where one stopped."""
    if not (wanted := [one for one in dict.fromkeys(recordings) if not os.path.exists(one.token_path)]):
        return 0
    try:
        s3 = importlib.import_module("s3tokenizer")
    except ImportError as error:
        raise UserError(f"--make_tokens needs s3tokenizer ({error}): pip install s3tokenizer.") from None
    try:
        model, made = s3.load_model(name).to(device).eval(), 0
    except (OSError, RuntimeError) as error:
        raise UserError(f"--s3_model {name} cannot be loaded: {error}") from None
    for start in log.progress(range(0, len(wanted), batch_size), "Tokenising batches", -(-len(wanted) // batch_size)):
        mels = {}
        for one in wanted[start : start + batch_size]:
            try:
                with audio.opened(one.wav) as sound:
                    if not 0.1 <= sound.frames / sound.samplerate <= MAX_SECONDS or not audio.is_whole(sound):
                        raise UserError(f"{one.wav}: only whole clips of 0.1 to {MAX_SECONDS} s are tokenised.")
                    mels[one.token_path] = s3.log_mel_spectrogram(audio.read(sound, RATE))
            except UserError as error:
                log.note(str(error))
        if not mels:
            continue
        with torch.no_grad():
            codes, lengths = model.quantize(*(x.to(device) for x in s3.padding(list(mels.values()))))
        for path, row, length in zip(mels, codes.cpu(), lengths.tolist()):
            with files.atomic(Path(path)) as aside, open(aside, "wb") as file:
                torch.save(row[:length].clone(), file)
        made += len(mels)
    return made
