"""Kyutai's Mimi codec, through transformers. B waves, K codebooks, F frames."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from common.cli.errors import UserError
from speech_llm.compat.config import MIMI_BOOK_SIZE, MIMI_FRAMES_PER_SECOND
from speech_llm.models.pretrained import encoder_checksum, loading, whole_model

DEFAULT_MODEL = "kyutai/mimi"


class Mimi:
    """The first `books` codebooks, interleaved into one row of tokens."""

    max_seconds = 120

    def __init__(self, name: str, books: int, device: torch.device) -> None:
        with loading(name, "--codec_model"):
            from transformers import MimiModel

            self.model = whole_model(MimiModel, name, device)
        config = self.model.config
        found = (config.codebook_size, config.frame_rate)
        if found != (MIMI_BOOK_SIZE, MIMI_FRAMES_PER_SECOND) or config.num_quantizers < books:
            raise UserError(
                f"{name} has {config.num_quantizers} books of {config.codebook_size} codes at {config.frame_rate} Hz, "
                f"but the tokens need {books} of {MIMI_BOOK_SIZE} at {MIMI_FRAMES_PER_SECOND} Hz."
            )
        self.checksum = encoder_checksum(self.model)
        self.books = books
        self.device = device
        self.sample_rate: int = config.sampling_rate
        self.frame_size = round(self.sample_rate / MIMI_FRAMES_PER_SECOND)
        self.offsets = MIMI_BOOK_SIZE * torch.arange(books)  # each book's first token

    @torch.no_grad()
    def encode(self, waves: Sequence[Tensor]) -> list[Tensor]:
        # Mimi is causal, so a wave that is padded to whole frames is not reached by the batch's further padding.
        frames = [math.ceil(len(wave) / self.frame_size) for wave in waves]
        batch = torch.zeros(len(waves), 1, max(frames) * self.frame_size)
        for row, wave in enumerate(waves):
            batch[row, 0, : len(wave)] = wave
        codes = self.model.encode(batch.to(self.device), num_quantizers=self.books).audio_codes  # [B, K, F]
        tokens = codes.cpu().transpose(1, 2) + self.offsets  # [B, F, K]
        return [row[:count].flatten().int() for row, count in zip(tokens, frames)]

    @torch.no_grad()
    def decode(self, tokens: Sequence[int]) -> Tensor:
        codes = torch.tensor(tokens).view(-1, self.books) - self.offsets  # [F, K]
        return self.model.decode(codes.T[None].to(self.device)).audio_values[0, 0].cpu()
