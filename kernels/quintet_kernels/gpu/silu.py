"""SwiGLU: silu(gate) * up. With s = sigmoid(gate), silu' = s + silu (1 - s)."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.blocks import TILE_COLS, TILE_ROWS, new_blocks, store_both_ways, tile_corner, tile_grid
from quintet_kernels.gpu.rowwise import arguments, finished, load_row, new_operand, shrink_for, sizes, store_row
from quintet_kernels.operand import Blocks, Form, Operand


@triton.jit
def _swiglu(GateUp, Out, Scales, stride, W: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    gate = load_row(GateUp, row * 2 * W, W, BLOCK)
    up = load_row(GateUp, row * 2 * W + W, W, BLOCK)
    store_row(Out, Scales, stride, row, gate * tl.sigmoid(gate) * up, W, BLOCK)


def swiglu(gate_up: Tensor, to: Form) -> Operand:
    width = gate_up.shape[1] // 2
    out = new_operand(gate_up, width, to)
    _swiglu[(len(gate_up),)](gate_up.contiguous(), *arguments(out), **sizes(width))
    return finished(out, to)


@triton.jit
def _gradients(dact, gate, up):
    """Those of gate and up, then the activation."""
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    return dact * up * (sigmoid + silu * (1 - sigmoid)), dact * silu, silu * up


@triton.jit
def _swiglu_backward(
    DAct, GateUp, Grad, GradScales, grad_stride, Act, Scales, stride, W: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    gate = load_row(GateUp, row * 2 * W, W, BLOCK)
    up = load_row(GateUp, row * 2 * W + W, W, BLOCK)
    dgate, dup, act = _gradients(load_row(DAct, row * W, W, BLOCK), gate, up)
    store_row(Act, Scales, stride, row, act, W, BLOCK)
    if GradScales is not None:
        shrink = shrink_for(GradScales, row, tl.maximum(tl.abs(dgate), tl.abs(dup)))
        dgate = dgate * shrink
        dup = dup * shrink
    store_row(Grad, None, grad_stride, row, dgate, W, BLOCK)
    store_row(Grad + W, None, grad_stride, row, dup, W, BLOCK)


@triton.jit
def _mx_swiglu_backward(DAct, GateUp, grad, act, count, W: tl.constexpr):
    """MXFP8 needs no whole row, so a program takes a tile and also writes the transposes."""
    top, left = tile_corner()
    rows = top + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    gate = tl.load(GateUp + rows * 2 * W + cols, rows < count, 0.0).to(tl.float32)
    up = tl.load(GateUp + rows * 2 * W + W + cols, rows < count, 0.0).to(tl.float32)
    dgate, dup, again = _gradients(tl.load(DAct + rows * W + cols, rows < count, 0.0).to(tl.float32), gate, up)
    store_both_ways(act, again, top, left, count, W)
    store_both_ways(grad, dgate, top, left, count, 2 * W)
    store_both_ways(grad, dup, top, left + W, count, 2 * W)


def swiglu_backward(dact: Tensor, gate_up: Tensor, to: Form, again: Form) -> tuple[Operand, Operand]:
    count, width = dact.shape
    inputs = (dact.contiguous(), gate_up.contiguous())
    if isinstance(to, Blocks) and isinstance(again, Blocks) and width % 128 == 0:
        grad, grad_ways = new_blocks(count, 2 * width, to, dact.device)
        act, act_ways = new_blocks(count, width, again, dact.device)
        _mx_swiglu_backward[tile_grid(count, width)](*inputs, grad_ways, act_ways, count, width, num_warps=1)
        return grad, act
    grad = new_operand(dact, 2 * width, to)
    act = new_operand(dact, width, again)
    _swiglu_backward[(count,)](*inputs, *arguments(grad), *arguments(act), **sizes(width))
    return finished(grad, to), finished(act, again)
