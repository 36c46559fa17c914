"""One rank of a training run: from flags to a job, and swift's schedule of logging, validating and saving."""

from __future__ import annotations

import hashlib
import json
import math
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.cli.report_to import chosen_trackers, services
from common.data.feed import chunks
from common.io import files
from common.models.decoder import LanguageModel
from common.train.job import Job
from common.train.loop import Step, Training
from common.train.run import Launch, Run, launched, open_run
from muse_sft import job as recipe
from muse_sft.data.cache import cache_key, token_cache
from muse_sft.data.feed import Songs, load_rows
from muse_sft.data.selection import Dataset, dropped_rows, open_corpora, select
from muse_sft.data.sources import sources
from muse_sft.data.tokenizer import Encoder, open_encoder
from muse_sft.formats import run_folder
from muse_sft.formats.checkpoint import Writer, known_checkpoints
from muse_sft.formats.weights import decoder_config, read_weights, saved_dtype
from muse_sft.report import Report, best_score
from muse_sft.settings import DataFlags, Flags, TrainFlags

DEFAULT_STEP_ROWS = 16
MAX_LOADERS = 2  # a batch is a few reads from the cache, so more processes would only cost memory


@contextmanager
def _datasets(launch: Launch, encoder: Encoder, data: DataFlags, t: TrainFlags) -> Iterator[tuple[Dataset, Dataset]]:
    """The training and validation rows. A dry run uses the default cache, but adds nothing to it."""
    assert t.output_dir
    train, val = sources(data.dataset, "dataset"), sources(t.val_dataset, "val_dataset")
    named = [*train, *val]
    read_only = launch.options.dry_run and not data.cache_dir
    with tempfile.TemporaryDirectory() if read_only else nullcontext("") as scratch:
        cache = token_cache(data.cache_dir or t.output_dir / "cache", Path(scratch) if read_only else None)

        def tokenise() -> list[Path]:
            entries = [cache.path(cache_key(source.path, encoder)) for source in named]
            open_corpora(named, entries, encoder, data)
            return entries

        corpora = open_corpora(named, launch.group.on_main(tokenise), encoder, data)
        rows, held = select(train, corpora[: len(train)], data.data_seed, t.dataset_shuffle, t.split_dataset_ratio)
        held = select(val, corpora[len(train) :], data.data_seed)[0] if val else held
        rows.require_labels("dataset")
        if val or len(held):
            held.require_labels("val_dataset" if val else "split_dataset_ratio")
        yield rows, held


def _feed(run: Run, rows: Dataset, encoder: Encoder, data: DataFlags, t: TrainFlags) -> tuple[Songs, int]:
    """The feed, and the accumulation in force."""
    batch, ranks, before = t.per_device_train_batch_size, run.world.size, run.recorded.get("split", {})
    kept = before.get("accumulation") if before.get("batch_size") == batch else None
    accumulation = t.gradient_accumulation_steps or kept or math.ceil(DEFAULT_STEP_ROWS / batch / ranks)
    step_rows = batch * run.micro_batches(batch, accumulation)
    whole = max(1, step_rows // accumulation) if t.dataloader_drop_last else 1
    if len(rows) < whole:
        raise UserError(f"--dataloader_drop_last leaves nothing: there are {len(rows)} rows, and a batch has {whole}.")
    seed, flops = data.data_seed if t.train_dataloader_shuffle else None, decoder_config(encoder.model).flops
    return Songs(rows, batch, step_rows, len(rows) - len(rows) % whole, ranks, seed, flops), accumulation


def _job(run: Run, feed: Songs, encoder: Encoder, data: DataFlags, t: TrainFlags) -> Job:
    model, config, lengths = encoder.model, decoder_config(encoder.model), feed.data.lengths
    steps = t.max_steps if t.max_steps > 0 else math.ceil(t.num_train_epochs * feed.steps_an_epoch)
    batch, accumulation = feed.batch_size, t.gradient_accumulation_steps or 1
    halved = f"--per_device_train_batch_size {batch // 2} --gradient_accumulation_steps {2 * accumulation}"
    order = ("data_seed", "dataset_shuffle", "train_dataloader_shuffle", "max_length", "truncation_strategy")
    settings = as_data(data, t, run.options)
    trackers = chosen_trackers(t.report_to)
    return Job(
        build=lambda plan, recompute: LanguageModel(config, plan, recompute),
        blocks=lambda module: list(module.layers),
        feed=feed,
        adam=recipe.adam(t, steps),
        steps=steps,
        seed=t.seed,
        identity={
            **as_data(config),
            **({} if t.resume_from_checkpoint else {"the checksum of --model": model.fingerprint()}),
            "the checksum of tokenizer and template": encoder.fingerprint(),
            "the checksum of the tokenised --dataset": [corpus.folder.name for corpus in feed.data.corpora],
            "the number of rows": len(lengths),
            **{name: settings[name] for name in order},
        },
        settings=settings,
        batch=f"{feed.step_rows} rows, of {lengths.mean():,.0f} tokens on average",
        epochs=steps / feed.steps_an_epoch,
        activations=lambda plan, again: config.activations(
            int(np.sort(lengths)[-batch:].sum()), plan, again, ragged=batch > 1
        ),
        smaller_batch="" if batch % 2 else halved,
        flops=config.flops(float(np.average(lengths, weights=lengths))),
        pretrained=lambda: read_weights(model, t.seed),
        loader_workers=min(t.dataloader_num_workers, MAX_LOADERS),
        board=(t.logging_dir or run.folder / "runs") if "tensorboard" in trackers else None,
        services=services(trackers),
        shapes=config.shapes(batch, math.ceil(np.average(lengths, weights=lengths))),
    )


def _fingerprint(rows: Dataset) -> str:
    """Of the tokenised files, the rows taken from them, and how those are cut."""
    files_read = [(corpus.folder.name, corpus.flags.truncation_strategy) for corpus in rows.corpora]
    digest = hashlib.sha256(json.dumps(files_read).encode())
    digest.update(rows.picks.tobytes())
    digest.update(rows.lengths.tobytes())
    return f"{len(rows):,} rows ({digest.hexdigest()[:16]})"


def _validate(training: Training, report: Report, rows: Dataset, batch_size: int) -> float:
    """The mean of the rows' own means, which depends neither on the batch size nor on the ranks."""
    begun, parts = time.perf_counter(), chunks(np.argsort(-rows.lengths, kind="stable").tolist(), batch_size)
    sums = training.evaluate(parts, lambda part: load_rows(rows, part, row_means=True))
    loss, rounds = sums["shared_loss"] / rows.labelled_rows, math.ceil(len(parts) / training.run.world.size)
    report.validated(loss, sums["right"] / sums["weight"], time.perf_counter() - begun, len(rows), rounds)
    return loss


def _write_records(folder: Path, args: object, rows: Dataset, held: Dataset, encoder: Encoder, split: float) -> None:
    files.write_json(folder / "args.json", args)
    if dropped := list(dropped_rows(rows.corpora if split else [*rows.corpora, *held.corpora])):
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in dropped)
        files.write_text(folder / "dropped_rows.jsonl", "".join(lines))
    if split:
        held.write_messages(folder / "val_dataset.jsonl", encoder)


