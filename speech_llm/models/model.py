"""The speech model in plain PyTorch: Qwen2's decoder between speech embeddings and a speech head, with its loss.

This file is the definition, and `--kernels plain` trains it. The other kernels run its subclass in `fused.py`.

B utterances, N packed positions, L labelled positions, D hidden size, S speech codes.
"""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.models.config import DecoderConfig
from common.models.fused_decoder import PLAIN, build_decoder
from common.models.lora import Lora, adapted
from common.models.reference import Sequences
from quintet_kernels import Plan
from speech_llm.compat.config import Lm
from speech_llm.models.speaker import SpeakerEncoder


def embedding_from_codec(vectors: Tensor, shape: tuple[int, int], seed: int) -> Tensor:
    """A first speech embedding [S + 3, D], from a codec's vectors [books, codes, width], with unit variance.

    A random projection keeps their distances. So codes that sound alike start alike, and what the model learns of one
    holds for its neighbours, which a small corpus may never show.
    """
    rng = torch.Generator().manual_seed(seed)
    books, _, width = vectors.shape
    centred = vectors - vectors.mean(1, keepdim=True)
    projections = torch.randn(books, width, shape[1], generator=rng) / width**0.5
    codes = (centred / centred.std((1, 2), keepdim=True) @ projections).flatten(0, 1)  # [S, D]
    return torch.cat([codes, torch.randn(shape[0] - len(codes), shape[1], generator=rng)])


class SpeechModel(nn.Module):
    """The text-to-speech-token model. Outside `llm`, the parameters have the original's names."""

    def __init__(
        self,
        qwen: DecoderConfig,
        lm: Lm,
        plan: Plan = PLAIN,
        activation_checkpointing: bool = False,
        lora: Lora | None = None,
    ) -> None:
        super().__init__()
        qwen = replace(qwen, tied=True)  # so that Qwen's own text head is not built
        self.lm = lm
        self.llm_embedding = nn.Embedding(2, qwen.hidden_size)  # SOS and TASK
        if lora:
            self.llm = adapted(qwen, lora, plan, activation_checkpointing)
        else:
            self.llm = build_decoder(qwen, plan, activation_checkpointing)
        self.llm_decoder = nn.Linear(qwen.hidden_size, lm.classes)  # the speech head
        self.speech_embedding = nn.Embedding(lm.classes, qwen.hidden_size)
        if lm.use_speaker_encoder:
            self.speaker_encoder = SpeakerEncoder(lm.speaker_width, lm.speaker_blocks, lm.spk_embed_dim)
            self.spk_embed_affine_layer = nn.Linear(lm.spk_embed_dim, qwen.hidden_size)

    def speaker_vectors(self, crops: Tensor, frames: Tensor) -> Tensor:
        return self.speaker_encoder(crops, frames)

    def spk(self, vectors: Tensor) -> Tensor:
        """The input at the SPK position [B, D], from speaker vectors of any length."""
        return self.spk_embed_affine_layer(F.normalize(vectors, dim=-1)).float()

    def voices(self, mels: Tensor, frames: Tensor) -> Tensor:
        """SPK [B, D], from the mean speaker vector of the crops [B, crops, T, 80] of these lengths [B, crops]."""
        vectors = self.speaker_vectors(mels.flatten(0, 1), frames.flatten())
        return self.spk(vectors.unflatten(0, frames.shape).mean(1))

    def logits(self, h: Tensor) -> Tensor:
        return self.llm_decoder(h.float()).float()

    def cross_entropy(self, h: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and whether each arg-max is correct.

        Label smoothing gives `lsm_weight` to the other classes equally, and the loss is the KL divergence from that.
        """
        log_probabilities = self.logits(h).log_softmax(-1)  # [L, S + 3]
        smoothing = self.lm.lsm_weight
        wanted = torch.full_like(log_probabilities, smoothing / (self.lm.classes - 1))
        wanted = wanted.scatter(1, targets[:, None], 1 - smoothing)
        loss = F.kl_div(log_probabilities, wanted, reduction="sum")
        return loss, (log_probabilities.argmax(-1) == targets).float()

    def forward(
        self,
        text: Tensor,
        speech: Tensor,
        order: Tensor,
        sequences: Sequences,
        labelled: Tensor,
        targets: Tensor | None = None,
        mels: Tensor | None = None,
        frames: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """The summed loss of a batch of `data/sequences.py`, and counts to log. Without `targets`, the logits."""
        # Embed each kind of input, then gather them by `order` into the packed sequences.
        voices = []
        if mels is not None and frames is not None:
            voices.append(self.voices(mels, frames))
        table = torch.cat([self.llm_embedding.weight, *voices, self.llm.embed(text), self.speech_embedding(speech)])
        h = self.llm.hidden_states(table.index_select(0, order), sequences)  # [N, D]
        h = h.index_select(0, labelled)  # [L, D]: only the positions that predict a token
        if targets is None:
            return self.logits(h)
        loss, correct = self.cross_entropy(h, targets)
        return loss, {"correct": correct.sum(), "targets": correct.new_full((), len(targets))}
