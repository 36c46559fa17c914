"""The post-norm ViT. B images, N rows, L patches, K visible patches, T tokens in a row (CLS first), D width."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data2vec.settings import Dropouts, Network
from quintet_kernels import (
    AttentionShape,
    LinearShape,
    Plan,
    Rows,
    Shapes,
    add_layer_norm,
    attention,
    linear,
    old_torch,
)

# ImageNet's statistics, by RGB channel.
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
NO_DROPOUT = Dropouts(0.0, 0.0, 0.0, 0.0)


def position_table(side: int, width: int, grid: tuple[int, int] | None = None) -> Tensor:
    """Fixed 2D sinusoidal position embeddings [L, D]: sines and cosines of the column, then of the row.

    Another `grid` of rows and columns is spread over the same `side` x `side` positions, which is exact interpolation.
    """
    quarter = width // 4
    frequencies = 10000.0 ** -(np.arange(quarter) / quarter)
    centres = [(np.arange(count) + 0.5) * (side / count) - 0.5 for count in grid or (side, side)]
    rows, columns = np.meshgrid(*centres, indexing="ij")
    row_angles = np.outer(rows, frequencies)
    column_angles = np.outer(columns, frequencies)
    table = np.hstack([np.sin(column_angles), np.cos(column_angles), np.sin(row_angles), np.cos(row_angles)])
    return torch.tensor(table, dtype=torch.float32)


_other_position_table = functools.lru_cache(maxsize=4)(position_table)


def drop_path_rates(net: Network) -> list[float]:
    """Each block's drop path (stochastic depth) probability. The prenet has a ramp of its own."""
    prenet = np.linspace(net.prenet_first_drop, net.prenet_last_drop, net.prenet_depth)
    rest = np.linspace(net.first_drop, net.last_drop, net.depth)
    return [*prenet.tolist(), *rest.tolist()]


def take(x: Tensor, cells: Tensor) -> Tensor:
    """Gathers the patches `cells` [N, K] from x [M, L, D], as [N K, D]. Each grid of x serves N / M adjacent rows."""
    grids, patches = x.shape[:2]
    starts = torch.arange(0, grids * patches, patches, device=x.device)
    indices = cells.reshape(grids, -1) + starts[:, None]
    return x.flatten(0, 1).index_select(0, indices.flatten())


def pool(tokens: Tensor, how: str) -> Tensor:
    """[B, T, D] -> [B, D]: the `mean` of the patches, or `cls`."""
    return tokens[:, 0] if how == "cls" else tokens[:, 1:].mean(1)


