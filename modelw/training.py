"""The run: data and model handed to the core's loop, with MODEL-W's logging, validation and checkpoints."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import tempfile
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path

from common.cli.errors import UserError
from common.cli.flags import as_data, build
from common.cli.options import RunOptions
from common.cli.report_to import Service, chosen_trackers, services
from common.formats.resume_search import Checkpoints
from common.models.decoder import LanguageModel
from common.train.best_score import BestScore
from common.train.job import Job
from common.train.loop import Step, Training
from common.train.optim import Adam
from common.train.run import Run, launched, open_run
from common.train.schedules import warmup_cosine
from modelw.data.cache import Corpus, Recipe, cached
from modelw.data.encoding import Encoding
from modelw.data.feed import Songs, Source, held_out, load_plain
from modelw.data.tokenizer import ENCODINGS, from_config, read_tokenizer, write_tokenizer
from modelw.formats import checkpoint
from modelw.formats.checkpoint import Checkpoint
from modelw.settings import WIDTHS, Schedule, Settings

FIXED = (*WIDTHS, "tie_weights", "encoding")  # what a checkpoint's weights depend on
INHERITED = (*FIXED, "dropout", "init_std", "max_seq_len", "learning_rate")
LOADERS = 2  # a batch is only sliced and shifted, so more would idle


def _settings(flags: argparse.Namespace, run: Run) -> tuple[Settings, Encoding]:
    """The values in force and the encoding, now that it is known what the run goes on from."""
    source = run.origin.state or run.origin.checkpoint
    if source is None:
        settings = Settings(flags)
        return settings, ENCODINGS[settings.data.encoding]()
    if run.origin.state:
        inherited = {key: run.recorded["settings"][key] for key in INHERITED}
        encoding = from_config(run.recorded["identity"]["tokenizer"], source)
    else:
        saved = Checkpoint(source)
        inherited, encoding = saved.inherited, saved.encoding
    settings = Settings(flags, inherited)
    now = as_data(settings.shape, settings.data)
    if changes := [f"{key} was {inherited[key]} and is now {now[key]}" for key in FIXED if inherited[key] != now[key]]:
        raise UserError(
            f"{source} belongs to another model: {'; '.join(changes)}. "
            "Leave out what changes it, or start a new run with another --checkpoint_dir or with --fresh."
        )
    return settings, encoding


def _sources(settings: Settings, encoding: Encoding, run: Run) -> list[Source]:
    data = settings.data
    if len(data.folders) == 2 and not data.data_dir.is_dir():
        raise UserError(f"--data_dir {data.data_dir} is not a folder. For sessions alone, use --session_blend_ratio 1.")
    scratch = None
    if run.options.dry_run and data.cache_dir.resolve().is_relative_to(run.folder.resolve()):
        scratch = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory()))
    sources = []
    for kind, folder in data.folders.items():
        recipe = Recipe(kind, encoding, data.max_seq_len, data.min_seq_len)
        tokenise = functools.partial(cached, folder, recipe, data.cache_dir, data.num_workers, scratch)
        corpus = Corpus(run.group.on_main(tokenise))
        corpus.tell_remarks(run.log.warn)
        sources.append(source := Source(corpus, *corpus.split(data.train_split)))
        run.log.info(
            f"{folder}: {corpus.index['files']:,} files, {corpus.index['skipped']:,} skipped; "
            f"{corpus.index['tokens']:,} tokens of {encoding.name}; "
            f"{len(source.train):,} windows train and {len(source.held_out):,} validate."
        )
        if not len(source.train):
            raise UserError(
                f"{folder} gives nothing to train on. Add files, lower --min_seq_len or raise --train_split."
            )
    return sources


def optimiser(s: Schedule) -> Adam:
    floor = 0.1 if s.min_learning_rate is None else s.min_learning_rate / s.learning_rate
    if floor > 1:
        raise UserError(f"min_learning_rate ({s.min_learning_rate}) is above learning_rate ({s.learning_rate}).")
    return Adam(
        rate=lambda done: s.learning_rate * warmup_cosine(done, s.warmup_steps, s.max_steps, floor),
        decay=lambda _, x: s.weight_decay if x.ndim > 1 else 0.0,
        clip=s.grad_clip,
    )


def _trackers(s: Schedule, run: Run) -> list[str]:
    trackers = chosen_trackers(s.report_to, default=["wandb"] if s.wandb_project else [])
    if "wandb" in trackers and not s.wandb_project:
        run.log.warn("--report_to names wandb, but an empty --wandb_project turns it off.")
        trackers.remove("wandb")
    return trackers


def _job(settings: Settings, encoding: Encoding, sources: list[Source], run: Run) -> Job:
    s, data = settings.schedule, settings.data
    config = checkpoint.decoder_config(settings.shape, len(encoding))
    ratio = Fraction(str(data.session_blend_ratio)) if len(sources) == 2 else Fraction(0)
    count = run.micro_batches(s.batch_size, s.gradient_accumulation_steps)
    feed = Songs(sources, ratio, encoding, settings.augmentation, s.seed, s.batch_size, count)
    tokens, windows = (sum(source.corpus.index[key] for source in sources) for key in ("tokens", "windows"))
    contents = [
        f"{source.corpus.index['files']} {kind} files ({source.corpus.index['digest']})"
        for kind, source in zip(data.folders, sources)
    ]
    halved = f"--batch_size {s.batch_size // 2} --gradient_accumulation_steps {2 * s.gradient_accumulation_steps}"
    trackers = _trackers(s, run)
    return Job(
        build=lambda plan, recompute: LanguageModel(config, plan, recompute),
        blocks=lambda model: list(model.layers),
        feed=feed,
        adam=optimiser(s),
        steps=s.max_steps,
        seed=s.seed,
        identity={
            "tokenizer": encoding.config,
            "max_seq_len": data.max_seq_len,
            "train_split": data.train_split,
            "data": " and ".join(contents),
        },
        settings=as_data(settings.shape, data, settings.augmentation, s, run.options),
        batch=f"{s.batch_size * count} windows of up to {data.max_seq_len} tokens ({count} x {s.batch_size})",
        epochs=feed.epochs(s.max_steps * s.batch_size * count),
        activations=functools.partial(config.activations, s.batch_size * data.max_seq_len, ragged=True),
        smaller_batch="" if s.batch_size % 2 else halved,
        flops=config.flops(tokens / windows),
        loader_workers=min(data.num_workers, LOADERS),
        board=run.folder / "tensorboard" if "tensorboard" in trackers else None,
        services=services(trackers, Service("wandb", s.wandb_project, s.wandb_run_name)),
        shapes=config.shapes(s.batch_size, math.ceil(tokens / windows)),
    )


def _best_score(training: Training) -> BestScore:
    return BestScore(training.notes, companions=("best_step", "stale"))


def _check_best(training: Training) -> None:
    """Fine-tuning on other data, or in another folder, starts its own contest for the best model."""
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
    """Makes tokenizer/ and best_model.pt this run's. Those of another run go to the shelf."""
    folder, best = training.run.folder, training.notes.get("best_step")
    if (tokenizer := folder / "tokenizer").exists():
        try:
            same = read_tokenizer(tokenizer).config == encoding.config
        except UserError:
            same = False
        if not same:
            tokenizer.rename(training.shelf.place(tokenizer))
    write_tokenizer(encoding, tokenizer)
    kept = folder / checkpoint.BEST
    if best is None and kept.exists():
        # MODEL-W's best model, which our first validation replaces. Its numbered twin may have been deleted.
        twin = checkpoint.step_file(folder, checkpoint.found(folder)[kept])
        if not twin.exists():
            checkpoint.copy(kept, twin)
    elif best and not kept.exists() and checkpoint.step_file(folder, best).exists():
        checkpoint.copy(checkpoint.step_file(folder, best), kept)  # after going back


