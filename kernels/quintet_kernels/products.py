"""A linear layer's three matrix products, in each recipe. x is [N, in], dy is [N, out], the weight [out, in]."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.operand import FP8_MAX, SMALLEST_PEAK, Blocks, Operand
from quintet_kernels.plan import Plan
from quintet_kernels.weights import converted, gradient_store


class Plain:
    """The vendor's products, in the plan's 16- or 32-bit type."""

    def __init__(self, plan: Plan) -> None:
        self.dtype, self.ops = plan.dtype, plan.ops

    def output(self, x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x.data, self._cast(weight), None if bias is None else self._cast(bias))

    def input_grad(self, dy: Operand, weight: Tensor) -> Tensor:
        return dy.data @ self._cast(weight)

    def weight_grads(
        self, dy: Operand, x: Operand, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Gradients of weight and bias. The weight's is None if it is frozen, or was added in place."""
        dbias = self._column_sums(dy) if bias is not None and bias.requires_grad else None
        if not weight.requires_grad:
            return None, dbias
        into = gradient_store(weight)
        dweight = self._outer(dy, x, into)
        return dweight if into is None else None, dbias

    def _outer(self, dy: Operand, x: Operand, into: Tensor | None) -> Tensor:
        product = dy.data.T @ x.data
        return product.float() if into is None else into.add_(product)

    def _column_sums(self, dy: Operand) -> Tensor:
        return (dy.data if dy.scale is None else dy.values()).sum(0, dtype=torch.float32)

    def _cast(self, weight: Tensor) -> Tensor:
        return converted(weight, self.dtype, lambda w: w.to(self.dtype))


class RowScaled(Plain):
    """FP8 with a scale for each row of an activation, and one for a weight."""

    def output(self, x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.ops.gemm(x, converted(weight, "rows", self._quantize)[0], self.dtype, bias)

    def input_grad(self, dy: Operand, weight: Tensor) -> Tensor:
        return self.ops.gemm(dy, converted(weight, "rows", self._quantize)[1], self.dtype)

    def _outer(self, dy: Operand, x: Operand, into: Tensor | None) -> Tensor:
        # Both row scales lie along the summed axis, so their product is folded into x, relative to its largest.
        assert dy.scale is not None and x.scale is not None
        joint = dy.scale * x.scale
        top = joint.max().clamp_min(torch.finfo(torch.float32).tiny)
        a, b = self.ops.transpose(dy.data), self.ops.transpose(x.data, joint / top)
        return self.ops.gemm(Operand(a), Operand(b, top), torch.float32, None, into)

    def _quantize(self, weight: Tensor) -> tuple[Operand, Operand]:
        """The weight and its transpose: FP8 tensor cores want the summed axis contiguous on both sides."""
        scale = torch.linalg.vector_norm(weight, float("inf")).clamp_min(SMALLEST_PEAK) / FP8_MAX
        turned = self.ops.transpose(weight, scale.reciprocal().expand(len(weight)))
        return Operand(self.ops.transpose(turned), scale), Operand(turned, scale)


class BlockScaled(Plain):
    """MXFP8. For the weight's gradient, x comes transposed, and dy brings its transpose along."""

    def output(self, x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.ops.mx_gemm(x, self._quantized(weight, Blocks.ROWS), self.dtype, bias)

    def input_grad(self, dy: Operand, weight: Tensor) -> Tensor:
        return self.ops.mx_gemm(dy, self._quantized(weight, Blocks.COLUMNS), self.dtype)

    def _outer(self, dy: Operand, x: Operand, into: Tensor | None) -> Tensor:
        return self.ops.mx_gemm(dy.turned, x, torch.float32, None, into)

    def _column_sums(self, dy: Operand) -> Tensor:
        ones = torch.ones(1, len(dy.data), device=dy.data.device)
        return self._outer(dy, self.ops.quantize(ones, Blocks.ROWS), None)[:, 0]

    def _quantized(self, weight: Tensor, to: Blocks) -> Operand:
        return converted(weight, to, lambda w: self.ops.quantize(w, to))


def products(plan: Plan) -> Plain:
    return {None: Plain, "rows": RowScaled, "mx": BlockScaled}[plan.fp8](plan)
