"""The banner, the original's log lines, and the same metrics for the trackers."""

from __future__ import annotations

import datetime
import math
from collections.abc import Collection, Mapping

import torch

from common.cli.flags import defaults_of
from common.models.cost import parameter_count
from common.resume.state import KEPT
from common.train.job import Banner, Step, halved_batch
from common.train.loop import Trainer
from common.train.memory import SAVED_BYTES
from common.train.run import Run
from korean_llm.compat import names
from korean_llm.compat.resume import StartingModel
from korean_llm.data.opening import TrainingData
from korean_llm.settings import Files, Model, PretrainSettings, Train

MAX_NATS = 50  # a diverged loss would overflow its perplexity


def _schedule_line(train: Train) -> str:
    line = f"Schedule: {train.lr_schedule}, {train.warmup_steps:,} steps of warm-up to {train.lr:.3g}"
    last_lr = train.lr * train.lr_floor
    if train.lr_schedule in ("cosine", "linear"):
        line += f", down to {last_lr:.3g}"
    if train.lr_schedule == "wsd":
        line += f", held up to step {train.decay_start:,}, which is a milestone"
        if train.steps_of_decay:
            line += f", then down to {last_lr:.3g}"
    if train.milestone_interval:
        line += f"; a milestone every {train.milestone_interval:,} steps"
    return line


def _disk_line(parameters: int, checkpoints: int) -> str:
    saves = checkpoints + KEPT + 1  # the last is being written
    gigabytes = SAVED_BYTES * parameters / 1e9
    return f"Disk: up to {saves} checkpoints and states of {gigabytes:,.3g} GB, {saves * gigabytes:,.4g} GB in all"


def banner(run: Run, settings: PretrainSettings, train: Train, start: StartingModel, data: TrainingData) -> Banner:
    seq_len = start.model.max_seq_len
    per_step = data.sampler.per_step
    tokens = train.max_steps * per_step * seq_len
    end = data.position + (train.max_steps - run.resumed.step) * per_step
    parameters = parameter_count(start.config)
    lines = []
    if start.base:
        is_hf = names.needs_hf_folder(start.model, start.base.hf_config)
        saved_as = "Hugging Face folders" if is_hf else "the original's"
        lines.append(f"First weights: {start.base.folder}; checkpoints are {saved_as}")
    if start.base and start.base.extension:
        alone = f", which train alone for {train.new_rows_steps:,} steps" if train.new_rows_steps else ""
        lines.append(f"Vocabulary: {start.base.extension} has new pieces from id {start.base.first_new_id:,} on{alone}")
    lines.append(f"Tokens: {tokens:,} in all, {tokens / parameters:,.1f} a parameter")
    lines += data.banner(end)
    if data.sampler.eos is not None:
        context = f"the average token is in one of {data.attended_length():,.0f} tokens"
        lines.append(f"Document mask: documents end with id {data.sampler.eos}; {context}")
    lines += settings.scorecard.banner()
    lines.append(_schedule_line(train))
    lines.append(_disk_line(parameters, train.kept_checkpoints(validates=bool(settings.val_paths))))
    return Banner(
        batch=f"{per_step} windows of {seq_len} = {per_step * seq_len:,} tokens a step",
        epochs=end / data.sampler.count,
        lines=lines,
        defaults=defaults_of(Files, Model, Train),
        smaller_batch=halved_batch("--batch_size {} --grad_accum {}", train.batch_size, train.grad_accum),
    )


def log_steps(trainer: Trainer, steps: list[Step]) -> None:
    """Logs the `steps` since the last line.

    The line is the original's, which watchdog scripts parse: `lr` is the next update's, and `tok/s` is for one GPU.
    """
    last = steps[-1]
    device = trainer.run.group.device
    losses = [step.loss for step in steps if not step.skipped]
    loss = sum(losses) / len(losses) if losses else math.nan
    lr = trainer.job.optimizer.lr_schedule(last.number)
    tokens = sum(step.items for step in steps)
    seconds = sum(step.metrics["seconds"] for step in steps)
    tokens_per_sec = tokens / seconds / trainer.run.world.size
    memory_gb = torch.cuda.memory_allocated(device) / 1e9 if device.type == "cuda" else 0.0

    fields = [
        f"step {last.number:7}",
        f"loss {loss:.4f}",
        f"lr {lr:.2e}",
        f"gnorm {last.grad_norm:.3f}",
        f"tok/s {tokens_per_sec:,.0f}",
        f"mem {memory_gb:.1f}GB",
        f"epoch {last.indices.epoch}",
    ]
    # Our own fields follow the original's.
    metrics = last.metrics
    if "peak_memory_gib" in metrics:
        fields.append(f"peak {metrics['peak_memory_gib']:.1f}GiB")
    if "mfu" in metrics:
        fields.append(f"mfu {metrics['mfu']:.1%}")
    fields.append(f"left {datetime.timedelta(seconds=round(metrics['seconds_left']))}")
    trainer.run.log.info(" | ".join(fields))
    trainer.log(
        scalars={
            "train/loss": loss,
            "train/lr": lr,
            "train/grad_norm": last.grad_norm,
            "train/tokens_per_sec": tokens_per_sec,
        }
    )


def log_validation(
    trainer: Trainer, sums: Mapping[str, Mapping[str, float]], byte_counts: Mapping[str, int], is_best: bool
) -> None:
    """Logs the loss of all files and, if there are several, of each. With a tokenizer there are bits per byte too."""

    def scores(names: Collection[str]) -> dict[str, float]:
        nats = sum(sums[name]["loss"] for name in names)
        of_files = {"loss": nats / sum(sums[name]["denominator"] for name in names)}
        if byte_counts:
            of_files["bits_per_byte"] = nats / math.log(2) / max(1, sum(byte_counts[name] for name in names))
        return of_files

    values = scores(sums)
    loss = values["loss"]
    fields = [f"step {trainer.progress.step:7}", f"val_loss {loss:.4f}", f"ppl {math.exp(min(loss, MAX_NATS)):,.2f}"]
    for name in sums if len(sums) > 1 else ():
        values |= {f"{key}/{name}": value for key, value in scores([name]).items()}
        fields.append(f"{name} {values[f'loss/{name}']:.4f}")
    if byte_counts:
        fields.append(f"bits/byte {values['bits_per_byte']:.4f}")
    if is_best:
        fields.append("best")
    trainer.run.log.info(" | ".join(fields))
    row = {f"val_{key}": value for key, value in values.items()}
    trainer.log(row, scalars={f"val/{key}": value for key, value in values.items()})
