"""One job from start to end: after each of the core's steps, the teacher, the log, validation and checkpoints."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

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
    """A job that holds its output folder, and is ready for its next step."""
    output, tasks = config[Output], list[Pretraining | Finetuning]()
    known = Checkpoints(
        found=lambda: checkpoint.found(outputs.checkpoints),
        # The core tries a file before there is a task, to see whether it is whole.
        read=lambda path: checkpoint.resume(tasks[0], path) if tasks else State({}, step=Saved.read(path).updates),
        given=outputs.restore_file(output),
        companions=lambda path: [pt_file.twin_of(path)],
    )
    with open_run(launch, outputs.folder, known, outputs.folder / LOG_FILE) as run:
        for notice in config.notices:
            run.log.info(notice)
        run.log.info(f"Output folder: {outputs.folder}{f' ({outputs.sweep})' if outputs.sweep else ''}")
        if (output.reset_optimizer or output.reset_dataloader or output.reset_meters) and run.origin.state:
            run.log.info("checkpoint.reset_* act on a .pt file that a run starts from, not on its own resume state.")
        tasks.append(task := Finetuning(config, run) if config.kind == FINETUNING else Pretraining(config, run))

        def first_weights() -> dict[str, Tensor]:
            if output.start_from:
                return checkpoint.read_for(task, output.start_from).weights(task.outline.state_dict())
            return task.first_weights() if isinstance(task, Finetuning) else {}

        training = Training(run, task.job(first_weights, outputs.sweep), task.notes)
        if run.world.main:
            files.tidy(outputs.checkpoints)
            files.write_text(outputs.folder / ".hydra" / "config.yaml", config.as_yaml())
        yield Routine(training, task, outputs)


class Routine:
    """fairseq's schedule of logging, validating and saving."""

    def __init__(self, training: Training, task: Pretraining | Finetuning, outputs: Outputs) -> None:
        self.training, self.task, self.outputs = training, task, outputs
        self.data, self.output, self.notes = task.config[Data], task.config[Output], training.notes
        self.report, self.log = Report(training, task), task.run.log
        self.began = time.monotonic() - self.notes.get("seconds", 0)
        self.unreadable_in_a_row = 0
        self.notes.update(task.notes)
        if (scale := self.notes.pop("loss_scale", None)) and training.loss_scale:
            training.loss_scale.value = scale * task.scale_unit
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
        """Yields each step once all that follows it is done."""
        training, task = self.training, self.task
        if training.step == 0:
            self._probe(1)
        for step in training:
            self.notes["seconds"] = time.monotonic() - self.began
            self._count_unreadable(step)
            if isinstance(task, Pretraining) and not step.skipped:
                training.model.update_teacher(task.decay(step.number))  # type: ignore[operator]
                hidden = 1 - task.visible / task.net.patches
                self.report.add(step, {"ema_decay": 1000 * task.decay(step.number - 1), "masked_pct": hidden})
                self._check_spread(step, task)
            elif not step.skipped:
                self.report.add(step, {})
            ending = step.last or self._out_of_time()
            self._log(step, ending)
            self._validate_and_save(step, ending)
            yield step
            if ending and not step.last and not step.stopping:
                training.finish()
                self.log.info(f"Stopping after update {step.number}: optimization.stop_time_hours has passed.")
                return

    def _out_of_time(self) -> bool:
        hours = self.task.config[Optimization].stop_hours
        return bool(hours) and self.task.run.group.gather_numbers(self.notes["seconds"])[0][0] >= 3600 * hours

    def _count_unreadable(self, step: Step) -> None:
        missing = sum(len(part.indices) for part in step.draw.parts) - int(step.items)
        self.notes["unreadable"] = self.notes.get("unreadable", 0) + missing
        self.unreadable_in_a_row = 0 if step.items else self.unreadable_in_a_row + missing
        if self.unreadable_in_a_row >= min(UNREADABLE_LIMIT, 2 * len(self.task.images)):
            raise Halt(
                f"{self.unreadable_in_a_row} images in a row could not be read. Is {self.task.images.root} still "
                "mounted? The same command goes on from the last saved state."
            )

    def _check_spread(self, step: Step, task: Pretraining) -> None:
        for name, least in (("target_var", task.objective.min_target_var), ("pred_var", task.objective.min_pred_var)):
            if step.number > COLLAPSE_AFTER and step.sums[name] < least * step.weight:
                # Not through `training.checkpoint`, which would also make this the state to resume.
                state, crash = self.training.snapshot(), self.outputs.checkpoints / "crash.pt"
                task.run.group.on_main(lambda: pt_file.write(crash, checkpoint.contents(task, state, None, None)))  # noqa: B023
                raise Diverged(
                    f"{name} is {step.sums[name] / step.weight:.4g} at update {step.number}, under model.min_{name} "
                    f"({least}): the features have collapsed. {crash} holds them. A lower rate usually helps."
                )

    def _log(self, step: Step, ending: bool) -> None:
        inner, summary = _every(step, self.output.log_interval), step.draw.ends_epoch or ending
        if not (inner or summary):
            return
        latest = self.task.norms(self.training) if isinstance(self.task, Pretraining) else {}
        latest |= {"unreadable": self.notes["unreadable"]} if self.notes["unreadable"] else {}
        for kind in [INNER] * inner + [EPOCH] * summary:
            self.report.flush(kind, step, latest)

    def _validate_and_save(self, step: Step, ending: bool) -> None:
        data, output, epoch, ends_epoch = self.data, self.output, step.draw.epoch + 1, step.draw.ends_epoch
        by_epoch = ends_epoch and epoch % output.save_epochs == 0
        by_updates = _every(step, output.save_updates) and step.number >= data.validate_after
        saving = by_epoch or by_updates or ending
        due = epoch % data.validate_epochs == 0 if ends_epoch else saving
        due = due or ending or _every(step, data.validate_updates)
        scores = self._validate(epoch) if due and step.number >= data.validate_after else {}
        probing = isinstance(self.task, Pretraining) and _every(step, self.task.switches.probe_updates)
        scores |= self._probe(epoch) if saving or probing else {}
        if not (saving or step.stopping):
            return
        names = [] if output.no_last_file else [LAST]
        names += [f"checkpoint{epoch}.pt"] * (by_epoch and not output.no_epoch_files)
        names += [f"checkpoint_{epoch}_{step.number}.pt"] * (by_updates and not ends_epoch)
        score = scores.get(output.best_metric) if saving else None
        if score is not None and self.best.update(score):
            names.append(checkpoint.BEST)
        self._save([] if output.no_save else names, score)

    def _save(self, names: list[str], score: float | None) -> None:
        scale = self.training.loss_scale.value / self.task.scale_unit if self.training.loss_scale else None
        output = replace(self.output, restore=self.task.run.origin.given_path or self.output.restore)

        def write(state: State) -> None:
            if names:
                data = checkpoint.contents(self.task, state, score, scale)
                checkpoint.save(self.outputs.checkpoints, names, data, output)
                self.log.info(f"Saved {', '.join(names)} in {self.outputs.checkpoints} (update {state.step}).")

        self.training.checkpoint(write)

    def _validate(self, epoch: int) -> dict[str, float]:
        if (folder := self.task.validation) is None:
            return {}
        parts = parts_of(folder, self.data.valid_batch_size or self.data.batch_size)
        sums = self.training.evaluate(parts, self.task.load_validation)
        weight, items = sums.pop("weight"), sums.pop("items")
        if not items:
            raise UserError(f"none of the images in {folder.root} can be read.")
        scores = {"accuracy": 100 * sums.pop("correct") / items} if "correct" in sums else {}
        scores = {**{name: x / weight for name, x in sums.items()}, **scores}
        self.training.record({f"val_{name}": x for name, x in scores.items()})
        counts = {"nsentences": items, "num_updates": self.training.step}
        counts |= {"unreadable": len(folder) - items} if items < len(folder) else {}
        self.report.line(self.data.valid_subset, epoch, scores | counts)
        return scores

    def _probe(self, epoch: int) -> dict[str, float]:
        if not isinstance(self.task, Pretraining) or (accuracy := self.task.probe(self.training)) is None:
            return {}
        self.training.record({"knn_accuracy": accuracy})
        self.report.line("probe", epoch, {"knn_accuracy": accuracy, "num_updates": self.training.step})
        return {"knn_accuracy": accuracy}


def _every(step: Step, interval: int) -> bool:
    return bool(interval) and not step.skipped and step.number % interval == 0
