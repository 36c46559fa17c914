"""Validation during training: forward passes shared among the ranks, and their sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from common.cluster.group import Group
from common.data import feed
from common.data.feed import Batch
from common.train.engine import Engine

BATCHES_PER_WORKER = 8  # with fewer, a loader process is not worth starting


def forward_passes(
    engine: Engine, parts: Sequence[Any], load: Callable[[Any], Batch], max_workers: int, pin_memory: bool
) -> list[tuple[Batch, Any]]:
    """The model's outputs for this rank's share of `parts`, each with its batch's weight and items."""
    own_parts = feed.deal(parts, engine.group.world)
    workers = min(max_workers, len(own_parts) // BATCHES_PER_WORKER)
    outputs = []
    engine.model.eval()
    with torch.no_grad(), engine.still_weights():
        for batch, is_real in feed.loaded(load, own_parts, workers, pin_memory):
            output = engine.wrapped(**feed.to_device(batch, engine.group.device))
            if is_real:  # a filler only keeps this rank in the collectives
                outputs.append((Batch({}, batch.weight, batch.items), output))
    engine.reshard()
    engine.model.train()
    return outputs


def sum_over_ranks(outputs: Sequence[tuple[Batch, Any]], group: Group) -> dict[str, float]:
    """Adds up each rank's `(loss, sums)` outputs. `fsum` makes the result independent of the number of ranks."""
    own_rows = []
    for batch, (loss, sums) in outputs:
        row = {"loss": float(loss), "weight": batch.weight, "items": batch.items}
        for name, value in sums.items():
            row[name] = float(value)
        own_rows.append(row)

    rows = []
    for rank_rows in group.gather(own_rows):
        rows.extend(rank_rows)
    if not rows:
        return {}
    return {name: math.fsum(row[name] for row in rows) for name in rows[0]}
