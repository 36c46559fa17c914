"""Checks of a resumed run against the one that was saved: which changes are refused, and which are announced."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.resume.checkpoints import newest_of
from common.resume.state import State
from common.train.job import Job
from common.train.metrics import training_rows
from common.train.run import Run

LR_TOLERANCE = 0.01  # a smaller relative change is not called a jump


def all_settings(run: Run, job: Job) -> dict[str, Any]:
    """The values in force: the trainer's, and those of the flags that all trainers have."""
    return {**job.settings, **as_data(run.options)}


def _changes(before: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """A phrase for each of the `keys` whose value differs from the saved one."""
    now = json.loads(json.dumps(now))  # as it would be saved: tuples become lists
    changed = [key for key in keys if before.get(key) != now.get(key)]
    return [f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed]


def require_same_run(run: Run, job: Job) -> None:
    """One output folder holds one model and one data set. A checkpoint may start another run in another folder."""
    resumed = run.resumed
    optimizer = resumed.saved("optimizer", run.options.optimizer)
    if optimizer != run.options.optimizer:
        raise UserError(
            f"{resumed.state} holds the state of --optimizer {optimizer}, not of {run.options.optimizer}. Pass that to "
            "go on. To change the optimizer, start from a checkpoint in another output folder."
        )
    if not resumed.identity:
        return
    changes = "; ".join(_changes(resumed.identity, job.identity, keys={**resumed.identity, **job.identity}))
    if not changes:
        return
    if not resumed.continues:
        run.log.warn(f"{resumed.path} was trained on something else: {changes}.")
        return
    advice = "Restore that, or start over with another output folder or --fresh."
    newest = newest_of(run.checkpoints.found())
    if newest:
        how = run.checkpoints.how_to_resume(resumed.checkpoint or newest)
        advice += f" To train these weights on other data, choose another output folder and {how}."
    raise UserError(f"{resumed.path} belongs to another model or data set, or data order: {changes}. {advice}")


def _lr_before_jump(run: Run, job: Job, state: State) -> float | None:
    """The lr that the saved run had, if this run's schedule differs from it there."""
    before = state.next_lr
    now = job.optimizer.lr_schedule(state.step)
    source_folder = run.resumed.source_folder
    if before is None and source_folder:  # what does not record the next lr is judged by the last one applied
        applied = {row["step"]: row.get("lr") for row in training_rows(source_folder)}
        before = applied.get(state.step)
        now = job.optimizer.lr_schedule(max(0, state.step - 1))
    if before is None or math.isclose(before, now, rel_tol=LR_TOLERANCE):
        return None
    return before


def announce_changes(run: Run, job: Job, state: State) -> None:
    resumed = run.resumed
    settings = all_settings(run, job)
    for change in _changes(resumed.settings, settings, keys=[key for key in settings if key in resumed.settings]):
        run.log.info(f"Changed since then: {change}.")
    if resumed.checkpoint and state.step and run.options.optimizer == "muon":
        if not state.momentum:  # a milestone has it
            run.log.warn("A checkpoint holds no momentum, so Muon's starts at 0.")
    elif resumed.checkpoint and resumed.record.get("optimizer") == "muon":
        run.log.warn("This checkpoint was trained with Muon and holds only weights, so Adam's moments start at 0.")
    before = _lr_before_jump(run, job, state)
    if before is not None and 0 < state.step < job.steps:
        now = job.optimizer.lr_schedule(state.step)
        run.log.warn(f"The lr jumps from {before:.3g} to {now:.3g} at step {state.step + 1}.")
