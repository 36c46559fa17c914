"""data2vec 2.0: from a few patches, a student predicts what its own moving average makes of the whole image.

B images, N = B x clones rows, L patches, K visible and H masked ("hidden") ones, D width, C decoder channels.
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
from quintet_kernels import Plan, graphs, linear, old_torch

EPS = 1e-5
SUMS = ("loss_cls", "loss_IMAGE_regression", "target_var", "pred_var")


def layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS)


def instance_norm(x: Tensor) -> Tensor:
    """Normalises each channel over the patches of [..., L, D]."""
    centred = x - x.mean(-2, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-2, keepdim=True) + EPS)


def deviation(x: Tensor) -> Tensor:
    """What fairseq logs as a variance: each channel's standard deviation over the rows, averaged."""
    x = x.detach()
    count = len(x)
    mean = x.mean(0, dtype=torch.float32)
    norm = torch.linalg.vector_norm(x, dim=0, dtype=torch.float32)
    variance = (norm.square() - count * mean.square()).clamp_min(0) / max(1, count - 1)
    return (variance + 1e-6).sqrt().mean()


class Decoder(nn.Module):
    """A few grouped convolutions over the grid of patches, which fill in the masked ones."""

    def __init__(self, net: Network, decoding: Decoding, plan: Plan, recompute: bool) -> None:
        super().__init__()
        self.side = net.side
        self.decoding = decoding
        self.plan = plan
        self.recompute = recompute  # activation checkpointing
        widths = [net.width] + [decoding.width] * (decoding.layers - 1)
        self.convs = nn.ModuleList(
            nn.Conv2d(width, decoding.width, decoding.kernel, groups=decoding.groups) for width in widths
        )
        self.proj = nn.Linear(decoding.width, net.width)

    def forward(self, outputs: Tensor, grid: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """Puts `outputs` [N, K, D] into the noise `grid` [N, L, D], and predicts the masked patches: [N H, D]."""
        outputs = F.dropout(outputs.to(grid.dtype), self.decoding.dropout, self.training)
        x = grid.scatter_(1, visible[..., None].expand_as(outputs), outputs)
        x = x.unflatten(1, (self.side, self.side))
        for conv in self.convs:
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(self._layer, conv, x, use_reentrant=False)
            else:
                x = self._layer(conv, x)
        masked = take(x.flatten(1, 2), hidden)  # [N H, C]
        # Predictions meet the loss directly, so like a language model's head they stay out of FP8.
        return linear(masked, self.proj.weight, self.proj.bias, replace(self.plan, fp8=None))

    def _layer(self, conv: Any, x: Tensor) -> Tensor:
        """[N, side, side, C] throughout: the convolution sees it as channels-last, so nothing is transposed."""
        weight = conv.weight.to(x.dtype, memory_format=torch.channels_last)
        bias = conv.bias.to(x.dtype)
        y = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=self.decoding.kernel // 2, groups=conv.groups)
        if self.decoding.kernel % 2 == 0:  # the padding added a row and a column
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
        self.net = net
        self.masking = masking
        self.objective = objective
        self.plan = plan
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
        """The summed loss and other sums. `cells` [N, L] lists each row's visible patches, then its masked ones.

        For the probe, with `labels` in place of `cells`: pooled features, and those labels.
        """
        if cells is None:
            return pool(self.encoder(images), "mean"), labels
        inputs = [images, cells, self.noise(seeds, images.device)]
        if teacher_images is not None:
            inputs.append(teacher_images)
        loss, *totals = graphs.section([self], self._loss_and_sums, *inputs)
        sums = dict(zip(SUMS, totals))
        if counts != 1:
            loss = loss * counts
            sums = {name: total * counts for name, total in sums.items()}
        return loss, sums

    def _loss_and_sums(
        self, images: Tensor, cells: Tensor, noise: Tensor, teacher_images: Tensor | None = None
    ) -> list[Tensor]:
        targets = self.targets(images if teacher_images is None else teacher_images)
        patches, cls = self.predict(images, cells, noise)
        loss, sums = self.losses(targets, cells, patches, cls)
        return [loss, *(sums[name].detach() for name in SUMS)]

    @torch.no_grad()
    def targets(self, images: Tensor) -> Tensor:
        """The regression targets, fp32 [B, L, D]: the normalised mean of the teacher's top blocks."""
        objective = self.objective
        layers = []

        def keep(number: int, output: Tensor, mlp: Tensor) -> None:
            if number >= self.net.blocks - objective.top_layers:
                tokens = output if objective.block_outputs else mlp
                layers.append(tokens[:, 1:])  # without CLS

        self.teacher(images, tap=keep)
        x = torch.stack(layers).float()  # [top_layers, B, L, D]
        if objective.instance_norm_layers:
            x = instance_norm(x)
        if objective.layer_norm_layers:
            x = layer_norm(x)
        x = x.mean(0)
        if objective.layer_norm_mean:
            x = layer_norm(x)
        if objective.instance_norm_mean:
            x = instance_norm(x)
        return x

    def noise(self, seeds: Sequence[int], device: torch.device) -> Tensor:
        """The decoder's input at masked patches, [N, L, D]. Each image has its seed, whichever rank holds it."""
        shape = (len(seeds), self.masking.clones, self.net.patches, self.net.width)
        grid = torch.empty(shape, dtype=self.plan.dtype, device=device)
        generator = torch.Generator(device)
        for clones, seed in zip(grid, seeds):
            generator.manual_seed(seed)
            clones.normal_(0, self.masking.noise, generator=generator)
        return grid.flatten(0, 1)

    def predict(self, images: Tensor, cells: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The student's predictions for the masked patches [N H, D], and each row's CLS output [N, D]."""
        visible, masked = cells.tensor_split([self.masking.visible(self.net.patches)], 1)
        tokens = self.encoder(images, visible)
        patches = self.decoder(tokens[:, 1:], noise, visible, masked)
        return patches, tokens[:, 0]

    def losses(self, targets: Tensor, cells: Tensor, patches: Tensor, cls: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The summed loss, and the sums to log."""
        objective = self.objective
        masked = cells[:, self.masking.visible(self.net.patches) :]
        scale = self.net.width**-0.5 if objective.scale is None else objective.scale

        # Each masked patch predicts its own target.
        patch_targets = take(targets, masked)
        patch_weight = objective.regression * objective.regression_factor * scale
        patch_loss = patch_weight * self._error(patches, patch_targets)

        # CLS predicts the mean target of its image. fairseq multiplies this loss by a micro-batch's masked patches,
        # rows x H. A fixed `cls_rows` lets the batch be split.
        rows = objective.cls_rows or len(cls)
        cls_weight = objective.cls * objective.cls_factor * scale * rows * masked.shape[1]
        cls_loss = cls_weight * self._error(cls, targets.mean(1).repeat_interleave(self.masking.clones, 0))

        count = len(patch_targets)
        sums = {
            "loss_cls": cls_loss,
            "loss_IMAGE_regression": patch_loss,
            "target_var": deviation(patch_targets) * count,
            "pred_var": deviation(patches) * count,
        }
        return patch_loss + cls_loss, sums

    def _error(self, prediction: Tensor, target: Tensor) -> Tensor:
        if self.objective.beta:
            return F.smooth_l1_loss(prediction.float(), target, reduction="sum", beta=self.objective.beta)
        return F.mse_loss(prediction.float(), target, reduction="sum")

    @torch.no_grad()
    def update_teacher(self, decay: float) -> None:
        """The EMA update, in one fused pass. Under FSDP2 both are sharded alike, so each rank averages its shard."""
        teacher = [local(param) for param in self.teacher.parameters()]
        student = [local(param) for param in self.encoder.parameters()]
        old_torch.foreach_lerp_(teacher, student, 1 - decay)


def ema_decay(objective: Objective, update: int, total: int) -> float:
    """The decay of the EMA update that follows `update`. It moves linearly from ema_start to ema_end."""
    anneal_updates = total if objective.ema_updates is None else objective.ema_updates
    progress = min(update / anneal_updates, 1) if anneal_updates else 1
    return objective.ema_start + (objective.ema_end - objective.ema_start) * progress
