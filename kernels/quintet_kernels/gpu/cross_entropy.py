"""Cross-entropy of a chunk of logits, in two passes over each row: the log-sum-exp, then softmax - target."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.tiles import next_power_of_2

LARGEST_BLOCK = 8192


@triton.jit
def _cross_entropy(
    Logits, Targets, Losses, Right, stride, smoothing,
    V: tl.constexpr, W: tl.constexpr, GRAD: tl.constexpr, BLOCK: tl.constexpr,
):
    """V classes in W columns. Masks on memory use W, which is aligned when V is odd."""
    row = tl.program_id(0).to(tl.int64)
    Row = Logits + row * stride
    target = tl.load(Targets + row)
    chosen = tl.load(Row + tl.maximum(target, 0)).to(tl.float32)
    peak = tl.full((), -1e30, tl.float32)
    total = 0.0
    logit_sum = 0.0
    best = 0
    for start in range(0, V, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(Row + cols, cols < W, 0.0).to(tl.float32)
        logit_sum += tl.sum(tl.where(cols < V, x, 0.0))
        x = tl.where(cols < V, x, -1e30)
        top, where = tl.max(x, 0, return_indices=True)
        best = tl.where(top > peak, start + where, best)
        top = tl.maximum(peak, top)
        total = total * tl.exp(peak - top) + tl.sum(tl.exp(x - top))
        peak = top
    lse = peak + tl.log(total)
    other = smoothing / max(V - 1, 1)
    loss = lse - (1 - smoothing - other) * chosen - other * logit_sum
    tl.store(Losses + row, tl.where(target >= 0, loss, 0.0))
    tl.store(Right + row, tl.where(best == target, 1.0, 0.0))
    if GRAD:
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        for start in range(0, W, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            x = tl.load(Row + cols, cols < W, 0.0).to(tl.float32)
            grad = tl.exp(x - lse) - tl.where(cols == target, 1 - smoothing, other)
            tl.store(Row + cols, tl.where((cols < V) & (target >= 0), grad, 0.0).to(Row.dtype.element_ty), cols < W)


def cross_entropy_(
    logits: Tensor, targets: Tensor, classes: int, smoothing: float, grad: bool
) -> tuple[Tensor, Tensor]:
    assert logits.stride(1) == 1
    losses, right = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    block = min(LARGEST_BLOCK, next_power_of_2(logits.shape[1]))
    _cross_entropy[(len(logits),)](
        logits, targets.contiguous(), losses, right, logits.stride(0), float(smoothing),
        classes, logits.shape[1], grad, block, num_warps=max(4, block // 512),
    )
    return losses, right
