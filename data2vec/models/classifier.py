"""The encoder with a linear head, and the fine-tuning recipe's drop path and layer-wise lr decay."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data2vec.models.reference import Encoder, pool
from data2vec.settings import Classifying, Network


def tuned_network(net: Network, head: Classifying) -> Network:
    """The pretrained architecture as it is fine-tuned. fairseq spaces drop path over `depth`, not over all blocks."""
    drop_path = np.linspace(0, head.drop_path, net.depth).tolist()
    return replace(
        net,
        size=head.size or net.size,
        eps=net.eps if head.eps is None else head.eps,
        prenet_first_drop=0.0,
        prenet_last_drop=drop_path[min(net.prenet_depth, net.depth) - 1],
        first_drop=drop_path[min(net.prenet_depth, net.depth - 1)],
        last_drop=drop_path[-1],
    )


def block_of(name: str) -> int | None:
    """The number of the transformer block that a parameter belongs to, if any."""
    if not name.startswith("encoder.blocks."):
        return None
    return int(name.split(".")[2])


def lr_scale(name: str, net: Network, head: Classifying) -> float:
    """A parameter's lr scale under layer-wise lr decay.

    As in the published recipe, the patch embedding, CLS and the first norm keep the full lr.
    """
    block = block_of(name)
    if block is None or not head.layer_decay:
        return 1.0
    return head.layer_decay ** (net.blocks - block)


class Classifier(nn.Module):
    """An image classifier: the encoder's pooled tokens, a norm and a linear head."""

    def __init__(self, encoder: Encoder, head: Classifying) -> None:
        super().__init__()
        assert head.classes
        self.pooling = "cls" if head.pooling == "CLS_TOKEN" else "mean"
        self.encoder = encoder
        self.encoder.requires_grad_(not head.frozen)
        self.fc_norm = nn.LayerNorm(encoder.net.hidden_size, eps=1e-6) if head.fc_norm else nn.Identity()
        self.head = nn.Linear(encoder.net.hidden_size, head.classes)
        nn.init.normal_(self.head.weight, std=0.02)
        nn.init.zeros_(self.head.bias)

    def forward(
        self, images: Tensor, targets: Tensor | None = None, loss_weight: float = 1.0
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Logits; or the summed loss against `targets`, which are labels [B] or mixed labels [B, classes].

        With the loss come the metrics. `loss_weight` scales both, and is 0 for a batch that holds only a blank dummy.
        """
        logits = self.classify(self.encoder(images))
        if targets is None:
            return logits
        loss = F.cross_entropy(logits, targets, reduction="sum") * loss_weight
        metrics = {}
        if targets.ndim == 1:
            metrics["correct"] = torch.sum(logits.argmax(1) == targets) * loss_weight
        return loss, metrics

    def classify(self, tokens: Tensor) -> Tensor:
        return self.head(self.fc_norm(pool(tokens, self.pooling)))
