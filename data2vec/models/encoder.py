"""The fused encoder: the ViT of `reference.py` on the kernels' ops, and its cost in FLOPs and memory.

B images, N rows, L patches, T tokens in a row, D hidden size.
"""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data2vec.models.reference import NO_DROPOUT, Block, Encoder, Tap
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


class FusedBlock(Block):
    def __init__(
        self, net: Network, dropouts: Dropouts, drop_path: float, plan: Plan, activation_checkpointing: bool
    ) -> None:
        super().__init__(net, dropouts, drop_path)
        self.plan = plan
        self.activation_checkpointing = activation_checkpointing

    def forward(self, x: Tensor, narrow: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        """x is the fp32 residual stream [N T, D], and `narrow` its copy in the compute dtype.

        Returns both for the next block, and the MLP's output, which the teacher's targets are made of.
        """
        if self.activation_checkpointing and torch.is_grad_enabled():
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
        """LayerNorm(x + branch), in fp32 and in the compute dtype."""
        if self.training and self.drop_path:
            branch = self.drop_rows(branch.unflatten(0, (len(rows.lengths), -1))).flatten(0, 1)
        return add_layer_norm(x, branch, norm.weight.float(), norm.bias.float(), norm.eps, self.plan)


class FusedEncoder(Encoder):
    def __init__(self, net: Network, dropouts: Dropouts, plan: Plan, activation_checkpointing: bool = False) -> None:
        self.plan = plan
        super().__init__(net, dropouts, activation_checkpointing)

    def new_block(self, dropouts: Dropouts, drop_path: float) -> Block:
        return FusedBlock(self.net, dropouts, drop_path, self.plan, self.activation_checkpointing)

    def embed_patches(self, images: Tensor) -> Tensor:
        """Patches do not overlap, so the convolution is one matmul."""
        patch = self.net.patch
        rows = images.shape[2] // patch
        columns = images.shape[3] // patch
        grid = images.to(self.plan.dtype).reshape(-1, 3, rows, patch, columns, patch)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(len(images), rows * columns, -1)
        weight = self.patches.weight.flatten(1)
        return linear(patches, weight, self.patches.bias, replace(self.plan, fp8=None))

    def run_blocks(self, x: Tensor, tap: Tap | None) -> Tensor:
        shape = x.shape  # [N, T, D]; the blocks see [N T, D]
        rows = Rows.uniform(shape[0], shape[1], x.device)
        x, narrow = add_layer_norm(x.flatten(0, 1), None, self.norm.weight, self.norm.bias, self.norm.eps, self.plan)
        for number, block in enumerate(self.blocks):
            x, narrow, mlp = block(x, narrow, rows)
            if tap:
                tap(number, x.view(shape), mlp.view(shape))
        return x.view(shape)


def build_encoder(net: Network, dropouts: Dropouts, plan: Plan, activation_checkpointing: bool = False) -> Encoder:
    """The plain encoder under `--kernels plain` and `compile`, and else the fused one."""
    if plan.plain:
        return Encoder(net, dropouts, activation_checkpointing)
    return FusedEncoder(net, dropouts, plan, activation_checkpointing)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, Block)]


def encoder_flops(net: Network, tokens: int) -> float:
    """The FLOPs of one forward pass over a row of `tokens`."""
    return 2.0 * net.blocks * tokens * net.hidden_size * (4 * net.hidden_size + 2 * net.intermediate_size + 2 * tokens)


def encoder_attention(net: Network, rows: int, length: int, dropout: float, backward: bool) -> AttentionShape:
    head_size = net.hidden_size // net.heads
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
        LinearShape(3 * net.hidden_size, net.hidden_size, bias=True),  # qkv
        LinearShape(net.hidden_size, net.hidden_size, bias=True),  # proj
        LinearShape(net.intermediate_size, net.hidden_size, bias=True),  # fc1
        LinearShape(net.hidden_size, net.intermediate_size, bias=True),  # fc2
    )
    return Shapes(net.hidden_size, linears, attentions)


def encoder_activations(net: Network, tokens: int, plan: Plan, activation_checkpointing: bool) -> int:
    """The bytes that backward keeps for `tokens` in all, and without SDPA those of one chunk of attention."""
    itemsize = torch.finfo(plan.dtype).bits // 8
    per_block = 2 * 4 * net.hidden_size + itemsize * (6 * net.hidden_size + 2 * net.intermediate_size)
    scores = old_torch.CHUNK_BYTES if old_torch.IS_OLD else 0
    if activation_checkpointing:  # every block's two inputs, and all of the one block that is being recomputed
        block_inputs = (4 + itemsize) * net.hidden_size
        return tokens * (net.blocks * block_inputs + per_block) + scores
    return tokens * net.blocks * per_block + scores
