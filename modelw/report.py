"""The trainer's log lines, and a Weights & Biases tracker for a program with a loop of its own."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli.log import Log
from common.cli.report_to import Service
from common.train import tracker_process, trackers

if TYPE_CHECKING:
    from common.train.loop import Step, Training
    from modelw.data.encoding import Encoding
    from modelw.data.feed import Source

LOGIN_SECONDS = tracker_process.LOGIN_SECONDS
CLOSING_SECONDS = trackers.CLOSING_SECONDS


def log_source(log: Log, folder: Path, source: Source, encoding: Encoding) -> None:
    index = source.corpus.index
    log.info(
        f"{folder}: {index['files']:,} files, {index['skipped']:,} skipped; "
        f"{index['tokens']:,} tokens of {encoding.name}; "
        f"{len(source.train):,} windows train and {len(source.held_out):,} validate."
    )


def log_step(training: Training, step: Step, max_steps: int) -> None:
    """Logs a step's metrics under MODEL-W's names, and sends them to the trackers."""
    samples = sum(len(part) for part in step.draw.parts)
    samples_per_s = samples / step.figures["seconds"]
    training.record(scalars={"train/loss": step.loss, "train/lr": step.lr, "train/samples_per_sec": samples_per_s})
    training.run.log.info(
        f"Step {step.number}/{max_steps}: train/loss {step.loss:.4f}, train/lr {step.lr:.2e}, "
        f"{samples_per_s:.1f} samples/s, {step.figures['tokens_per_s']:,.0f} tokens/s"
    )


def log_validation(training: Training, step: Step, loss: float, is_best: bool) -> None:
    remark = ", a new best" if is_best else ""
    training.run.log.info(f"Step {step.number}: val/loss {loss:.4f}{remark}")


def log_early_stop(training: Training, validations: int) -> None:
    training.run.log.info(f"Stopping early: {validations} validations in a row brought no new best.")


def log_done(training: Training) -> None:
    training.run.log.info(f"Done after step {training.step}. Checkpoints are in {training.run.folder}.")


class Tracker:
    """A new W&B run in `project`; without a project it does nothing. The trainer uses `Training.record` instead."""

    def __init__(self, project: str | None, name: str | None, config: Mapping[str, Any], log: Log) -> None:
        self._trackers = trackers.Trackers(log)
        if project:
            services = trackers.usable_services([Service("wandb", project, name)], log)
            self._trackers.add_services(services, folder=Path.cwd(), run_id=uuid.uuid4().hex, config=config)

    def send(self, step: int, values: dict[str, float]) -> None:
        self._trackers.scalars(step, values)

    def close(self) -> None:
        self._trackers.close(CLOSING_SECONDS)
