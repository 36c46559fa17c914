"""The pretraining run: its schedule of logging, validation and checkpoints."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from common.cli.errors import UserError
from common.formats.resume_search import Checkpoints
from common.formats.resume_state import State
from common.io.files import link
from common.train.best_score import BestScore
from common.train.loop import Step, Training
from common.train.run import Run, launched, open_run
from korean_llm import schedule
from korean_llm.data import token_file
from korean_llm.data.feed import Windows
from korean_llm.data.fingerprint import Fingerprint, require_same
from korean_llm.data.opening import open_validation_data, open_windows
from korean_llm.formats import base_model, checkpoint, hf_folder
from korean_llm.formats.base_model import Base
from korean_llm.job import FINAL_RATE, job_and_data, make_job, saved_progress
from korean_llm.report import report, report_validation
from korean_llm.settings import Files, Model, Settings, Train

# The names from `job` and `report` are public under this module too.
__all__ = ["FINAL_RATE", "make_job", "open_windows", "report", "train", "validate"]


def validate(training: Training, data: Windows | Mapping[str, Windows], max_tokens: int | None = None) -> bool:
    """Logs the loss a token, of each file and over all. Returns whether that is the best so far."""
    files = {"": data} if isinstance(data, Windows) else data
    sums = {name: training.evaluate(windows.in_file_order(max_tokens), windows.load) for name, windows in files.items()}
    loss = sum(one["loss"] for one in sums.values()) / sum(one["weight"] for one in sums.values())
    by_file = {name: one["loss"] / one["weight"] for name, one in sums.items()} if len(files) > 1 else {}
    is_best = BestScore(training.notes).update(loss)
    report_validation(training, loss, by_file, is_best)
    return is_best


def _validation_fingerprint(files: Mapping[str, Windows], train: Train) -> str:
    """All that a validation loss depends on, beside the model."""
    parts = sorted(token_file.fingerprint(windows.tokens) for windows in files.values())
    if train.val_tokens:
        parts.append(f"at most {train.val_tokens:,} tokens of a file")
    if train.document_mask:
        parts.append("under a document mask")
    return ", ".join(parts)


def _base_of(run: Run, s: Settings, start: State) -> Base | None:
    """The model whose weights the run began with: as it has recorded, or for a new run as --init_from says."""
    init_from = s.files.init_from
    resumed = run.origin.state or run.origin.checkpoint
    if resumed:
        base = Base.of_record(start.notes["base"]) if "base" in start.notes else None
    else:
        base = base_model.find(init_from) if init_from else None
    if init_from and (base is None or base.name != base_model.full_name(init_from)):
        raise UserError(
            f"--init_from {init_from} starts a new run, but {resumed} is of one that began with "
            f"{base.name if base else 'random weights'}. Choose another --checkpoint_dir, or go on without the flag."
        )
    return base_model.with_settings(base, s, run.log) if base else None


def _carried_files(run: Run, base: Base | None) -> dict[str, bytes]:
    """The tokenizer that came with the base model. The run's own checkpoints have it, should the base be gone."""
    if base is None:
        return {}
    own = list(checkpoint.numbered(run.origin.home)) if run.origin.home else []
    for folder in filter(None, (run.origin.checkpoint, *reversed(own), Path(base.folder))):
        files = hf_folder.carried_files(folder, base.model.max_seq_len)
        if files:
            return files
    if base.hf_config:
        run.log.warn(f"{base.folder} has no tokenizer, so the checkpoints get none.")
    return {}


def _has_te_layout(run: Run) -> bool:
    """Whether the run keeps TransformerEngine's layout, as it does once it has resumed a checkpoint in that."""
    if run.origin.checkpoint:
        return checkpoint.has_te_layout(run.origin.checkpoint)
    return run.notes.get("te", False)


def _resume_path(files: Files) -> Path | None:
    """The checkpoint that --resume means. The run's own folder means none, as a rerun goes on anyway."""
    if files.resume is None or files.resume.resolve() == files.checkpoint_dir.resolve():
        return None
    if (files.resume / "config.json").is_file() and not (files.resume / "train_state.pt").is_file():
        raise UserError(
            f"--resume {files.resume} is a Hugging Face folder, which has no optimiser state. "
            "--init_from starts from weights alone."
        )
    return checkpoint.locate(files.resume)


