"""What `scripts.bench.step` needs of a trainer.

Each `NAME_case.py` defines `cases(tiny) -> {name: Case}`, and may define `cpu_cases()`, which are timed on a CPU.
Each case's name starts with NAME, which is how its file is found.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from common.cluster.host import keep_freed_memory

# Each call does one whole step (loader, passes, clipping, optimizer) and returns how many of the case's units it did.
Stepper = Callable[[], float]


@dataclass(frozen=True)
class Contender:
    """Runs in a process of its own. `prepare(device, scratch folder)` builds the model and returns its step."""

    prepare: Callable[[torch.device, Path], Stepper]
    state: str = "fp32"  # the precision of weights and optimizer state, shown beside the speed


@dataclass(frozen=True)
class Case:
    what: str  # the model and batch, in words
    unit: str  # tokens, images, utterances
    contenders: Mapping[str, Contender]  # the first is ours; the ratios are against it
    flops: float = 0.0  # for one unit; 0 leaves MFU out


def _with_kept_memory(peer: Contender, device: torch.device, folder: Path) -> Stepper:
    keep_freed_memory()
    return peer.prepare(device, folder)


def also_with_kept_memory(case: Case, *peers: str) -> Case:
    """Adds these peers once more, with the setting of malloc that our trainers make on a CPU: any program gains."""
    contenders = dict(case.contenders)
    for name in peers:
        contenders[f"{name} + kept memory"] = Contender(partial(_with_kept_memory, contenders[name]))
    return replace(case, contenders=contenders)


def cases_of(module: ModuleType, tiny: bool, cpu: bool) -> dict[str, Case]:
    if not cpu:
        return module.cases(tiny)
    return module.cpu_cases() if hasattr(module, "cpu_cases") else {}
