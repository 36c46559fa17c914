"""The output head and its cross-entropy, in chunks, so that the full logits never exist."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.choices import ADD_MATMUL, ADDMM, REFERENCE
from quintet_kernels.matmul import add_matmul, input_grad_matmul, output_matmul
from quintet_kernels.plan import Plan
from quintet_kernels.weights import converted, gradient_store

# Logits in a chunk. A GPU wants large matmuls; a CPU wants them near its caches.
GPU_CHUNK = 2**29
CPU_CHUNK = 2**23
REFERENCE_SHARE = 4  # the reference holds two fp32 copies of a chunk, so on a GPU it gets one this many times smaller
ALIGNMENT = 64


class HeadLoss(NamedTuple):
    total: Tensor  # the sum over counted targets; the only one with a gradient
    each: Tensor  # [N], 0 where ignored
    right: Tensor  # [N], 1 where the arg-max is the target


class TrainedRows(NamedTuple):
    """Rows that stand in for those of a frozen head, and get a gradient."""

    ids: Tensor  # [tokens]
    weight: Tensor  # [tokens, D]


def _padded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight or bias as `dtype`. Zero rows align the logits of an odd vocabulary for the tensor cores."""
    rows = -len(weight) % ALIGNMENT if dtype != torch.float32 else 0
    padding = (0, 0) * (weight.ndim - 1) + (0, rows)
    return converted(weight, ("head", dtype), lambda w: F.pad(w.to(dtype), padding) if rows else w.to(dtype))


def _runs_reference(plan: Plan) -> bool:
    return not plan.triton or plan.chosen("cross_entropy_") == REFERENCE


def chunk_rows(columns: int, plan: Plan, device_type: str) -> int:
    """How many tokens' logits exist at a time."""
    if device_type == "cpu":
        logits = CPU_CHUNK
    elif _runs_reference(plan):
        logits = GPU_CHUNK // REFERENCE_SHARE
    else:
        logits = GPU_CHUNK
    return max(128, logits // columns // 128 * 128)


def head_bytes(tokens: int, classes: int, width: int, plan: Plan, frozen: bool = False) -> int:
    """What `head_loss` holds at its peak on a GPU: a chunk of logits, and unless `frozen` the weight's gradient."""
    size = torch.finfo(plan.dtype).bits // 8
    logits = min(tokens, chunk_rows(classes, plan, "cuda")) * classes
    weights = classes * width
    in_the_loss = 8 * logits if _runs_reference(plan) else 0
    if frozen:
        return size * logits + in_the_loss
    if plan.chosen(ADD_MATMUL) == ADDMM:
        in_the_matmul = 0
    elif widens_logits(plan):
        in_the_matmul = 4 * (logits + weights)
    else:
        in_the_matmul = size * weights
    return 4 * weights + size * logits + max(in_the_loss, in_the_matmul)


def widens_logits(plan: Plan) -> bool:
    """Whether the weight's gradient is an fp32 matmul: an unscaled sum over tokens can pass fp16's largest value."""
    return plan.dtype == torch.float16 and plan.chosen(ADD_MATMUL) != ADDMM


def _target_entropy(smoothing: float, classes: int) -> float:
    shares = ((1 - smoothing, 1), (smoothing / (classes - 1), classes - 1))
    return -sum(count * share * math.log(share) for share, count in shares if share)


class _HeadLoss(torch.autograd.Function):
    """Forward also computes the gradients, while a chunk's logits are at hand; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, smoothing: float, grad: bool, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        h, targets, weight, bias, row_ids, rows, token_weights = inputs
        classes = len(weight)
        table = _padded(weight, plan.dtype)
        if rows is not None:
            table = table.index_copy(0, row_ids, rows.to(plan.dtype))
        offsets = None if bias is None else _padded(bias, plan.dtype)
        dh = torch.empty_like(h) if grad else None
        trains_table = grad and weight.requires_grad
        dtable = None if len(h) or not trains_table else torch.zeros_like(weight)  # the first chunk makes it
        drows = torch.zeros_like(rows) if grad and rows is not None else None
        dbias = torch.zeros_like(bias) if grad and bias is not None else None
        each, right = h.new_empty(2, len(h), dtype=torch.float32)
        matmul_type = torch.float32 if widens_logits(plan) else plan.dtype

        size = chunk_rows(len(table), plan, h.device.type)
        for start in range(0, len(h), size):
            at = slice(start, start + size)
            logits = output_matmul(plan, h[at], table, offsets)
            each[at], right[at] = plan.ops.cross_entropy_(logits, targets[at], classes, smoothing, grad)
            if dh is not None:  # the logits have become their own gradient
                if token_weights is not None:
                    logits.mul_(token_weights[at, None])
                input_grad_matmul(plan, logits, table, out=dh[at])
            if trains_table:
                dtable = add_matmul(plan, logits.T.to(matmul_type), h[at].to(matmul_type), dtable)
            if drows is not None:
                add_matmul(plan, logits.index_select(1, row_ids).T.to(matmul_type), h[at].to(matmul_type), drows)
            if dbias is not None:
                dbias += logits.sum(0, dtype=torch.float32)[:classes]
            del logits  # before the next chunk's are made
        if smoothing:  # less the entropy of the smoothed target, which makes it a KL divergence
            each.copy_(torch.where(targets >= 0, each - _target_entropy(smoothing, classes), each))
        if token_weights is not None:
            each.mul_(token_weights)

        ctx.weight = weight
        ctx.save_for_backward(dh, None if dtable is None else dtable[:classes], dbias, drows)
        ctx.mark_non_differentiable(each, right)
        ctx.set_materialize_grads(False)  # or autograd would make zeros for those two
        return each.sum(), each, right

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dh, dweight, dbias, drows = ctx.saved_tensors
        scale = grads[0]
        into = gradient_store(ctx.weight)
        if dweight is not None and into is not None:
            into.addcmul_(dweight, scale)
            dweight = None
        dweight, dbias, drows = (None if grad is None else grad * scale for grad in (dweight, dbias, drows))
        return None, None, None, dh * scale, None, dweight, dbias, None, drows, None


def head_loss(
    h: Tensor,
    targets: Tensor,
    weight: Tensor,
    plan: Plan,
    bias: Tensor | None = None,
    smoothing: float = 0.0,
    rows: TrainedRows | None = None,
    token_weights: Tensor | None = None,
) -> HeadLoss:
    """Cross-entropy of the logits h @ weight.T + bias, for h [N, D]. Negative targets are ignored.

    With `smoothing` it is KL(q || softmax), where q gives that share to the other classes equally. Never FP8.
    `token_weights` [N] multiply each target's loss.
    """
    grad = torch.is_grad_enabled() and (h.requires_grad or weight.requires_grad or rows is not None)
    inputs = (h.to(plan.dtype).contiguous(), targets, weight, bias, *(rows or (None, None)), token_weights)
    return HeadLoss(*_HeadLoss.apply(plan, smoothing, grad, *inputs))
