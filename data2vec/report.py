"""fairseq's log lines, and the same numbers for the trackers."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping

from common.train.loop import Step, Training
from data2vec.job import Task
from data2vec.settings import Optimization, Output

DIGITS = {"wps": 1, "ups": 2, "wpb": 1, "bsz": 1, "clip": 1, "gb_free": 1, "train_wall": 0, "wall": 0}
INNER, EPOCH = "train_inner", "train"


def _text(name: str, value: float) -> str:
    if name.startswith("lr_") or name == "loss_scale":
        return f"{value:g}"
    return f"{round(value, DIGITS.get(name, 3)):.12g}"


class Report:
    """Its running sums live in the notes, so that a resumed run logs what an unbroken one would."""

    def __init__(self, training: Training, task: Task) -> None:
        self.training, self.task, self.began = training, task, time.monotonic()
        self.sums = training.notes.setdefault("sums", {INNER: {}, EPOCH: {}})

    def add(self, step: Step, averaged: Mapping[str, float]) -> None:
        """Counts an update. `averaged` holds other values, of which a line shows the mean."""
        clip = self.task.config[Optimization].clip
        by_weight = {"loss": step.loss * step.weight, **step.sums}
        by_update = {"ntokens": step.weight, "nsentences": step.items, "sample_size": step.weight, **averaged}
        by_update |= {"gnorm": step.grad_norm, **({"clip": 100.0 * (step.grad_norm > clip)} if clip else {})}
        new = {"updates": 1, "seconds": step.figures["seconds"]}
        new |= {f"weighted/{name}": x for name, x in by_weight.items()} | {f"mean/{k}": x for k, x in by_update.items()}
        for sums in self.sums.values():
            sums.update({name: sums.get(name, 0) + x for name, x in new.items()})

    def flush(self, kind: str, step: Step, latest: Mapping[str, float]) -> None:
        """Logs the updates since the last line of this kind."""
        sums, self.sums[kind] = self.sums[kind], {}
        if not sums:
            return
        counts = {"weighted": sums["mean/sample_size"] or 1, "mean": sums["updates"]}
        values = {name.split("/")[1]: x / counts[name.split("/")[0]] for name, x in sums.items() if "/" in name}
        values |= {"wps": sums["mean/ntokens"] / sums["seconds"], "ups": sums["updates"] / sums["seconds"]}
        values |= {"wpb": values["ntokens"], "bsz": values["nsentences"], "num_updates": step.number}
        values |= {"lr_default": self.task.rate(1.0)(step.number), **latest, **self._device(step)}
        values |= {"train_wall": sums["seconds"], "wall": time.monotonic() - self.began}
        epoch, done = divmod(step.draw.position - 1, len(self.task.images))
        progress = epoch + (done // self.task.feed.step_size + 1) / self.task.feed.steps
        self.line(kind, epoch + 1, values, round(progress, 3) if kind == INNER else None)

    def _device(self, step: Step) -> dict[str, float]:
        values = {}
        if self.training.loss_scale:
            values["loss_scale"] = self.training.loss_scale.value / self.task.scale_unit
        if "peak_memory_gib" in step.figures:
            values["gb_free"] = self.task.run.launch.hardware.memory / 2**30 - step.figures["peak_memory_gib"]
        return values

    def line(self, kind: str, epoch: int, values: Mapping[str, float], update: float | None = None) -> None:
        form = self.task.config[Output].log_format
        self.training.record(scalars={f"{kind}/{name}": x for name, x in values.items()})
        prefix = "" if kind == INNER else f"{kind}_"
        shown = {"epoch": epoch, **({} if update is None else {"update": update})}
        texts = {**shown, **{prefix + name: _text(name, x) for name, x in values.items()}}
        if form != "none":
            text = json.dumps(texts) if form == "json" else " | ".join(f"{name} {x}" for name, x in texts.items())
            self.task.run.log.plain(f"[{time.strftime('%Y-%m-%d %H:%M:%S,000')}][{kind}][INFO] - {text}")
