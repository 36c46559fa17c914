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
    """As `1m 5s`."""
    whole = round(seconds)
    parts = {"d": whole // 86400, "h": whole // 3600 % 24, "m": whole // 60 % 60, "s": whole % 60}
    first = next((unit for unit, count in parts.items() if count), "s")
    return " ".join(f"{parts[unit]}{unit}" for unit in "dhms"["dhms".index(first) :])


def tag(key: str) -> str:
    return f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}"


def best_score(notes: dict[str, Any]) -> BestScore:
    """The lowest `eval_loss`, under the names of `trainer_state.json`."""
    return BestScore(notes, key="best_metric", companions=("best_global_step", "best_model_checkpoint"))


class Report:
    """Its sums live in the run's notes, so that a resumed run logs what an unbroken one would."""

    def __init__(self, training: Training, epoch: float) -> None:
        self.training, self.run, self.notes = training, training.run, training.notes
        self.path = self.run.folder / "logging.jsonl"
        sums = dict.fromkeys(("loss_sum", "steps", "rows", "total_flos", "seconds"), 0)
        best = dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint"))
        self.notes |= {**sums, **best, "epoch": epoch, "window": dict(EMPTY_WINDOW), "log_history": []} | self.notes
        self.started, self.seconds_left = time.monotonic() - self.notes["seconds"], 0.0
        self.run.group.on_main(lambda: metrics.rewind(self.path, self._stands, training.shelf.place))

    def _stands(self, row: dict[str, Any]) -> bool:
        step = str(row.get(PROGRESS)).partition("/")[0]
        return step.isdecimal() and int(step) <= self.training.step and "train_runtime" not in row

    def count(self, step: Step, epoch: float) -> None:
        notes, window, counts = self.notes, self.notes["window"], not step.skipped
        if counts:
            added = {"loss": step.loss, "steps": 1, "right": step.sums["right"], "tokens": step.weight}
            window |= {key: window[key] + value for key, value in added.items()}
            notes |= {"loss_sum": notes["loss_sum"] + step.loss, "steps": notes["steps"] + 1}
        notes["rows"] += sum(map(len, step.draw.parts))
        notes["total_flos"] += step.items * self.training.job.flops
        notes |= {"epoch": epoch, "seconds": time.monotonic() - self.started}
        self.seconds_left = step.figures["seconds_left"]

    def trained(self, step: Step) -> None:
        """As in swift, the rate is the one that the next step uses."""
        window, self.notes["window"] = self.notes["window"], dict(EMPTY_WINDOW)
        self.line(
            {
                "loss": window["loss"] / window["steps"] if window["steps"] else math.nan,
                "grad_norm": step.grad_norm,
                "learning_rate": self.training.job.adam.rate(step.number),
                "token_acc": window["right"] / (window["tokens"] or 1),
            }
        )

    def validated(self, loss: float, accuracy: float, seconds: float, rows: int, batches: int) -> None:
        self.training.record({"val_loss": loss, "val_token_acc": accuracy})
        speeds = {"eval_samples_per_second": rows / seconds, "eval_steps_per_second": batches / seconds}
        self.line({"eval_loss": loss, "eval_token_acc": accuracy, "eval_runtime": seconds, **speeds})

    def keep_if_best(self, loss: float, checkpoint: Path | None) -> None:
        if best_score(self.notes).update(loss):
            self.notes["best_metric"] = round(loss, 8)
            self.notes["best_global_step"] = self.training.step
            self.notes["best_model_checkpoint"] = str(checkpoint) if checkpoint else None

    def _memory(self) -> float:
        device = self.run.group.device
        return round(torch.cuda.max_memory_reserved(device) / GIB, 2) if device.type == "cuda" else 0.0

    def line(self, values: Mapping[str, float]) -> None:
        step, total, elapsed = self.training.step, self.training.job.steps, time.monotonic() - self.started
        values = {**values, "epoch": self.notes["epoch"]}
        self.training.record(scalars={tag(key): value for key, value in values.items()})
        rounded = {key: round(value, 8) if math.isfinite(value) else None for key, value in values.items()}
        self.notes["log_history"].append({**rounded, "step": step})
        progress = {
            PROGRESS: f"{step}/{total}",
            "percentage": f"{step / total:.2%}",
            "elapsed_time": duration(elapsed),
            "remaining_time": duration(self.seconds_left),
            **({"memory(GiB)": memory} if (memory := self._memory()) else {}),
            "train_speed(s/it)": round(elapsed / max(1, self.notes["steps"]), 6),
        }
        self.run.log.plain(json.dumps(rounded | progress))
        if self.run.world.main:
            metrics.append_row(self.path, rounded | progress)

    def finish(self, datasets: Mapping[str, str]) -> None:
        notes, seconds = self.notes, time.monotonic() - self.started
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
        millions = sum(param.numel() for param in self.training.model.parameters()) / 1e6
        saved = [str(path) for path in checkpoints_in(self.run.folder.absolute())]
        outcome = {
            "model_parameter_info": f"{millions:.4f}M Params ({millions:.4f}M Trainable [100.0000%])",
            "last_model_checkpoint": saved[-1] if saved else None,
            **{key: notes[key] for key in ("best_model_checkpoint", "best_metric")},
            "global_step": self.training.step,
        }
        history = {"log_history": notes["log_history"], "memory": self._memory()}
        metrics.append_row(self.path, {**datasets, **outcome, **history})
        for key in ("last_model_checkpoint", "best_model_checkpoint"):
            self.run.log.info(f"{key}: {outcome[key]}")
        if self.training.job.board:
            plot(notes["log_history"], self.run.folder / "images")


def plot(history: list[dict[str, Any]], folder: Path) -> None:
    from matplotlib.figure import Figure

    curves = defaultdict(list)
    for row in history:
        for key in (key for key, value in row.items() if key != "step" and value is not None):
            curves[tag(key)].append((row["step"], row[key]))
    figure = Figure()
    axes = figure.subplots()
    (curve,) = axes.plot([], marker=".", markersize=4)
    for name, points in curves.items():
        curve.set_data(*zip(*points))
        axes.set(title=name, xlabel="step")
        axes.relim()
        axes.autoscale_view()
        with files.atomic(folder / f"{name.replace('/', '_')}.png") as aside:
            figure.savefig(aside, format="png")
