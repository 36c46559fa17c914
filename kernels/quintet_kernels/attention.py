"""Grouped-query attention over packed rows. N tokens, H query heads, G key/value heads, K head size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quintet_kernels import graphs, vendor
from quintet_kernels.choices import (
    ATTENTION,
    ATTENTION_WITHOUT_GRAD,
    CUDNN,
    CUDNN_PADDED,
    FLASH,
    REFERENCE,
    TRITON,
    Kernel,
)
from quintet_kernels.plan import Plan
from quintet_kernels.rows import Rows
from quintet_kernels.sdpa import LARGEST_FLASH_HEAD, sdpa_by_runs

KERNEL_HEAD_SIZES = (16, 32, 48, 64, 80, 96, 128)
# cuDNN is faster at these head sizes, but builds a plan for each shape: odd lengths would never reuse one.
CUDNN_HEAD_SIZES = (64, 128)
CUDNN_LENGTH_STEP = 512
# The op of packed rows in a CUDA graph. It has a choice of its own, because cuDNN needs the rows' lengths on the host.
ATTENTION_IN_A_GRAPH = "attention in a graph"


def attention_reference(qkv: Tensor, rows: Rows, heads: int, kv_heads: int, causal: bool, dropout: float) -> Tensor:
    """The definition: PyTorch's attention on each run of equally long rows."""
    return sdpa_by_runs(qkv, rows.lengths, heads, kv_heads, causal, dropout)


WITH_TORCHS_BACKWARD = {
    REFERENCE: attention_reference,
    FLASH: vendor.flash_attention,
    CUDNN: vendor.cudnn_attention,
    CUDNN_PADDED: vendor.padded_cudnn_attention,
}


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, plan: Plan, kernel: Kernel, *layout: Any) -> Tensor:
        out, lse = plan.ops.attention_forward(qkv, *layout, chosen_tiles=kernel.tiles)
        ctx.plan = plan
        ctx.kernel = kernel
        ctx.layout = layout
        ctx.save_for_backward(qkv, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ops = ctx.plan.ops
        dqkv = ops.attention_backward(grads[0], *ctx.saved_tensors, *ctx.layout, chosen_tiles=ctx.kernel.tiles)
        return dqkv, None, None, *(None for _ in ctx.layout)


def flash_takes(head_size: int) -> bool:
    return head_size % 8 == 0 and head_size <= LARGEST_FLASH_HEAD


def default_attention(plan: Plan, head_size: int, lengths: tuple[int, ...], dropout: float) -> Kernel:
    """The table's kernel: what runs where autotuning has not chosen, and what wins a near tie."""
    if plan.dtype == torch.float32:
        return REFERENCE
    regular = lengths[0] % CUDNN_LENGTH_STEP == 0 and len(set(lengths)) == 1
    # On an H200 cuDNN beat flash at each head size that was tried, and our own kernels at two.
    cudnn_head_sizes = KERNEL_HEAD_SIZES if plan.vendor else CUDNN_HEAD_SIZES
    if plan.cudnn and head_size in cudnn_head_sizes and regular and not dropout:
        return CUDNN
    if plan.vendor:
        return FLASH if flash_takes(head_size) else REFERENCE
    return TRITON if plan.triton and head_size in KERNEL_HEAD_SIZES else REFERENCE


def reads_lengths_on_device(kernel: Kernel) -> bool:
    """Whether one recording of the kernel serves packed rows of any lengths."""
    return kernel.name in (TRITON.name, FLASH.name)


def _bounded_rows_kernel(plan: Plan, head_size: int) -> Kernel:
    chosen = plan.chosen(ATTENTION_IN_A_GRAPH, ATTENTION)
    return chosen or default_attention(plan, head_size, lengths=(1, 2), dropout=0.0)


def takes_bounded_rows(plan: Plan, head_size: int) -> bool:
    """Whether the plan has a kernel for packed rows in a CUDA graph."""
    return plan.dtype != torch.float32 and reads_lengths_on_device(_bounded_rows_kernel(plan, head_size))


def _dropout_seed(device: torch.device) -> Tensor | int:
    if graphs.in_section():
        return torch.randint(2**31 - 1, (), dtype=torch.int32, device=device)
    return int(torch.randint(2**31 - 1, (), device="cpu"))  # which costs no launch


def attention(
    qkv: Tensor, rows: Rows, heads: int, kv_heads: int, plan: Plan, causal: bool = True, dropout: float = 0.0
) -> Tensor:
    """Attention within each row, [N, (H + 2G) K] -> [N, H K]. `dropout` acts on the probabilities."""
    head_size = qkv.shape[1] // (heads + 2 * kv_heads)
    kernel = plan.chosen(ATTENTION) if qkv.requires_grad else plan.chosen(ATTENTION_WITHOUT_GRAD, ATTENTION)
    if qkv.dtype == torch.float32:
        kernel = REFERENCE
    elif rows.is_bounded:
        kernel = _bounded_rows_kernel(plan, head_size)
    elif kernel is None:
        kernel = default_attention(plan, head_size, rows.lengths, dropout)
    if kernel in WITH_TORCHS_BACKWARD:
        return WITH_TORCHS_BACKWARD[kernel](qkv, rows, heads, kv_heads, causal, dropout)
    seed = _dropout_seed(qkv.device) if dropout else 0
    return _Attention.apply(qkv, plan, kernel, rows, heads, kv_heads, causal, dropout, seed)
