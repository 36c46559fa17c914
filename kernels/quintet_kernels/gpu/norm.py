"""Residual + RMSNorm. With r = rsqrt(mean(x^2) + eps), u = x r and g = dy w: dx = r (g - u mean(g u))."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.rowwise import (
    arguments,
    finished,
    load_row,
    new_operand,
    sizes,
    store_row,
    sum_partials,
    summing_programs,
)
from quintet_kernels.operand import Form, Operand


@triton.jit
def _add_norm(X, Branch, Total, Weight, Out, Scales, stride, eps, W: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x = load_row(X, row * W, W, BLOCK)
    if Branch is not None:
        x += load_row(Branch, row * W, W, BLOCK)
        store_row(Total, None, W, row, x, W, BLOCK)
    normed = x * tl.rsqrt(tl.sum(x * x) / W + eps) * load_row(Weight, 0, W, BLOCK)
    store_row(Out, Scales, stride, row, normed, W, BLOCK)


def add_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, to: Form) -> tuple[Tensor, Operand]:
    x = x.contiguous()
    branch = None if branch is None else branch.contiguous()
    total = x if branch is None else torch.empty_like(x)
    out = new_operand(x, x.shape[1], to)
    _add_norm[(len(x),)](x, branch, total, weight.contiguous(), *arguments(out), eps, **sizes(x.shape[1]))
    return total, finished(out, to)


@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    DNormed, DTotal, Total, Weight, DX, Partial, DBranch, BranchScales, branch_stride, Normed, Scales, stride,
    count, eps, W: tl.constexpr, BLOCK: tl.constexpr,
):
    weight = load_row(Weight, 0, W, BLOCK)
    dweight = tl.zeros((BLOCK,), tl.float32)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        x = load_row(Total, row * W, W, BLOCK)
        dy = load_row(DNormed, row * W, W, BLOCK)
        rstd = tl.rsqrt(tl.sum(x * x) / W + eps)
        unit = x * rstd
        store_row(Normed, Scales, stride, row, unit * weight, W, BLOCK)
        dweight += dy * unit
        dx = rstd * (dy * weight - unit * (tl.sum(dy * weight * unit) / W))
        if DTotal is not None:
            dx += load_row(DTotal, row * W, W, BLOCK)
        store_row(DX, None, W, row, dx, W, BLOCK)
        store_row(DBranch, BranchScales, branch_stride, row, dx, W, BLOCK)
    store_row(Partial, None, W, tl.program_id(0), dweight, W, BLOCK)


def norm_backward(
    dnormed: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, eps: float,
    to: Form, branch: Form, into: Tensor | None = None,
) -> tuple[Tensor, Operand, Tensor, Operand]:
    count, width = total.shape
    dx = total.new_empty(count, width)
    partial = total.new_empty(summing_programs(total), 1, width)
    dbranch = new_operand(dnormed, width, branch)
    normed = new_operand(dnormed, width, to)
    inputs = (None if x is None else x.contiguous() for x in (dnormed, dtotal, total, weight))
    outputs = (dx, partial, *arguments(dbranch), *arguments(normed))
    _norm_backward[(len(partial),)](*inputs, *outputs, count, eps, **sizes(width))
    (dweight,) = sum_partials(partial, None if into is None else [into])
    return dx, finished(dbranch, branch), dweight, finished(normed, to)
