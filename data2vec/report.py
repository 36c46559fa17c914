"""fairseq's log lines, and the same numbers for the trackers."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping

from common.train.loop import Step, Training
from data2vec.job import Task
from data2vec.settings import Optimization, Output

DIGITS = {"wps": 1, "ups": 2, "wpb": 1, "bsz": 1, "clip": 1, "gb_free": 1, "train_wall": 0, "wall": 0}
INNER = "train_inner"  # the line every log_interval updates
EPOCH = "train"  # the summary of an epoch


def _text(name: str, value: float) -> str:
    if name.startswith("lr_") or name == "loss_scale":
        return f"{value:g}"
    return f"{round(value, DIGITS.get(name, 3)):.12g}"


class Report:
    """Averages metrics between log lines. The sums live in the notes, so a resumed run logs as an unbroken one."""

    def __init__(self, training: Training, task: Task) -> None:
        self.training = training
        self.task = task
        self.began = time.monotonic()
        self.sums = training.notes.setdefault("sums", {INNER: {}, EPOCH: {}})

    def add(self, step: Step, averaged: Mapping[str, float]) -> None:
        """Counts an update. `averaged` holds other metrics, of which a line shows the mean."""
        by_weight = {"loss": step.loss * step.weight, **step.sums}
        by_update = {
            "ntokens": step.weight,
            "nsentences": step.items,
            "sample_size": step.weight,
            **averaged,
            "gnorm": step.grad_norm,
        }
        clip = self.task.config[Optimization].clip
        if clip:
            by_update["clip"] = 100.0 if step.grad_norm > clip else 0.0

        # A key's prefix says what `flush` divides its sum by.
        increments = {"updates": 1, "seconds": step.figures["seconds"]}
        for name, value in by_weight.items():
            increments[f"weighted/{name}"] = value
        for name, value in by_update.items():
            increments[f"mean/{name}"] = value
        for sums in self.sums.values():
            for key, value in increments.items():
                sums[key] = sums.get(key, 0) + value

    def flush(self, kind: str, step: Step, latest: Mapping[str, float]) -> None:
        """Logs the updates since the last line of this kind."""
        sums = self.sums[kind]
        self.sums[kind] = {}
        if not sums:
            return
        divisors = {"weighted": sums["mean/sample_size"] or 1, "mean": sums["updates"]}
        means = {}
        for key, total in sums.items():
            if "/" in key:
                prefix, name = key.split("/")
                means[name] = total / divisors[prefix]
        metrics = {
            **means,
            "wps": sums["mean/ntokens"] / sums["seconds"],
            "ups": sums["updates"] / sums["seconds"],
            "wpb": means["ntokens"],
            "bsz": means["nsentences"],
            "num_updates": step.number,
            "lr_default": self.task.rate(1.0)(step.number),
            **latest,
            **self._device_metrics(step),
            "train_wall": sums["seconds"],
            "wall": time.monotonic() - self.began,
        }

        # fairseq's "update" field is the progress in epochs.
        feed = self.task.feed
        epoch, images_done = divmod(step.draw.position - 1, len(self.task.images))
        progress = epoch + (images_done // feed.step_size + 1) / feed.steps
        self.line(kind, epoch + 1, metrics, update=round(progress, 3) if kind == INNER else None)

    def _device_metrics(self, step: Step) -> dict[str, float]:
        metrics = {}
        if self.training.loss_scale:
            metrics["loss_scale"] = self.training.loss_scale.value / self.task.scale_unit
        if "peak_memory_gib" in step.figures:
            metrics["gb_free"] = self.task.run.launch.hardware.memory / 2**30 - step.figures["peak_memory_gib"]
        return metrics

    def line(self, kind: str, epoch: int, values: Mapping[str, float], update: float | None = None) -> None:
        """Sends metrics to the trackers, and logs them in common.log_format."""
        self.training.record(scalars={f"{kind}/{name}": value for name, value in values.items()})
        fields: dict[str, float | str] = {"epoch": epoch}
        if update is not None:
            fields["update"] = update
        prefix = "" if kind == INNER else f"{kind}_"
        for name, value in values.items():
            fields[prefix + name] = _text(name, value)

        log_format = self.task.config[Output].log_format
        if log_format == "none":
            return
        if log_format == "json":
            text = json.dumps(fields)
        else:
            text = " | ".join(f"{name} {value}" for name, value in fields.items())
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S,000")
        self.task.run.log.plain(f"[{timestamp}][{kind}][INFO] - {text}")
