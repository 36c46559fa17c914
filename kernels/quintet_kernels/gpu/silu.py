"""SwiGLU: silu(gate) * up. With s = sigmoid(gate), silu' = s + silu (1 - s)."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.rowwise import arguments, load_row, new_operand, shrink_for, sizes, store_row
from quintet_kernels.operand import Operand


@triton.jit
def _swiglu(GateUp, Out, Scales, stride, W: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    gate, up = load_row(GateUp, row * 2 * W, W, BLOCK), load_row(GateUp, row * 2 * W + W, W, BLOCK)
    store_row(Out, Scales, stride, row, gate * tl.sigmoid(gate) * up, W, BLOCK)


def swiglu(gate_up: Tensor, to: torch.dtype) -> Operand:
    width = gate_up.shape[1] // 2
    out = new_operand(gate_up, width, to)
    _swiglu[(len(gate_up),)](gate_up.contiguous(), *arguments(out), **sizes(width))
    return out


@triton.jit
def _swiglu_backward(
    DAct, GateUp, Grad, GradScales, grad_stride, Act, Scales, stride, W: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    gate, up = load_row(GateUp, row * 2 * W, W, BLOCK), load_row(GateUp, row * 2 * W + W, W, BLOCK)
    dact, sigmoid = load_row(DAct, row * W, W, BLOCK), tl.sigmoid(gate)
    silu = gate * sigmoid
    dgate, dup = dact * up * (sigmoid + silu * (1 - sigmoid)), dact * silu
    store_row(Act, Scales, stride, row, silu * up, W, BLOCK)
    if GradScales is not None:
        shrink = shrink_for(GradScales, row, tl.maximum(tl.abs(dgate), tl.abs(dup)))
        dgate, dup = dgate * shrink, dup * shrink
    store_row(Grad, None, grad_stride, row, dgate, W, BLOCK)
    store_row(Grad + W, None, grad_stride, row, dup, W, BLOCK)


def swiglu_backward(dact: Tensor, gate_up: Tensor, to: torch.dtype) -> tuple[Operand, Operand]:
    width = dact.shape[1]
    grad, act = new_operand(dact, 2 * width, to), new_operand(dact, width, to)
    inputs = (dact.contiguous(), gate_up.contiguous())
    _swiglu_backward[(len(dact),)](*inputs, *arguments(grad), *arguments(act), **sizes(width))
    return grad, act
