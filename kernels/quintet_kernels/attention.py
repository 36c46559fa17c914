"""Grouped-query attention over packed rows. N tokens, H query heads, G key/value heads, K head size."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.plan import Plan
from quintet_kernels.rows import Rows

KERNEL_HEAD_SIZES = (16, 32, 48, 64, 80, 96, 128)
# cuDNN is faster at these head sizes, but builds a graph for each shape: odd lengths would never reuse one.
CUDNN_HEAD_SIZES, CUDNN_LENGTH_STEP = (64, 128), 512


def attention_twin(qkv: Tensor, rows: Rows, heads: int, kv_heads: int, causal: bool, dropout: float) -> Tensor:
    """The definition: PyTorch's attention on each run of equally long rows."""
    runs = [(length, len(list(same))) for length, same in itertools.groupby(rows.lengths)]
    grouped: dict[str, Any] = {"enable_gqa": True} if heads != kv_heads else {}  # torch 2.1 has no such argument
    outputs = []
    for part, (length, count) in zip(qkv.split([length * count for length, count in runs]), runs):
        q, k, v = part.reshape(count, length, heads + 2 * kv_heads, -1).split([heads, kv_heads, kv_heads], 2)
        y = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout_p=dropout, is_causal=causal, **grouped
        )
        outputs.append(y.transpose(1, 2).reshape(count * length, -1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, plan: Plan, *layout: Any) -> Tensor:
        out, lse = plan.ops.attention_forward(qkv, *layout)
        ctx.plan, ctx.layout = plan, layout
        ctx.save_for_backward(qkv, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dqkv = ctx.plan.ops.attention_backward(grads[0], *ctx.saved_tensors, *ctx.layout)
        return dqkv, None, *(None for _ in ctx.layout)


def attention(
    qkv: Tensor, rows: Rows, heads: int, kv_heads: int, plan: Plan, causal: bool = True, dropout: float = 0.0
) -> Tensor:
    """Attention within each row, [N, (H + 2G) K] -> [N, H K]. `dropout` acts on the probabilities."""
    size, length = qkv.shape[1] // (heads + 2 * kv_heads), rows.lengths[0]
    if not plan.triton or size not in KERNEL_HEAD_SIZES or qkv.dtype == torch.float32:
        return attention_twin(qkv, rows, heads, kv_heads, causal, dropout)
    regular = length % CUDNN_LENGTH_STEP == 0 and len(set(rows.lengths)) == 1
    if plan.cudnn and size in CUDNN_HEAD_SIZES and regular and not dropout:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return attention_twin(qkv.contiguous(), rows, heads, kv_heads, causal, dropout)
    seed = int(torch.randint(2**31 - 1, (), device="cpu")) if dropout else 0
    return _Attention.apply(qkv, plan, rows, heads, kv_heads, causal, dropout, seed)
