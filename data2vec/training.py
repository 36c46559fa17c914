"""The schedule of a job: after each step of the core's loop, the teacher's update, logging, validation and saving."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from common.cli.errors import Diverged, Halt, UserError
from common.formats.resume_search import Checkpoints
from common.formats.resume_state import State
from common.io import files
from common.train.best_score import BestScore
from common.train.loop import Step, Training
from common.train.run import Launch, open_run
from data2vec.data.feed import parts_of
from data2vec.formats import checkpoint, pt_file
from data2vec.formats.checkpoint_read import LAST, Saved
from data2vec.formats.config import Config
from data2vec.formats.run_folder import Outputs
from data2vec.job import LOG_FILE, UNREADABLE_LIMIT
from data2vec.job_finetuning import Finetuning
from data2vec.job_pretraining import Pretraining
from data2vec.report import EPOCH, INNER, Report
from data2vec.settings import FINETUNING, Data, Optimization, Output

COLLAPSE_AFTER = 5000  # updates


@contextmanager
def opened(config: Config, outputs: Outputs, launch: Launch) -> Iterator[Routine]:
    """Opens a job: it holds its output folder, and is ready for its next step."""
    output = config[Output]

    # Find what the run starts from. For that, the core only checks that a checkpoint is whole.
    checkpoints = Checkpoints(
        found=lambda: checkpoint.found(outputs.checkpoints),
        read=_check_readable,
        given=outputs.restore_file(output),
        companions=lambda path: [pt_file.twin_of(path)],
        flag="checkpoint.restore_file={}",
    )
    with open_run(launch, outputs.folder, checkpoints, outputs.folder / LOG_FILE) as run:
        for notice in config.notices:
            run.log.info(notice)
        sweep_label = f" ({outputs.sweep})" if outputs.sweep else ""
        run.log.info(f"Output folder: {outputs.folder}{sweep_label}")
        resets = output.reset_optimizer or output.reset_dataloader or output.reset_meters
        if resets and run.origin.state:
            run.log.info("checkpoint.reset_* act on a .pt file that a run starts from, not on its own resume state.")

        # Loading a checkpoint takes the task's model and data, so it becomes possible only now.
        task = Finetuning(config, run) if config.kind == FINETUNING else Pretraining(config, run)
        run.checkpoints = replace(checkpoints, read=functools.partial(checkpoint.resume, task))

        job = task.job(functools.partial(_initial_weights, task), outputs.sweep)
        training = Training(run, job, task.notes)
        if run.world.main:
            files.tidy(outputs.checkpoints)
            files.write_text(outputs.folder / ".hydra" / "config.yaml", config.as_yaml())
        yield Routine(training, task, outputs)


def _check_readable(path: Path) -> State:
    """Raises if the checkpoint is damaged. The state that it returns has no weights."""
    return State({}, step=Saved.read(path).updates)


def _initial_weights(task: Pretraining | Finetuning) -> dict[str, Tensor]:
    """The weights that a new run loads over its random ones."""
    start_from = task.config[Output].start_from
    if start_from:
        return checkpoint.read_for(task, start_from).weights(task.outline.state_dict())
    if isinstance(task, Finetuning):
        return task.first_weights()
    return {}


class Routine:
    """fairseq's schedule of logging, validating and saving."""

    def __init__(self, training: Training, task: Pretraining | Finetuning, outputs: Outputs) -> None:
        self.training = training
        self.task = task
        self.outputs = outputs
        self.data = task.config[Data]
        self.output = task.config[Output]
        self.notes = training.notes
        self.report = Report(training, task)
        self.log = task.run.log
        self.began = time.monotonic() - self.notes.get("seconds", 0)
        self.unreadable_in_a_row = 0
        self.notes.update(task.notes)
        fairseq_scale = self.notes.pop("loss_scale", None)  # there if the run starts from a .pt file
        if fairseq_scale and training.loss_scale:
            training.loss_scale.value = fairseq_scale * task.scale_unit
        self.best = BestScore(self.notes, key="best", maximize=self.output.maximize, ties_win=True)
        self._name_scored_images()

    def _name_scored_images(self) -> None:
        """Tells the best-score rule what is measured, and on which images."""
        metric = self.output.best_metric
        images = self.task.validation
        if metric == "knn_accuracy" and isinstance(self.task, Pretraining):
            images = self.task.probed
        if images is not None:
            fingerprint = self.task.run.group.on_main(images.fingerprint)
            direction = "highest" if self.output.maximize else "lowest"
            self.best.measure_on(f"{fingerprint} by {direction} {metric}", self.training.step, self.log)

    def steps(self) -> Iterator[Step]:
        """Yields each step once it has been logged, validated and saved."""
        training = self.training
        if training.step == 0:
            self._probe(epoch=1)
        for step in training:
            self.notes["seconds"] = time.monotonic() - self.began
            self._count_unreadable(step)
            if not step.skipped:
                self._after_update(step)
            ending = step.last or self._out_of_time()
            self._log(step, ending)
            self._validate_and_save(step, ending)
            yield step
            if ending and not step.last and not step.stopping:
                training.finish()
                self.log.info(f"Stopping after update {step.number}: optimization.stop_time_hours has passed.")
                return

    def _after_update(self, step: Step) -> None:
        """Counts the update for the log. In pretraining, also moves the EMA teacher towards the student."""
        task = self.task
        if not isinstance(task, Pretraining):
            self.report.add(step, {})
            return
        self.training.model.update_teacher(task.decay(step.number))  # type: ignore[operator]
        metrics = {
            "ema_decay": 1000 * task.decay(step.number - 1),
            "masked_pct": 1 - task.visible / task.net.patches,
        }
        self.report.add(step, metrics)
        self._check_collapse(step, task)

    def _out_of_time(self) -> bool:
        hours = self.task.config[Optimization].stop_hours
        if not hours:
            return False
        seconds_by_rank = self.task.run.group.gather_numbers(self.notes["seconds"])[0]
        return seconds_by_rank[0] >= 3600 * hours  # all ranks go by one clock, so they stop together

    def _count_unreadable(self, step: Step) -> None:
        drawn = sum(len(part.indices) for part in step.draw.parts)
        missing = drawn - int(step.items)
        self.notes["unreadable"] = self.notes.get("unreadable", 0) + missing
        if step.items:
            self.unreadable_in_a_row = 0
        else:
            self.unreadable_in_a_row += missing
        if self.unreadable_in_a_row >= min(UNREADABLE_LIMIT, 2 * len(self.task.images)):
            raise Halt(
                f"{self.unreadable_in_a_row} images in a row could not be read. Is {self.task.images.root} still "
                "mounted? The same command goes on from the last saved state."
            )

    def _check_collapse(self, step: Step, task: Pretraining) -> None:
        """Stops the run if the targets or the predictions have become nearly constant."""
        if step.number <= COLLAPSE_AFTER:
            return
        minimums = {"target_var": task.objective.min_target_var, "pred_var": task.objective.min_pred_var}
        for name, minimum in minimums.items():
            if step.sums[name] < minimum * step.weight:
                path = self._save_crash()
                raise Diverged(
                    f"{name} is {step.sums[name] / step.weight:.4g} at update {step.number}, under model.min_{name} "
                    f"({minimum}): the features have collapsed. {path} holds them. A lower rate usually helps."
                )

    def _save_crash(self) -> Path:
        """Not through `training.checkpoint`, which would also make this the state to resume."""
        state = self.training.snapshot()
        path = self.outputs.checkpoints / "crash.pt"

        def write() -> None:
            pt_file.write(path, checkpoint.contents(self.task, state, score=None, loss_scale=None))

        self.task.run.group.on_main(write)
        return path

    def _log(self, step: Step, ending: bool) -> None:
        at_interval = _every(step, self.output.log_interval)
        summary_due = step.draw.ends_epoch or ending
        if not (at_interval or summary_due):
            return
        latest = {}
        if isinstance(self.task, Pretraining):
            latest.update(self.task.norms(self.training))
        if self.notes["unreadable"]:
            latest["unreadable"] = self.notes["unreadable"]
        if at_interval:
            self.report.flush(INNER, step, latest)
        if summary_due:
            self.report.flush(EPOCH, step, latest)

    def _validate_and_save(self, step: Step, ending: bool) -> None:
        data = self.data
        output = self.output
        epoch = step.draw.epoch + 1
        ends_epoch = step.draw.ends_epoch

        # Decide what is due, by fairseq's rules.
        save_by_epoch = ends_epoch and epoch % output.save_epochs == 0
        save_by_updates = _every(step, output.save_updates) and step.number >= data.validate_after
        saving = save_by_epoch or save_by_updates or ending
        validate_by_epoch = ends_epoch and epoch % data.validate_epochs == 0
        saving_mid_epoch = saving and not ends_epoch
        validating = validate_by_epoch or saving_mid_epoch or ending or _every(step, data.validate_updates)
        probing = isinstance(self.task, Pretraining) and _every(step, self.task.switches.probe_updates)

        # Score the model.
        scores = {}
        if validating and step.number >= data.validate_after:
            scores.update(self._validate(epoch))
        if saving or probing:
            scores.update(self._probe(epoch))
        if not (saving or step.stopping):
            return

        # Save one checkpoint under every name that is due.
        names = []
        if not output.no_last_file:
            names.append(LAST)
        if save_by_epoch and not output.no_epoch_files:
            names.append(f"checkpoint{epoch}.pt")
        if save_by_updates and not ends_epoch:
            names.append(f"checkpoint_{epoch}_{step.number}.pt")
        score = scores.get(output.best_metric) if saving else None
        if score is not None and self.best.update(score):
            names.append(checkpoint.BEST)
        self._save([] if output.no_save else names, score)

    def _save(self, names: list[str], score: float | None) -> None:
        """Saves the resume state, and a .pt file under each of `names`."""
        loss_scale = None
        if self.training.loss_scale:
            loss_scale = self.training.loss_scale.value / self.task.scale_unit
        # Pruning spares the file that the run began from, also in a rerun that no longer names it.
        output = replace(self.output, restore=self.task.run.origin.given_path or self.output.restore)

        def write(state: State) -> None:
            if names:
                data = checkpoint.contents(self.task, state, score, loss_scale)
                checkpoint.save(self.outputs.checkpoints, names, data, output)
                self.log.info(f"Saved {', '.join(names)} in {self.outputs.checkpoints} (update {state.step}).")

        self.training.checkpoint(write)

    def _validate(self, epoch: int) -> dict[str, float]:
        folder = self.task.validation
        if folder is None:
            return {}
        parts = parts_of(folder, self.data.valid_batch_size or self.data.batch_size)
        sums = self.training.evaluate(parts, self.task.load_validation)
        weight = sums.pop("weight")
        images = sums.pop("items")
        if not images:
            raise UserError(f"none of the images in {folder.root} can be read.")
        correct = sums.pop("correct", None)
        scores = {name: total / weight for name, total in sums.items()}
        if correct is not None:
            scores["accuracy"] = 100 * correct / images

        self.training.record({f"val_{name}": score for name, score in scores.items()})
        counts = {"nsentences": images, "num_updates": self.training.step}
        if images < len(folder):
            counts["unreadable"] = len(folder) - images
        self.report.line(self.data.valid_subset, epoch, scores | counts)
        return scores

    def _probe(self, epoch: int) -> dict[str, float]:
        if not isinstance(self.task, Pretraining):
            return {}
        with self.training.off_the_clock():
            accuracy = self.task.probe(self.training)
        if accuracy is None:
            return {}
        self.training.record({"knn_accuracy": accuracy})
        self.report.line("probe", epoch, {"knn_accuracy": accuracy, "num_updates": self.training.step})
        return {"knn_accuracy": accuracy}


def _every(step: Step, interval: int) -> bool:
    """Whether the step is an update whose number is a multiple of `interval`. 0 means never."""
    return bool(interval) and not step.skipped and step.number % interval == 0
