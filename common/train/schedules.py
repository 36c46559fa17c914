"""Learning-rate schedules. Each maps the number of finished steps to a factor of the peak lr."""

from __future__ import annotations

import math


def warmup_cosine(step: int, warmup: int, total: int, floor: float = 0.0) -> float:
    """Rises from 0 over `warmup` steps, then falls along a cosine to `floor` at `total`."""
    if step < warmup:
        return step / warmup
    progress = min(1, (step - warmup) / max(1, total - warmup))
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


def warmup_linear(step: int, warmup: int, total: int) -> float:
    """Rises from 0 over `warmup` steps, then falls along a line to 0 at `total`."""
    if step < warmup:
        return step / warmup
    return max(0.0, (total - step) / max(1, total - warmup))


def warmup_constant(step: int, warmup: int, start: float = 0.0) -> float:
    """Rises from `start` over `warmup` steps, then stays at the peak."""
    if not warmup:
        return 1.0
    return start + (1 - start) * min(step, warmup) / warmup


def warmup_inverse_sqrt(step: int, warmup: int) -> float:
    """The Noam schedule: reaches the peak in step `warmup`, then falls with the inverse square root of the step."""
    if not warmup:
        return 1.0
    number = step + 1
    return min(math.sqrt(warmup / number), number / warmup)


def warmup_stable_decay(step: int, warmup: int, total: int, decay: int) -> float:
    """WSD: rises from 0 over `warmup` steps, stays at the peak, and falls along a line to 0 in the last `decay` steps.

    Before the decay it does not depend on `total`, so a run can be made longer there.
    """
    if step < warmup:
        return step / warmup
    if step <= total - decay:
        return 1.0
    return max(0.0, (total - step) / max(1, decay))
