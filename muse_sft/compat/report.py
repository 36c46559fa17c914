"""The banner, and swift's logs: `logging.jsonl`, the same lines on the console, the trackers' tags, and plots."""

from __future__ import annotations

import json
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from common.cli.errors import UserError
from common.cli.flags import defaults_of
from common.cli.options import LoraOptions
from common.cluster.hardware import GIB
from common.io import files
from common.io.outputs import is_png, json_with
from common.models.model_folder import checkpoints_in
from common.score.inputs import ScoreFlags, ScoreInputs
from common.train import metrics
from common.train.job import Banner, Step, halved_batch
from common.train.loop import Trainer
from common.train.run import Run
from common.train.validation import BestScore
from muse_sft.data.dataset import Dataset
from muse_sft.data.sampler import ReplaySampler, RowSampler
from muse_sft.data.tokenizer import Encoder
from muse_sft.settings import DataFlags, RlhfFlags, TrainFlags
from muse_sft.tuning import Tuning

RECORDS = ("args.json", "settings.json", "metrics.jsonl", "logging.jsonl", "dropped_rows.jsonl")
SPLIT = "val_dataset.jsonl"
PROGRESS = "global_step/max_steps"
EMPTY_WINDOW = {"loss": 0.0, "steps": 0, "right": 0.0, "tokens": 0.0}
WINDOW_KEYS = {"correct": "right"}  # the model's sums that resume states hold under another name
METRIC_NAMES = {"correct": "token_acc"}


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


def banner(flags: TrainFlags, tuning: Tuning, sampler: RowSampler, steps: int, scored: ScoreInputs) -> Banner:
    lines = [*tuning.describe(), *scored.banner()]
    if sampler.packs is not None:
        lines.append(f"Packing: {len(sampler.data):,} samples in {len(sampler.packs):,} rows")
    if isinstance(sampler, ReplaySampler):
        replay = sampler.replay
        passes = steps / sampler.steps_per_epoch * sampler.windows / len(replay)
        lines.append(
            f"Replay: {sampler.windows:,} of an epoch's {sampler.row_count:,} rows are windows of {replay.length:,} "
            f"tokens; the run reads --pretrain_data {passes:.3g} times"
        )
    advice = "--per_device_train_batch_size {} --gradient_accumulation_steps {}"
    follow_from_others = {"eval_strategy": flags.save_strategy, "eval_steps": flags.save_steps}
    return Banner(
        batch=f"{sampler.step_rows} rows, of {sampler.row_lengths.mean():,.0f} tokens on average",
        epochs=steps / sampler.steps_per_epoch,
        lines=lines,
        defaults=defaults_of(DataFlags, TrainFlags, LoraOptions, RlhfFlags, ScoreFlags) | follow_from_others,
        smaller_batch=halved_batch(advice, sampler.batch_size, flags.gradient_accumulation_steps or 1),
    )


