"""The best validation score so far, which picks a run's best checkpoint."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from common.cli.log import Log

# Keys of the run's notes.
FINGERPRINT = "validation_data"  # of the data on which the best score was measured
SINCE_STEP = "best_since_step"  # after a reset: only later steps compete


@dataclass(frozen=True)
class BestScore:
    """The rule for what is best. The score itself is `notes[key]`, so it is saved and resumed with the run.

    All ranks must make the same calls.
    """

    notes: dict[str, Any]
    key: str = "best_val_loss"
    companions: Sequence[str] = ()  # other notes about the best, such as its step, which a reset drops too
    maximize: bool = False
    ties_win: bool = False

    def update(self, score: float) -> bool:
        """Keeps `score` if it is the best so far, and returns whether it is. One that is not finite never is."""
        if not math.isfinite(score) or not self._beats(score, self.notes.get(self.key)):
            return False
        self.notes[self.key] = score
        return True

    def _beats(self, score: float, best: float | None) -> bool:
        if best is None:
            return True
        if score == best:
            return self.ties_win
        return score > best if self.maximize else score < best

    def measure_on(self, fingerprint: str, step: int, log: Log) -> None:
        """Names the validation data from `step` on. Scores on other data do not compare, so a change resets the best.

        Notes that hold no fingerprint keep their best.
        """
        before = self.notes.get(FINGERPRINT, fingerprint)
        if before != fingerprint:
            self.reset(f"The validation data was {before} and is now {fingerprint}", step, log)
        self.notes[FINGERPRINT] = fingerprint

    def reset(self, reason: str, step: int, log: Log) -> None:
        """Forgets the best, and logs a line that starts with `reason`."""
        log.info(f"{reason}, so the best checkpoint is chosen anew, among those after step {step}.")
        for key in (self.key, *self.companions, FINGERPRINT):
            self.notes.pop(key, None)
        self.notes[SINCE_STEP] = step
