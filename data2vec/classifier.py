"""The encoder with a linear head, and the fine-tuning recipe's rates for each block."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data2vec.encoder import Encoder, pool
from data2vec.settings import Classifying, Dropouts, Network
from quintet_kernels import Plan


def tuned_network(net: Network, head: Classifying) -> Network:
    """The pretrained architecture as it is fine-tuned. fairseq spaces drop path over `depth`, not over all blocks."""
    rates = np.linspace(0, head.drop_path, net.depth).tolist()
    return replace(
        net,
        size=head.size or net.size,
        eps=net.eps if head.eps is None else head.eps,
        prenet_first_drop=0.0,
        prenet_last_drop=rates[min(net.prenet_depth, net.depth) - 1],
        first_drop=rates[min(net.prenet_depth, net.depth - 1)],
        last_drop=rates[-1],
    )


def block_of(name: str) -> int | None:
    return int(name.split(".")[2]) if name.startswith("encoder.blocks.") else None


def rate_scale(name: str, net: Network, head: Classifying) -> float:
    """Layer decay. As in the published recipe, the patch embedding, CLS and the first norm keep the full rate."""
    block = block_of(name)
    return head.layer_decay ** (net.blocks - block) if block is not None and head.layer_decay else 1.0


class Classifier(nn.Module):
    def __init__(
        self, net: Network, dropouts: Dropouts, head: Classifying, plan: Plan, recompute: bool = False
    ) -> None:
        super().__init__()
        assert head.classes
        self.pooling = "cls" if head.pooling == "CLS_TOKEN" else "mean"
        self.encoder = Encoder(net, dropouts, plan, recompute).requires_grad_(not head.frozen)
        self.fc_norm = nn.LayerNorm(net.width, 1e-6) if head.fc_norm else nn.Identity()
        self.head = nn.Linear(net.width, head.classes)
        nn.init.normal_(self.head.weight, std=0.02)
        nn.init.zeros_(self.head.bias)

    def forward(
        self, images: Tensor, targets: Tensor | None = None, counts: float = 1.0
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Logits; or the summed loss against `targets`, which are labels [B] or mixed labels [B, classes]."""
        logits = self.classify(self.encoder(images))
        if targets is None:
            return logits
        loss = F.cross_entropy(logits, targets, reduction="sum") * counts
        return loss, {} if targets.ndim > 1 else {"correct": torch.sum(logits.argmax(1) == targets) * counts}

    def classify(self, tokens: Tensor) -> Tensor:
        return self.head(self.fc_norm(pool(tokens, self.pooling)))
