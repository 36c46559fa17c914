"""Muon: SGD with Nesterov momentum, whose update of each hidden matrix is orthogonalised.

A gradient has a few large singular values and many small ones. Muon steps as far along each of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as td
from torch import Tensor, nn

from common.train.optim import AdamW
from common.train.sharding import local, own_rows

COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of a quintic that lifts small singular values as fast as it can
ITERATIONS = 5
ADAMW_RMS = 0.2  # the usual root mean square of AdamW's update, before the lr


@dataclass(frozen=True)
class MuonSettings:
    """The lr schedule and the weight decay are Adam's."""

    momentum: float = 0.95
    dtype: torch.dtype = torch.float32  # of the iterations


def hidden_matrices(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, Sequence[int]]:
    """The names of the blocks' trainable matrices, each with the row counts of the matrices that it stands for.

    A block names the weights that stack several matrices, such as qkv, in `stacked_sizes`.
    """
    rows: dict[nn.Parameter, Sequence[int]] = {}
    for block in blocks:
        stacked = getattr(block, "stacked_sizes", {})
        for name, param in block.named_parameters():
            if param.ndim == 2 and param.requires_grad:
                rows[param] = stacked.get(name, [len(param)])
    return {name: rows[param] for name, param in model.named_parameters() if param in rows}


def orthogonalize(matrix: Tensor) -> Tensor:
    """About U V^T, for a matrix U S V^T. Newton-Schulz iterations bring each singular value near 1."""
    a, b, c = COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix  # so that the Gram matrix is the small one
    x = x / x.norm().clamp_min(1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a)
    return x.T if is_tall else x


def scaled_update(direction: Tensor, rows: Sequence[int]) -> Tensor:
    """Each matrix of a stacked weight orthogonalised on its own, and scaled to the size of an AdamW update, in fp32."""
    update = torch.empty_like(direction, dtype=torch.float32)
    for part, out in zip(direction.split(list(rows)), update.split(list(rows))):
        out.copy_(orthogonalize(part))
        out *= ADAMW_RMS * max(part.shape) ** 0.5  # an orthogonal matrix has the RMS 1 / sqrt(its longer side)
    return update


class Muon:
    """Updates `params`: whole matrices, or if `sharded` the DTensors of FSDP2. `rows` is as from `hidden_matrices`."""

    def __init__(
        self,
        settings: MuonSettings,
        adamw: AdamW,
        params: Mapping[str, nn.Parameter],
        rows: Mapping[str, Sequence[int]],
        sharded: bool,
    ) -> None:
        self.settings = settings
        self.adamw = adamw
        self.params = params
        self.rows = rows
        self.sharded = sharded
        self.momentum: dict[str, Tensor] = {name: torch.zeros_like(param) for name, param in params.items()}

    @torch.no_grad()
    def step(self, step: int, divisor: float) -> None:
        """Updates from gradients that are `divisor` times too large."""
        names = [name for name, param in self.params.items() if param.grad is not None]
        if self.sharded:
            ranks = td.get_world_size()
            for start in range(0, len(names), ranks):
                self._step_shards(names[start : start + ranks], step, divisor)
            return
        for name in names:
            direction = self._direction(name, divisor)
            self._apply(name, scaled_update(direction, self.rows[name]), step)

    def _direction(self, name: str, divisor: float) -> Tensor:
        """Advances the momentum, and looks ahead along it as Nesterov's method does."""
        beta = self.settings.momentum
        grad = self.params[name].grad
        assert grad is not None
        if divisor != 1:
            grad /= divisor
        self.momentum[name].lerp_(grad, 1 - beta)
        return grad.lerp(self.momentum[name], beta).to(self.settings.dtype)

    def _apply(self, name: str, update: Tensor, step: int) -> None:
        param = self.params[name]
        lr = self.adamw.schedule_of(name)(step)
        local(param).mul_(1 - lr * self.adamw.weight_decay(name, param)).sub_(update, alpha=lr)

    def _step_shards(self, names: Sequence[str], step: int, divisor: float) -> None:
        """Rank r gathers the r-th of these matrices, orthogonalises it while the others do theirs, and sends it on."""
        own = None
        for rank, name in enumerate(names):
            whole = self._direction(name, divisor).full_tensor()  # type: ignore[attr-defined]
            if rank == td.get_rank():
                own = (whole, self.rows[name])
        own_update = scaled_update(*own) if own else None
        for rank, name in enumerate(names):
            param = self.params[name]
            update = own_update if rank == td.get_rank() else local(param).new_empty(param.shape)
            assert update is not None
            td.broadcast(update, rank)
            self._apply(name, update[own_rows(param)], step)
