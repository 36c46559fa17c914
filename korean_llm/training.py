"""The pretraining run: its schedule of logging, validation and checkpoints."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from common.cli.errors import UserError
from common.formats.resume_search import Checkpoints
from common.formats.resume_state import State
from common.train.best_score import BestScore
from common.train.loop import Step, Training
from common.train.run import Run, launched, open_run
from korean_llm.data import token_file
from korean_llm.data.feed import Windows
from korean_llm.data.fingerprint import Fingerprint, require_same
from korean_llm.formats import checkpoint
from korean_llm.job import FINAL_RATE, make_job, open_windows, starting_point
from korean_llm.report import report, report_validation
from korean_llm.settings import Files, Model, Settings

# The names from `job` and `report` are public under this module too.
__all__ = ["FINAL_RATE", "make_job", "open_windows", "report", "train", "validate"]


def validate(training: Training, data: Windows) -> bool:
    """Logs the loss a token over the whole file. Returns whether it is the best so far."""
    sums = training.evaluate(data.in_file_order(), data.load)
    loss = sums["loss"] / sums["weight"]
    report_validation(training, loss)
    return BestScore(training.notes).update(loss)


def _has_te_layout(run: Run) -> bool:
    """Whether the run keeps TransformerEngine's layout, as it does once it has resumed a checkpoint in that."""
    if run.origin.checkpoint:
        return checkpoint.has_te_layout(run.origin.checkpoint)
    return run.notes.get("te", False)


def _resume_path(files: Files) -> Path | None:
    """The checkpoint that --resume means. The run's own folder means none, as a rerun goes on anyway."""
    if files.resume is None or files.resume.resolve() == files.checkpoint_dir.resolve():
        return None
    if (files.resume / "config.json").is_file():
        raise UserError(
            f"--resume {files.resume} is a Hugging Face folder, which has no optimiser state. Starting from weights "
            "alone is not implemented: name a checkpoint-N folder."
        )
    return checkpoint.locate(files.resume)


def _tokenizer_notes(run: Run, files: Files, start: State) -> dict[str, str]:
    """Checks that the token files and the resumed model share a tokenizer, and returns its fingerprint's record."""
    prints = [
        Fingerprint.of_record(start.notes, run.origin.state or run.origin.checkpoint),
        Fingerprint.of_token_file(files.train_data),
    ]
    record = prints[0].record or prints[1].record
    if files.val_data:
        prints.append(Fingerprint.of_token_file(files.val_data))
    for first, second in itertools.combinations(prints, 2):
        require_same(first, second, run.log.warn)
    return record


def _read_checkpoint(path: Path, run: Run, model: Model, start: State) -> State:
    state = checkpoint.read(path, model)
    if state.position and not start.position:
        run.log.info(f"{path} was trained on another token file, so this one is read from its first epoch's start.")
    return replace(state, position=start.position)


def train(s: Settings) -> Iterator[Step]:
    """Runs the training that the settings `s` describe, and yields each step."""
    folder = s.files.checkpoint_dir
    log_file = s.files.log_file or folder / "train.log"
    checkpoints = Checkpoints(
        found=lambda: checkpoint.found(folder),
        read=lambda path: checkpoint.read(path, s.model),
        given=_resume_path(s.files),
        flag="--resume {}",
    )
    with launched(s.options) as launch, open_run(launch, folder, checkpoints, log_file) as run:
        for remark in s.remarks:
            run.log.info(remark)

        # Open the data, then build or resume the model.
        te = _has_te_layout(run)
        job = make_job(run, s, te)
        validation = None
        if s.files.val_data:
            validation = open_windows(run, s.files.val_data, s.model, s.train.batch_size)
        assert isinstance(job.feed, Windows)
        start = starting_point(run, job.feed)
        data_notes = {"train_data": job.identity["train_data"], **_tokenizer_notes(run, s.files, start)}
        run.checkpoints = replace(checkpoints, read=lambda path: _read_checkpoint(path, run, s.model, start))
        training = Training(run, job, notes={"te": te})
        training.notes.update(data_notes)
        if validation:
            BestScore(training.notes).measure_on(token_file.fingerprint(validation.tokens), training.step, run.log)

        def write(name: str, state: State) -> None:
            checkpoint.write(folder / name, state, s.model, s.train, next_rate=job.adam.rate(state.step))
            checkpoint.prune(folder, keep=s.train.keep_checkpoints, spare=run.origin.given_path)
            run.log.info(f"Saved {folder / name}")

        unreported: list[Step] = []
        for step in training:
            unreported.append(step)
            training.notes["loss"] = step.loss
            if step.number % s.train.log_interval == 0 or step.last:
                report(training, unreported)
                unreported = []
            if validation and (step.number % s.train.eval_interval == 0 or step.last):
                is_best = validate(training, validation)
                if is_best:
                    training.checkpoint(functools.partial(write, checkpoint.BEST))
            if step.number % s.train.save_interval == 0 or step.last or step.stopping:
                training.checkpoint(functools.partial(write, checkpoint.name_of(step.number)))
            yield step
