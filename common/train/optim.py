"""AdamW with gradient clipping, and fp16's loss scale."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.train.sharding import is_sharded, local, own_rows
from quintet_kernels.old_torch import torch_release

LrSchedule = Callable[[int], float]  # from the number of steps done to the learning rate


@dataclass(frozen=True)
class AdamW:
    """The optimizer's settings. Under --optimizer muon, the blocks' matrices take the lr and the decay from here."""

    lr_schedule: LrSchedule
    weight_decay: Callable[[str, Tensor], float]  # of each parameter, by its name and shape
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    max_grad_norm: float = 1.0  # the global gradient norm is clipped to this; 0 is off
    decoupled: bool = True  # False is plain Adam, which adds the decay to the gradient
    # A parameter's own schedule, by its name, or None. Those that get the same object share a parameter group.
    own_lr_schedule: Callable[[str], LrSchedule | None] = lambda name: None
    # How many of a parameter's first rows get no gradient, by its name and the number of steps done.
    frozen_rows: Callable[[str, int], int] | None = None

    def schedule_of(self, name: str) -> LrSchedule:
        return self.own_lr_schedule(name) or self.lr_schedule


def matrices_only(weight_decay: float) -> Callable[[str, Tensor], float]:
    """Weight decay for matrices and embeddings, but not for norms and biases."""
    return lambda name, param: weight_decay if param.ndim > 1 else 0.0


@dataclass
class LossScale:
    """fp16's dynamic loss scale. It halves on overflow, down to `least`, and doubles after `window` clean steps."""

    value: float = 2.0**16
    least: float = 2.0**-4
    window: float = 2000
    clean: float = 0  # finite steps since the last overflow or doubling

    def update(self, finite: bool) -> bool:
        """Returns whether an overflow was answered by a lower scale, and so is no sign of divergence."""
        if finite:
            self.clean += 1
            if self.clean >= self.window:
                self.value *= 2
                self.clean = 0
            return False
        self.clean = 0
        if self.value <= self.least:
            return False
        self.value = max(self.value / 2, self.least)
        return True


def _grads(params: Mapping[str, nn.Parameter]) -> list[Tensor]:
    return [local(param.grad) for param in params.values() if param.grad is not None]


class Optimizer:
    """torch's Adam or AdamW, with a parameter group for each pair of weight decay and lr schedule.

    It measures and clears the gradients of all `params`, but leaves the update of those in `others` to another rank
    or to Muon.
    """

    def __init__(
        self,
        adamw: AdamW,
        params: Mapping[str, nn.Parameter],
        device: torch.device,
        sharded: bool,
        others: Collection[str] = (),
    ) -> None:
        self.updated = {name: param for name, param in params.items() if name not in others}
        groups: dict[tuple[float, LrSchedule], list[nn.Parameter]] = {}
        for name, param in self.updated.items():
            weight_decay = adamw.weight_decay(name, param)
            schedule = adamw.schedule_of(name)
            groups.setdefault((weight_decay, schedule), []).append(param)
        param_groups = [{"params": members, "weight_decay": decay} for (decay, _), members in groups.items()]

        self.adamw = adamw
        self.params = params
        self.device = device
        self.schedules = [schedule for _, schedule in groups]
        self.fused = not torch.version.hip and torch_release() >= (2, 6)
        self.folds_clip = self.fused and not sharded  # whether the update's kernel also clips
        adam_class = torch.optim.AdamW if adamw.decoupled else torch.optim.Adam
        fused: dict[str, Any] = {"fused": True} if self.fused else {}  # torch 1.13's AdamW has no such argument
        self.inner: Any = adam_class(
            param_groups or [{"params": []}], lr=0.0, betas=adamw.betas, eps=adamw.eps, **fused
        )

    def square_norm(self) -> Tensor:
        """The sum of this rank's squared gradients, on the device."""
        return torch.stack(torch._foreach_norm(_grads(self.params))).double().square().sum()

    def divisor(self, grad_norm: float, loss_scale: float) -> float:
        """What undoes the loss scale, and clips gradients whose true norm is `grad_norm`."""
        if not self.adamw.max_grad_norm:
            return loss_scale
        return loss_scale * max(1.0, (grad_norm + 1e-6) / self.adamw.max_grad_norm)

    def step(self, step: int, grad_norm: float, loss_scale: float) -> None:
        """Updates from gradients that are `loss_scale` times too large, and whose true norm is `grad_norm`."""
        grads = _grads(self.updated)
        if not grads:
            return
        if self.adamw.frozen_rows:
            self._zero_frozen_rows(self.adamw.frozen_rows, step)
        divisor = self.divisor(grad_norm, loss_scale)
        if self.folds_clip:  # the fused kernel divides as it reads, which saves a pass over the gradients
            self.inner.grad_scale = torch.full((), divisor, device=self.device) if divisor != 1 else None
        elif divisor != 1:
            torch._foreach_div_(grads, divisor)
        for group, schedule in zip(self.inner.param_groups, self.schedules):
            group["lr"] = schedule(step)
        self.inner.step()

    def _zero_frozen_rows(self, frozen_rows: Callable[[str, int], int], step: int) -> None:
        for name, param in self.updated.items():
            count = frozen_rows(name, step)
            if count and param.grad is not None:
                first_own = own_rows(param).start if is_sharded(param) else 0
                local(param.grad)[: max(0, count - first_own)] = 0

    def zero_grad(self) -> None:
        """Zeroes the gradients in place: the matmuls accumulate into them, and under DDP they are its buckets."""
        torch._foreach_zero_(_grads(self.params))

    def moments(self, kind: str) -> dict[str, Tensor]:
        """Adam's `exp_avg` or `exp_avg_sq`, for each parameter that has been updated."""
        state = self.inner.state
        return {name: state[param][kind] for name, param in self.params.items() if param in state}

    def restore(self, name: str, exp_avg: Tensor, exp_avg_sq: Tensor, updates: int) -> None:
        step = torch.tensor(float(updates), device=self.device if self.fused else "cpu")
        self.inner.state[self.params[name]] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
