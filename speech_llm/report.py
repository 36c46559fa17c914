"""The original's TRAIN and CV log lines, and the trackers that the flags ask for."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any

from common.cli.log import Log
from common.cli.report_to import Service, chosen_trackers
from common.train.loop import Step, Training
from common.train.run import Run
from common.train.trackers import Trackers, usable_services
from speech_llm.settings import Flags


def utterances(step: Step) -> int:
    """The number of utterances in a step."""
    return sum(len(numbers) for _, numbers in step.draw.parts)


def log_training(training: Training, step: Step, batches: int) -> None:
    """The TRAIN line and its scalars. `batches` counts one rank's batches so far in this epoch."""
    accuracy = step.sums["right"] / step.sums["targets"]
    speed = utterances(step) / step.figures["seconds"]
    training.run.log.info(
        f"TRAIN Batch {step.draw.epoch}/{batches} step {step.number} loss {step.loss:.6f} acc {accuracy:.6f} "
        f"lr {step.lr:.8f} grad_norm {step.grad_norm:.6f} rank 0 utterances/s {speed:,.1f}"
    )
    metrics = {"loss": step.loss, "acc": accuracy, "lr": step.lr, "grad_norm": step.grad_norm}
    training.record(scalars={f"TRAIN/{name}": value for name, value in metrics.items()})


def log_validation(training: Training, step: Step, loss: float, accuracy: float, is_best: bool) -> None:
    """The CV line and its scalars."""
    mark = " (best so far)" if is_best else ""
    training.run.log.info(f"CV Epoch {step.draw.epoch} step {step.number} loss {loss:.6f} acc {accuracy:.6f}{mark}")
    training.record({"val_loss": loss, "val_acc": accuracy}, scalars={"CV/loss": loss, "CV/acc": accuracy})


def trackers_of(flags: Flags, log: Log) -> list[str]:
    """TensorBoard and Comet, unless --report_to names others. --comet_disabled wins over it."""
    default = ["tensorboard"] if flags.comet_disabled else ["tensorboard", "comet"]
    trackers = chosen_trackers(flags.report_to, default)
    if "comet" in trackers and flags.comet_disabled:
        log.warn("--report_to names comet, but --comet_disabled turns it off.")
        trackers.remove("comet")
    return trackers


def comet_service(flags: Flags) -> Service:
    return Service("comet", flags.comet_project, flags.comet_experiment_name)


class Comet:
    """A new Comet experiment, for a program with a loop of its own. The trainer logs through `Training.record`."""

    def __init__(self, run: Run, flags: Flags, settings: Mapping[str, Any]) -> None:
        self._trackers = Trackers(run.log)
        run.cleanup.callback(self._trackers.close)
        if run.world.main and not flags.comet_disabled:
            services = usable_services([comet_service(flags)], run.log)
            self._trackers.add_services(services, folder=run.folder, run_id=uuid.uuid4().hex, config=settings)

    def scalars(self, step: int, epoch: int, values: Mapping[str, float]) -> None:
        self._trackers.scalars(step, values, epoch)
