"""The training run: its schedule of logging, validation and checkpoints."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from common.cli.flags import as_data
from common.formats.resume_search import Checkpoints
from common.formats.resume_state import State
from common.io import files
from common.train.best_score import BestScore
from common.train.loop import Step, Training
from common.train.run import Run, launched, open_run
from speech_llm.data.feed import EPOCH, load_part, validation_parts
from speech_llm.data.selection import Corpus
from speech_llm.formats import checkpoint, names
from speech_llm.infer import loading
from speech_llm.infer.loading import Setup
from speech_llm.infer.samples import write_samples
from speech_llm.job import (
    choose_tuning,
    index_format,
    make_job,
    open_corpus,
    read_checkpoint,
    with_run_tokenizer,
    with_saved_speaker,
)
from speech_llm.models.codec import Codec, open_codec
from speech_llm.report import log_training, log_validation, utterances
from speech_llm.settings import Flags, Settings
from speech_llm.tuning import Tuning

__all__ = ["Keeper", "train", "utterances"]  # the first release defined `utterances` here


class Keeper:
    """Logs, validates and saves checkpoints as the original does, beside the core's own metrics and resume states."""

    def __init__(
        self,
        training: Training,
        flags: Flags,
        setup: Setup,
        validation: Corpus,
        codec: Codec | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        self.training = training
        self.flags = flags
        self.setup = setup
        self.validation = validation
        self.codec = codec  # for --audio_samples, on rank 0
        self.tuning = tuning
        self.run = training.run
        self.names = names.layout(setup.qwen, setup.recipe.lm)
        self.parts = validation_parts(validation, setup.recipe, flags.batch_pieces)
        self.load = functools.partial(load_part, validation, setup.recipe)
        self.best = BestScore(training.notes)
        self.best.measure_on(validation.fingerprint, training.step, self.run.log)

    def begin(self) -> None:
        """Describes the model in the run folder, and saves init.pt if the run is new."""
        self.run.group.on_main(self._write_setup)
        if self.training.step == 0 and not self.run.group.on_main((self.run.folder / "init.pt").exists):
            self.checkpoint("init", epoch=-1, results={})
            self.training.finish()

    def _write_setup(self) -> None:
        path = self.run.folder / loading.FILE
        text = self.setup.as_text()
        if path.exists() and self.training.shelf.path:  # the superseded checkpoints may be of another model
            self.training.shelf.place(path).write_bytes(path.read_bytes())
        files.write_text(path, text)
        checkpoint.mark_best(self.run.folder, checkpoint.ranked(self.run.folder))

    def _whole(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Under LoRA, checkpoints and samples are of the merged model."""
        return self.tuning.merged(weights) if self.tuning else weights

    def report(self, step: Step, batches: int) -> None:
        log_training(self.training, step, batches)

    def validate(self, step: Step) -> dict[str, float]:
        """Measures and logs the validation loss and accuracy."""
        sums = self.training.evaluate(self.parts, self.load)
        loss = sums["loss"] / sums["weight"]
        accuracy = sums["right"] / sums["targets"]
        is_best = self.best.update(loss)
        log_validation(self.training, step, loss, accuracy, is_best)
        if self.flags.audio_samples and math.isfinite(loss):
            with self.training.off_the_clock():
                self._speak_samples(step)
        return {"loss": loss, "acc": accuracy}

    def _speak_samples(self, step: Step) -> None:
        """Rank 0 speaks the same few validation texts each time, into samples/ and the trackers."""
        weights = self.training.engine.on_host(self.training.model.state_dict())
        count = min(self.flags.audio_samples, len(self.validation))
        folder = self.run.folder / "samples"
        paths = {f"CV/sample_{number}": folder / f"step_{step.number}_{number}.wav" for number in range(count)}

        def speak() -> None:
            assert self.codec
            write_samples(self._whole(weights), self.setup, self.codec, self.validation, list(paths.values()))
            self.training.board.audio(step.number, paths)

        self.run.group.on_main(speak)

    def checkpoint(self, name: str, epoch: int, results: dict[str, float]) -> None:
        """Saves NAME.pt with the validation `results` in its sidecar, marks the best, and prunes."""
        recipe = self.setup.recipe
        folder = self.run.folder
        notes: dict[str, Any] = {**as_data(self.flags, recipe.train), "epoch": epoch, "loss_dict": results}
        notes |= checkpoint.ranking_notes(self.training.notes)

        def write(state: State) -> None:
            progress = {"step": state.step, "lr": recipe.rate(state.step), "tag": "CV" if results else "TRAIN"}
            tensors = names.to_theirs(self._whole(state.weights), self.names, recipe)
            checkpoint.write(folder / f"{name}.pt", tensors, notes | progress)
            losses = checkpoint.ranked(folder)
            checkpoint.mark_best(folder, losses)
            checkpoint.prune(folder, losses, self.flags.keep_epochs, self.run.origin.given_path)
            self.run.log.info(f"Saved {folder / name}.pt")

        self.training.checkpoint(write)


def _checkpoint_names(step: Step, save_per_step: int) -> list[str]:
    """The checkpoints that are due after this step: none, one or two."""
    due = []
    if save_per_step > 0 and step.number % save_per_step == 0:
        due.append(f"epoch_{step.draw.epoch}_step_{step.number}")
    if step.draw.ends_epoch:
        due.append(f"epoch_{step.draw.epoch}_whole")
    return due


def _sample_codec(run: Run, setup: Setup) -> Codec | None:
    """The codec of --audio_samples on rank 0, and None on the others. All ranks stop if it cannot be loaded."""
    opened: list[Codec] = []
    run.group.on_main(lambda: opened.append(open_codec(setup.recipe.codec, torch.device("cpu"), "--audio_samples")))
    return opened[0] if opened else None


def train(s: Settings) -> Iterator[Step]:
    """Runs the training that the settings `s` describe, and yields each step."""
    flags = s.flags
    train_conf = s.config.recipe.train
    setup = Setup.of(s.config)
    checkpoints = Checkpoints(
        found=lambda: checkpoint.found(flags.model_dir),
        read=functools.partial(read_checkpoint, setup=setup),
        given=flags.checkpoint,
        companions=lambda path: [path.with_suffix(".yaml")],
        flag="--checkpoint {}",
    )
    log_path = flags.model_dir / "train.log"
    with launched(s.options) as launch, open_run(launch, flags.model_dir, checkpoints, log_path) as run:
        for remark in s.config.remarks:
            run.log.warn(remark)

        # Build the job, and start or resume it.
        setup = with_saved_speaker(run, flags, setup)
        setup = with_run_tokenizer(run, s, setup)
        codec = _sample_codec(run, setup) if flags.audio_samples else None
        tuning = choose_tuning(run, s, setup)
        job = make_job(run, s, setup, tuning)
        validation = open_corpus(run, flags, "cv_data", setup)
        training = Training(run, job, {"index_format": index_format(run)})
        keeper = Keeper(training, flags, setup, validation, codec, tuning)
        keeper.begin()

        position = training.position
        for step in training:
            # Log. As in the original, log_interval counts one rank's batches within the epoch.
            batches_before = (position % EPOCH) // run.world.size
            batches = batches_before + math.ceil(run.split["count"] / run.world.size)
            position = step.draw.position
            crossed_interval = batches // train_conf.log_interval > batches_before // train_conf.log_interval
            if crossed_interval or step.last:
                keeper.report(step, batches)

            # Validate and save.
            due = _checkpoint_names(step, train_conf.save_per_step)
            if due:
                results = keeper.validate(step)
                for name in due:
                    keeper.checkpoint(name, step.draw.epoch, results)
            yield step