def _tokenizer_notes(run: Run, files: Files, start: State, base: Base | None) -> dict[str, str]:
    """Checks that the token files and the model share a tokenizer, and returns its fingerprint's record."""
    resumed = run.origin.state or run.origin.checkpoint
    if base and not resumed:
        of_model = checkpoint.tokenizer_of(Path(base.folder))
    else:
        of_model = Fingerprint.of_record(start.notes, resumed)
    prints = [of_model, *map(Fingerprint.of_token_file, (*files.train_paths, *files.val_paths))]
    distinct = {(one.file, one.pieces): one for one in prints}
    for first, second in itertools.combinations(distinct.values(), 2):
        require_same(first, second, run.log.warn)
    return next((one.record for one in prints if one.record), {})


def _read_checkpoint(path: Path, run: Run, model: Model, position: int) -> State:
    state = checkpoint.read(path, model)
    if state.position and not position:
        run.log.info(f"{path} was trained on another token file, so this one is read from its first epoch's start.")
    return replace(state, position=position)


def _advise_on_a_longer_run(run: Run, train: Train, step: int) -> None:
    """A wsd run that is made longer after its decay has begun can go back to where that began."""
    decay_start = run.notes.get("decay_start", step)
    milestone = run.folder / checkpoint.name_of(decay_start)
    if train.lr_schedule == "wsd" and decay_start < min(step, schedule.decay_start(train)) and milestone.exists():
        run.log.warn(f"The decay began after step {decay_start}. To go on without a jump, add `--resume {milestone}`.")


def train(s: Settings) -> Iterator[Step]:
    """Runs the training that the settings `s` describe, and yields each step."""
    folder = s.files.checkpoint_dir
    log_file = s.files.log_file or folder / "train.log"
    checkpoints = Checkpoints(
        found=lambda: checkpoint.found(folder), read=checkpoint.read, given=_resume_path(s.files), flag="--resume {}"
    )
    with launched(s.options) as launch, open_run(launch, folder, checkpoints, log_file) as run:
        for remark in s.remarks:
            run.log.info(remark)

        # Settle which model this is, and open the data.
        start = saved_progress(run)
        base = _base_of(run, s, start)
        if base:
            s = replace(s, model=base.model)
        te = base.te if base else _has_te_layout(run)
        job, data, recipe = job_and_data(run, s, te, base)
        validation = open_validation_data(run, s)
        notes = {**data.notes, **_tokenizer_notes(run, s.files, start, base)}
        if base:
            notes["base"] = base.record
        if recipe.lr_schedule == "wsd":
            notes["decay_start"] = schedule.decay_start(recipe)
        carried = _carried_files(run, base)
        _advise_on_a_longer_run(run, recipe, start.step)

        # Build or resume the model.
        run.checkpoints = replace(checkpoints, read=lambda path: _read_checkpoint(path, run, s.model, data.position))
        training = Training(run, job, notes={"te": te}, new_notes=notes)
        if validation:
            BestScore(training.notes).measure_on(_validation_fingerprint(validation, recipe), training.step, run.log)

        def write(names: list[str], state: State) -> None:
            """The first name gets the checkpoint. The best, if it is the second, shares its files."""
            path = folder / names[0]
            is_milestone = names[0] != checkpoint.BEST and schedule.is_milestone(recipe, state.step)
            files = {**carried, checkpoint.MILESTONE: b""} if is_milestone else carried
            checkpoint.write(path, state, s.model, recipe, next_rate=job.adam.rate(state.step), files=files)
            for name in names[1:]:
                link(path, folder / name, leave_out=[checkpoint.MILESTONE])
            checkpoint.prune(folder, keep=recipe.keep_checkpoints, spare=run.origin.given_path)
            for name in names:
                run.log.info(f"Saved {folder / name}")

        unreported: list[Step] = []
        for step in training:
            unreported.append(step)
            training.notes["loss"] = step.loss
            if step.number % recipe.log_interval == 0 or step.last:
                report(training, unreported)
                unreported = []
            names = []
            is_due = step.number % recipe.save_interval == 0 or schedule.is_milestone(recipe, step.number)
            if is_due or step.last or step.stopping:
                names.append(checkpoint.name_of(step.number))
            if validation and (step.number % recipe.eval_interval == 0 or step.last):
                is_best = validate(training, validation, recipe.val_tokens)
                if is_best:
                    names.append(checkpoint.BEST)
            if names:
                training.checkpoint(functools.partial(write, names))
            yield step
