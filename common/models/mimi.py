"""Kyutai's Mimi codec, through transformers, with its convolutions run in pieces.

At 24 kHz a second of sound is 6 MB in each layer. The convolutions are causal and see only a little of the past, so
a long wave can pass them piece by piece: the result is the same, a piece stays in the CPU's cache, and a song fits
in memory.

B waves, C channels, T time steps, K codebooks, F frames.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.cli.errors import UserError
from common.models.codec import MIMI_BOOK_SIZE, MIMI_FRAMES_PER_SECOND
from common.models.pretrained import encoder_checksum, loading, whole_model

# The pieces below are exact for the released Mimi's values of these.
LAYOUT = (
    "use_causal_conv",
    "use_conv_shortcut",
    "pad_mode",
    "upsampling_ratios",
    "num_residual_layers",
    "kernel_size",
    "residual_kernel_size",
    "last_kernel_size",
)
EARLY_LAYERS = 10  # of the encoder: they take the wave to 200 steps a second, and look back 200 samples
ENCODER_PIECE = 19200  # samples
ENCODER_CONTEXT = 240
DECODER_PIECE = 125  # steps of 40 ms; the decoder looks back fewer than 8
DECODER_CONTEXT = 8


def in_pieces(layers: Callable[[Tensor], Tensor], x: Tensor, size: int, context: int) -> Tensor:
    """`layers(x)` for causal layers that look back at most `context` steps of the last dimension."""
    outputs = []
    for start in range(0, x.shape[-1], size):
        first = max(0, start - context)
        piece = x[..., first : start + size]
        output = layers(piece)
        repeated = (start - first) * output.shape[-1] // piece.shape[-1]
        outputs.append(output[..., repeated:])
    return torch.cat(outputs, dim=-1)


class Elu(nn.Module):
    """ELU as max(x, min(e^x - 1, 0)). On a CPU, exp2 makes that twice as fast as torch's own, which calls expm1."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return F.elu(x)
        negative_side = (x * math.log2(math.e)).exp2_().sub_(1).clamp_(max=0)
        return negative_side.clamp_(min=x)


class CausalConv(nn.Module):
    """A Conv1d over [B, C, 1, T] with the channels last in memory, which oneDNN reads without a copy."""

    def __init__(self, conv: nn.Conv1d) -> None:
        super().__init__()
        self.weight = nn.Parameter(conv.weight[:, :, None].contiguous(memory_format=torch.channels_last))
        self.bias = conv.bias
        self.stride = conv.stride[0]
        self.padding = conv.kernel_size[0] - self.stride

    def forward(self, x: Tensor) -> Tensor:
        y = F.conv2d(x, self.weight, self.bias, stride=(1, self.stride), padding=(0, self.padding))
        y = y[..., : x.shape[-1] // self.stride]  # only the padding on the left is wanted
        return y.contiguous(memory_format=torch.channels_last)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).add_(x)


def _faster(layer: Any) -> nn.Module:
    """Our form of one of the layers of transformers' encoder."""
    if isinstance(layer, nn.ELU):
        return Elu()
    if hasattr(layer, "block"):
        return Residual(*map(_faster, layer.block))
    return CausalConv(layer.conv)


class ConvEncoder(nn.Module):
    """Takes the place of transformers' MimiEncoder."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.early = nn.Sequential(*map(_faster, layers[:EARLY_LAYERS]))
        self.late = nn.Sequential(*map(_faster, layers[EARLY_LAYERS:]))  # their large weights are read once a batch

    def forward(self, waves: Tensor, padding_cache: None = None) -> Tensor:
        """[B, 1, samples] -> [B, C, T]"""
        groups = [waves] if waves.is_cuda else waves.split(1)
        early = [in_pieces(self.early, group[:, :, None], ENCODER_PIECE, ENCODER_CONTEXT) for group in groups]
        return self.late(torch.cat(early))[:, :, 0]


class ConvDecoder(nn.Module):
    """Takes the place of transformers' MimiDecoder."""

    def __init__(self, whole: nn.Module) -> None:
        super().__init__()
        self.whole = whole

    def forward(self, x: Tensor) -> Tensor:
        """[B, C, T] -> [B, 1, samples]"""
        return in_pieces(self.whole, x, DECODER_PIECE, DECODER_CONTEXT)


def _check_config(config: Any, released: Any, name: str, books: int) -> None:
    found = (config.codebook_size, config.frame_rate)
    if found != (MIMI_BOOK_SIZE, MIMI_FRAMES_PER_SECOND) or config.num_quantizers < books:
        raise UserError(
            f"{name} has {config.num_quantizers} books of {config.codebook_size} codes at {config.frame_rate} Hz, "
            f"but the tokens need {books} of {MIMI_BOOK_SIZE} at {MIMI_FRAMES_PER_SECOND} Hz."
        )
    for key in LAYOUT:
        if getattr(config, key) != getattr(released, key):
            raise UserError(f"{name} has {key} {getattr(config, key)}; only {getattr(released, key)} is implemented.")


class Mimi:
    """The first `books` codebooks, interleaved into one row of tokens."""

    max_seconds = 600  # the transformer's attention mask grows with the square of this

    def __init__(self, name: str, books: int, device: torch.device) -> None:
        with loading(name, "--codec_model"):
            from transformers.models.mimi.modeling_mimi import MimiConfig, MimiDecoder, MimiEncoder, MimiModel

            self.model = whole_model(MimiModel, name, device)
        _check_config(self.model.config, MimiConfig(), name, books)
        self.checksum = encoder_checksum(self.model)
        for path, module in list(self.model.named_modules()):  # their paths differ between transformers' versions
            if isinstance(module, MimiEncoder):
                self.model.set_submodule(path, ConvEncoder(list(module.layers)))
            elif isinstance(module, MimiDecoder):
                self.model.set_submodule(path, ConvDecoder(module))
        self.books = books
        self.device = device
        self.sample_rate: int = self.model.config.sampling_rate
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

    def code_vectors(self) -> Tensor:
        quantizer = self.model.quantizer
        semantic = quantizer.semantic_residual_vector_quantizer.layers
        books = [*semantic, *quantizer.acoustic_residual_vector_quantizer.layers]
        return torch.stack([book.codebook.embed for book in books[: self.books]]).cpu()

    @torch.no_grad()
    def decode(self, tokens: Sequence[int]) -> Tensor:
        codes = torch.tensor(tokens).view(-1, self.books) - self.offsets  # [F, K]
        return self.model.decode(codes.T[None].to(self.device)).audio_values[0, 0].cpu()
