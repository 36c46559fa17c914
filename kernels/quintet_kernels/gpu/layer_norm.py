"""Residual + LayerNorm. With r = 1 / deviation, u = (x - mean) r, g = dy w: dx = r (g - mean g - u mean(g u))."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.rowwise import load_row, sizes, store_row, sum_partials, summing_programs
from quintet_kernels.operand import Pair


@triton.jit
def _standardise(x, eps, W: tl.constexpr, BLOCK: tl.constexpr):
    centred = tl.where(tl.arange(0, BLOCK) < W, x - tl.sum(x) / W, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / W + eps)
    return centred * rstd, rstd


@triton.jit
def _add_layer_norm(X, Branch, Weight, Bias, Total, Wide, Narrow, eps, W: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x = load_row(X, row * W, W, BLOCK)
    if Branch is not None:
        x += load_row(Branch, row * W, W, BLOCK)
        store_row(Total, None, W, row, x, W, BLOCK)
    unit, _ = _standardise(x, eps, W, BLOCK)
    y = unit * load_row(Weight, 0, W, BLOCK) + load_row(Bias, 0, W, BLOCK)
    store_row(Wide, None, W, row, y, W, BLOCK)
    store_row(Narrow, None, W, row, y, W, BLOCK)


def add_layer_norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """x + branch, and its norm in fp32 and as `dtype`."""
    x = x.contiguous()
    branch = None if branch is None else branch.contiguous()
    total = x if branch is None else torch.empty_like(x)
    wide = torch.empty_like(x)
    narrow = torch.empty_like(x, dtype=dtype)
    _add_layer_norm[(len(x),)](x, branch, weight, bias, total, wide, narrow, eps, **sizes(x.shape[1]))
    return total, wide, narrow


@triton.jit(do_not_specialize=["count"])
def _layer_norm_backward(
    DWide, DNarrow, Total, Weight, DX, DBranch, Partial, count, eps, W: tl.constexpr, BLOCK: tl.constexpr
):
    weight = load_row(Weight, 0, W, BLOCK)
    dweight = tl.zeros((BLOCK,), tl.float32)
    dbias = tl.zeros((BLOCK,), tl.float32)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        unit, rstd = _standardise(load_row(Total, row * W, W, BLOCK), eps, W, BLOCK)
        dy = load_row(DWide, row * W, W, BLOCK) + load_row(DNarrow, row * W, W, BLOCK)
        dweight += dy * unit
        dbias += dy
        g = dy * weight
        dx = rstd * (g - tl.sum(g) / W - unit * (tl.sum(g * unit) / W))
        store_row(DX, None, W, row, dx, W, BLOCK)
        store_row(DBranch, None, W, row, dx, W, BLOCK)
    store_row(Partial, None, W, 2 * tl.program_id(0), dweight, W, BLOCK)
    store_row(Partial, None, W, 2 * tl.program_id(0) + 1, dbias, W, BLOCK)


def layer_norm_backward(
    dwide: Tensor, dnarrow: Tensor, total: Tensor, weight: Tensor, eps: float, into: Pair | None = None
) -> tuple[Tensor, ...]:
    """Gradients of x, the branch, the weight and the bias."""
    count, width = total.shape
    dx = torch.empty_like(total)
    dbranch = torch.empty_like(total, dtype=dnarrow.dtype)
    partial = total.new_empty(summing_programs(total), 2, width)
    inputs = (dwide.contiguous(), dnarrow.contiguous(), total, weight)
    _layer_norm_backward[(len(partial),)](*inputs, dx, dbranch, partial, count, eps, **sizes(width))
    return dx, dbranch, *sum_partials(partial, into)
