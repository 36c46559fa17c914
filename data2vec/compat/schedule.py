"""fairseq's schedule: a run's length, what is due after each step, and the unit of its loss scale."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from common.cli.errors import Halt
from common.data.dropped import require_enough_kept
from common.train.job import Step
from common.train.loop import Trainer
from common.train.optim import LossScale
from common.train.run import Run
from data2vec.compat.config import Config
from data2vec.data.folder import Folder
from data2vec.data.sampler import Epochs
from data2vec.settings import BAD_SHARE_KEY, Data, Optimization, Output

UNREADABLE_LIMIT = 1000  # in a row


def run_length(run: Run, settings: Optimization, sampler: Epochs) -> tuple[int, int]:
    """The steps of the run, which ends at the first limit that is set, and those of its lr schedule."""
    limits = (settings.max_update, settings.max_epoch * sampler.steps)
    steps = min(limit for limit in limits if limit)
    schedule_steps = settings.max_update or steps
    if settings.warmup >= schedule_steps:
        run.log.warn(f"The run ends within its {settings.warmup} warm-up updates: lower warmup_updates.")
    return steps, schedule_steps


def first_loss_scale(run: Run, settings: Optimization, sampler: Epochs, terms_per_image: int) -> LossScale:
    """fp16's loss scale. fairseq's keys scale a rank's summed loss, where the loop scales the step's mean."""
    terms_per_rank = max(1, sampler.step_size * terms_per_image // run.world.size)
    unit = 2.0 ** math.floor(math.log2(terms_per_rank))  # a power of two, so that scaling rounds nothing
    window = settings.scale_window or max(1, 16384 // sampler.micro_batches)
    return LossScale(value=settings.init_scale * unit, least=settings.min_scale * unit, window=window)


def loss_scale_unit(trainer: Trainer, config: Config) -> float:
    """Our loss scale over fairseq's."""
    assert trainer.job.loss_scale
    return trainer.job.loss_scale.value / config[Optimization].init_scale


def fairseq_loss_scale(trainer: Trainer, config: Config) -> float | None:
    """The run's present loss scale in fairseq's unit, if it has one."""
    loss_scale = trainer.progress.loss_scale
    return loss_scale.value / loss_scale_unit(trainer, config) if loss_scale else None


def is_multiple(step: Step, interval: int) -> bool:
    """Whether the step is an update whose number is a multiple of `interval`. 0 means never."""
    return bool(interval) and not step.skipped and step.number % interval == 0


@dataclass(frozen=True)
class Due:
    """The work that is due after a step."""

    epoch: int  # from 1, as fairseq counts
    interval_line: bool
    epoch_line: bool
    validation: bool
    checkpoint: bool
    numbered_names: tuple[str, ...]  # of that checkpoint, beside the last and the best
    out_of_time: bool  # optimization.stop_time_hours ends the run here


class Schedule:
    """fairseq's rules for logging, validating, saving and stopping. All ranks must make the same calls."""

    def __init__(self, trainer: Trainer, config: Config, images: Folder) -> None:
        self.trainer = trainer
        self.config = config
        self.images = images
        self.began = time.monotonic() - trainer.extra_state.get("seconds", 0)
        self.unreadable_in_a_row = 0
        self.unreadable_in_epoch = 0  # since this start

    def after(self, step: Step) -> Due:
        data = self.config[Data]
        output = self.config[Output]
        self.trainer.extra_state["seconds"] = time.monotonic() - self.began
        self._count_unreadable(step)
        epoch = step.indices.epoch + 1
        ends_epoch = step.indices.ends_epoch
        ending = self._is_out_of_time() or step.last

        save_by_epoch = ends_epoch and epoch % output.save_epochs == 0
        save_by_updates = is_multiple(step, output.save_updates) and step.number >= data.validate_after
        saving = save_by_epoch or save_by_updates or ending
        names = []
        if save_by_epoch and not output.no_epoch_files:
            names.append(f"checkpoint{epoch}.pt")
        if save_by_updates and not ends_epoch:
            names.append(f"checkpoint_{epoch}_{step.number}.pt")

        validate_by_epoch = ends_epoch and epoch % data.validate_epochs == 0
        saving_mid_epoch = saving and not ends_epoch
        validating = validate_by_epoch or saving_mid_epoch or ending or is_multiple(step, data.validate_updates)
        return Due(
            epoch=epoch,
            interval_line=is_multiple(step, output.log_interval),
            epoch_line=ends_epoch or ending,
            validation=validating and step.number >= data.validate_after,
            checkpoint=saving,
            numbered_names=tuple(names),
            out_of_time=ending and not step.last and not step.stopping,
        )

    def stop_for_time(self) -> None:
        self.trainer.saver.finish()
        number = self.trainer.progress.step
        self.trainer.run.log.info(f"Stopping after update {number}: optimization.stop_time_hours has passed.")

    def _is_out_of_time(self) -> bool:
        hours = self.config[Optimization].stop_hours
        if not hours:
            return False
        seconds_by_rank = self.trainer.run.group.gather_numbers(self.trainer.extra_state["seconds"])[0]
        return seconds_by_rank[0] >= 3600 * hours  # all ranks go by one clock, so they stop together

    def _count_unreadable(self, step: Step) -> None:
        extra_state = self.trainer.extra_state
        drawn = sum(len(micro_batch.indices) for micro_batch in step.indices.micro_batches)
        missing = drawn - int(step.items)
        extra_state["unreadable"] = extra_state.get("unreadable", 0) + missing
        self.unreadable_in_a_row = 0 if step.items else self.unreadable_in_a_row + missing
        if self.unreadable_in_a_row >= min(UNREADABLE_LIMIT, 2 * len(self.images)):
            raise Halt(
                f"{self.unreadable_in_a_row} images in a row could not be read. Is {self.images.root} still "
                "mounted? The same command goes on from the last saved state."
            )

        # The start read only a sample, and files may go bad later.
        self.unreadable_in_epoch += missing
        what = f"images in {self.images.root}"
        max_share = self.config[Data].max_bad_share
        cause = "The log names each of them"
        require_enough_kept(self.unreadable_in_epoch, len(self.images), what, cause, max_share, BAD_SHARE_KEY)
        if step.indices.ends_epoch:
            self.unreadable_in_epoch = 0
