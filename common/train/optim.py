"""Adam with clipping, and fp16's loss scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.train.schedules import warmup_cosine as warmup_cosine  # also public under this module's name
from quintet_kernels.toolchain import torch_release

Rate = Callable[[int], float]


@dataclass(frozen=True)
class Adam:
    rate: Rate  # from the number of steps done
    decay: Callable[[str, Tensor], float]  # each parameter's weight decay
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    clip: float = 1.0  # of the global gradient norm; 0 is off
    decoupled: bool = True  # AdamW; else the decay is added to the gradient
    own_rate: Callable[[str], Rate | None] = lambda _: None  # parameters given the same object share a group


@dataclass
class LossScale:
    """Halves on overflow and doubles after `window` clean steps."""

    value: float = 2.0**16
    least: float = 2.0**-4
    window: float = 2000
    clean: float = 0

    def update(self, finite: bool) -> bool:
        """Returns whether an overflow was answered by a lower scale, and so is no sign of divergence."""
        self.clean = self.clean + 1 if finite else 0
        if finite and self.clean >= self.window:
            self.value, self.clean = self.value * 2, 0
        if finite or self.value <= self.least:
            return False
        self.value = max(self.value / 2, self.least)
        return True


def local(x: Any) -> Tensor:
    """This rank's part of a tensor that FSDP2 may have sharded."""
    return x.to_local() if hasattr(x, "to_local") else x


class Optimizer:
    def __init__(self, adam: Adam, params: Mapping[str, nn.Parameter], device: torch.device, sharded: bool) -> None:
        groups: dict[tuple[float, Rate], list[nn.Parameter]] = {}
        for name, param in params.items():
            groups.setdefault((adam.decay(name, param), adam.own_rate(name) or adam.rate), []).append(param)
        self.adam, self.params, self.rates = adam, params, [rate for _, rate in groups]
        self.fused = not torch.version.hip and torch_release() >= (2, 6)
        self.folds_clip = self.fused and not sharded
        kind = torch.optim.AdamW if adam.decoupled else torch.optim.Adam
        listed = [{"params": members, "weight_decay": decay} for (decay, _), members in groups.items()]
        self.inner: Any = kind(listed, 0.0, adam.betas, adam.eps, fused=self.fused or None)
        self.device = device

    def _grads(self) -> list[Tensor]:
        return [local(param.grad) for param in self.params.values() if param.grad is not None]

    def square_norm(self) -> Tensor:
        """The sum of this rank's squared gradients, on the device."""
        return torch.stack(torch._foreach_norm(self._grads())).double().square().sum()

    def step(self, done: int, norm: float, loss_scale: float) -> None:
        """Updates from gradients that are `loss_scale` times too large, and whose true norm is `norm`."""
        divisor = loss_scale * (max(1.0, (norm + 1e-6) / self.adam.clip) if self.adam.clip else 1.0)
        if self.folds_clip:  # the fused kernel divides as it reads, which saves a pass over the gradients
            self.inner.grad_scale = torch.full((), divisor, device=self.device) if divisor != 1 else None
        elif divisor != 1:
            torch._foreach_div_(self._grads(), divisor)
        for group, rate in zip(self.inner.param_groups, self.rates):
            group["lr"] = rate(done)
        self.inner.step()

    def clear(self) -> None:
        # Kept, not freed: the products add into these tensors, and under DDP they are its buckets.
        self.inner.zero_grad(set_to_none=False)

    def moments(self, kind: str) -> dict[str, Tensor]:
        return {name: self.inner.state[param][kind] for name, param in self.params.items() if param in self.inner.state}

    def restore(self, name: str, exp_avg: Tensor, exp_avg_sq: Tensor, updates: int) -> None:
        step = torch.tensor(float(updates), device=self.device if self.fused else "cpu")
        self.inner.state[self.params[name]] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
