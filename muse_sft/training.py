"""One rank of a training run: swift's schedule of logging, validating and saving."""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.cli.errors import Diverged
from common.data.feed import chunks
from common.io import files
from common.train.loop import Step, Training
from common.train.run import Run, launched, open_run
from muse_sft.data.feed import load_rows
from muse_sft.data.music import section_faults
from muse_sft.data.selection import Dataset, dropped_rows
from muse_sft.data.tokenizer import Encoder, open_encoder
from muse_sft.data.training_data import DATA_KEYS, DEFAULT_STEP_ROWS, make_feed, open_datasets
from muse_sft.formats import run_folder
from muse_sft.formats.checkpoint import Writer, known_checkpoints
from muse_sft.formats.weights import saved_dtype
from muse_sft.infer.samples import draw_samples
from muse_sft.job import (
    MAX_LOADERS,
    REPLICATED_SHARE,
    choose_engine,
    interval,
    make_job,
    rate_floor,
    run_options,
    zero_stage,
)
from muse_sft.report import Report, best_score
from muse_sft.settings import DataFlags, Flags, TrainFlags
from muse_sft.tuning import Tuning, choose_tuning

__all__ = ["DEFAULT_STEP_ROWS", "MAX_LOADERS", "train"]  # the first release defined both constants here
SHOWN_CHARACTERS = 300  # of a sample's prompt, and of its reply
STALE = "checkpoints_since_best"  # in the run's notes


def _fingerprint(rows: Dataset) -> str:
    """A checksum of the tokenised files, the rows taken from them, and how those are truncated."""
    files_read = [(corpus.folder.name, corpus.flags.truncation_strategy) for corpus in rows.corpora]
    digest = hashlib.sha256(json.dumps(files_read).encode())
    digest.update(rows.picks.tobytes())
    digest.update(rows.lengths.tobytes())
    return f"{len(rows):,} rows ({digest.hexdigest()[:16]})"


def _log_samples(training: Training, rows: Dataset, encoder: Encoder, flags: TrainFlags) -> dict[str, float]:
    """Logs a few replies. For a music model it returns the share of them that are well-formed sections."""
    well_formed = []
    for sample in draw_samples(training, rows, encoder, flags.eval_samples, flags.max_new_tokens):
        prompt = encoder.decode(sample.prompt)[-SHOWN_CHARACTERS:]
        reply = encoder.decode(sample.reply)
        shown = {"prompt": prompt, "reply": reply[:SHOWN_CHARACTERS], "ended": sample.ended}
        training.run.log.info(f"Sample at step {training.step}: {json.dumps(shown, ensure_ascii=False)}")
        well_formed.append(sample.ended and not section_faults(reply))
    return {"well_formed": float(np.mean(well_formed))} if encoder.is_code.any() else {}


def _validate(training: Training, report: Report, rows: Dataset, encoder: Encoder, flags: TrainFlags) -> float:
    """Logs and returns the validation loss: a mean of row means, so batch size and ranks do not change it."""
    started = time.perf_counter()
    longest_first = np.argsort(-rows.lengths, kind="stable").tolist()
    batches = chunks(longest_first, flags.per_device_eval_batch_size)
    sums = training.evaluate(batches, lambda batch: load_rows(rows, batch, row_means=True))
    loss = sums["shared_loss"] / rows.labelled_rows
    seconds = time.perf_counter() - started
    report.validated(
        loss=loss,
        accuracy=sums["right"] / sums["weight"],
        seconds=seconds,
        rows=len(rows),
        batches=math.ceil(len(batches) / training.run.world.size),
        others=_log_samples(training, rows, encoder, flags) if flags.eval_samples else {},
    )
    return loss


def _write_records(
    folder: Path, args: object, train_rows: Dataset, val_rows: Dataset, encoder: Encoder, split_ratio: float
) -> None:
    """Writes args.json, the list of dropped rows, and the validation rows if they were split off."""
    files.write_json(folder / "args.json", args)
    corpora = list(train_rows.corpora)
    if not split_ratio:  # a split's rows come from the training files
        corpora += val_rows.corpora
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in dropped_rows(corpora)]
    if lines:
        files.write_text(folder / "dropped_rows.jsonl", "".join(lines))
    if split_ratio:
        val_rows.write_messages(folder / "val_dataset.jsonl", encoder)


def _is_due(step: Step, strategy: str | None, every: float | None, total_steps: int) -> bool:
    """Whether a --save_strategy or --eval_strategy asks for this step."""
    if strategy == "steps":
        return step.last or step.number % interval(every or 1, total_steps) == 0
    if strategy == "epoch":
        return step.last or step.draw.ends_epoch
    return False


def _out_of_patience(training: Training, flags: TrainFlags) -> bool:
    """Whether --early_stop_interval ends the run, which it then logs."""
    patience = flags.early_stop_interval
    if not patience or training.notes.get(STALE, 0) < patience:
        return False
    training.run.log.info(f"Stopping early at step {training.step}: {patience} checkpoints had no lower eval_loss.")
    return True


