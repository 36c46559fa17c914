"""The interface of a codec, which turns sound into speech tokens and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from common.cli.errors import UserError
from speech_llm.compat.config import CodecChoice
from speech_llm.models.mimi import DEFAULT_MODEL, Mimi


class Encoder(Protocol):
    sample_rate: int
    max_seconds: int  # of one recording
    checksum: str  # of the weights that decide the tokens

    def encode(self, waves: Sequence[Tensor]) -> list[Tensor]:
        """The tokens [T] of each mono wave [samples]. They do not depend on the other waves."""


class Codec(Encoder, Protocol):
    def decode(self, tokens: Sequence[int]) -> Tensor:
        """The mono wave [samples], on the CPU."""


def open_codec(choice: CodecChoice, device: torch.device, purpose: str, checksum: str = "") -> Codec:
    """A codec that can make sound. `purpose` names the flag that needs one, and `checksum` its weights, if known."""
    if not choice.is_mimi:
        raise UserError(
            f"{purpose} needs sound, but this model speaks CosyVoice2's tokens, whose decoder runs only in CosyVoice's "
            "own environment. Save the tokens as .pt files and give them to scripts/cosyvoice_wavs.py, or train with "
            "--codec mimi."
        )
    name = choice.codec_model or DEFAULT_MODEL
    codec = Mimi(name, choice.books, device)
    if checksum not in ("", codec.checksum):
        raise UserError(
            f"{name} is another codec than the one that made this model's tokens. Name that in --codec_model."
        )
    return codec
