"""Fused runs of a transformer block, with their gradients.

No matmul's input is kept for backward: the backward kernel of the norm or SwiGLU that made it writes it again,
from values that it reads anyway. Weights are inputs, so that DDP and FSDP2 see them, and are remembered on `ctx` as
the parameters themselves, because activation checkpointing would hand back copies without `.grad`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels import low_rank
from quintet_kernels.low_rank import Adapter
from quintet_kernels.matmul import matmuls
from quintet_kernels.operand import Form, Operand, Pair
from quintet_kernels.plan import Plan
from quintet_kernels.rows import Rope
from quintet_kernels.weights import gradient_store, gradient_stores

ALIGNMENT = 16  # tensor cores leave their fast path at other widths
Adapters = Sequence[Adapter]  # LoRA's, of one linear layer; they need a plan without FP8
Grads = tuple[Optional[Tensor], ...]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        forms = plan.forms
        operand = plan.ops.quantize(x, forms.input)
        for_weight_grad = operand if forms.again == forms.input else plan.ops.quantize(x, forms.again)
        ctx.plan = plan
        ctx.layer = Linear(weight, bias)
        ctx.save_for_backward(*for_weight_grad)
        return matmuls(plan).output(operand, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        plan = ctx.plan
        matmul = matmuls(plan)
        dy = plan.ops.quantize(grads[0], plan.forms.grad)
        dx = matmul.input_grad(dy, ctx.layer.weight) if ctx.needs_input_grad[1] else None
        dweight, dbias = matmul.weight_grads(dy, Operand(*ctx.saved_tensors), *ctx.layer)
        return None, dx, dweight, dbias


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    """x @ weight.T + bias over the last axis, from fp32 weights, in the plan's recipe."""
    return _Linear.apply(plan, x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def _norm_backward(
    plan: Plan, norm: Norm, dnormed: Tensor, dtotal: Tensor | None, total: Tensor, to: Form, branch: Form
) -> tuple[Tensor, Operand, Tensor | None, Operand]:
    """The op's results. The weight's gradient is None if it was added in place."""
    into = gradient_store(norm.weight)
    dx, dbranch, dweight, normed = plan.ops.norm_backward(dnormed, dtotal, total, *norm, to, branch, into)
    return dx, dbranch, dweight if into is None else None, normed


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, eps: float, x: Tensor, branch: Tensor | None, weight: Tensor) -> Tensor:
        total, normed = plan.ops.add_norm(x, branch, weight, eps, plan.dtype)
        ctx.plan = plan
        ctx.norm = Norm(weight, eps)
        ctx.save_for_backward(total)
        return normed.data

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        (total,) = ctx.saved_tensors
        dtype = ctx.plan.dtype
        dx, dbranch, dweight, _ = _norm_backward(ctx.plan, ctx.norm, grads[0], None, total, dtype, dtype)
        return None, None, dx, dbranch.data if ctx.needs_input_grad[3] else None, dweight


def add_norm(x: Tensor, branch: Tensor | None, norm: Norm, plan: Plan) -> Tensor:
    """RMSNorm(x + branch) in the plan's type. x is the fp32 residual [N, D]."""
    return _AddNorm.apply(plan, norm.eps, x, branch, norm.weight)


