"""data2vec's encoder in plain PyTorch: a ViT with post-norm blocks and fixed sinusoidal positions.

This file is the definition. `--kernels plain` trains it as it stands, so an edit here is an experiment.
The other kernels run `encoder.py`, which has the same parameters and is tested against this model.

B images, N rows (an image under one mask), L patches, K visible patches, T tokens (CLS first), D hidden size, H heads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data2vec.settings import Dropouts, Network

# ImageNet's statistics, by RGB channel.
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
NO_DROPOUT = Dropouts(0.0, 0.0, 0.0, 0.0)
Tap = Callable[[int, Tensor, Tensor], None]  # is called with each block's number, its output and its MLP's output


@functools.lru_cache(maxsize=4)
def _sinusoids(side: int, hidden_size: int, grid: tuple[int, int]) -> np.ndarray:
    quarter = hidden_size // 4
    frequencies = 10000.0 ** -(np.arange(quarter) / quarter)
    centres = [(np.arange(count) + 0.5) * (side / count) - 0.5 for count in grid]
    rows, columns = np.meshgrid(*centres, indexing="ij")
    row_angles = np.outer(rows, frequencies)
    column_angles = np.outer(columns, frequencies)
    return np.hstack([np.sin(column_angles), np.cos(column_angles), np.sin(row_angles), np.cos(row_angles)])


def position_table(side: int, hidden_size: int, grid: tuple[int, int] | None = None) -> Tensor:
    """Fixed 2D sinusoidal position embeddings [L, D]: sines and cosines of the column, then of the row.

    Another `grid` of rows and columns is spread over the same `side` x `side` positions, which is exact interpolation.
    """
    return torch.tensor(_sinusoids(side, hidden_size, grid or (side, side)), dtype=torch.float32)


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


def attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    if hasattr(F, "scaled_dot_product_attention"):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
    scores = q @ k.mT / q.shape[-1] ** 0.5  # torch 1.13 has no SDPA
    return F.dropout(scores.softmax(-1), dropout) @ v


class Block(nn.Module):
    """A post-norm transformer block: attention, then a GELU MLP. Each is added to its input and then normalised."""

    def __init__(self, net: Network, dropouts: Dropouts, drop_path: float) -> None:
        super().__init__()
        self.heads = net.heads
        self.dropouts = dropouts
        self.drop_path = drop_path
        self.stacked_sizes = {"qkv.weight": [net.hidden_size] * 3}  # the matrices that Muon sees in it
        self.norm1 = nn.LayerNorm(net.hidden_size, net.eps)
        self.qkv = nn.Linear(net.hidden_size, 3 * net.hidden_size)
        self.proj = nn.Linear(net.hidden_size, net.hidden_size)
        self.norm2 = nn.LayerNorm(net.hidden_size, net.eps)
        self.fc1 = nn.Linear(net.hidden_size, net.intermediate_size)
        self.fc2 = nn.Linear(net.intermediate_size, net.hidden_size)
        for layer in (self.qkv, self.proj, self.fc1, self.fc2):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[N, T, D] -> the block's output, and its MLP's, which the teacher's targets are made of."""
        dropouts = self.dropouts if self.training else NO_DROPOUT

        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # each [N, H, T, D / H]
        attended = attention(q, k, v, dropouts.attention).transpose(1, 2).flatten(2)
        projected = F.dropout(self.proj(attended), dropouts.projection)
        x = self.norm1(x + self.drop_rows(projected))

        hidden = F.dropout(F.gelu(self.fc1(x)), dropouts.activation)
        mlp = F.dropout(self.fc2(hidden), dropouts.activation)
        x = self.norm2(x + self.drop_rows(F.dropout(mlp, dropouts.post_mlp)))
        return x, mlp

    def drop_rows(self, branch: Tensor) -> Tensor:
        """Drop path (stochastic depth): zeroes the branch [N, T, D] of whole rows."""
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(branch.new_ones(branch.shape[0], 1, 1), self.drop_path)


class Encoder(nn.Module):
    """The ViT, as the student, the teacher and the classifier's backbone."""

    positions: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, net: Network, dropouts: Dropouts, activation_checkpointing: bool = False) -> None:
        super().__init__()
        self.net = net
        self.activation_checkpointing = activation_checkpointing
        init_cls = torch.zeros if net.zero_cls else torch.randn
        self.cls = nn.Parameter(init_cls(1, 1, net.hidden_size))
        self.patches = nn.Conv2d(3, net.hidden_size, net.patch, net.patch)
        nn.init.xavier_uniform_(self.patches.weight.view(net.hidden_size, -1))
        self.norm = nn.LayerNorm(net.hidden_size, net.eps)
        self.blocks = nn.ModuleList(self.new_block(dropouts, drop_path) for drop_path in drop_path_rates(net))
        self.register_buffer("positions", position_table(net.side, net.hidden_size), persistent=False)
        self.register_buffer("mean", 255 * torch.tensor(MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(STD).view(3, 1, 1), persistent=False)

    def new_block(self, dropouts: Dropouts, drop_path: float) -> Block:
        return Block(self.net, dropouts, drop_path)

    def forward(self, images: Tensor, visible: Tensor | None = None, tap: Tap | None = None) -> Tensor:
        """Features [N, T, D]. `visible` [N, K] picks each row's patches; an image's rows are adjacent."""
        patch = self.net.patch
        if images.ndim != 4 or images.shape[1] != 3 or any(side % patch or not side for side in images.shape[2:]):
            raise ValueError(
                f"this model takes images [B, 3, height, width] whose sides {patch} divides, not {list(images.shape)}"
            )
        if images.dtype == torch.uint8:
            images = (images - self.mean) / self.std

        x = self.embed_patches(images) + self.positions_for(images.shape[2] // patch, images.shape[3] // patch)
        if visible is not None:  # the student never computes on masked patches, which is why data2vec 2.0 is fast
            x = take(x, visible).view(*visible.shape, -1)
        x = torch.cat([self.cls.expand(x.shape[0], -1, -1), x], 1)
        return self.run_blocks(x, tap)

    def embed_patches(self, images: Tensor) -> Tensor:
        """[B, 3, height, width] -> [B, L, D]."""
        return self.patches(images.to(self.patches.weight.dtype)).flatten(2).transpose(1, 2)

    def run_blocks(self, x: Tensor, tap: Tap | None) -> Tensor:
        x = self.norm(x)
        for number, block in enumerate(self.blocks):
            if self.activation_checkpointing and torch.is_grad_enabled():
                x, mlp = checkpoint(block, x, use_reentrant=False)
            else:
                x, mlp = block(x)
            if tap:
                tap(number, x, mlp)
        return x

    def positions_for(self, rows: int, columns: int) -> Tensor:
        """The position embeddings [L, D] of a grid of patches."""
        if rows == columns == self.net.side:
            return self.positions
        return position_table(self.net.side, self.net.hidden_size, (rows, columns)).to(self.positions)

    def keep_blocks(self, count: int | None) -> Encoder:
        """Drops the blocks after the first `count`, so that the features are that block's."""
        self.blocks = self.blocks[:count]
        return self
