"""A linear layer's three matmuls, in each recipe. x is [N, in], dy is [N, out], the weight [out, in]."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels import cpu, reference, vendor
from quintet_kernels.choices import (
    ADD_MATMUL,
    ADDMM,
    INPUT_GRAD,
    ONEDNN,
    OUTPUT,
    REFERENCE,
    SCALED_MM,
    TRITON,
    WEIGHT_GRAD,
    Kernel,
    matmul_op,
)
from quintet_kernels.operand import Blocks, Operand
from quintet_kernels.plan import Plan
from quintet_kernels.weights import converted, gradient_store, is_decoding


def default_matmul(plan: Plan) -> Kernel:
    """The table's kernel for FP8 matmuls: what runs where autotuning has not chosen, and what wins a near tie."""
    if not plan.triton:
        return REFERENCE
    return SCALED_MM if plan.vendor else TRITON


def fp8_matmul(plan: Plan, role: str, outputs: int, inputs: int) -> Callable[..., Tensor]:
    """The `gemm` or `mx_gemm` that the plan has for one matmul of a weight [outputs, inputs]."""
    kernel = plan.chosen(matmul_op(role, outputs, inputs), role) or default_matmul(plan)
    name = "mx_gemm" if plan.fp8 == "mx" else "gemm"
    if kernel == REFERENCE:
        return getattr(reference, name)
    if kernel == SCALED_MM:
        return getattr(vendor, name)
    ours = getattr(plan.ops, name)
    return functools.partial(ours, tile=kernel.tiles[0]) if kernel.tiles else ours


def takes_onednn(plan: Plan, role: str, a: Tensor, b: Tensor) -> bool:
    """Whether the plan sends the matmul of these two matrices to oneDNN."""
    return plan.choices.get(role) == ONEDNN and min(*a.shape, *b.shape) >= cpu.THINNEST


def output_matmul(plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, of plain matrices."""
    if takes_onednn(plan, OUTPUT, x, weight):
        return cpu.onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def input_grad_matmul(plan: Plan, dy: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """dy @ weight, of plain matrices."""
    if takes_onednn(plan, INPUT_GRAD, dy, weight):
        dx = cpu.onednn_linear(dy, weight.T)
        return dx if out is None else out.copy_(dx)
    return torch.mm(dy, weight, out=out)


def add_matmul(plan: Plan, a: Tensor, b: Tensor, into: Tensor | None) -> Tensor:
    """a @ b of plain matrices in fp32, or added into the fp32 `into`."""
    if plan.chosen(ADD_MATMUL) == ADDMM:
        return vendor.add_matmul(a, b, into)
    if takes_onednn(plan, WEIGHT_GRAD, a, b):
        product = cpu.onednn_linear(a, b.T)
        return product if into is None else into.add_(product)
    return reference.add_matmul(a, b, into)


class Plain:
    """The vendor's matmuls, in the plan's 16- or 32-bit type."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.dtype = plan.dtype
        self.ops = plan.ops

    def output(self, x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_decoding() and self.dtype == torch.float32 and not weight.is_cuda and len(x.data) <= cpu.FEW_ROWS:
            return cpu.decoding_linear(weight, bias)(x.data)
        return output_matmul(self.plan, x.data, self._cast(weight), None if bias is None else self._cast(bias))

    def input_grad(self, dy: Operand, weight: Tensor) -> Tensor:
        return input_grad_matmul(self.plan, dy.data, self._cast(weight))

    def weight_grads(
        self, dy: Operand, x: Operand, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Gradients of weight and bias. The weight's is None if it is frozen, or was added in place."""
        dbias = None
        if bias is not None and bias.requires_grad:
            dbias = self._column_sums(dy)
        if not weight.requires_grad:
            return None, dbias
        into = gradient_store(weight)
        dweight = self._outer(dy, x, into)
        return dweight if into is None else None, dbias

    def _outer(self, dy: Operand, x: Operand, into: Tensor | None) -> Tensor:
        """dy.T @ x, the sum over tokens."""
        return add_matmul(self.plan, dy.data.T, x.data, into)

    def _column_sums(self, dy: Operand) -> Tensor:
        values = dy.data if dy.scale is None else dy.values()
        return values.sum(0, dtype=torch.float32)

    def _cast(self, weight: Tensor) -> Tensor:
        return converted(weight, self.dtype, lambda w: w.to(self.dtype))


class RowScaled(Plain):
    """FP8 with a scale for each row of an activation, and one for a weight."""

    def output(self, x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
        quantized, _ = converted(weight, "rows", self.ops.quantize_weight)
        gemm = fp8_matmul(self.plan, OUTPUT, *weight.shape)
        return gemm(x, quantized, self.dtype, bias)

    def input_grad(self, dy: Operand, weight: Tensor) -> Tensor:
        _, transposed = converted(weight, "rows", self.ops.quantize_weight)
        gemm = fp8_matmul(self.plan, INPUT_GRAD, *weight.shape)
        return gemm(dy, transposed, self.dtype)

    def _outer(self, dy: Operand, x: Operand, into: Tensor | None) -> Tensor:
        dy_transposed, x_transposed = self.ops.transpose_pair(dy, x)
        gemm = fp8_matmul(self.plan, WEIGHT_GRAD, dy.data.shape[1], x.data.shape[1])
        return gemm(dy_transposed, x_transposed, torch.float32, None, into)


class BlockScaled(Plain):
    """MXFP8. For the weight's gradient, x comes transposed, and dy brings its transpose along."""

    def output(self, x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
        gemm = fp8_matmul(self.plan, OUTPUT, *weight.shape)
        return gemm(x, self._quantized(weight, Blocks.ROWS), self.dtype, bias)

    def input_grad(self, dy: Operand, weight: Tensor) -> Tensor:
        gemm = fp8_matmul(self.plan, INPUT_GRAD, *weight.shape)
        return gemm(dy, self._quantized(weight, Blocks.COLUMNS), self.dtype)

    def _outer(self, dy: Operand, x: Operand, into: Tensor | None) -> Tensor:
        gemm = fp8_matmul(self.plan, WEIGHT_GRAD, dy.data.shape[1], len(x.data))
        return gemm(dy.turned, x, torch.float32, None, into)

    def _column_sums(self, dy: Operand) -> Tensor:
        ones = torch.ones(1, len(dy.data), device=dy.data.device)
        return self._outer(dy, self.ops.quantize(ones, Blocks.ROWS), None)[:, 0]

    def _quantized(self, weight: Tensor, to: Blocks) -> Operand:
        return converted(weight, to, lambda w: self.ops.quantize(w, to))


def matmuls(plan: Plan) -> Plain:
    return {None: Plain, "rows": RowScaled, "mx": BlockScaled}[plan.fp8](plan)