def _json_lines(rows: Iterable[Mapping[str, object]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def refuse_inputs_among_records(run: Run, train: Dataset, val: Dataset) -> None:
    """Raises if a data file has the name of one that the run writes. Its own split may serve as --val_dataset."""
    for file in [*train.files, *val.files]:
        is_rewritten = file.path.name in RECORDS or (file.path.name == SPLIT and val.files is train.files and len(val))
        if is_rewritten and file.path.resolve().parent == run.folder.resolve():
            raise UserError(
                f"{file.path} is data, but the run writes a file of that name. Choose another --output_dir."
            )


def write_records(run: Run, args: Mapping[str, Any], encoder: Encoder, train: Dataset, val: Dataset) -> None:
    """Writes args.json, the list of dropped rows, and the validation rows if they were split off."""
    is_split = val.files is train.files
    texts = {
        "args.json": json.dumps(args, indent=2, ensure_ascii=False, default=str) + "\n",
        "dropped_rows.jsonl": _json_lines([*train.dropped_rows(), *([] if is_split else val.dropped_rows())]),
        SPLIT: _json_lines(val.as_messages(encoder)) if is_split and len(val) else "",
    }
    for name, text in texts.items():
        path = run.folder / name
        is_own_args = run.resumed.continues and name == "args.json" and json_with("model", "save_strategy")(path)
        if path.exists() and not is_own_args and (path.is_dir() or path.read_bytes() != text.encode()):
            if not text and name == SPLIT:  # it may be the --val_dataset
                continue
            path.rename(run.archive.place(path))
            run.log.info(f"{name} is kept in {run.archive.path}.")
        if text:
            files.write_text(path, text)


class Report:
    """swift's log lines. Their running sums are in the run's extra state, so a resumed run logs as an unbroken one."""

    def __init__(self, trainer: Trainer, sampler: RowSampler, val_fingerprint: str) -> None:
        self.trainer = trainer
        self.sampler = sampler
        self.run = trainer.run
        self.totals = trainer.extra_state
        self.best = BestScore(
            self.totals,
            "best_metric",
            ("best_global_step", "best_model_checkpoint"),
            patience_key="checkpoints_since_best",
        )
        if val_fingerprint:
            self._measure_on(val_fingerprint)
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
            "epoch": sampler.epochs_at(trainer.progress.position),
            "window": dict(EMPTY_WINDOW),  # the sums since the last log line
            "log_history": [],
        }
        for key, value in defaults.items():
            self.totals.setdefault(key, value)
        self.started = time.monotonic() - self.totals["seconds"]
        self.seconds_left = 0.0
        self.run.group.on_main(lambda: metrics.rewind(self.path, self._keeps_row, trainer.run.archive.place))

    def _measure_on(self, val_fingerprint: str) -> None:
        """Other validation data resets the best score. Its checkpoint may then be pruned, so a copy is kept."""
        run = self.run
        best = run.folder / f"checkpoint-{self.totals.get('best_global_step')}"
        self.best.measure_on(val_fingerprint, run, self.trainer.progress.step)
        if run.world.main and best.is_dir() and self.totals.get("best_global_step") is None:
            shutil.copytree(
                best, run.archive.place(best), copy_function=lambda old, new: files.link(Path(old), Path(new))
            )
            run.log.info(f"The best checkpoint so far, {best.name}, is also kept in {run.archive.path}.")

    def _keeps_row(self, row: dict[str, Any]) -> bool:
        """A resumed run drops the log's rows of later steps, and the final summary."""
        step = str(row.get(PROGRESS)).partition("/")[0]
        if not self.trainer.progress.step:  # a validation before the first step runs again
            return False
        return step.isdecimal() and int(step) <= self.trainer.progress.step and "train_runtime" not in row

    def count(self, step: Step) -> None:
        """Adds a step to the running sums."""
        totals = self.totals
        if not step.skipped:
            window = totals["window"]
            window["loss"] += step.loss
            window["steps"] += 1
            window["tokens"] += step.denominator  # or pairs
            for name, value in step.sums.items():
                window[WINDOW_KEYS.get(name, name)] = window.get(WINDOW_KEYS.get(name, name), 0.0) + value
            totals["loss_sum"] += step.loss
            totals["steps"] += 1
        totals["rows"] += sum(len(micro_batch) for micro_batch in step.indices.micro_batches)
        totals["total_flos"] += step.items * self.trainer.job.model.flops
        totals["epoch"] = self.sampler.epochs_at(step.indices.position)
        totals["seconds"] = time.monotonic() - self.started
        self.seconds_left = step.metrics["seconds_left"]

    def log_training(self, step: Step) -> None:
        """Logs the training metrics since the last such line. As in swift, the lr is that of the next step."""
        window = self.totals["window"]
        self.totals["window"] = dict(EMPTY_WINDOW)
        means = {}
        for name in step.sums:
            means[METRIC_NAMES.get(name, name)] = window.get(WINDOW_KEYS.get(name, name), 0) / (window["tokens"] or 1)
        self.line(
            {
                "loss": window["loss"] / window["steps"] if window["steps"] else math.nan,
                "grad_norm": step.grad_norm,
                "learning_rate": self.trainer.job.optimizer.lr_schedule(step.number),
                **means,
            }
        )

    def log_validation(self, scores: Mapping[str, float], seconds: float, rows: int, batches: int) -> None:
        self.trainer.log({f"val_{name}": value for name, value in scores.items()})
        self.line(
            {
                **{f"eval_{name}": value for name, value in scores.items()},
                "eval_runtime": seconds,
                "eval_samples_per_second": rows / seconds,
                "eval_steps_per_second": batches / seconds,
            }
        )

    def keep_if_best(self, loss: float, checkpoint: Path | None) -> None:
        if self.best.update(loss):
            self.totals["best_metric"] = round(loss, 8)
            self.totals["best_global_step"] = self.trainer.progress.step
            self.totals["best_model_checkpoint"] = str(checkpoint) if checkpoint else None

    def _peak_memory_gib(self) -> float:
        device = self.run.group.device
        if device.type != "cuda":
            return 0.0
        return round(torch.cuda.max_memory_reserved(device) / GIB, 2)

    def line(self, values: Mapping[str, float]) -> None:
        """Sends metrics to the trackers, the log history, the console and logging.jsonl."""
        step = self.trainer.progress.step
        total_steps = self.trainer.job.steps
        elapsed = time.monotonic() - self.started
        values = {**values, "epoch": self.totals["epoch"]}
        self.trainer.log(scalars={tag(key): value for key, value in values.items()})

        row: dict[str, Any] = {}
        for key, value in values.items():
            row[key] = round(value, 8) if math.isfinite(value) else None
        self.totals["log_history"].append({**row, "step": step})

        row[PROGRESS] = f"{step}/{total_steps}"
        row["percentage"] = f"{step / total_steps:.2%}"
        row["elapsed_time"] = duration(elapsed)
        row["remaining_time"] = duration(self.seconds_left)
        memory = self._peak_memory_gib()
        if memory:
            row["memory(GiB)"] = memory
        row["train_speed(s/it)"] = round(elapsed / max(1, self.totals["steps"]), 6)
        self.run.log.plain(json.dumps(row))
        if self.run.world.main:
            metrics.append_row(self.path, row)

    def finish(self, train: Dataset, val: Dataset) -> None:
        """Logs the run's totals, writes the summary row, and draws the plots."""
        totals = self.totals
        seconds = time.monotonic() - self.started
        self.line(
            {
                "train_runtime": seconds,
                "train_samples_per_second": totals["rows"] / seconds,
                "train_steps_per_second": totals["steps"] / seconds,
                "total_flos": totals["total_flos"],
                "train_loss": totals["loss_sum"] / max(1, totals["steps"]),
            }
        )
        if not self.run.world.main:
            return
        params = list(self.trainer.model.parameters())
        millions = sum(param.numel() for param in params) / 1e6
        trained = sum(param.numel() for param in params if param.requires_grad) / 1e6
        saved = [str(path) for path in checkpoints_in(self.run.folder.absolute())]
        summary = {
            "train_dataset": train.statistics(),
            **({"val_dataset": val.statistics()} if len(val) else {}),
            "model_parameter_info": f"{millions:.4f}M Params ({trained:.4f}M Trainable [{trained / millions:.4%}])",
            "last_model_checkpoint": saved[-1] if saved else None,
            "best_model_checkpoint": totals["best_model_checkpoint"],
            "best_metric": totals["best_metric"],
            "global_step": self.trainer.progress.step,
            "log_history": totals["log_history"],
            "memory": self._peak_memory_gib(),
        }
        metrics.append_row(self.path, summary)
        for key in ("last_model_checkpoint", "best_model_checkpoint"):
            self.run.log.info(f"{key}: {summary[key]}")
        if self.trainer.job.tracking.tensorboard:
            plot(totals["log_history"], self.run)


def plot(history: list[dict[str, Any]], run: Run) -> None:
    """Writes a PNG of each metric against the step, into images/."""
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
        path = run.folder / "images" / f"{name.replace('/', '_')}.png"
        if path.exists() and not is_png(path):
            path.rename(run.archive.place(path))
        with files.atomic(path) as temporary:
            figure.savefig(temporary, format="png")
