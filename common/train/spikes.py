"""Telling a spike of the gradient norm from the usual noise."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Any

WINDOW = 128  # the usual norm is the median of this many steps
LEAST = 16  # with fewer steps to go by, none is a spike


@dataclass(frozen=True)
class Spikes:
    """The rule of --skip_spikes. What it has seen is in `notes`, and so is saved and resumed with the run."""

    notes: dict[str, Any]
    factor: float

    @property
    def usual_norm(self) -> float:
        return statistics.median(self.notes["recent_grad_norms"])

    @property
    def count(self) -> int:
        return self.notes.get("spikes", 0)

    def observe(self, grad_norm: float) -> bool:
        """Whether a finite norm is a spike. Spikes join the window too, so a lasting rise becomes the usual norm."""
        recent = self.notes.get("recent_grad_norms", [])
        is_spike = len(recent) >= LEAST and grad_norm > self.factor * self.usual_norm > 0
        if is_spike:
            self.notes["spikes"] = self.count + 1
        self.notes["recent_grad_norms"] = [*recent, grad_norm][-WINDOW:]
        return is_spike
