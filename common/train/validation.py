"""Validation during training: forward passes shared among the ranks, and the best score so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from common.cluster.group import Group
from common.data import sampler
from common.data.sampler import Batch
from common.resume.checkpoints import is_best
from common.train.engine import Engine
from common.train.run import Run

BATCHES_PER_WORKER = 8  # with fewer, a loader process is not worth starting
# Keys of the run's extra state.
FINGERPRINT = "validation_data"  # of the data on which the best score was measured
SINCE_STEP = "best_since_step"  # after a reset: only later steps compete


def forward_passes(
    engine: Engine, micro_batches: Sequence[Any], load: Callable[[Any], Batch], max_workers: int
) -> list[tuple[Batch, Any]]:
    """The model's outputs for this rank's shard of the micro-batches, each with its batch less the inputs."""
    device = engine.group.device
    shard = sampler.shard(micro_batches, engine.group.world)
    workers = min(max_workers, len(shard) // BATCHES_PER_WORKER)
    outputs = []
    with engine.evaluating():
        for batch in sampler.load_batches(load, shard, workers, device):
            output = engine.forward(sampler.to_device(batch, device))
            if not batch.dummy:
                outputs.append((batch._replace(inputs={}), output))
    return outputs


def sum_over_ranks(outputs: Sequence[tuple[Batch, Any]], group: Group) -> dict[str, float]:
    """Adds up each rank's `(loss, sums)` outputs. `fsum` makes the result independent of the number of ranks."""
    own_rows = []
    for batch, (loss, sums) in outputs:
        row = {"loss": float(loss), "denominator": batch.denominator, "items": batch.items}
        for name, value in sums.items():
            row[name] = float(value)
        own_rows.append(row)

    rows = [row for rank_rows in group.gather(own_rows) for row in rank_rows]
    if not rows:
        return {}
    return {name: math.fsum(row[name] for row in rows) for name in rows[0]}


@dataclass(frozen=True)
class BestScore:
    """The best validation score. It is `extra_state[key]`, so it is saved and resumed with the run.

    All ranks must make the same calls.
    """

    extra_state: dict[str, Any]
    key: str = "best_val_loss"
    companions: Sequence[str] = ()  # other keys about the best, such as its step, which a reset drops too
    maximize: bool = False
    ties_win: bool = False
    patience_key: str | None = None  # for early stopping: counts the scores since the best one

    def update(self, score: float) -> bool:
        """Keeps `score` if it is the best so far, and returns whether it is. One that is not finite never is."""
        is_best = math.isfinite(score) and self._beats(score, self.extra_state.get(self.key))
        if is_best:
            self.extra_state[self.key] = score
        if self.patience_key:
            self.extra_state[self.patience_key] = 0 if is_best else self.scores_since_best + 1
        return is_best

    @property
    def scores_since_best(self) -> int:
        return self.extra_state.get(self.patience_key or "", 0)

    def _beats(self, score: float, best: float | None) -> bool:
        if best is None:
            return True
        if score == best:
            return self.ties_win
        return score > best if self.maximize else score < best

    def measure_on(self, fingerprint: str, run: Run, step: int) -> None:
        """Names the validation data from `step` on. Scores on other data do not compare, so a change resets the best.

        A run that has saved no fingerprint keeps its best.
        """
        before = self.extra_state.get(FINGERPRINT, fingerprint)
        if before != fingerprint:
            self.reset(f"The validation data was {before} and is now {fingerprint}", run, step)
        self.extra_state[FINGERPRINT] = fingerprint

    def reset(self, reason: str, run: Run, step: int) -> None:
        """Forgets the best, and logs a line that starts with `reason`. Its checkpoint moves to `superseded/`."""
        run.log.info(f"{reason}, so the best checkpoint is chosen anew, among those after step {step}.")
        run.group.on_main(lambda: _archive_best(run))
        for key in (self.key, *self.companions, self.patience_key or "", FINGERPRINT):
            self.extra_state.pop(key, None)
        self.extra_state[SINCE_STEP] = step


def _archive_best(run: Run) -> None:
    """The next validation would replace it, though it may be the better model."""
    for best in filter(is_best, run.checkpoints.found()):
        for path in (best, *run.checkpoints.companions(best)):
            if path.exists():
                path.rename(run.archive.place(path))
        run.log.info(f"{best.name} is kept in {run.archive.path}.")
