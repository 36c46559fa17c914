"""Builds the Job for the core's loop: the settings in force, the data, the model and the optimiser."""

from __future__ import annotations

import argparse
import functools
import math
import tempfile
from fractions import Fraction
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.cli.report_to import Service, chosen_trackers, services
from common.models.decoder import LanguageModel
from common.train.job import Job
from common.train.optim import Adam
from common.train.run import Run
from common.train.schedules import warmup_cosine
from modelw import carry_over, report
from modelw.data.cache import Corpus, Recipe, cached
from modelw.data.encoding import Encoding
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.feed import Songs, Source
from modelw.data.tokenizer import ENCODINGS, from_config, with_reading
from modelw.formats.checkpoint import Checkpoint, decoder_config
from modelw.settings import WIDTHS, Schedule, Settings

FIXED = (*WIDTHS, "tie_weights", "encoding")  # what a checkpoint's weights depend on
INHERITED = (*FIXED, "dropout", "init_std", "max_seq_len", "learning_rate")
LOADERS = 2  # a batch is only sliced and shifted, so more would idle


def resolve_settings(flags: argparse.Namespace, run: Run) -> tuple[Settings, Encoding]:
    """The settings and the tokenizer. A resumed run inherits from its checkpoint what the flags leave open."""
    resumed_from = run.origin.state or run.origin.checkpoint
    if resumed_from is None:
        settings = Settings(flags)
        return settings, with_reading(ENCODINGS[settings.data.encoding](), settings.data.midi_reading)
    if run.origin.state:
        inherited = {key: run.recorded["settings"][key] for key in INHERITED}
        inherited["midi_reading"] = run.recorded["settings"].get("midi_reading", "plain")  # all that release 0.1.0 had
        encoding = from_config(run.recorded["identity"]["tokenizer"], resumed_from)
    else:
        saved = Checkpoint(resumed_from)
        inherited = saved.inherited
        encoding = saved.encoding

    settings = Settings(flags, inherited)
    now = as_data(settings.shape, settings.data)
    changes = [f"{key} was {inherited[key]} and is now {now[key]}" for key in FIXED if inherited[key] != now[key]]
    if changes:
        raise UserError(
            f"{resumed_from} belongs to another model: {'; '.join(changes)}. "
            "Leave out what changes it, or start a new run with another --checkpoint_dir or with --fresh."
        )
    encoding = with_reading(encoding, settings.data.midi_reading)
    if isinstance(encoding, Multitrack) and not encoding.as_played and "midi" in settings.data.folders:
        run.log.warn(
            "This run goes on reading MIDI as it began, without legato repeats, the sustain pedal, other drum channels "
            "or whole mood words. For those, --resume its checkpoint in a new folder with --midi_reading played."
        )
    return settings, encoding


def open_sources(settings: Settings, encoding: Encoding, run: Run) -> list[Source]:
    """Tokenises each data folder unless it is cached, and splits it into training and validation windows."""
    data = settings.data
    if len(data.folders) == 2 and not data.data_dir.is_dir():
        raise UserError(f"--data_dir {data.data_dir} is not a folder. For sessions alone, use --session_blend_ratio 1.")
    scratch = None  # a dry run must leave the output folder untouched
    if run.options.dry_run and data.cache_dir.resolve().is_relative_to(run.folder.resolve()):
        scratch = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory()))

    sources = []
    for kind, folder in data.folders.items():
        recipe = Recipe(kind, encoding, longest=data.max_seq_len, shortest=data.min_seq_len)
        tokenise = functools.partial(cached, folder, recipe, data.cache_dir, data.num_workers, scratch)
        corpus = Corpus(run.group.on_main(tokenise))
        corpus.tell_remarks(run.log.warn)
        train_windows, val_windows = corpus.split(data.train_split)
        source = Source(corpus, train_windows, val_windows)
        report.log_source(run.log, folder, source, encoding)
        if len(train_windows) == 0:
            raise UserError(
                f"{folder} gives nothing to train on. Add files, lower --min_seq_len or raise --train_split."
            )
        sources.append(source)
    return sources


def optimiser(s: Schedule) -> Adam:
    """AdamW with linear warm-up and cosine lr decay. Only matrices and the embedding have weight decay."""
    schedule = s
    peak_lr = schedule.learning_rate
    min_lr = schedule.min_learning_rate
    min_lr_ratio = 0.1 if min_lr is None else min_lr / peak_lr
    if min_lr_ratio > 1:
        raise UserError(f"min_learning_rate ({min_lr}) is above learning_rate ({peak_lr}).")
    return Adam(
        rate=lambda step: peak_lr * warmup_cosine(step, schedule.warmup_steps, schedule.max_steps, min_lr_ratio),
        decay=lambda _, param: schedule.weight_decay if param.ndim > 1 else 0.0,
        clip=schedule.grad_clip,
    )


