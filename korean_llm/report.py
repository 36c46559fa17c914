"""The original's log lines, and the same metrics for the trackers."""

from __future__ import annotations

import datetime
import math
from collections.abc import Mapping

import torch

from common.train.loop import Step, Training

MAX_NATS = 50  # a diverged loss would overflow its perplexity


def report(training: Training, steps: list[Step]) -> None:
    """Logs the `steps` since the last line.

    The line is the original's, which watchdog scripts parse: `lr` is the next update's, and `tok/s` is for one GPU.
    """
    last = steps[-1]
    device = training.run.group.device
    losses = [step.loss for step in steps if not step.skipped]
    loss = sum(losses) / len(losses) if losses else math.nan
    lr = training.job.adam.rate(last.number)
    tokens = sum(step.items for step in steps)
    seconds = sum(step.figures["seconds"] for step in steps)
    tokens_per_sec = tokens / seconds / training.run.world.size
    memory_gb = torch.cuda.memory_allocated(device) / 1e9 if device.type == "cuda" else 0.0

    fields = [
        f"step {last.number:7}",
        f"loss {loss:.4f}",
        f"lr {lr:.2e}",
        f"gnorm {last.grad_norm:.3f}",
        f"tok/s {tokens_per_sec:,.0f}",
        f"mem {memory_gb:.1f}GB",
        f"epoch {last.draw.epoch}",
    ]
    # Our own fields follow the original's.
    metrics = last.figures
    if "peak_memory_gib" in metrics:
        fields.append(f"peak {metrics['peak_memory_gib']:.1f}GiB")
    if "mfu" in metrics:
        fields.append(f"mfu {metrics['mfu']:.1%}")
    fields.append(f"left {datetime.timedelta(seconds=round(metrics['seconds_left']))}")
    training.run.log.info(" | ".join(fields))
    training.record(
        scalars={
            "train/loss": loss,
            "train/lr": lr,
            "train/grad_norm": last.grad_norm,
            "train/tokens_per_sec": tokens_per_sec,
        }
    )


def report_validation(
    training: Training, loss: float, by_file: Mapping[str, float] | None = None, is_best: bool = False
) -> None:
    by_file = by_file or {}
    fields = [f"step {training.step:7}", f"val_loss {loss:.4f}", f"ppl {math.exp(min(loss, MAX_NATS)):,.2f}"]
    fields += [f"{name} {value:.4f}" for name, value in by_file.items()]
    if is_best:
        fields.append("best")
    training.run.log.info(" | ".join(fields))
    row = {"val_loss": loss}
    scalars = {"val/loss": loss}
    for name, value in by_file.items():
        row[f"val_loss/{name}"] = value
        scalars[f"val/loss/{name}"] = value
    training.record(row, scalars=scalars)
