"""Residual + LayerNorm, for post-norm blocks."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.plan import Plan
from quintet_kernels.weights import gradient_stores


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
    """LayerNorm(x + branch) of fp32 x [N, D], twice: in fp32 for the residual, and in the plan's type for a product."""
    if plan.triton:
        return _AddLayerNorm.apply(plan, eps, x, branch, weight, bias)
    normed = F.layer_norm(x if branch is None else x + branch, weight.shape, weight, bias, eps)
    return normed, normed.to(plan.dtype)
