"""What the row kernels share. A program holds one whole row, so that it can give the row its own FP8 scale."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels import operand
from quintet_kernels.gpu import tiles
from quintet_kernels.gpu.blocks import empty_blocks, mx_quantize, store_blocks
from quintet_kernels.gpu.tiles import cdiv, next_power_of_2
from quintet_kernels.gpu.tma import aligned_empty
from quintet_kernels.operand import Blocks, Form, Operand, Pair

FP8_MAX_RECIPROCAL = tl.constexpr(operand.FP8_MAX_RECIPROCAL)
SMALLEST_PEAK = tl.constexpr(operand.SMALLEST_PEAK)
ROWS = tl.constexpr(128)
COLUMNS = tl.constexpr(32)


@triton.jit
def load_row(X, start, W: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    return tl.load(X + start + cols, cols < W, 0.0).to(tl.float32)


@triton.jit
def fp8_scale(magnitudes):
    """The scale that maps the largest of them to FP8's largest value."""
    return tl.maximum(tl.max(magnitudes), SMALLEST_PEAK) * FP8_MAX_RECIPROCAL


@triton.jit
def shrink_for(Scales, row, magnitudes):
    """Stores the row's FP8 scale, and returns what to multiply its values by."""
    scale = fp8_scale(magnitudes)
    tl.store(Scales + row, scale)
    return tl.div_rn(1.0, scale)  # on a GPU, `/` may be two bits off


@triton.jit
def store_row(Out, Scales, stride, row, x, W: tl.constexpr, BLOCK: tl.constexpr):
    """Writes a row of an operand: as FP8 if it has scales, and as MXFP8 if those are bytes. x is zero past W."""
    cols = tl.arange(0, BLOCK)
    if Scales is None:
        tl.store(Out + row * stride + cols, x.to(Out.dtype.element_ty), cols < W)
    elif Scales.dtype.element_ty == tl.uint8:
        store_blocks(Out, Scales, stride, tl.reshape(x, (1, BLOCK)), row, 0, row + 1, W)
    else:
        tl.store(Out + row * stride + cols, (x * shrink_for(Scales, row, tl.abs(x))).to(tl.float8e4nv), cols < W)


def new_operand(like: Tensor, width: int, to: Form) -> Operand:
    """Room for a result with as many rows as `like`. Blocks down a column span programs: those wait in its type."""
    rows = like.shape[0]
    if to == Blocks.ROWS:
        return empty_blocks(rows, width, like.device)
    if isinstance(to, Blocks):
        return Operand(like.new_empty(rows, width))
    if to != operand.FP8:
        return Operand(like.new_empty(rows, width, dtype=to))
    return Operand(aligned_empty(rows, width, to, like.device), like.new_empty(rows, dtype=torch.float32))


def finished(x: Operand, to: Form) -> Operand:
    """What a kernel wrote into `new_operand`, in the form `to`."""
    return mx_quantize(x.data, to) if isinstance(to, Blocks) and x.scale is None else x


def arguments(x: Operand) -> tuple[Tensor, Tensor | None, int]:
    """The first three arguments of `store_row`."""
    return x.data, x.scale, x.data.stride(0)


@functools.cache
def sizes(width: int) -> dict[str, Any]:
    block = max(128, next_power_of_2(width))  # MXFP8 fills whole tiles of 128
    if block > 8192:
        warps = 16
    elif block > 2048:
        warps = 8
    else:
        warps = 4
    return {"W": width, "BLOCK": block, "num_warps": warps}


def summing_programs(x: Tensor) -> int:
    """Programs of a kernel that also sums over rows: each takes many rows, and writes one partial sum."""
    return min(len(x), 4 * tiles.processors(x.device))




@triton.jit
def _sum_part(Partial, Out, count, add, STRIDE: tl.constexpr, W: tl.constexpr):
    cols = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        totals += tl.load(Partial + rows * STRIDE + cols[None, :], (rows < count) & (cols < W)[None, :], 0.0)
    before = tl.load(Out + cols, (cols < W) & (add != 0), 0.0)
    tl.store(Out + cols, before + tl.sum(totals, 0), cols < W)


# One binary serves a new gradient, and one that lies anywhere in DDP's buckets.
@triton.jit(do_not_specialize=["count", "add"], do_not_specialize_on_alignment=["First", "Second"])
def _sum_partials(Partial, First, Second, count, add, PARTS: tl.constexpr, W: tl.constexpr):
    _sum_part(Partial, First, count, add, PARTS * W, W)
    if PARTS == 2:
        _sum_part(Partial + W, Second, count, add, PARTS * W, W)


def sum_partials(partial: Tensor, into: Pair | None) -> Pair:
    """[programs, 1 or 2, W] -> [1 or 2, W], as a new tensor or added to the vectors `into`."""
    count, parts, width = partial.shape
    sums = partial.new_empty(parts, width) if into is None else into
    add = 0 if into is None else 1
    _sum_partials[(cdiv(width, COLUMNS.value),)](partial, sums[0], sums[-1], count, add, parts, width)
    return sums
