"""swift's logs: `logging.jsonl`, the same lines on the console, the trackers' tags, and a plot of each."""

from __future__ import annotations

import json
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from common.cluster.hardware import GIB
from common.io import files
from common.train import metrics
from common.train.best_score import BestScore
from common.train.loop import Step, Training
from muse_sft.formats.hf_folder import checkpoints_in

PROGRESS = "global_step/max_steps"
EMPTY_WINDOW = {"loss": 0.0, "steps": 0, "right": 0.0, "tokens": 0.0}


def duration(seconds: float) -> str:
    """Formats seconds as `1m 5s`, without leading zero units."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h {minutes}m {whole_seconds}s"
    if hours:
        return f"{hours}h {minutes}m {whole_seconds}s"
    if minutes:
        return f"{minutes}m {whole_seconds}s"
    return f"{whole_seconds}s"


def tag(key: str) -> str:
    """A metric's name in TensorBoard and the other trackers."""
    if key.startswith("eval_"):
        return f"eval/{key.removeprefix('eval_')}"
    return f"train/{key}"


def best_score(notes: dict[str, Any]) -> BestScore:
    """The lowest `eval_loss`, under the names of `trainer_state.json`."""
    return BestScore(notes, key="best_metric", companions=("best_global_step", "best_model_checkpoint"))


