"""data2vec 2.0: from a few patches, a student predicts what its own moving average makes of the whole image.

B images, N = B x clones rows, L patches, K visible and H hidden ones, D width, C decoder channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.train.optim import local
from data2vec.models.encoder import NO_DROPOUT, Encoder, pool, take
from data2vec.settings import Decoding, Dropouts, Masking, Network, Objective
from quintet_kernels import Plan, linear

EPS = 1e-5


def layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS)


def instance_norm(x: Tensor) -> Tensor:
    """Over the patches of [..., L, D]."""
    centred = x - x.mean(-2, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-2, keepdim=True) + EPS)


def deviation(x: Tensor) -> Tensor:
    """What fairseq logs as a variance: each channel's standard deviation over the rows, averaged."""
    x = x.detach()
    mean, norm = x.mean(0, dtype=torch.float32), torch.linalg.vector_norm(x, dim=0, dtype=torch.float32)
    return ((norm.square() - len(x) * mean.square()).clamp_min(0) / max(1, len(x) - 1) + 1e-6).sqrt().mean()


class Decoder(nn.Module):
    def __init__(self, net: Network, decoding: Decoding, plan: Plan, recompute: bool) -> None:
        super().__init__()
        self.side, self.decoding, self.plan, self.recompute = net.side, decoding, plan, recompute
        widths = [net.width] + [decoding.width] * (decoding.layers - 1)
        self.convs = nn.ModuleList(
            nn.Conv2d(width, decoding.width, decoding.kernel, groups=decoding.groups) for width in widths
        )
        self.proj = nn.Linear(decoding.width, net.width)

    def forward(self, outputs: Tensor, grid: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """Puts `outputs` [N, K, D] into the noise `grid` [N, L, D], and predicts the hidden cells: [N H, D]."""
        outputs = F.dropout(outputs.to(grid.dtype), self.decoding.dropout, self.training)
        x = grid.scatter_(1, visible[..., None].expand_as(outputs), outputs).unflatten(1, (self.side, self.side))
        for conv in self.convs:
            again = self.recompute and torch.is_grad_enabled()
            x = checkpoint(self._layer, conv, x, use_reentrant=False) if again else self._layer(conv, x)
        # Predictions meet the loss directly, so like a language model's head they stay out of FP8.
        return linear(take(x.flatten(1, 2), hidden), self.proj.weight, self.proj.bias, replace(self.plan, fp8=None))

    def _layer(self, conv: Any, x: Tensor) -> Tensor:
        """[N, side, side, C] throughout: the convolution sees it as channels-last, so nothing is transposed."""
        weight, bias = conv.weight.to(x.dtype, memory_format=torch.channels_last), conv.bias.to(x.dtype)
        y = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=self.decoding.kernel // 2, groups=conv.groups)
        if self.decoding.kernel % 2 == 0:
            y = y[..., :-1, :-1]
        y = F.gelu(layer_norm(y.permute(0, 2, 3, 1)))
        return x + y if self.decoding.residual and x.shape == y.shape else y


class Pretrainer(nn.Module):
    """The teacher's frozen fp32 weights are part of the model, so they are sharded, saved and resumed with it."""

    def __init__(
        self,
        net: Network,
        dropouts: Dropouts,
        masking: Masking,
        decoding: Decoding,
        objective: Objective,
        plan: Plan,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.net, self.masking, self.objective, self.plan = net, masking, objective, plan
        self.encoder = Encoder(net, dropouts, plan, recompute)
        self.decoder = Decoder(net, decoding, plan, recompute)
        self.teacher = Encoder(net, NO_DROPOUT, plan).requires_grad_(False).eval()
        self.teacher.load_state_dict(self.encoder.state_dict())

    def train(self, mode: bool = True) -> Pretrainer:
        super().train(mode)
        self.teacher.eval()
        return self

    def forward(
        self,
        images: Tensor,
        cells: Tensor | None = None,
        seeds: Sequence[int] = (),
        teacher_images: Tensor | None = None,
        labels: Tensor | None = None,
        counts: float = 1.0,
    ) -> tuple[Tensor, Any]:
        """The summed loss and other sums. `cells` [N, L] lists each row's visible patches, then its hidden ones.

        For the probe, with `labels` in place of `cells`: pooled features, and those labels.
        """
        if cells is None:
            return pool(self.encoder(images), "mean"), labels
        targets = self.targets(images if teacher_images is None else teacher_images)
        loss, sums = self.losses(targets, cells, *self.predict(images, cells, self.noise(seeds, images.device)))
        return (loss, sums) if counts == 1 else (loss * counts, {name: x * counts for name, x in sums.items()})

    @torch.no_grad()
    def targets(self, images: Tensor) -> Tensor:
        """fp32 [B, L, D]."""
        objective, layers = self.objective, []

        def keep(number: int, output: Tensor, mlp: Tensor) -> None:
            if number >= self.net.blocks - objective.top_layers:
                layers.append((output if objective.block_outputs else mlp)[:, 1:])

        self.teacher(images, tap=keep)
        x = torch.stack(layers).float()
        x = instance_norm(x) if objective.instance_norm_layers else x
        x = (layer_norm(x) if objective.layer_norm_layers else x).mean(0)
        x = layer_norm(x) if objective.layer_norm_mean else x
        return instance_norm(x) if objective.instance_norm_mean else x

    def noise(self, seeds: Sequence[int], device: torch.device) -> Tensor:
        """[N, L, D], from a seed for each image, so that it does not depend on which rank has the image."""
        shape = (len(seeds), self.masking.clones, self.net.patches, self.net.width)
        grid, generator = torch.empty(shape, dtype=self.plan.dtype, device=device), torch.Generator(device)
        for clones, seed in zip(grid, seeds):
            clones.normal_(0, self.masking.noise, generator=generator.manual_seed(seed))
        return grid.flatten(0, 1)

    def predict(self, images: Tensor, cells: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden patches [N H, D], and each row's CLS output [N, D]."""
        visible, hidden = cells.tensor_split([self.masking.visible(self.net.patches)], 1)
        tokens = self.encoder(images, visible)
        return self.decoder(tokens[:, 1:], noise, visible, hidden), tokens[:, 0]

    def losses(self, targets: Tensor, cells: Tensor, patches: Tensor, cls: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        objective, hidden = self.objective, cells[:, self.masking.visible(self.net.patches) :]
        scale = self.net.width**-0.5 if objective.scale is None else objective.scale
        wanted = take(targets, hidden)
        regression = objective.regression * objective.regression_factor * scale * self._error(patches, wanted)
        # fairseq multiplies by a micro-batch's hidden patches, rows x H. A fixed `cls_rows` lets the batch be split.
        factor = objective.cls * objective.cls_factor * scale * (objective.cls_rows or len(cls)) * hidden.shape[1]
        whole = factor * self._error(cls, targets.mean(1).repeat_interleave(self.masking.clones, 0))
        spreads = {"target_var": deviation(wanted) * len(wanted), "pred_var": deviation(patches) * len(wanted)}
        return regression + whole, {"loss_cls": whole, "loss_IMAGE_regression": regression, **spreads}

    def _error(self, x: Tensor, wanted: Tensor) -> Tensor:
        if self.objective.beta:
            return F.smooth_l1_loss(x.float(), wanted, reduction="sum", beta=self.objective.beta)
        return F.mse_loss(x.float(), wanted, reduction="sum")

    @torch.no_grad()
    def update_teacher(self, decay: float) -> None:
        """One fused pass. Under FSDP2 both are sharded alike, so each rank averages its own part."""
        teacher, student = ([local(x) for x in side.parameters()] for side in (self.teacher, self.encoder))
        torch._foreach_lerp_(teacher, student, 1 - decay)


def ema_decay(objective: Objective, update: int, total: int) -> float:
    """The decay of the averaging that follows `update`."""
    length = total if objective.ema_updates is None else objective.ema_updates
    done = min(update / length, 1) if length else 1
    return objective.ema_start + (objective.ema_end - objective.ema_start) * done
