"""The training run: its schedule of logging, validation and checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from common.cli.flags import as_data
from common.formats.resume_search import Checkpoints
from common.formats.resume_state import State
from common.io import files
from common.train.best_score import BestScore
from common.train.loop import Step, Training
from common.train.run import launched, open_run
from speech_llm.data.feed import EPOCH, load_part, validation_parts
from speech_llm.data.selection import Corpus
from speech_llm.formats import checkpoint as checkpoints
from speech_llm.formats import names as weights
from speech_llm.infer import loading
from speech_llm.infer.loading import Setup
from speech_llm.job import make_job, open_corpus, read_checkpoint, with_saved_speaker
from speech_llm.settings import Flags, Settings


def utterances(step: Step) -> int:
    return sum(len(numbers) for _, numbers in step.draw.parts)


class Keeper:
    """All that a run reports and saves, beside the core's own metrics and states."""

    def __init__(self, training: Training, flags: Flags, setup: Setup, validation: Corpus) -> None:
        self.training, self.flags, self.setup, self.run = training, flags, setup, training.run
        self.names = weights.layout(setup.qwen, setup.recipe.lm)
        self.parts = validation_parts(validation, setup.recipe, flags.batch_pieces)
        self.load = functools.partial(load_part, validation, setup.recipe)
        self.best = BestScore(training.notes)
        self.best.measure_on(validation.fingerprint, training.step, self.run.log)

    def begin(self) -> None:
        self.run.group.on_main(self._describe)
        if self.training.step == 0 and not self.run.group.on_main((self.run.folder / "init.pt").exists):
            self.checkpoint("init", -1, {})
            self.training.finish()

    def _describe(self) -> None:
        path, text = self.run.folder / loading.FILE, self.setup.as_text()
        if path.exists() and self.training.shelf.path:  # what was set aside may be another model
            self.training.shelf.place(path).write_bytes(path.read_bytes())
        files.write_text(path, text)
        checkpoints.mark_best(self.run.folder, checkpoints.ranked(self.run.folder))

    def report(self, step: Step, batches: int) -> None:
        acc, speed = step.sums["right"] / step.sums["targets"], utterances(step) / step.figures["seconds"]
        self.run.log.info(
            f"TRAIN Batch {step.draw.epoch}/{batches} step {step.number} loss {step.loss:.6f} acc {acc:.6f} "
            f"lr {step.lr:.8f} grad_norm {step.grad_norm:.6f} rank 0 utterances/s {speed:,.1f}"
        )
        metrics = {"loss": step.loss, "acc": acc, "lr": step.lr, "grad_norm": step.grad_norm}
        self.training.record(scalars={f"TRAIN/{name}": value for name, value in metrics.items()})

    def validate(self, step: Step) -> dict[str, float]:
        sums = self.training.evaluate(self.parts, self.load)
        loss = sums["loss"] / sums["weight"]
        acc = sums["right"] / sums["targets"]
        mark = " (best so far)" if self.best.update(loss) else ""
        self.run.log.info(f"CV Epoch {step.draw.epoch} step {step.number} loss {loss:.6f} acc {acc:.6f}{mark}")
        self.training.record({"val_loss": loss, "val_acc": acc}, scalars={"CV/loss": loss, "CV/acc": acc})
        return {"loss": loss, "acc": acc}

    def checkpoint(self, name: str, epoch: int, results: dict[str, float]) -> None:
        recipe, folder = self.setup.recipe, self.run.folder
        notes: dict[str, Any] = {**as_data(self.flags, recipe.train), "epoch": epoch, "loss_dict": results}
        notes |= checkpoints.ranking_notes(self.training.notes)

        def write(state: State) -> None:
            now = {"step": state.step, "lr": recipe.rate(state.step), "tag": "CV" if results else "TRAIN"}
            checkpoints.write(folder / f"{name}.pt", weights.to_theirs(state.weights, self.names, recipe), notes | now)
            checkpoints.mark_best(folder, losses := checkpoints.ranked(folder))
            checkpoints.prune(folder, losses, self.flags.keep_epochs, self.run.origin.given_path)
            self.run.log.info(f"Saved {folder / name}.pt")

        self.training.checkpoint(write)


def train(s: Settings) -> Iterator[Step]:
    """Runs the training, and yields each step."""
    flags, t, setup = s.flags, s.config.recipe.train, Setup.of(s.config)
    ours = Checkpoints(
        lambda: checkpoints.found(flags.model_dir),
        functools.partial(read_checkpoint, setup=setup),
        flags.checkpoint,
        lambda path: [path.with_suffix(".yaml")],
    )
    with launched(s.options) as launch, open_run(launch, flags.model_dir, ours, flags.model_dir / "train.log") as run:
        for remark in s.config.remarks:
            run.log.warn(remark)
        setup = with_saved_speaker(run, flags, setup)
        job, validation = make_job(run, s, setup), open_corpus(run, flags, "cv_data", setup)
        training = Training(run, job)
        keeper = Keeper(training, flags, setup, validation)
        keeper.begin()
        before = training.position
        for step in training:
            epoch, done = step.draw.epoch, before % EPOCH // run.world.size  # in batches of one rank
            batches, before = done + -(-run.split["count"] // run.world.size), step.draw.position
            if batches // t.log_interval > done // t.log_interval or step.last:
                keeper.report(step, batches)
            names = [f"epoch_{epoch}_step_{step.number}"] * (t.save_per_step > 0 and step.number % t.save_per_step == 0)
            if names := names + [f"epoch_{epoch}_whole"] * step.draw.ends_epoch:
                results = keeper.validate(step)
                for name in names:
                    keeper.checkpoint(name, epoch, results)
            yield step
