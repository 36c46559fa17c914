"""Adam with clipping, and fp16's loss scale."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.train.schedules import warmup_cosine as warmup_cosine  # also public under this module's name
from quintet_kernels.toolchain import torch_release

Rate = Callable[[int], float]  # an lr schedule: from the number of steps done to the learning rate


@dataclass(frozen=True)
class Adam:
    """The optimiser's settings."""

    rate: Rate  # the lr schedule
    decay: Callable[[str, Tensor], float]  # each parameter's weight decay
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    clip: float = 1.0  # of the global gradient norm; 0 is off
    decoupled: bool = True  # AdamW; else the decay is added to the gradient
    own_rate: Callable[[str], Rate | None] = lambda _: None  # a parameter's own lr schedule; one group for each object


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


def local(x: Any) -> Tensor:
    """This rank's part of a tensor that FSDP2 may have sharded."""
    return x.to_local() if hasattr(x, "to_local") else x


def _grads(params: Mapping[str, nn.Parameter]) -> list[Tensor]:
    return [local(param.grad) for param in params.values() if param.grad is not None]


class Optimizer:
    """torch's Adam or AdamW, with a parameter group for each pair of weight decay and lr schedule.

    It measures and clears the gradients of all `params`, but leaves the update of those in `others` to another rank
    or to Muon.
    """

    def __init__(
        self,
        adam: Adam,
        params: Mapping[str, nn.Parameter],
        device: torch.device,
        sharded: bool,
        others: Collection[str] = (),
    ) -> None:
        self.updated = {name: param for name, param in params.items() if name not in others}
        groups: dict[tuple[float, Rate], list[nn.Parameter]] = {}
        for name, param in self.updated.items():
            weight_decay = adam.decay(name, param)
            schedule = adam.own_rate(name) or adam.rate
            groups.setdefault((weight_decay, schedule), []).append(param)
        param_groups = [{"params": members, "weight_decay": decay} for (decay, _), members in groups.items()]

        self.adam = adam
        self.params = params
        self.device = device
        self.rates = [schedule for _, schedule in groups]
        self.fused = not torch.version.hip and torch_release() >= (2, 6)
        self.folds_clip = self.fused and not sharded  # whether the update's kernel also clips
        adam_class = torch.optim.AdamW if adam.decoupled else torch.optim.Adam
        fused: dict[str, Any] = {"fused": True} if self.fused else {}  # torch 1.13's AdamW has no such argument
        self.inner: Any = adam_class(param_groups or [{"params": []}], lr=0.0, betas=adam.betas, eps=adam.eps, **fused)

    def square_norm(self) -> Tensor:
        """The sum of this rank's squared gradients, on the device."""
        return torch.stack(torch._foreach_norm(_grads(self.params))).double().square().sum()

    def divisor(self, norm: float, loss_scale: float) -> float:
        """What undoes the loss scale, and clips gradients whose true norm is `norm`."""
        if not self.adam.clip:
            return loss_scale
        return loss_scale * max(1.0, (norm + 1e-6) / self.adam.clip)

    def step(self, done: int, norm: float, loss_scale: float) -> None:
        """Updates from gradients that are `loss_scale` times too large, and whose true norm is `norm`."""
        grads = _grads(self.updated)
        if not grads:
            return
        divisor = self.divisor(norm, loss_scale)
        if self.folds_clip:  # the fused kernel divides as it reads, which saves a pass over the gradients
            self.inner.grad_scale = torch.full((), divisor, device=self.device) if divisor != 1 else None
        elif divisor != 1:
            torch._foreach_div_(grads, divisor)
        for group, schedule in zip(self.inner.param_groups, self.rates):
            group["lr"] = schedule(done)
        self.inner.step()

    def clear(self) -> None:
        """Zeroes the gradients in place: the matmuls accumulate into them, and under DDP they are its buckets."""
        torch._foreach_zero_(_grads(self.params))

    def moments(self, kind: str) -> dict[str, Tensor]:
        """Adam's `exp_avg` or `exp_avg_sq`, for each parameter that has been updated."""
        state = self.inner.state
        return {name: state[param][kind] for name, param in self.params.items() if param in state}

    def restore(self, name: str, exp_avg: Tensor, exp_avg_sq: Tensor, updates: int) -> None:
        step = torch.tensor(float(updates), device=self.device if self.fused else "cpu")
        self.inner.state[self.params[name]] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
