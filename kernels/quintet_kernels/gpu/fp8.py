"""Casts to FP8 that no other kernel can take along: of rows, and of a transpose."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.blocks import mx_quantize
from quintet_kernels.gpu.rowwise import arguments, load_row, new_operand, sizes, store_row
from quintet_kernels.gpu.tma import aligned_empty
from quintet_kernels.operand import FP8, Blocks, Form, Operand

TILE = 128


@triton.jit
def _quantize(X, Out, Scales, stride, W: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    store_row(Out, Scales, stride, row, load_row(X, row * W, W, BLOCK), W, BLOCK)


def quantize(x: Tensor, to: Form) -> Operand:
    if isinstance(to, Blocks):
        return mx_quantize(x, to)
    if to != FP8:
        return Operand(x.to(to))
    out = new_operand(x, x.shape[1], to)
    _quantize[(len(x),)](x.contiguous(), *arguments(out), **sizes(x.shape[1]))
    return out


@triton.jit
def _transpose(X, Out, Factor, height, width, row_stride, col_stride, out_stride, TILE: tl.constexpr):
    rows = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    cols = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = (rows < height)[:, None] & (cols < width)[None, :]
    x = tl.load(X + rows[:, None] * row_stride + cols[None, :] * col_stride, inside, 0.0)
    if Factor is not None:
        x = x.to(tl.float32) * tl.load(Factor + rows, rows < height, 0.0)[:, None]
    # Up to the padded end, so that the stores stay 16 bytes wide at any height.
    wanted = (cols < width)[:, None] & (rows < out_stride)[None, :]
    tl.store(Out + cols[:, None] * out_stride + rows[None, :], x.to(tl.float8e4nv).T, wanted)


def transpose(x: Tensor, factor: Tensor | None = None) -> Tensor:
    height, width = x.shape
    out = aligned_empty(width, height, FP8, x.device)
    factor = None if factor is None else factor.contiguous()
    grid = (triton.cdiv(width, TILE), triton.cdiv(height, TILE))
    _transpose[grid](x, out, factor, height, width, *x.stride(), out.stride(0), TILE, num_warps=8)
    return out
