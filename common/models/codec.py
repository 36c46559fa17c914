"""Codecs, which turn sound into tokens and back: how each is named, and its interface. It imports no torch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from common.cli.errors import UserError
from common.io.files import user_path

if TYPE_CHECKING:
    import torch
    from torch import Tensor

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")  # of the recordings that can be read
MIMI_MODEL = "kyutai/mimi"
MIMI_FRAMES_PER_SECOND = 12.5
MIMI_BOOK_SIZE = 2048
FRAMES_PER_SECOND = {"mimi": MIMI_FRAMES_PER_SECOND, "cosyvoice2": 25, "mucodec": 25}
# These decoders need libraries that cannot be installed beside ours, so a script runs each in its own environment.
SCRIPTS = {
    "cosyvoice2": ("CosyVoice2", "scripts/cosyvoice_wavs.py"),
    "mucodec": ("MuCodec", "scripts/mucodec_wavs.py"),
}


@dataclass(frozen=True)
class CodecSpec:
    """Which codec a row of tokens belongs to.

    A frame has one code of each codebook. They are interleaved, and code c of Mimi's book b is the token 2048 b + c.
    """

    name: str  # a key of FRAMES_PER_SECOND
    books: int = 1
    model: str | None = None  # Mimi's hub id or folder
    checksum: str = ""  # of the weights that decide the tokens, if it is known

    @property
    def is_mimi(self) -> bool:
        return self.name == "mimi"

    @property
    def label(self) -> str:
        """The name in token files, such as mimi8."""
        return f"mimi{self.books}" if self.is_mimi else self.name

    @property
    def frames_per_second(self) -> float:
        return FRAMES_PER_SECOND[self.name]

    @property
    def tokens_per_second(self) -> float:
        return self.frames_per_second * self.books

    def is_whole_frames(self, tokens: Sequence[int]) -> bool:
        """Checks that each book has its turn, up to the end of the last frame."""
        if not self.is_mimi:
            return True
        in_turn = all(token // MIMI_BOOK_SIZE == index % self.books for index, token in enumerate(tokens))
        return in_turn and len(tokens) % self.books == 0

    def check(self, tokens: Sequence[int], source: object) -> None:
        if not self.is_whole_frames(tokens):
            raise UserError(f"{source}: these are not the tokens of Mimi with {self.books} codebooks.")

    def has_other_length(self, tokens: int, seconds: float) -> bool:
        """Checks if there are too many or too few tokens for a recording of this length."""
        return abs(tokens - self.tokens_per_second * seconds) > (0.12 + 0.1 * seconds) * self.tokens_per_second


class Encoder(Protocol):
    sample_rate: int
    max_seconds: int  # of one recording
    checksum: str  # of the weights that decide the tokens

    def encode(self, waves: Sequence[Tensor]) -> list[Tensor]:
        """The tokens [T] of each mono wave [samples]. They do not depend on the other waves."""


class Codec(Encoder, Protocol):
    def decode(self, tokens: Sequence[int]) -> Tensor:
        """The mono wave [samples], on the CPU."""

    def code_vectors(self) -> Tensor:
        """What each code stands for [books, codes, width], on the CPU. Like sounds have like vectors."""


def absolute_model(model: str | None) -> str | None:
    """A hub id as it is, or a folder's absolute path, so that a record of it holds in any working directory."""
    return os.path.abspath(user_path(model)) if model and user_path(model).is_dir() else model


def require_sound(spec: CodecSpec, purpose: str) -> None:
    """Raises unless the codec runs here. `purpose` names the flag that needs it."""
    if spec.name in SCRIPTS:
        title, script = SCRIPTS[spec.name]
        raise UserError(
            f"{purpose} needs sound, but this model has {title}'s tokens, whose decoder runs only in {title}'s own "
            f"environment. Save the tokens as .pt files and give them to {script}, or train on Mimi's tokens."
        )


def open_codec(spec: CodecSpec, device: torch.device, purpose: str) -> Codec:
    """Loads a codec that can encode and decode. It must have the checksum of `spec`, if that has one."""
    require_sound(spec, purpose)
    from common.models.mimi import Mimi

    name = spec.model or MIMI_MODEL
    codec = Mimi(name, spec.books, device)
    if spec.checksum not in ("", codec.checksum):
        raise UserError(
            f"{name} is another codec than the one that made this model's tokens. Name that in --codec_model."
        )
    return codec