class Block(nn.Module):
    def __init__(self, net: Network, dropouts: Dropouts, drop_path: float, plan: Plan, recompute: bool) -> None:
        super().__init__()
        self.heads = net.heads
        self.dropouts = dropouts
        self.drop_path = drop_path
        self.plan = plan
        self.recompute = recompute  # activation checkpointing
        self.fused_rows = {"qkv.weight": [net.width] * 3}  # the matrices that Muon sees in it
        self.norm1 = nn.LayerNorm(net.width, net.eps)
        self.qkv = nn.Linear(net.width, 3 * net.width)
        self.proj = nn.Linear(net.width, net.width)
        self.norm2 = nn.LayerNorm(net.width, net.eps)
        self.fc1 = nn.Linear(net.width, net.hidden)
        self.fc2 = nn.Linear(net.hidden, net.width)
        for layer in (self.qkv, self.proj, self.fc1, self.fc2):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, narrow: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """x is the fp32 residual stream [N T, D], and `narrow` its copy in the compute dtype.

        Returns both for the next block, and the MLP's output, which the teacher's targets are made of.
        """
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._forward, x, narrow, rows, use_reentrant=False)
        return self._forward(x, narrow, rows)

    def _forward(self, x: Tensor, narrow: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        dropouts = self.dropouts if self.training else NO_DROPOUT

        qkv = self._linear(self.qkv, narrow)
        attended = attention(qkv, rows, self.heads, self.heads, self.plan, causal=False, dropout=dropouts.attention)
        x, narrow = self._add_norm(self.norm1, x, self._linear(self.proj, attended, dropouts.projection), rows)

        hidden = F.gelu(self._linear(self.fc1, narrow))
        hidden = F.dropout(hidden, dropouts.activation)
        mlp = self._linear(self.fc2, hidden, dropouts.activation)
        x, narrow = self._add_norm(self.norm2, x, F.dropout(mlp, dropouts.post_mlp), rows)
        return x, narrow, mlp

    def _linear(self, layer: nn.Linear, x: Tensor, dropout: float = 0.0) -> Tensor:
        y = linear(x, layer.weight, layer.bias.float(), self.plan)  # FSDP2 gathers all of a block in 16 bits
        return F.dropout(y, dropout) if dropout else y

    def _add_norm(self, norm: nn.LayerNorm, x: Tensor, branch: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """LayerNorm(x + branch), in fp32 and in the compute dtype. Drop path zeroes the branch of whole rows."""
        if self.training and self.drop_path:
            kept = F.dropout(branch.new_ones(len(rows.lengths), 1, 1), self.drop_path)
            branch = (branch.unflatten(0, (len(kept), -1)) * kept).flatten(0, 1)
        return add_layer_norm(x, branch, norm.weight.float(), norm.bias.float(), norm.eps, self.plan)


class Encoder(nn.Module):
    positions: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, net: Network, dropouts: Dropouts, plan: Plan, recompute: bool = False) -> None:
        super().__init__()
        self.net = net
        self.plan = plan
        init_cls = torch.zeros if net.zero_cls else torch.randn
        self.cls = nn.Parameter(init_cls(1, 1, net.width))
        self.patches = nn.Conv2d(3, net.width, net.patch, net.patch)
        nn.init.xavier_uniform_(self.patches.weight.view(net.width, -1))
        self.norm = nn.LayerNorm(net.width, net.eps)
        self.blocks = nn.ModuleList(
            Block(net, dropouts, drop_path, plan, recompute) for drop_path in drop_path_rates(net)
        )
        self.register_buffer("positions", position_table(net.side, net.width), persistent=False)
        self.register_buffer("mean", 255 * torch.tensor(MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(STD).view(3, 1, 1), persistent=False)

    def forward(
        self, images: Tensor, visible: Tensor | None = None, tap: Callable[[int, Tensor, Tensor], None] | None = None
    ) -> Tensor:
        """Features [N, T, D]. `visible` [N, K] picks each row's patches; an image's rows are adjacent.

        `tap` sees each block's number, its output and its MLP's output.
        """
        x = self._embed(images)
        if visible is not None:
            x = take(x, visible).view(*visible.shape, -1)
        x = torch.cat([self.cls.expand(len(x), -1, -1), x], 1)
        shape = x.shape  # [N, T, D]; the blocks see [N T, D]
        rows = Rows.uniform(shape[0], shape[1], x.device)
        x, narrow = add_layer_norm(x.flatten(0, 1), None, self.norm.weight, self.norm.bias, self.norm.eps, self.plan)
        for number, block in enumerate(self.blocks):
            x, narrow, mlp = block(x, narrow, rows)
            if tap:
                tap(number, x.view(shape), mlp.view(shape))
        return x.view(shape)

    def _embed(self, images: Tensor) -> Tensor:
        """[B, 3, height, width] -> fp32 [B, L, D]. Patches do not overlap, so the convolution is one matrix product."""
        patch = self.net.patch
        if images.ndim != 4 or images.shape[1] != 3 or any(side % patch or not side for side in images.shape[2:]):
            raise ValueError(
                f"this model takes images [B, 3, height, width] whose sides {patch} divides, not {list(images.shape)}"
            )
        rows = images.shape[2] // patch
        columns = images.shape[3] // patch
        if images.dtype == torch.uint8:
            images = (images - self.mean) / self.std
        grid = images.to(self.plan.dtype).reshape(-1, 3, rows, patch, columns, patch)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(len(images), rows * columns, -1)
        weight = self.patches.weight.flatten(1)
        embedded = linear(patches, weight, self.patches.bias, replace(self.plan, fp8=None))
        return embedded + self.positions_for(rows, columns)

    def positions_for(self, rows: int, columns: int) -> Tensor:
        """The position embeddings [L, D] of a grid of patches."""
        if rows == columns == self.net.side:
            return self.positions
        return _other_position_table(self.net.side, self.net.width, (rows, columns)).to(self.positions)

    def keep_blocks(self, count: int | None) -> Encoder:
        """Drops the blocks after the first `count`, so that the features are that block's."""
        self.blocks = self.blocks[:count]
        return self


def encoder_flops(net: Network, tokens: int) -> float:
    """The FLOPs of one forward pass over a row of `tokens`."""
    return 2.0 * net.blocks * tokens * net.width * (4 * net.width + 2 * net.hidden + 2 * tokens)


def encoder_attention(net: Network, rows: int, length: int, dropout: float, backward: bool) -> AttentionShape:
    head_size = net.width // net.heads
    return AttentionShape(
        rows=rows,
        length=length,
        heads=net.heads,
        kv_heads=net.heads,
        head_size=head_size,
        causal=False,
        dropout=dropout,
        backward=backward,
    )


def encoder_shapes(net: Network, *attentions: AttentionShape) -> Shapes:
    """The sizes at which the blocks call the ops."""
    linears = (
        LinearShape(3 * net.width, net.width, bias=True),  # qkv
        LinearShape(net.width, net.width, bias=True),  # proj
        LinearShape(net.hidden, net.width, bias=True),  # fc1
        LinearShape(net.width, net.hidden, bias=True),  # fc2
    )
    return Shapes(net.width, linears, attentions)


def encoder_activations(net: Network, tokens: int, plan: Plan, recompute: bool) -> int:
    """The bytes that backward keeps for `tokens` in all, and without SDPA those of one chunk of attention."""
    itemsize = torch.finfo(plan.dtype).bits // 8
    per_block = 2 * 4 * net.width + itemsize * (6 * net.width + 2 * net.hidden)
    scores = old_torch.CHUNK_BYTES if old_torch.IS_OLD else 0
    if recompute:  # every block's two inputs, and all of the one block that is being recomputed
        block_inputs = (4 + itemsize) * net.width
        return tokens * (net.blocks * block_inputs + per_block) + scores
    return tokens * net.blocks * per_block + scores
