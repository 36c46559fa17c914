"""The way back from a divergence: the last checkpoint before the loss rose."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from common.formats.resume_search import is_best
from common.formats.resume_state import saved_states
from common.train.metrics import training_rows
from common.train.run import Run

SPIKE = 2.0  # a loss this many times the usual one is no longer sound
WINDOW = 50  # the usual loss is the median of this many sound steps


def last_sound_step(rows: Iterable[Mapping[str, Any]]) -> int:
    """The last step whose weights went on to give a usual loss, or 0."""
    sound_losses: deque[float] = deque(maxlen=WINDOW)
    step = 0
    for row in rows:
        loss = row["loss"]
        if loss is None or row.get("skipped"):
            continue
        if not sound_losses or loss <= SPIKE * statistics.median(sound_losses):
            sound_losses.append(loss)
            step = row["step"] - 1  # a step's loss is that of the weights before its update
    return step


def way_back(run: Run) -> str:
    """What to run after a divergence. A save between the loss's rise and the first NaN would diverge again."""
    remedy = "the same command with a lower rate or a wider --precision"
    sound_step = last_sound_step(training_rows(run.folder))
    found = run.checkpoints.found()
    newest_step = max([*found.values(), *saved_states(run.folder).values()], default=0)
    if newest_step <= sound_step:
        return f"Nothing was saved after the loss rose: run {remedy}."

    sound = [path for path, step in found.items() if step <= sound_step]
    if not sound:
        return f"No checkpoint is from before the loss rose: run {remedy}, and for that one start add --fresh."
    path = max(sound, key=lambda path: (found[path], not is_best(path)))
    advice = f"The last checkpoint before the loss rose is of step {found[path]}: run {remedy}, "
    advice += f"and {run.checkpoints.how_to_resume(path)}"
    if is_best(path) or str(path.resolve()) == run.origin.given:  # the flag alone would not go back to these
        advice += " and, for that one start, --fresh"
    return advice + "."