class Report:
    """Writes swift's log lines. Running sums live in the run's notes, so a resumed run logs as an unbroken one."""

    def __init__(self, training: Training, epoch: float) -> None:
        self.training = training
        self.run = training.run
        self.notes = training.notes
        self.path = self.run.folder / "logging.jsonl"
        defaults: dict[str, Any] = {
            "loss_sum": 0,
            "steps": 0,
            "rows": 0,
            "total_flos": 0,
            "seconds": 0,
            "best_metric": None,
            "best_global_step": None,
            "best_model_checkpoint": None,
            "epoch": epoch,
            "window": dict(EMPTY_WINDOW),  # the sums since the last log line
            "log_history": [],
        }
        for key, value in defaults.items():
            self.notes.setdefault(key, value)
        self.started = time.monotonic() - self.notes["seconds"]
        self.seconds_left = 0.0
        self.run.group.on_main(lambda: metrics.rewind(self.path, self._keeps_row, training.shelf.place))

    def _keeps_row(self, row: dict[str, Any]) -> bool:
        """A resumed run drops the log's rows of later steps, and the final summary."""
        step = str(row.get(PROGRESS)).partition("/")[0]
        if not self.training.step:  # a validation before the first step runs again
            return False
        return step.isdecimal() and int(step) <= self.training.step and "train_runtime" not in row

    def count(self, step: Step, epoch: float) -> None:
        """Adds a step to the running sums."""
        notes = self.notes
        if not step.skipped:
            window = notes["window"]
            window["loss"] += step.loss
            window["steps"] += 1
            window["right"] += step.sums["right"]
            window["tokens"] += step.weight
            notes["loss_sum"] += step.loss
            notes["steps"] += 1
        notes["rows"] += sum(len(part) for part in step.draw.parts)
        notes["total_flos"] += step.items * self.training.job.flops
        notes["epoch"] = epoch
        notes["seconds"] = time.monotonic() - self.started
        self.seconds_left = step.figures["seconds_left"]

    def trained(self, step: Step) -> None:
        """Logs the training metrics since the last such line. As in swift, the lr is that of the next step."""
        window = self.notes["window"]
        self.notes["window"] = dict(EMPTY_WINDOW)
        self.line(
            {
                "loss": window["loss"] / window["steps"] if window["steps"] else math.nan,
                "grad_norm": step.grad_norm,
                "learning_rate": self.training.job.adam.rate(step.number),
                "token_acc": window["right"] / (window["tokens"] or 1),
            }
        )

    def validated(
        self,
        loss: float,
        accuracy: float,
        seconds: float,
        rows: int,
        batches: int,
        others: Mapping[str, float] | None = None,
    ) -> None:
        scores = {"loss": loss, "token_acc": accuracy, **(others or {})}
        self.training.record({f"val_{name}": value for name, value in scores.items()})
        self.line(
            {
                **{f"eval_{name}": value for name, value in scores.items()},
                "eval_runtime": seconds,
                "eval_samples_per_second": rows / seconds,
                "eval_steps_per_second": batches / seconds,
            }
        )

    def keep_if_best(self, loss: float, checkpoint: Path | None) -> None:
        if best_score(self.notes).update(loss):
            self.notes["best_metric"] = round(loss, 8)
            self.notes["best_global_step"] = self.training.step
            self.notes["best_model_checkpoint"] = str(checkpoint) if checkpoint else None

    def _peak_memory_gib(self) -> float:
        device = self.run.group.device
        if device.type != "cuda":
            return 0.0
        return round(torch.cuda.max_memory_reserved(device) / GIB, 2)

    def line(self, values: Mapping[str, float]) -> None:
        """Sends metrics to the trackers, the log history, the console and logging.jsonl."""
        step = self.training.step
        total_steps = self.training.job.steps
        elapsed = time.monotonic() - self.started
        values = {**values, "epoch": self.notes["epoch"]}
        self.training.record(scalars={tag(key): value for key, value in values.items()})

        row: dict[str, Any] = {}
        for key, value in values.items():
            row[key] = round(value, 8) if math.isfinite(value) else None
        self.notes["log_history"].append({**row, "step": step})

        row[PROGRESS] = f"{step}/{total_steps}"
        row["percentage"] = f"{step / total_steps:.2%}"
        row["elapsed_time"] = duration(elapsed)
        row["remaining_time"] = duration(self.seconds_left)
        memory = self._peak_memory_gib()
        if memory:
            row["memory(GiB)"] = memory
        row["train_speed(s/it)"] = round(elapsed / max(1, self.notes["steps"]), 6)
        self.run.log.plain(json.dumps(row))
        if self.run.world.main:
            metrics.append_row(self.path, row)

    def finish(self, datasets: Mapping[str, str]) -> None:
        """Logs the run's totals, writes the summary row, and draws the plots."""
        notes = self.notes
        seconds = time.monotonic() - self.started
        self.line(
            {
                "train_runtime": seconds,
                "train_samples_per_second": notes["rows"] / seconds,
                "train_steps_per_second": notes["steps"] / seconds,
                "total_flos": notes["total_flos"],
                "train_loss": notes["loss_sum"] / max(1, notes["steps"]),
            }
        )
        if not self.run.world.main:
            return
        params = list(self.training.model.parameters())
        millions = sum(param.numel() for param in params) / 1e6
        trained = sum(param.numel() for param in params if param.requires_grad) / 1e6
        saved = [str(path) for path in checkpoints_in(self.run.folder.absolute())]
        summary = {
            **datasets,
            "model_parameter_info": f"{millions:.4f}M Params ({trained:.4f}M Trainable [{trained / millions:.4%}])",
            "last_model_checkpoint": saved[-1] if saved else None,
            "best_model_checkpoint": notes["best_model_checkpoint"],
            "best_metric": notes["best_metric"],
            "global_step": self.training.step,
            "log_history": notes["log_history"],
            "memory": self._peak_memory_gib(),
        }
        metrics.append_row(self.path, summary)
        for key in ("last_model_checkpoint", "best_model_checkpoint"):
            self.run.log.info(f"{key}: {summary[key]}")
        if self.training.job.board:
            plot(notes["log_history"], self.run.folder / "images")


def plot(history: list[dict[str, Any]], folder: Path) -> None:
    """Writes a PNG of each metric against the step."""
    from matplotlib.figure import Figure

    curves = defaultdict(list)
    for row in history:
        for key, value in row.items():
            if key != "step" and value is not None:
                curves[tag(key)].append((row["step"], value))
    figure = Figure()
    axes = figure.subplots()
    (curve,) = axes.plot([], marker=".", markersize=4)
    for name, points in curves.items():
        steps, values = zip(*points)
        curve.set_data(steps, values)
        axes.set(title=name, xlabel="step")
        axes.relim()
        axes.autoscale_view()
        with files.atomic(folder / f"{name.replace('/', '_')}.png") as temporary:
            figure.savefig(temporary, format="png")
