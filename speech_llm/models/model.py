"""Qwen2 between speech embeddings and a speech head. B rows, N packed positions, D width, S speech codes."""

from __future__ import annotations

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quintet_kernels as qk
from common.models.decoder import TWINS, Decoder, DecoderConfig
from common.models.lora import Lora, adapted
from quintet_kernels import Plan, Rows, graphs
from speech_llm.formats.config import Lm
from speech_llm.models.speaker import SpeakerEncoder

# For a CUDA graph, the number of crops and their frames are padded to multiples of these.
CROP_STEP = 4
FRAME_STEP = 64


class SpeechModel(nn.Module):
    """The text-to-speech-token model. `recompute` turns on activation checkpointing.

    Outside `llm`, the parameters have the original's names. Qwen's own text head does not exist here.
    """

    def __init__(
        self, qwen: DecoderConfig, lm: Lm, plan: Plan = TWINS, recompute: bool = False, lora: Lora | None = None
    ) -> None:
        super().__init__()
        self.lm = lm
        self.llm_embedding = nn.Embedding(2, qwen.width)  # SOS and TASK
        self.llm = adapted(Decoder, qwen, lora, plan, recompute) if lora else Decoder(qwen, plan, recompute)
        self.llm_decoder = nn.Linear(qwen.width, lm.speech_token_size + 3)
        self.speech_embedding = nn.Embedding(lm.speech_token_size + 3, qwen.width)
        if lm.use_speaker_encoder:
            self.speaker_encoder = SpeakerEncoder(lm.speaker_width, lm.speaker_blocks, lm.spk_embed_dim)
            self.spk_embed_affine_layer = nn.Linear(lm.spk_embed_dim, qwen.width)

    def spk(self, vectors: Tensor) -> Tensor:
        """Speaker vectors of any length -> the input at the SPK position [B, D]."""
        return self.spk_embed_affine_layer(F.normalize(vectors, dim=-1))

    def voices(self, mels: Tensor, frames: Tensor) -> Tensor:
        """Crops [B, crops, T, 80] with their lengths [B, crops] -> SPK [B, D]."""
        crops = mels.flatten(0, 1)
        lengths = frames.flatten()
        if graphs.enabled():
            more_crops = graphs.padded_size(len(crops), CROP_STEP) - len(crops)
            more_frames = graphs.padded_size(crops.shape[1], FRAME_STEP) - crops.shape[1]
            crops = F.pad(crops, (0, 0, 0, more_frames, 0, more_crops))
            lengths = F.pad(lengths, (0, more_crops), value=1)
        (vectors,) = graphs.section([self.speaker_encoder], self._speaker_vectors, crops, lengths)
        per_crop = vectors[: frames.numel()].unflatten(0, (len(mels), -1))  # [B, crops, spk_embed_dim]
        return self.spk(per_crop.mean(1))

    def _speaker_vectors(self, crops: Tensor, lengths: Tensor) -> list[Tensor]:
        dtype = self.llm.plan.dtype
        with nullcontext() if dtype == torch.float32 else torch.autocast(crops.device.type, dtype):
            return [self.speaker_encoder(crops, lengths)]

    def logits(self, h: Tensor) -> Tensor:
        """Hidden states -> [..., S + 3]."""
        return self.llm_decoder(h.float())

    def forward(
        self,
        text: Tensor,
        speech: Tensor,
        order: Tensor,
        rows: Rows,
        at: Tensor,
        targets: Tensor | None = None,
        mels: Tensor | None = None,
        frames: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """For a batch of `sequences.collate`: the summed loss and counts, or without `targets` the logits at `at`."""
        # Embed each kind of input, then gather them by `order` into the packed sequences.
        voices = []
        if mels is not None and frames is not None:
            voices.append(self.voices(mels, frames))
        table = torch.cat([self.llm_embedding.weight, *voices, self.llm.embed(text), self.speech_embedding(speech)])
        h = self.llm(table.index_select(0, order), rows)  # [N, D]
        h = h.index_select(0, at)  # only the positions that predict a token
        if targets is None:
            return self.logits(h)
        head = self.llm_decoder
        loss = qk.head_loss(h, targets, head.weight, self.llm.plan, head.bias, self.lm.lsm_weight)
        counts = {"right": loss.right.sum(), "targets": loss.right.new_full((), len(targets))}
        return loss.total, counts
