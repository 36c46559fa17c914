"""The output head and its cross-entropy, in chunks, so that the full logits never exist."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.plan import Plan
from quintet_kernels.weights import converted, gradient_store

# Logits in a chunk. A GPU wants large products; a CPU wants them near its caches.
GPU_CHUNK, CPU_CHUNK = 2**29, 2**22
ALIGNMENT = 64


class HeadLoss(NamedTuple):
    total: Tensor  # the sum over counted targets; the only one with a gradient
    each: Tensor  # [N], 0 where ignored
    right: Tensor  # [N], 1 where the arg-max is the target


def _padded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight or bias as `dtype`. Zero rows align the logits of an odd vocabulary for the tensor cores."""
    spare = -len(weight) % ALIGNMENT if dtype != torch.float32 else 0
    padding = (0, 0) * (weight.ndim - 1) + (0, spare)
    return converted(weight, ("head", dtype), lambda w: F.pad(w.to(dtype), padding) if spare else w.to(dtype))


class _HeadLoss(torch.autograd.Function):
    """Forward also computes the gradients, while a chunk's logits are at hand; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, smoothing: float, grad: bool, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        h, targets, weight, bias = inputs
        table, offsets = _padded(weight, plan.dtype), None if bias is None else _padded(bias, plan.dtype)
        classes = len(weight)
        dh = torch.empty_like(h) if grad else None
        dweight = torch.zeros_like(weight) if grad else None
        dbias = torch.zeros_like(bias) if grad and bias is not None else None
        each, right = h.new_empty(2, len(h), dtype=torch.float32)
        # An unscaled sum over a chunk's tokens can pass fp16's largest value.
        wide = torch.float32 if plan.dtype == torch.float16 else plan.dtype
        size = max(128, (CPU_CHUNK if h.device.type == "cpu" else GPU_CHUNK) // len(table) // 128 * 128)
        for start in range(0, len(h), size):
            at = slice(start, start + size)
            logits = F.linear(h[at], table, offsets)
            each[at], right[at] = plan.ops.cross_entropy_(logits, targets[at], classes, smoothing, grad)
            if dh is not None and dweight is not None:
                torch.mm(logits, table, out=dh[at])
                dweight += (logits.T.to(wide) @ h[at].to(wide))[:classes]
            if dbias is not None:
                dbias += logits.sum(0, dtype=torch.float32)[:classes]
        if smoothing:  # less the entropy of the smoothed target, which makes it a KL divergence
            shares = ((1 - smoothing, 1), (smoothing / (classes - 1), classes - 1))
            each += (targets >= 0) * sum(count * q * math.log(q) for q, count in shares if q)
        ctx.weight = weight
        ctx.save_for_backward(dh, dweight, dbias)
        ctx.mark_non_differentiable(each, right)
        return each.sum(), each, right

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dh, dweight, dbias), scale = ctx.saved_tensors, grads[0]
        if (into := gradient_store(ctx.weight)) is not None:
            into.addcmul_(dweight, scale)
        dweight = dweight * scale if into is None else None
        return None, None, None, dh * scale, None, dweight, None if dbias is None else dbias * scale


def head_loss(
    h: Tensor, targets: Tensor, weight: Tensor, plan: Plan, bias: Tensor | None = None, smoothing: float = 0.0
) -> HeadLoss:
    """Cross-entropy of the logits h @ weight.T + bias, for h [N, D]. Negative targets are ignored.

    With `smoothing` it is KL(q || softmax), where q gives that share to the other classes equally. Never FP8.
    """
    grad = torch.is_grad_enabled() and (h.requires_grad or weight.requires_grad)
    return HeadLoss(*_HeadLoss.apply(plan, smoothing, grad, h.to(plan.dtype).contiguous(), targets, weight, bias))
