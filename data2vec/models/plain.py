"""The trained model in torch's own ops, which exporters can trace at any batch size. B images, T tokens, D width."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data2vec.models.classifier import Classifier
from data2vec.models.encoder import Encoder


class PlainModel(nn.Module):
    """An encoder or a classifier, with its very weights, for normalised images of one size.

    The trainer's own forward packs its rows by a list of lengths, and a trace of that fixes the batch size.
    """

    positions: Tensor

    def __init__(self, model: Encoder | Classifier, size: tuple[int, int]) -> None:
        super().__init__()
        self.model = model
        self.size = size
        height, width = size
        patch = self.encoder.net.patch
        self.register_buffer("positions", self.encoder.positions_for(height // patch, width // patch).clone())

    @property
    def encoder(self) -> Encoder:
        return self.model.encoder if isinstance(self.model, Classifier) else self.model

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, height, width] -> features [B, T, D], or logits."""
        encoder = self.encoder
        x = encoder.patches(images).flatten(2).transpose(1, 2) + self.positions
        x = torch.cat([encoder.cls.expand(x.shape[0], -1, -1), x], 1)
        x = encoder.norm(x)
        for block in encoder.blocks.children():
            x = self._block(block, x)
        return self.model.classify(x) if isinstance(self.model, Classifier) else x

    @staticmethod
    def _block(block: Any, x: Tensor) -> Tensor:
        q, k, v = (
            block.qkv(x).unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
        )  # each [B, heads, T, D / heads]
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = block.norm1(x + block.proj(attended))
        return block.norm2(x + block.fc2(F.gelu(block.fc1(x))))
