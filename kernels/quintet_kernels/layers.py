"""Fused runs of a transformer block, with their gradients.

No product's input is kept for backward: the backward kernel of the norm or SwiGLU that made it writes it again,
from values that it reads anyway. Weights are inputs, so that DDP and FSDP2 see them, and are remembered on `ctx` as
the parameters themselves, because recomputation would hand back copies without `.grad`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.operand import Operand
from quintet_kernels.plan import Plan
from quintet_kernels.products import products
from quintet_kernels.rows import Rope

ALIGNMENT = 16  # tensor cores leave their fast path at other widths
Grads = tuple[Tensor | None, ...]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        to = plan.forms
        operand = plan.ops.quantize(x, to.input)
        ctx.plan, ctx.layer = plan, (weight, bias)
        ctx.save_for_backward(*(operand if to.again == to.input else plan.ops.quantize(x, to.again)))
        return products(plan).output(operand, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        plan, product = ctx.plan, products(ctx.plan)
        dy = plan.ops.quantize(grads[0], plan.forms.grad)
        dx = product.input_grad(dy, ctx.layer[0]) if ctx.needs_input_grad[1] else None
        return None, dx, *product.weight_grads(dy, Operand(*ctx.saved_tensors), *ctx.layer)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    """x @ weight.T + bias over the last axis, from fp32 weights, in the plan's recipe."""
    return _Linear.apply(plan, x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, eps: float, x: Tensor, branch: Tensor | None, weight: Tensor) -> Tensor:
        total, normed = plan.ops.add_norm(x, branch, weight, eps, plan.dtype)
        ctx.plan, ctx.eps = plan, eps
        ctx.save_for_backward(total, weight)
        return normed.data

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        (total, weight), dtype = ctx.saved_tensors, ctx.plan.dtype
        dx, dbranch, dweight, _ = ctx.plan.ops.norm_backward(grads[0], None, total, weight, ctx.eps, dtype, dtype)
        return None, None, dx, dbranch.data if ctx.needs_input_grad[3] else None, dweight


def add_norm(x: Tensor, branch: Tensor | None, norm: Norm, plan: Plan) -> Tensor:
    """RMSNorm(x + branch) in the plan's type. x is the fp32 residual [N, D]."""
    return _AddNorm.apply(plan, norm.eps, x, branch, norm.weight)


class _NormQkv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, eps: float, rope: Rope, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, branch, norm, weight, bias, gains = inputs
        total, normed = plan.ops.add_norm(x, branch, norm, eps, plan.forms.input)
        qkv = products(plan).output(normed, weight, bias)
        ctx.plan, ctx.eps, ctx.rope, ctx.layer = plan, eps, rope, (weight, bias)
        ctx.save_for_backward(total, norm, gains, None if gains is None else qkv)
        return total, plan.ops.rotate(qkv, rope, gains, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        plan, product, (dtotal, dout) = ctx.plan, products(ctx.plan), grads
        total, norm, gains, qkv = ctx.saved_tensors
        dqkv, dgains = plan.ops.rotate_backward(dout, qkv, ctx.rope, gains, ctx.eps, plan.forms.grad)
        dx, dbranch, dnorm, normed = plan.ops.norm_backward(
            product.input_grad(dqkv, ctx.layer[0]), dtotal, total, norm, ctx.eps, plan.forms.again, plan.dtype
        )
        dlayer = product.weight_grads(dqkv, normed, *ctx.layer)
        return None, None, None, dx, dbranch.data if ctx.needs_input_grad[4] else None, dnorm, *dlayer, dgains


def norm_qkv(
    x: Tensor, branch: Tensor | None, norm: Norm, qkv: Linear, rope: Rope, gains: Tensor | None, plan: Plan
) -> tuple[Tensor, Tensor]:
    """A block up to attention: the residual x + branch, and its normed, projected and rotated q, k, v.

    `gains` [2, head size] are the weights of a q/k norm, which shares the norm's epsilon.
    """
    return _NormQkv.apply(plan, norm.eps, rope, x, branch, norm.weight, *qkv, gains)


class _BlockTail(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, eps: float, x: Tensor, mixed: Tensor, norm: Tensor, *layers: Any) -> Grads:
        ops, product, to = plan.ops, products(plan), plan.forms.input
        out, up, down = layers[0:2], layers[2:4], layers[4:6]
        total, normed = ops.add_norm(x, product.output(ops.quantize(mixed, to), *out), norm, eps, to)
        gate_up = product.output(normed, *up)
        ctx.plan, ctx.eps, ctx.layers = plan, eps, (out, up, down)
        ctx.save_for_backward(mixed, total, norm, gate_up)
        return total, product.output(ops.swiglu(gate_up, to), *down)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        ops, product, to = ctx.plan.ops, products(ctx.plan), ctx.plan.forms
        (mixed, total, norm, gate_up), (out, up, down) = ctx.saved_tensors, ctx.layers
        dtotal, dy = grads[0], ops.quantize(grads[1], to.grad)
        dgate_up, act = ops.swiglu_backward(product.input_grad(dy, down[0]), gate_up, to.grad, to.again)
        ddown = product.weight_grads(dy, act, *down)
        dx, dy, dnorm, normed = ops.norm_backward(
            product.input_grad(dgate_up, up[0]), dtotal, total, norm, ctx.eps, to.again, to.grad
        )
        dup = product.weight_grads(dgate_up, normed, *up)
        dout = product.weight_grads(dy, ops.quantize(mixed, to.again), *out)
        return None, None, dx, product.input_grad(dy, out[0]), dnorm, *dout, *dup, *ddown


def block_tail(
    x: Tensor, mixed: Tensor, out: Linear, norm: Norm, gate_up: Linear, down: Linear, plan: Plan
) -> tuple[Tensor, Tensor]:
    """A block after attention: the residual x + out(mixed), and the SwiGLU branch that the next norm adds to it."""
    # Padding copies the weights, which pays only when there are more tokens than weight columns.
    if plan.triton and (spare := -down.weight.shape[1] % ALIGNMENT) and len(x) >= x.shape[1]:
        weight = F.pad(gate_up.weight.unflatten(0, (2, -1)), (0, 0, 0, spare)).flatten(0, 1)
        bias = None if gate_up.bias is None else F.pad(gate_up.bias.view(2, -1), (0, spare)).flatten()
        gate_up, down = Linear(weight, bias), Linear(F.pad(down.weight, (0, spare)), down.bias)
    return _BlockTail.apply(plan, norm.eps, x, mixed, norm.weight, *out, *gate_up, *down)