def _steps(training: Training, settings: Settings, encoding: Encoding, sources: list[Source]) -> Iterator[Step]:
    s, run, notes = settings.schedule, training.run, training.notes
    write = checkpoint.Writer(settings, encoding, training.job.adam)
    parts = held_out(sources, s.batch_size)
    if not parts:
        run.log.warn(f"No file is held out, so nothing is validated, and {checkpoint.BEST} is the latest checkpoint.")

    def validate(step: int) -> None:
        sums = training.evaluate(parts, functools.partial(load_plain, sources))
        loss = sums["loss"] / sums["weight"]
        accuracy = sums["right"] / sums["weight"]
        training.record({"val_loss": loss, "val_accuracy": accuracy}, scalars={"val/loss": loss})
        if _best_score(training).update(loss):
            notes["best_step"] = step
            notes["stale"] = 0
        else:
            notes["stale"] = notes.get("stale", 0) + 1
        run.log.info(f"Step {step}: val/loss {loss:.4f}{'' if notes['stale'] else ', a new best'}")

    def exhausted() -> bool:
        if over := s.early_stopping and notes.get("stale", 0) >= s.early_stopping_patience:
            run.log.info(f"Stopping early: {notes['stale']} validations in a row brought no new best.")
        return over

    for step in () if exhausted() else training:
        if step.number % s.log_every == 0 or step.last:
            speed = sum(map(len, step.draw.parts)) / step.figures["seconds"]
            training.record(scalars={"train/loss": step.loss, "train/lr": step.lr, "train/samples_per_sec": speed})
            run.log.info(
                f"Step {step.number}/{s.max_steps}: train/loss {step.loss:.4f}, train/lr {step.lr:.2e}, "
                f"{speed:.1f} samples/s, {step.figures['tokens_per_s']:,.0f} tokens/s"
            )
        due = step.number % s.save_every == 0 or step.last
        if parts and (step.number % s.eval_every == 0 or step.last):
            validate(step.number)
        elif due and not parts:
            notes["best_step"] = step.number
        over = exhausted()
        if due or over or notes.get("best_step") == step.number:
            training.checkpoint(write)
        yield step
        if over:
            break
    training.finish()


def train(flags: argparse.Namespace) -> Generator[Step, None, None]:
    """The whole run, a step at a time."""
    s, options = Settings(flags).schedule, build(RunOptions, flags)
    if not s.use_amp and options.precision == "auto":
        options = dataclasses.replace(options, precision="fp32")
    given = checkpoint.locate(s.resume) if s.resume and s.resume.is_dir() else s.resume
    checkpoints = Checkpoints(lambda: checkpoint.found(s.checkpoint_dir), lambda path: Checkpoint(path).state(), given)
    with (
        launched(options) as launch,
        open_run(launch, s.checkpoint_dir, checkpoints, s.checkpoint_dir / "train.log") as run,
    ):
        settings, encoding = _settings(flags, run)
        for remark in settings.remarks:
            run.log.warn(remark)
        sources = _sources(settings, encoding, run)
        training = Training(run, _job(settings, encoding, sources, run))
        _check_best(training)
        run.group.on_main(lambda: _arrange_folder(training, encoding))
        yield from _steps(training, settings, encoding, sources)
        run.log.info(f"Done after step {training.step}. Checkpoints are in {run.folder}.")