class _NormQkv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, eps: float, rope: Rope, adapters: Adapters, *inputs: Any) -> Grads:
        x, branch, norm_weight, weight, bias, q_gain, k_gain = inputs[:7]  # the adapters' matrices follow
        gains = None if q_gain is None else (q_gain, k_gain)
        total, normed = plan.ops.add_norm(x, branch, norm_weight, eps, plan.forms.input)
        qkv = matmuls(plan).output(normed, weight, bias)
        for_adapters = low_rank.add_output_(qkv, normed.data, adapters, plan)
        ctx.plan = plan
        ctx.norm = Norm(norm_weight, eps)
        ctx.gains = gains
        ctx.rope = rope
        ctx.layer = Linear(weight, bias)
        ctx.adapters = adapters
        ctx.save_for_backward(total, None if gains is None else qkv, *for_adapters)
        return total, plan.ops.rotate(qkv, rope, gains, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        plan = ctx.plan
        matmul = matmuls(plan)
        dtotal, drotated = grads
        total, qkv, *for_adapters = ctx.saved_tensors
        lora = low_rank.Backward(ctx.adapters, iter(for_adapters), plan)
        into = gradient_stores(*ctx.gains) if ctx.gains else None
        dqkv, dgains = plan.ops.rotate_backward(drotated, qkv, ctx.rope, ctx.gains, ctx.norm.eps, plan.forms.grad, into)
        if dgains is None or into:
            dgains = (None, None)
        dnormed = matmul.input_grad(dqkv, ctx.layer.weight)
        lora.add_input_grad_(dnormed, dqkv.data)
        dx, dbranch, dnorm_weight, normed = _norm_backward(
            plan, ctx.norm, dnormed, dtotal, total, to=plan.forms.again, branch=plan.dtype
        )
        del dnormed
        dweight, dbias = matmul.weight_grads(dqkv, normed, *ctx.layer)
        dadapters = lora.weight_grads(dqkv.data, normed.data)
        dprevious = dbranch.data if ctx.needs_input_grad[5] else None
        return None, None, None, None, dx, dprevious, dnorm_weight, dweight, dbias, *dgains, *dadapters


def norm_qkv(
    x: Tensor,
    branch: Tensor | None,
    norm: Norm,
    qkv: Linear,
    rope: Rope,
    gains: Pair | None,
    plan: Plan,
    adapters: Adapters = (),
) -> tuple[Tensor, Tensor]:
    """A block up to attention: the residual x + branch, and its normed, projected and rotated q, k, v.

    `gains` are the weights of q's and of k's norm, each [head size], which share the norm's epsilon.
    """
    matrices = low_rank.parameters(adapters)
    q_gain, k_gain = (None, None) if gains is None else gains
    return _NormQkv.apply(plan, norm.eps, rope, adapters, x, branch, norm.weight, *qkv, q_gain, k_gain, *matrices)


class _BlockTail(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, eps: float, adapters: Sequence[Adapters], *inputs: Any) -> Grads:
        x, attended, norm_weight, *layers = inputs  # after the layers come the adapters' matrices
        out_adapters, up_adapters, down_adapters = adapters
        ops = plan.ops
        matmul = matmuls(plan)
        form = plan.forms.input
        out = Linear(*layers[0:2])
        up = Linear(*layers[2:4])
        down = Linear(*layers[4:6])

        projected = matmul.output(ops.quantize(attended, form), *out)
        for_adapters = low_rank.add_output_(projected, attended, out_adapters, plan)
        total, normed = ops.add_norm(x, projected, norm_weight, eps, form)
        del projected  # as soon as it is used, here and below: these are the largest tensors of a block
        gate_up = matmul.output(normed, *up)
        for_adapters += low_rank.add_output_(gate_up, normed.data, up_adapters, plan)
        activation = ops.swiglu(gate_up, form)
        branch = matmul.output(activation, *down)
        for_adapters += low_rank.add_output_(branch, activation.data, down_adapters, plan)
        ctx.plan = plan
        ctx.norm = Norm(norm_weight, eps)
        ctx.layers = (out, up, down)
        ctx.adapters = adapters
        ctx.save_for_backward(attended, total, gate_up, *for_adapters)
        return total, branch

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        ops = ctx.plan.ops
        matmul = matmuls(ctx.plan)
        forms = ctx.plan.forms
        attended, total, gate_up, *for_adapters = ctx.saved_tensors
        out, up, down = ctx.layers
        remaining = iter(for_adapters)
        out_lora, up_lora, down_lora = (low_rank.Backward(one, remaining, ctx.plan) for one in ctx.adapters)
        dtotal, dbranch = grads

        # The down projection and SwiGLU, whose kernel also makes the activation again.
        dy = ops.quantize(dbranch, forms.grad)
        dactivation = matmul.input_grad(dy, down.weight)
        down_lora.add_input_grad_(dactivation, dy.data)
        dgate_up, activation = ops.swiglu_backward(dactivation, gate_up, forms.grad, forms.again)
        del dactivation
        ddown = matmul.weight_grads(dy, activation, *down)
        ddown_adapters = down_lora.weight_grads(dy.data, activation.data)

        # The gate and up projections and the norm, whose kernel also makes their input again.
        dnormed = matmul.input_grad(dgate_up, up.weight)
        up_lora.add_input_grad_(dnormed, dgate_up.data)
        dx, dy, dnorm_weight, normed = _norm_backward(
            ctx.plan, ctx.norm, dnormed, dtotal, total, to=forms.again, branch=forms.grad
        )
        del dnormed
        dup = matmul.weight_grads(dgate_up, normed, *up)
        dup_adapters = up_lora.weight_grads(dgate_up.data, normed.data)

        # Attention's output projection.
        dout = matmul.weight_grads(dy, ops.quantize(attended, forms.again), *out)
        dattended = matmul.input_grad(dy, out.weight)
        out_lora.add_input_grad_(dattended, dy.data)
        dadapters = [*out_lora.weight_grads(dy.data, attended), *dup_adapters, *ddown_adapters]
        return None, None, None, dx, dattended, dnorm_weight, *dout, *dup, *ddown, *dadapters


def block_tail(
    x: Tensor,
    mixed: Tensor,
    out: Linear,
    norm: Norm,
    gate_up: Linear,
    down: Linear,
    plan: Plan,
    adapters: Sequence[Adapters] = ((), (), ()),
) -> tuple[Tensor, Tensor]:
    """A block after attention, whose output is `mixed`.

    Returns the residual x + out(mixed), and the SwiGLU feed-forward's output, which the next norm adds to it.
    `adapters` are those of out, gate_up and down.
    """
    matrices = [matrix for of_layer in adapters for matrix in low_rank.parameters(of_layer)]
    padding = -down.weight.shape[1] % ALIGNMENT
    # Padding copies the weights, which pays only when there are more tokens than weight columns.
    if plan.triton and padding and len(x) >= x.shape[1] and not matrices:
        weight = F.pad(gate_up.weight.unflatten(0, (2, -1)), (0, 0, 0, padding)).flatten(0, 1)
        bias = None if gate_up.bias is None else F.pad(gate_up.bias.view(2, -1), (0, padding)).flatten()
        gate_up = Linear(weight, bias)
        down = Linear(F.pad(down.weight, (0, padding)), down.bias)
    return _BlockTail.apply(plan, norm.eps, adapters, x, mixed, norm.weight, *out, *gate_up, *down, *matrices)


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, eps: float, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, branch, weight, bias = inputs
        total, wide, narrow = plan.ops.add_layer_norm(x, branch, weight, bias, eps, plan.dtype)
        ctx.plan = plan
        ctx.eps = eps
        ctx.params = (weight, bias)
        ctx.save_for_backward(total, weight)
        return wide, narrow

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        into = gradient_stores(*ctx.params)
        dx, dbranch, *dparams = ctx.plan.ops.layer_norm_backward(*grads, *ctx.saved_tensors, ctx.eps, into)
        if into:
            dparams = [None, None]
        return None, None, dx, dbranch if ctx.needs_input_grad[3] else None, *dparams


def add_layer_norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor, eps: float, plan: Plan
) -> tuple[Tensor, Tensor]:
    """LayerNorm(x + branch) of fp32 x [N, D], twice: in fp32 for the residual, and in the plan's type for a matmul."""
    if plan.triton:
        return _AddLayerNorm.apply(plan, eps, x, branch, weight, bias)
    normed = F.layer_norm(x if branch is None else x + branch, weight.shape, weight, bias, eps)
    return normed, normed.to(plan.dtype)
