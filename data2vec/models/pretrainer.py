"""data2vec 2.0: from a few patches, a student predicts what its own moving average makes of the whole image.

B images, N = B x clones rows, L patches, K visible and H masked ones, D hidden size, C decoder channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data2vec.models.encoder import build_encoder, encoder_activations, encoder_attention, encoder_flops, encoder_shapes
from data2vec.models.reference import NO_DROPOUT, pool, take
from data2vec.settings import Decoding, Dropouts, Masking, Network, Objective
from quintet_kernels import Plan, Shapes, graphs, linear

EPS = 1e-5
SUMS = ("loss_cls", "loss_IMAGE_regression", "target_var", "pred_var")


def layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS)


def instance_norm(x: Tensor) -> Tensor:
    """Normalises each channel over the patches of [..., L, D]."""
    centred = x - x.mean(-2, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-2, keepdim=True) + EPS)


def deviation(x: Tensor) -> Tensor:
    """The standard deviation of each channel over the rows, averaged. fairseq logs it as a variance."""
    x = x.detach()
    count = len(x)
    mean = x.mean(0, dtype=torch.float32)
    norm = torch.linalg.vector_norm(x, dim=0, dtype=torch.float32)
    variance = (norm.square() - count * mean.square()).clamp_min(0) / max(1, count - 1)
    return (variance + 1e-6).sqrt().mean()


class Decoder(nn.Module):
    """A few grouped convolutions over the grid of patches, which fill in the masked ones."""

    def __init__(self, net: Network, decoding: Decoding, plan: Plan, activation_checkpointing: bool) -> None:
        super().__init__()
        self.side = net.side
        self.decoding = decoding
        self.plan = plan
        self.activation_checkpointing = activation_checkpointing
        widths = [net.hidden_size] + [decoding.width] * (decoding.layers - 1)
        self.convs = nn.ModuleList(
            nn.Conv2d(width, decoding.width, decoding.kernel, groups=decoding.groups) for width in widths
        )
        self.proj = nn.Linear(decoding.width, net.hidden_size)

    def forward(self, outputs: Tensor, grid: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """Puts `outputs` [N, K, D] into the noise `grid` [N, L, D], and predicts the masked patches: [N H, D]."""
        outputs = F.dropout(outputs.to(grid.dtype), self.decoding.dropout, self.training)
        x = grid.scatter_(1, visible[..., None].expand_as(outputs), outputs)
        x = x.unflatten(1, (self.side, self.side))
        for conv in self.convs:
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(self._layer, conv, x, use_reentrant=False)
            else:
                x = self._layer(conv, x)
        x = take(x.flatten(1, 2), masked)  # [N H, C]
        if self.plan.plain:
            return self.proj(x)
        # Predictions meet the loss directly, so like a language model's head they stay out of FP8.
        return linear(x, self.proj.weight, self.proj.bias, replace(self.plan, fp8=None))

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
    """The student, its decoder and the teacher, whose frozen fp32 weights are sharded and saved with the rest."""

    def __init__(
        self,
        net: Network,
        dropouts: Dropouts,
        masking: Masking,
        decoding: Decoding,
        objective: Objective,
        plan: Plan,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.net = net
        self.masking = masking
        self.objective = objective
        self.plan = plan
        self.encoder = build_encoder(net, dropouts, plan, activation_checkpointing)
        self.decoder = Decoder(net, decoding, plan, activation_checkpointing)
        self.teacher = build_encoder(net, NO_DROPOUT, plan).requires_grad_(False).eval()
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
        loss_weight: float = 1.0,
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
        if loss_weight != 1:
            loss = loss * loss_weight
            sums = {name: total * loss_weight for name, total in sums.items()}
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
        shape = (len(seeds), self.masking.clones, self.net.patches, self.net.hidden_size)
        grid = torch.empty(shape, dtype=self.plan.dtype, device=device)
        rng = torch.Generator(device)
        for clones, seed in zip(grid, seeds):
            rng.manual_seed(seed)
            clones.normal_(0, self.masking.noise, generator=rng)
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
        scale = self.net.hidden_size**-0.5 if objective.scale is None else objective.scale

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


def pretraining_flops(net: Network, masking: Masking, decoding: Decoding) -> float:
    """The FLOPs for one image: the teacher's forward pass, and each clone's forward and backward."""
    visible = masking.visible(net.patches)
    in_channels = net.hidden_size + (decoding.layers - 1) * decoding.width  # of all the decoder's layers together
    convolutions = 2 * net.patches * in_channels * decoding.width // decoding.groups * decoding.kernel**2
    projection = 2 * (net.patches - visible) * decoding.width * net.hidden_size
    student = encoder_flops(net, 1 + visible) + convolutions + projection
    teacher = encoder_flops(net, 1 + net.patches)
    return teacher + 3 * masking.clones * student


def pretraining_activations(
    net: Network, masking: Masking, decoding: Decoding, images: int, plan: Plan, activation_checkpointing: bool
) -> int:
    """The bytes that a micro-batch of `images` keeps for backward."""
    itemsize = torch.finfo(plan.dtype).bits // 8
    rows = images * masking.clones
    visible = masking.visible(net.patches)
    encoder = encoder_activations(net, rows * (1 + visible), plan, activation_checkpointing)
    decoder_tensors = decoding.layers + 3 if activation_checkpointing else 3 * decoding.layers
    decoder = rows * net.patches * decoding.width * decoder_tensors * itemsize
    loss = rows * (net.patches - visible) * net.hidden_size * (12 + 2 * itemsize)
    return encoder + decoder + loss


def pretraining_shapes(net: Network, masking: Masking, images: int, dropout: float) -> Shapes:
    """The sizes at which kernels are autotuned."""
    student_tokens = 1 + masking.visible(net.patches)
    student = encoder_attention(net, images * masking.clones, student_tokens, dropout, backward=True)
    teacher = encoder_attention(net, images, 1 + net.patches, 0.0, backward=False)
    return encoder_shapes(net, student, teacher)
