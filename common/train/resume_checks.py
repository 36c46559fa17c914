"""What a resumed run is refused for, and what it is told, whether it starts from a resume state or a checkpoint."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from common.cli.errors import UserError
from common.formats.resume_search import is_best
from common.formats.resume_state import State
from common.io.tensors import first_not_finite
from common.train.job import Job
from common.train.metrics import training_rows
from common.train.run import Run

LR_TOLERANCE = 0.01  # a smaller relative change is not called a jump


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each key whose value differs from the saved one."""
    now = json.loads(json.dumps(now))  # as it would be saved: tuples become lists
    changes = []
    for key, value in now.items():
        if key in before and before[key] != value:
            changes.append(f"{key} was {before[key]} and is now {value}")
    return changes


def _require_same_optimizer(run: Run) -> None:
    saved = run.recorded.get("optimizer", "adamw")
    if run.origin.state and saved != run.options.optimizer:
        raise UserError(
            f"{run.origin.state} holds the state of --optimizer {saved}, not of {run.options.optimizer}. Pass that to "
            "go on. To change the optimiser, start from a checkpoint in another output folder."
        )


def require_same_run(run: Run, job: Job) -> None:
    """One output folder holds one model and one data set. A checkpoint may start another run in another folder."""
    _require_same_optimizer(run)
    changes = _changes(run.earlier.get("identity", {}), job.identity)
    if not changes:
        return
    source = run.origin.state or run.origin.checkpoint
    if not run.continues:
        run.log.warn(f"{source} was trained on something else: {'; '.join(changes)}.")
        return
    advice = "Restore that, or start over with another output folder or --fresh."
    found = run.checkpoints.found()
    if found:
        newest = max(found, key=lambda path: (found[path], not is_best(path)))
        how = run.checkpoints.how_to_resume(run.origin.checkpoint or newest)
        advice += f" To train these weights on other data, choose another output folder and {how}."
    raise UserError(f"{source} belongs to another model or data set, or data order: {'; '.join(changes)}. {advice}")


def require_finite(state: State, source: object) -> None:
    name = first_not_finite(state.weights)
    if name:
        raise UserError(
            f"{source} holds weights that are not finite, as in {name}. Start from an earlier checkpoint or, "
            "with --fresh, from the beginning."
        )


def _lr_before_jump(run: Run, job: Job, state: State) -> float | None:
    """The lr that the saved run had, if this run's schedule differs from it there."""
    before = state.next_lr
    now = job.adam.rate(state.step)
    if before is None and run.origin.home:  # what does not record the next lr is judged by the last one applied
        applied = {row["step"]: row.get("lr") for row in training_rows(run.origin.home)}
        before = applied.get(state.step)
        now = job.adam.rate(max(0, state.step - 1))
    if before is None or math.isclose(before, now, rel_tol=LR_TOLERANCE):
        return None
    return before


def announce_changes(run: Run, job: Job, state: State) -> None:
    for change in _changes(run.earlier.get("settings", {}), job.settings):
        run.log.info(f"Changed since then: {change}.")
    if run.origin.checkpoint and state.step and run.options.optimizer == "muon":
        run.log.warn("A checkpoint holds no momentum, so Muon's starts at 0.")
    elif run.origin.checkpoint and run.earlier.get("optimizer") == "muon":
        run.log.warn("This checkpoint was trained with Muon and holds only weights, so Adam's moments start at 0.")
    before = _lr_before_jump(run, job, state)
    if before is not None and 0 < state.step < job.steps:
        run.log.warn(f"The lr jumps from {before:.3g} to {job.adam.rate(state.step):.3g} at step {state.step + 1}.")