def _steps(
    run: Run,
    encoder: Encoder,
    tuning: Tuning,
    data: DataFlags,
    flags: TrainFlags,
    train_rows: Dataset,
    val_rows: Dataset,
) -> Iterator[Step]:
    # Build the job, with the flags that the data and the number of ranks decide.
    feed, accumulation = make_feed(run, train_rows, encoder, data, flags)
    flags = replace(flags, gradient_accumulation_steps=accumulation)
    if not len(val_rows):
        flags = replace(flags, eval_strategy="no")
    job = make_job(run, feed, encoder, data, flags, tuning)
    training = Training(run, job)

    # Set up the run folder's records, the logs and the checkpoint writer.
    dtype = saved_dtype(encoder.model, flags.torch_dtype)
    args = {**job.settings, "output_dir": run.folder.absolute(), "logging_dir": job.board, "torch_dtype": dtype}
    split_ratio = flags.split_dataset_ratio
    run.group.on_main(lambda: _write_records(run.folder, args, train_rows, val_rows, encoder, split_ratio))
    if len(val_rows):
        best_score(training.notes).measure_on(_fingerprint(val_rows), training.step, run.log)
    report = Report(training, feed.epochs_at(training.position))
    writer = Writer(
        folder=run.folder,
        model=encoder.trained_model(),
        flags=flags,
        dtype=dtype,
        rate=job.adam.rate,
        args=args,
        steps=job.steps,
        epochs=math.ceil(job.epochs),
        resumed_from=run.origin.given_path,
        tuning=tuning,
    )

    if flags.eval_on_start and training.step == 0:
        _validate(training, report, val_rows, encoder, flags)

    # After each step: log, validate, save.
    for step in () if _out_of_patience(training, flags) else training:
        report.count(step, feed.epochs_at(step.draw.position))
        if step.number == 1 or step.number % interval(flags.logging_steps, job.steps) == 0:
            report.trained(step)
        should_save = _is_due(step, flags.save_strategy, flags.save_steps, job.steps)
        if _is_due(step, flags.eval_strategy, flags.eval_steps, job.steps):
            val_loss = _validate(training, report, val_rows, encoder, flags)
            if should_save:
                report.keep_if_best(val_loss, writer.path(step.number))
            elif flags.save_strategy == "no":
                report.keep_if_best(val_loss, None)
        if should_save:
            if flags.early_stop_interval:
                is_best = training.notes["best_global_step"] == step.number
                training.notes[STALE] = 0 if is_best else training.notes.get(STALE, 0) + 1
            training.checkpoint(writer)
        yield step
        if _out_of_patience(training, flags):
            training.finish()
            break

    if flags.load_best_model_at_end:
        run.log.info(f"{run.folder} stands for its best checkpoint, {training.notes['best_model_checkpoint']}.")
    statistics = {"train_dataset": train_rows.statistics()}
    if len(val_rows):
        statistics["val_dataset"] = val_rows.statistics()
    report.finish(statistics)


def _engine(flags: Flags, tuning: Tuning, memory: int) -> tuple[str, list[str]]:
    """As `choose_engine`. Under LoRA there is little to shard but the base, which only ZeRO's stage 3 asks for."""
    name = flags.train.deepspeed
    if not (name and tuning.lora) or flags.engine_given:
        return choose_engine(flags, tuning.config, memory)
    stage, _ = zero_stage(name)
    if stage == 3 and memory and tuning.replica_bytes() > REPLICATED_SHARE * memory:
        return "fsdp", [f"--deepspeed {name} runs as --engine fsdp: the base would fill over half of a device."]
    return "ddp", [f"--deepspeed {name} runs as --engine ddp: LoRA's state is small. --engine fsdp shards the base."]


def train(flags: Flags) -> Generator[Step, None, None]:
    """Runs this rank, and yields after each step."""
    output_dir = flags.train.output_dir
    assert output_dir
    encoder, data = open_encoder(flags.data)
    tuning = choose_tuning(encoder, flags.train)
    arguments = run_folder.arguments(flags, data)
    rate_floor(flags.train)  # checks --lr_scheduler_kwargs before the data is tokenised
    dtype = saved_dtype(encoder.model, flags.train.torch_dtype)

    with launched(run_options(flags, dtype), cpu=flags.train.use_cpu) as launch:
        # DDP or FSDP2 depends on the device's memory, which is known only now.
        engine, notices = _engine(flags, tuning, launch.hardware.memory)
        options = replace(launch.options, engine=engine)
        launch = replace(launch, options=options)

        identities = launch.group.on_main(lambda: run_folder.recorded_identities(flags, arguments))
        recorded_keys = {key for identity in identities for key in identity.get(DATA_KEYS, ())}
        with open_datasets(launch, encoder, data, flags.train, recorded_keys) as (train_rows, val_rows):
            folder = output_dir
            if flags.train.add_version:
                folder = launch.group.on_main(lambda: run_folder.run_folder(output_dir, arguments, options))

            checkpoints = known_checkpoints(folder, flags.train, tuning)
            with open_run(launch, folder, checkpoints, folder / "train.log") as run:
                run.log.info(f"Run folder: {folder}")
                for notice in [*notices, *flags.notices()]:
                    run.log.info(notice)
                for warning in dict.fromkeys([*train_rows.report(), *val_rows.report()]):
                    run.log.warn(warning)
                try:
                    yield from _steps(run, encoder, tuning, data, flags.train, train_rows, val_rows)
                except Diverged:
                    if flags.train.add_version and run.world.main:
                        run_folder.write_mark(folder, arguments, finished=False, diverged=True)
                    raise
                if flags.train.add_version:
                    run.group.on_main(lambda: run_folder.write_mark(folder, arguments, finished=True))
