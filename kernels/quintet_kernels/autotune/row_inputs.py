"""The arguments with which the layers call each row kernel: a call for each binary that training will launch."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from quintet_kernels import head
from quintet_kernels.operand import FP8, Blocks, Operand
from quintet_kernels.plan import Plan
from quintet_kernels.rows import Rope
from quintet_kernels.shapes import Shapes

EPS = 1e-6
Calls = list[tuple[Any, ...]]


class RowInputs:
    """Each public method has the name of a function in `reference`, and returns argument lists for it."""

    def __init__(self, plan: Plan, shapes: Shapes, tokens: int, device: torch.device, mean: float = 0.0) -> None:
        self.plan = plan
        self.to = plan.forms
        self.shapes = shapes
        self.tokens = tokens
        self.device = device
        self.mean = mean

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).add_(self.mean)

    def _residual(self) -> Tensor:
        return self._random(self.tokens, self.shapes.hidden_size)

    def _activation(self, width: int) -> Tensor:
        return self._random(self.tokens, width).to(self.plan.dtype)

    def add_norm(self) -> Calls:
        x = self._residual()
        branch = self._activation(self.shapes.hidden_size)
        weight = self._random(self.shapes.hidden_size)
        return [
            (x, None, weight, EPS, self.to.input),  # in the first block
            (x, branch, weight, EPS, self.to.input),
            (x, branch, weight, EPS, self.plan.dtype),  # after the last
        ]

    def norm_backward(self) -> Calls:
        dnormed = self._activation(self.shapes.hidden_size)
        dtotal = self._residual()
        saved = (self._residual(), self._random(self.shapes.hidden_size), EPS)
        store = self._random(self.shapes.hidden_size) * self.tokens**0.5  # as large as the sum that is added to it
        return [
            (dnormed, None, *saved, self.plan.dtype, self.plan.dtype),  # after the last block
            (dnormed, dtotal, *saved, self.to.again, self.to.grad),  # before the feed-forward
            (dnormed, dtotal, *saved, self.to.again, self.plan.dtype, store),  # before attention
        ]

    def swiglu(self) -> Calls:
        return [(self._activation(2 * self.shapes.intermediate_size), self.to.input)]

    def swiglu_backward(self) -> Calls:
        hidden = self.shapes.intermediate_size
        return [(self._activation(hidden), self._activation(2 * hidden), self.to.grad, self.to.again)]

    def rotate(self) -> Calls:
        shape = self.shapes.attentions[0]
        qkv = self._activation((shape.heads + 2 * shape.kv_heads) * shape.head_size)
        angles = self._random(self.tokens, shape.head_size // 2)
        rope = Rope(angles.cos(), angles.sin(), shape.heads, shape.kv_heads)
        gains = self._random(2, shape.head_size) if self.shapes.qk_norm else None
        return [(qkv, rope, gains, EPS)]

    def rotate_backward(self) -> Calls:
        [(qkv, rope, gains, _)] = self.rotate()
        return [(self._activation(qkv.shape[1]), None if gains is None else qkv, rope, gains, EPS, self.to.grad)]

    def cross_entropy_(self) -> Calls:
        classes = self.shapes.classes
        columns = math.ceil(classes / head.ALIGNMENT) * head.ALIGNMENT
        targets = torch.randint(classes, (self.tokens,), device=self.device)
        targets[2::5] = -1
        logits = self._activation(columns)
        logits[::2].scatter_(1, targets[::2, None].clamp_min(0), 8.0)  # half are predicted, without a tie
        logits[1::2, 0] = 8.0
        without_grad = (logits.clone(), targets, classes, 0.0, False)
        return [(logits, targets, classes, 0.1, True), without_grad] if self.shapes.backward else [without_grad]

    def add_layer_norm(self) -> Calls:
        x = self._residual()
        rest = (self._random(self.shapes.hidden_size), self._random(self.shapes.hidden_size), EPS, self.plan.dtype)
        return [(x, None, *rest), (x, self._activation(self.shapes.hidden_size), *rest)]

    def layer_norm_backward(self) -> Calls:
        width = self.shapes.hidden_size
        return [(self._residual(), self._activation(width), self._residual(), self._random(width), EPS)]

    def quantize(self) -> Calls:
        # In a SwiGLU block, the norm, RoPE and SwiGLU kernels write the operands of all but the output projection.
        linears = self.shapes.linears[1:2] if self.shapes.intermediate_size else self.shapes.linears
        forms = [(linear.inputs, self.to.input) for linear in linears]
        if self.shapes.backward:
            forms += [(linear.inputs, self.to.again) for linear in linears]
            forms += [(linear.outputs, self.to.grad) for linear in linears]
        calls: Calls = [(self._activation(width), to) for width, to in dict.fromkeys(forms)]
        if self.plan.fp8 == "mx":
            for linear in self.shapes.linears:
                weight = self._random(linear.outputs, linear.inputs)
                calls += [(weight, Blocks.ROWS), (weight, Blocks.COLUMNS)]
        return calls

    def quantize_weight(self) -> Calls:
        return [(self._random(linear.outputs, linear.inputs),) for linear in self.shapes.linears]

    def transpose_pair(self) -> Calls:
        def operand(width: int) -> Operand:
            scales = torch.rand(self.tokens, device=self.device).exp()  # none so small that its token would not count
            return Operand(self._random(self.tokens, width).to(FP8), scales)

        return [(operand(linear.outputs), operand(linear.inputs)) for linear in self.shapes.linears]
