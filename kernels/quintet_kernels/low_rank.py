"""LoRA's adapters beside a linear layer: y += scale * dropout(x) A^T B^T, with its gradients.

The fused runs in `layers` make a matmul's input again only after they have needed its gradient. So the backward
pass here has two halves, and x is not kept. N tokens, r rank.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quintet_kernels.matmul import add_matmul
from quintet_kernels.plan import Plan
from quintet_kernels.weights import converted

LEVELS = 2**16  # of the random number that decides whether dropout keeps a value


class Adapter(NamedTuple):
    """It adds to the outputs from `start` on, so that the q, k and v of one fused weight can each have their own."""

    a: Tensor  # [r, inputs]
    b: Tensor  # [outputs, r]
    start: int
    scale: float
    dropout: float = 0.0

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.b))

    @property
    def dropped_levels(self) -> int:
        return min(round(self.dropout * LEVELS), LEVELS - 1)

    @property
    def factor(self) -> float:
        """The scale, with dropout's own."""
        return self.scale * LEVELS / (LEVELS - self.dropped_levels)


def parameters(adapters: Sequence[Adapter]) -> list[Tensor]:
    """In the order of `weight_grads`."""
    return [matrix for adapter in adapters for matrix in (adapter.a, adapter.b)]


def _keep_mask(x: Tensor, dropped_levels: int) -> Tensor:
    """Each 64 random bits serve four values. On a CPU, a draw for each would cost as much as a matmul."""
    bits = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64, device=x.device).random_(-(2**63), None)
    levels = bits.view(torch.int16)[: x.numel()].view(x.shape)
    return levels >= dropped_levels - LEVELS // 2


def _masked(x: Tensor, keep: Tensor | None) -> Tensor:
    return x if keep is None else torch.where(keep, x, 0.0)


def _cast(matrix: Tensor, plan: Plan) -> Tensor:
    return converted(matrix, plan.dtype, lambda w: w.to(plan.dtype))


def add_output_(y: Tensor, x: Tensor, adapters: Sequence[Adapter], plan: Plan) -> list[Tensor | None]:
    """Adds to the layer's output `y`. Returns what to save for backward: each adapter's mask and its x A^T, [N, r]."""
    saved: list[Tensor | None] = []
    for adapter in adapters:
        keep = _keep_mask(x, adapter.dropped_levels) if adapter.dropped_levels else None
        narrow = _masked(x, keep) @ _cast(adapter.a, plan).T
        y[:, adapter.columns].addmm_(narrow, _cast(adapter.b, plan).T, alpha=adapter.factor)
        saved += [keep, narrow]
    return saved


class Backward:
    """One layer's adapters in the backward pass. It takes from `saved` what `add_output_` returned for them."""

    def __init__(self, adapters: Sequence[Adapter], saved: Iterator[Tensor], plan: Plan) -> None:
        self.adapters = adapters
        self.plan = plan
        self.saved = [(next(saved), next(saved)) for _ in adapters]
        self.dnarrows: list[Tensor] = []

    def add_input_grad_(self, dx: Tensor, dy: Tensor) -> None:
        for adapter, (keep, _) in zip(self.adapters, self.saved):
            dnarrow = (dy[:, adapter.columns] @ _cast(adapter.b, self.plan)) * adapter.factor
            self.dnarrows.append(dnarrow)
            if keep is None:
                dx.addmm_(dnarrow, _cast(adapter.a, self.plan))
            else:
                dx += _masked(dnarrow @ _cast(adapter.a, self.plan), keep)

    def weight_grads(self, dy: Tensor, x: Tensor) -> list[Tensor]:
        """The fp32 gradients of each A and B. `add_input_grad_` must have run."""
        grads = []
        for adapter, (keep, narrow), dnarrow in zip(self.adapters, self.saved, self.dnarrows):
            grads.append(add_matmul(self.plan, dnarrow.T, _masked(x, keep), None))
            db = add_matmul(self.plan, narrow.T, dy[:, adapter.columns], None).T  # this way round is faster on a CPU
            grads.append(db.contiguous() * adapter.factor)
        return grads