def _steps(run: Run, encoder: Encoder, data: DataFlags, t: TrainFlags, rows: Dataset, held: Dataset) -> Iterator[Step]:
    feed, accumulation = _feed(run, rows, encoder, data, t)
    t = replace(t, gradient_accumulation_steps=accumulation, eval_strategy=t.eval_strategy if len(held) else "no")
    job, model = _job(run, feed, encoder, data, t), encoder.model
    training = Training(run, job)
    dtype = saved_dtype(model, t.torch_dtype)
    args = {**job.settings, "output_dir": run.folder.absolute(), "logging_dir": job.board, "torch_dtype": dtype}
    run.group.on_main(lambda: _write_records(run.folder, args, rows, held, encoder, t.split_dataset_ratio))
    if len(held):
        best_score(training.notes).measure_on(_fingerprint(held), training.step, run.log)
    report = Report(training, feed.epochs_at(training.position))
    writer = Writer(
        folder=run.folder,
        model=model,
        flags=t,
        dtype=dtype,
        rate=job.adam.rate,
        args=args,
        steps=job.steps,
        epochs=math.ceil(job.epochs),
        resumed_from=run.origin.given_path,
    )

    def due(step: Step, strategy: str | None, every: float | None) -> bool:
        if strategy == "steps":
            return step.last or step.number % recipe.interval(every or 1, job.steps) == 0
        return strategy == "epoch" and (step.last or step.draw.ends_epoch)

    for step in training:
        report.count(step, feed.epochs_at(step.draw.position))
        if step.number == 1 or step.number % recipe.interval(t.logging_steps, job.steps) == 0:
            report.trained(step)
        saves = due(step, t.save_strategy, t.save_steps)
        if due(step, t.eval_strategy, t.eval_steps):
            loss = _validate(training, report, held, t.per_device_eval_batch_size)
            if saves or t.save_strategy == "no":
                report.keep_if_best(loss, writer.path(step.number) if saves else None)
        if saves:
            training.checkpoint(writer)
        yield step
    report.finish({"train_dataset": rows.statistics()} | ({"val_dataset": held.statistics()} if len(held) else {}))


def train(flags: Flags) -> Generator[Step, None, None]:
    """Runs this rank, and yields after each step."""
    t, output = flags.train, flags.train.output_dir
    assert output
    encoder, data = open_encoder(flags.data)
    config, arguments = decoder_config(encoder.model), run_folder.arguments(flags, data)
    recipe.rate_floor(t)  # a mistake there should not wait for the data
    with launched(recipe.run_options(flags, saved_dtype(encoder.model, t.torch_dtype)), cpu=t.use_cpu) as launch:
        engine, notices = recipe.choose_engine(flags, config, launch.hardware.memory)
        launch = replace(launch, options=(options := replace(launch.options, engine=engine)))
        with _datasets(launch, encoder, data, t) as (rows, held):
            folder = output
            if t.add_version:
                folder = launch.group.on_main(lambda: run_folder.run_folder(output, arguments, options))
            with open_run(launch, folder, known_checkpoints(folder, t), folder / "train.log") as run:
                run.log.info(f"Run folder: {folder}")
                for notice in [*notices, *flags.notices()]:
                    run.log.info(notice)
                for remark in dict.fromkeys([*rows.report(), *held.report()]):
                    run.log.warn(remark)
                yield from _steps(run, encoder, data, t, rows, held)
                if t.add_version:
                    run.group.on_main(lambda: run_folder.write_mark(folder, arguments, finished=True))
