"""Casts to FP8 that no other kernel can take along: of rows, of weights, and of transposes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels import operand
from quintet_kernels.gpu.blocks import mx_quantize
from quintet_kernels.gpu.rowwise import arguments, fp8_scale, load_row, new_operand, sizes, store_row
from quintet_kernels.gpu.tiles import cdiv
from quintet_kernels.gpu.tma import aligned_empty
from quintet_kernels.operand import FP8, Blocks, Form, Operand

TILE = 128
SMALLEST_NORMAL = tl.constexpr(operand.SMALLEST_NORMAL)
PEAK_PROGRAMS = 512  # that search a weight for its largest value
SEARCH_BLOCK = tl.constexpr(4096)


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
def _load_tile(X, height, width, row_stride, col_stride, TILE: tl.constexpr):
    rows = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    cols = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = (rows < height)[:, None] & (cols < width)[None, :]
    return tl.load(X + rows[:, None] * row_stride + cols[None, :] * col_stride, inside, 0.0), rows, cols


@triton.jit
def _store_tile(Out, x, rows, cols, height, stride):
    """Up to each row's padded end, so that the stores stay 16 bytes wide at any width."""
    tl.store(Out + rows[:, None] * stride + cols[None, :], x, (rows < height)[:, None] & (cols < stride)[None, :])


@triton.jit
def _is_first_program():
    return (tl.program_id(0) == 0) & (tl.program_id(1) == 0)


def _tile_grid(x: Tensor) -> tuple[int, int]:
    return cdiv(x.shape[1], TILE), cdiv(x.shape[0], TILE)


def _empty_transpose(x: Tensor) -> Tensor:
    return aligned_empty(x.shape[1], x.shape[0], FP8, x.device)


@triton.jit
def _transpose(X, Out, Factor, height, width, row_stride, col_stride, out_stride, TILE: tl.constexpr):
    x, rows, cols = _load_tile(X, height, width, row_stride, col_stride, TILE)
    if Factor is not None:
        x = x.to(tl.float32) * tl.load(Factor + rows, rows < height, 0.0)[:, None]
    _store_tile(Out, x.to(tl.float8e4nv).T, cols, rows, width, out_stride)


def transpose(x: Tensor, factor: Tensor | None = None) -> Tensor:
    out = _empty_transpose(x)
    factor = None if factor is None else factor.contiguous()
    _transpose[_tile_grid(x)](x, out, factor, *x.shape, *x.stride(), out.stride(0), TILE, num_warps=8)
    return out


@triton.jit
def _joint_scales(DyScales, XScales, rows, height):
    return tl.load(DyScales + rows, rows < height, 0.0) * tl.load(XScales + rows, rows < height, 0.0)


@triton.jit
def _transpose_gradient(
    Dy, Out, DyScales, XScales, Largest, height, width, row_stride, col_stride, out_stride, TILE: tl.constexpr
):
    """Its first program also finds the largest joint scale, for the launch that follows."""
    dy, rows, cols = _load_tile(Dy, height, width, row_stride, col_stride, TILE)
    _store_tile(Out, dy.T, cols, rows, width, out_stride)
    if _is_first_program():
        peaks = tl.zeros((SEARCH_BLOCK,), tl.float32)
        for start in range(0, height, SEARCH_BLOCK):
            peaks = tl.maximum(peaks, _joint_scales(DyScales, XScales, start + tl.arange(0, SEARCH_BLOCK), height))
        tl.store(Largest, tl.maximum(tl.max(peaks), SMALLEST_NORMAL))


@triton.jit
def _transpose_input(
    X, Out, DyScales, XScales, Largest, height, width, row_stride, col_stride, out_stride, TILE: tl.constexpr
):
    x, rows, cols = _load_tile(X, height, width, row_stride, col_stride, TILE)
    factor = tl.div_rn(_joint_scales(DyScales, XScales, rows, height), tl.load(Largest))
    _store_tile(Out, (x.to(tl.float32) * factor[:, None]).to(tl.float8e4nv).T, cols, rows, width, out_stride)


def transpose_pair(dy: Operand, x: Operand) -> tuple[Operand, Operand]:
    largest = torch.empty((), dtype=torch.float32, device=x.data.device)
    outs = []
    for kernel, data in ((_transpose_gradient, dy.data), (_transpose_input, x.data)):
        out = _empty_transpose(data)
        layout = (*data.shape, *data.stride(), out.stride(0))
        kernel[_tile_grid(data)](data, out, dy.scale, x.scale, largest, *layout, TILE, num_warps=8)
        outs.append(out)
    return Operand(outs[0]), Operand(outs[1], largest)


@triton.jit
def _weight_peaks(Weight, Peaks, count):
    peaks = tl.zeros((SEARCH_BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(count, SEARCH_BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * SEARCH_BLOCK + tl.arange(0, SEARCH_BLOCK)
        peaks = tl.maximum(peaks, tl.abs(tl.load(Weight + at, at < count, 0.0).to(tl.float32)))
    tl.store(Peaks + tl.program_id(0), tl.max(peaks))


@triton.jit
def _quantize_weight(
    Weight, Out, Turned, Peaks, Scale, count, height, width, out_stride, turned_stride,
    PEAKS: tl.constexpr, TILE: tl.constexpr,
):
    at = tl.arange(0, PEAKS)
    scale = fp8_scale(tl.load(Peaks + at, at < count, 0.0))
    if _is_first_program():
        tl.store(Scale, scale)
    weight, rows, cols = _load_tile(Weight, height, width, width, 1, TILE)
    quantized = (weight.to(tl.float32) * tl.div_rn(1.0, scale)).to(tl.float8e4nv)
    _store_tile(Out, quantized, rows, cols, height, out_stride)
    _store_tile(Turned, quantized.T, cols, rows, width, turned_stride)


def quantize_weight(weight: Tensor) -> tuple[Operand, Operand]:
    weight = weight.contiguous()
    programs = min(PEAK_PROGRAMS, cdiv(weight.numel(), SEARCH_BLOCK.value))
    peaks = weight.new_empty(programs, dtype=torch.float32)
    _weight_peaks[(programs,)](weight, peaks, weight.numel(), num_warps=8)

    scale = peaks.new_empty(())
    out = aligned_empty(len(weight), weight.shape[1], FP8, weight.device)
    turned = _empty_transpose(weight)
    layout = (*weight.shape, out.stride(0), turned.stride(0))
    _quantize_weight[_tile_grid(weight)](
        weight, out, turned, peaks, scale, programs, *layout, PEAK_PROGRAMS, TILE, num_warps=8
    )
    return Operand(out, scale), Operand(turned, scale)
