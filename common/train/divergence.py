"""Divergence: which updates are skipped, when a run is given up, and the checkpoint to go back to."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from common.cli.errors import Diverged
from common.resume.checkpoints import is_best, newest_of
from common.resume.state import saved_states
from common.train.job import Job, Progress
from common.train.metrics import training_rows
from common.train.run import Run

NORM_WINDOW = 128  # the usual gradient norm is the median of this many steps
MIN_NORMS = 16  # with fewer steps to go by, none is a spike
LOSS_WINDOW = 50  # the usual loss is the median of this many healthy steps
LOSS_SPIKE = 2.0  # a loss this many times the usual one is no longer healthy


class DivergenceGuard:
    """Skips updates that are not finite or, under --skip_spikes, whose gradient norm is a spike."""

    def __init__(self, run: Run, job: Job, progress: Progress) -> None:
        self.run = run
        self.job = job
        self.progress = progress
        self._bad_in_a_row = 0
        self._first_updates = progress.updates

    def should_skip(self, loss: float, grad_norm: float) -> bool:
        """Judges the step in hand. It also moves fp16's loss scale, and ends a run that has diverged."""
        progress = self.progress
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        backed_off = progress.loss_scale is not None and progress.loss_scale.update(finite)
        if finite:
            self._bad_in_a_row = 0
            is_spike = self._is_spike(grad_norm)
            progress.skipped += is_spike
            return is_spike

        progress.skipped += 1
        if not backed_off:  # fp16 lowering its loss scale is no sign of divergence
            self._bad_in_a_row += 1
        number = progress.step + 1
        details = f"loss {loss:.4g}, gradient norm {grad_norm:.4g}"
        if progress.loss_scale:
            details += f"; the loss scale is now {progress.loss_scale.value:g}"
        self.run.log.warn(f"Update {number} is skipped ({details}); {progress.skipped} skipped so far.")
        if self._bad_in_a_row >= self.run.options.max_bad_steps:
            raise Diverged(f"{self._bad_in_a_row} steps in a row were not finite, up to step {number}.")
        if self._bad_in_a_row and self.job.skipped_steps_count and number == self.job.steps:
            raise Diverged(f"the last step, {number}, was not finite, so the weights may be of no use.")
        return True

    def _is_spike(self, grad_norm: float) -> bool:
        """Spikes join the window too, so a lasting rise becomes the usual norm. The window is saved with the run."""
        factor = self.run.options.skip_spikes
        if not factor:
            return False
        saved = self.progress.extra_state
        recent = saved.get("recent_grad_norms", [])
        saved["recent_grad_norms"] = [*recent, grad_norm][-NORM_WINDOW:]
        usual_norm = statistics.median(recent) if len(recent) >= MIN_NORMS else 0
        if not grad_norm > factor * usual_norm > 0:
            return False
        saved["spikes"] = saved.get("spikes", 0) + 1
        self.run.log.warn(
            f"Update {self.progress.step + 1} is skipped as a spike: its gradient norm is {grad_norm:.4g}, "
            f"and the usual one {usual_norm:.4g}; {saved['spikes']} spikes so far."
        )
        return True

    @property
    def is_diverging(self) -> bool:
        """Whether the weights no longer move. One bad step after good ones is not that."""
        never_updated = self.progress.updates == self._first_updates
        return self._bad_in_a_row > 1 or (self._bad_in_a_row == 1 and never_updated)


def last_healthy_step(rows: Iterable[Mapping[str, Any]]) -> int:
    """The last step whose weights went on to give a usual loss, or 0."""
    healthy_losses: deque[float] = deque(maxlen=LOSS_WINDOW)
    step = 0
    for row in rows:
        loss = row["loss"]
        if loss is None or row.get("skipped"):
            continue
        if not healthy_losses or loss <= LOSS_SPIKE * statistics.median(healthy_losses):
            healthy_losses.append(loss)
            step = row["step"] - 1  # a step's loss is that of the weights before its update
    return step


def way_back(run: Run) -> str:
    """Advice on what to run after a divergence. A save between the loss's rise and the first NaN would repeat it."""
    remedy = "the same command with a lower lr or a wider --precision"
    healthy_step = last_healthy_step(training_rows(run.folder))
    found = run.checkpoints.found()
    newest_step = max([*found.values(), *saved_states(run.folder).values()], default=0)
    if newest_step <= healthy_step:
        return f"Nothing was saved after the loss rose: run {remedy}."

    path = newest_of({path: step for path, step in found.items() if step <= healthy_step})
    if path is None:
        return f"No checkpoint is from before the loss rose: run {remedy}, and for that one start add --fresh."
    advice = f"The last checkpoint before the loss rose is of step {found[path]}: run {remedy}, "
    advice += f"and {run.checkpoints.how_to_resume(path)}"
    if is_best(path) or path.resolve() == run.resumed.given:  # the flag alone would not go back to these
        advice += " and, for that one start, --fresh"
    return advice + "."