def _trackers(schedule: Schedule, run: Run) -> list[str]:
    trackers = chosen_trackers(schedule.report_to, default=["wandb"] if schedule.wandb_project else [])
    if "wandb" in trackers and not schedule.wandb_project:
        run.log.warn("--report_to names wandb, but an empty --wandb_project turns it off.")
        trackers.remove("wandb")
    return trackers


def _describe_data(settings: Settings, sources: list[Source]) -> str:
    """Names the data by its content, so that a resumed run notices a change."""
    descriptions = []
    for kind, source in zip(settings.data.folders, sources):
        index = source.corpus.index
        descriptions.append(f"{index['files']} {kind} files ({index['digest']})")
    return " and ".join(descriptions)


def _smaller_batch(schedule: Schedule) -> str:
    """The flags that halve the micro-batch and keep the global batch, if there are any."""
    if schedule.batch_size % 2:
        return ""
    accumulation = 2 * schedule.gradient_accumulation_steps
    return f"--batch_size {schedule.batch_size // 2} --gradient_accumulation_steps {accumulation}"


def _blend(settings: Settings, sources: list[Source], past: carry_over.Past) -> tuple[Fraction, tuple[int, int]]:
    """The share of sessions, and the samples that each source had given when it took effect."""
    if len(sources) == 1:
        return Fraction(0), (0, 0)
    ratio = Fraction(str(settings.data.session_blend_ratio))
    return ratio, carry_over.blend_start(past, _describe_data(settings, sources), ratio)


def data_notes(settings: Settings, encoding: Encoding, sources: list[Source], run: Run) -> dict[str, Any]:
    """What a rerun, and the commands that open a checkpoint, must know of the data."""
    past = carry_over.past_of(run)
    data = _describe_data(settings, sources)
    ratio, start = _blend(settings, sources, past)
    labels = run.group.on_main(lambda: carry_over.trained_labels(past, data, sources, encoding, settings.augmentation))
    return {
        "midi_reading": settings.data.midi_reading,
        "blend": {"ratio": str(ratio), "start": list(start)},
        "labels": labels,
    }


def build_job(settings: Settings, encoding: Encoding, sources: list[Source], run: Run) -> Job:
    schedule = settings.schedule
    data = settings.data
    config = decoder_config(settings.shape, len(encoding))

    batch_size = schedule.batch_size
    micro_batches = run.micro_batches(batch_size, schedule.gradient_accumulation_steps)
    global_batch = batch_size * micro_batches
    ratio, start = _blend(settings, sources, carry_over.past_of(run))
    feed = Songs(sources, ratio, encoding, settings.augmentation, schedule.seed, batch_size, micro_batches, start)

    tokens = sum(source.corpus.index["tokens"] for source in sources)
    windows = sum(source.corpus.index["windows"] for source in sources)
    mean_length = tokens / windows
    trackers = _trackers(schedule, run)
    return Job(
        build=lambda plan, recompute: LanguageModel(config, plan, recompute),
        blocks=lambda model: list(model.layers),
        feed=feed,
        adam=optimiser(schedule),
        steps=schedule.max_steps,
        seed=schedule.seed,
        identity={
            "tokenizer": encoding.config,
            "max_seq_len": data.max_seq_len,
            "train_split": data.train_split,
            "data": _describe_data(settings, sources),
        },
        settings=as_data(settings.shape, data, settings.augmentation, schedule, run.options),
        batch=f"{global_batch} windows of up to {data.max_seq_len} tokens ({micro_batches} x {batch_size})",
        epochs=feed.epochs(schedule.max_steps * global_batch),
        activations=functools.partial(config.activations, batch_size * data.max_seq_len, ragged=True),
        smaller_batch=_smaller_batch(schedule),
        flops=config.flops(mean_length),
        loader_workers=min(data.num_workers, LOADERS),
        board=run.folder / "tensorboard" if "tensorboard" in trackers else None,
        services=services(trackers, Service("wandb", schedule.wandb_project, schedule.wandb_run_name)),
        shapes=config.shapes(batch_size, math.ceil(mean_length)),
        graphs=True,
    )
