"""CosyVoice's speech tokenizer, through the package s3tokenizer."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from common.cli.errors import UserError
from common.models.pretrained import encoder_checksum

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
            raise UserError(f"CosyVoice2's tokens need s3tokenizer ({error}): pip install s3tokenizer.") from None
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
