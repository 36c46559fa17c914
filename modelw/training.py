"""The schedule of a run: when MODEL-W logs, validates, saves and stops early."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence

from common.cli.errors import UserError
from common.cli.flags import build
from common.cli.options import RunOptions
from common.formats.resume_search import Checkpoints
from common.train.best_score import BestScore
from common.train.loop import Step, Training
from common.train.run import launched, open_run
from modelw import report
from modelw.data.encoding import Encoding
from modelw.data.feed import Pick, Source, held_out, load_plain
from modelw.data.tokenizer import read_tokenizer, write_tokenizer
from modelw.formats import checkpoint
from modelw.formats.checkpoint import Checkpoint
from modelw.job import FIXED, INHERITED, LOADERS, build_job, data_notes, open_sources, optimiser, resolve_settings
from modelw.settings import Schedule, Settings

__all__ = ["FIXED", "INHERITED", "LOADERS", "optimiser", "train"]  # the first release had all of these here


def train(flags: argparse.Namespace) -> Generator[Step, None, None]:
    """The whole run, a step at a time."""
    schedule = Settings(flags).schedule
    options = build(RunOptions, flags)
    if not schedule.use_amp and options.precision == "auto":
        options = dataclasses.replace(options, precision="fp32")

    folder = schedule.checkpoint_dir
    resume = schedule.resume
    if resume and resume.is_dir():
        resume = checkpoint.locate(resume)
    checkpoints = Checkpoints(
        found=lambda: checkpoint.found(folder),
        read=lambda path: Checkpoint(path).state(),
        given=resume,
        flag="--resume {}",
    )
    with launched(options) as launch, open_run(launch, folder, checkpoints, folder / "train.log") as run:
        settings, encoding = resolve_settings(flags, run)
        for remark in settings.remarks:
            run.log.warn(remark)
        sources = open_sources(settings, encoding, run)
        notes = data_notes(settings, encoding, sources, run)
        training = Training(run, build_job(settings, encoding, sources, run), notes)
        training.notes.update(notes)

        _reset_best_if_outdated(training)
        run.group.on_main(lambda: _arrange_folder(training, encoding))
        yield from _steps(training, settings, encoding, sources)
        report.log_done(training)


def _steps(training: Training, settings: Settings, encoding: Encoding, sources: list[Source]) -> Iterator[Step]:
    """Yields each step once it has been logged, validated and saved."""
    schedule = settings.schedule
    write_checkpoint = checkpoint.Writer(settings, encoding, training.job.adam)
    val_batches = held_out(sources, schedule.batch_size)
    if not val_batches:
        training.run.log.warn(
            f"No file is held out, so nothing is validated, and {checkpoint.BEST} is the latest checkpoint."
        )
    if _stops_early(training, schedule):  # a rerun of a run that has stopped early
        training.finish()
        return

    for step in training:
        if _is_due(step, schedule.log_every):
            report.log_step(training, step, schedule.max_steps)

        save_due = _is_due(step, schedule.save_every)
        if val_batches and _is_due(step, schedule.eval_every):
            _validate(training, step, sources, val_batches)
        elif save_due and not val_batches:
            training.notes["best_step"] = step.number

        stopping_early = _stops_early(training, schedule)
        is_best = training.notes.get("best_step") == step.number
        if save_due or stopping_early or is_best:
            training.checkpoint(write_checkpoint)
        yield step
        if stopping_early:
            break
    training.finish()


def _is_due(step: Step, interval: int) -> bool:
    return step.number % interval == 0 or step.last


def _validate(training: Training, step: Step, sources: list[Source], val_batches: Sequence[Sequence[Pick]]) -> None:
    """Measures the validation loss. The note `stale` counts the validations since the best one."""
    sums = training.evaluate(val_batches, functools.partial(load_plain, sources))
    loss = sums["loss"] / sums["weight"]
    accuracy = sums["right"] / sums["weight"]
    training.record({"val_loss": loss, "val_accuracy": accuracy}, scalars={"val/loss": loss})

    notes = training.notes
    is_best = _best_score(training).update(loss)
    if is_best:
        notes["best_step"] = step.number
        notes["stale"] = 0
    else:
        notes["stale"] = notes.get("stale", 0) + 1
    report.log_validation(training, step, loss, is_best)


def _stops_early(training: Training, schedule: Schedule) -> bool:
    """Whether early stopping has run out of patience, which it then logs."""
    stale = training.notes.get("stale", 0)
    if schedule.early_stopping and stale >= schedule.early_stopping_patience:
        report.log_early_stop(training, stale)
        return True
    return False


def _best_score(training: Training) -> BestScore:
    return BestScore(training.notes, companions=("best_step", "stale"))


def _reset_best_if_outdated(training: Training) -> None:
    """Forgets the best validation loss when fine-tuning on other data, or in another folder."""
    run = training.run
    notes = training.notes
    identity = training.job.identity
    best = _best_score(training)
    best_step = notes.get("best_step")
    if notes.get("data", identity["data"]) != identity["data"]:
        best.reset(f"The data was {notes['data']} and is now {identity['data']}", training.step, run.log)
    elif run.origin.checkpoint and best_step and not checkpoint.step_file(run.folder, best_step).exists():
        best.reset(f"The best checkpoint so far is not in {run.folder}", training.step, run.log)
    notes["data"] = identity["data"]
    held_out_windows = f"train_split {identity['train_split']} and max_seq_len {identity['max_seq_len']}"
    best.measure_on(f"{identity['data']} at {held_out_windows}", training.step, run.log)


def _arrange_folder(training: Training, encoding: Encoding) -> None:
    """Makes tokenizer/ and best_model.pt this run's. Another run's tokenizer moves to superseded/."""
    folder = training.run.folder
    tokenizer_dir = folder / "tokenizer"
    if tokenizer_dir.exists():
        try:
            same = read_tokenizer(tokenizer_dir).config == encoding.config
        except UserError:
            same = False
        if not same:
            tokenizer_dir.rename(training.shelf.place(tokenizer_dir))
    write_tokenizer(encoding, tokenizer_dir)

    best_step = training.notes.get("best_step")
    best_file = folder / checkpoint.BEST
    if best_step is None and best_file.exists():
        # MODEL-W's best model, which our first validation replaces. Its numbered copy may have been deleted.
        numbered = checkpoint.step_file(folder, checkpoint.found(folder)[best_file])
        if not numbered.exists():
            checkpoint.copy(best_file, numbered)
    elif best_step and not best_file.exists():
        # The run went back to an earlier checkpoint, and the later best model was moved away.
        numbered = checkpoint.step_file(folder, best_step)
        if numbered.exists():
            checkpoint.copy(numbered, best_file)
