"""The banner, fairseq's log lines, and the same metrics for the trackers."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping
from typing import Any

import torch

from common.cli.flags import build
from common.cli.options import Service, Tracking, chosen_trackers
from common.train.job import Banner, Step, halved_batch
from common.train.loop import Trainer
from common.train.run import Run
from common.train.sharding import local
from data2vec.compat.config import Config
from data2vec.compat.hydra import Keys
from data2vec.compat.schedule import Due, fairseq_loss_scale
from data2vec.data.sampler import Epochs
from data2vec.settings import Cluster, Data, Optimization, Output

BATCH_KEYS = ("dataset.batch_size", "distributed_training.distributed_world_size", "optimization.update_freq")
DIGITS = {"wps": 1, "ups": 2, "wpb": 1, "bsz": 1, "clip": 1, "gb_free": 1, "train_wall": 0, "wall": 0}
INNER = "train_inner"  # the line every log_interval updates
EPOCH = "train"  # the summary of an epoch


def _intended_batch(file_keys: Keys) -> int | None:
    """The effective batch of the config file, or None if the file leaves it open."""
    sizes = Keys(file_keys.source)
    for key in BATCH_KEYS:
        if key in file_keys:
            if "${" in str(file_keys[key]):
                return None
            sizes.put(key, file_keys[key], file_keys.where(key))
        elif key != "optimization.update_freq":
            return None
    batch_size = build(Data, None, sizes).batch_size
    ranks = build(Cluster, None, sizes).size
    update_freq = build(Optimization, None, sizes).update_freq[0]
    return batch_size * ranks * update_freq


def batch_advice(file_keys: Keys, batch_size: int, ranks: int, effective: int) -> str:
    """A warning if the effective batch is not the one that the config file's lr was chosen for."""
    intended = _intended_batch(file_keys)
    if intended is None or intended == effective:
        return ""
    warning = f"The effective batch is {effective} images, but the recipe's is {intended}, and the lr is not rescaled."
    if intended % ranks:
        return f"{warning} It does not divide among {ranks} ranks."
    per_rank = intended // ranks
    fitting_size = max(size for size in range(1, batch_size + 1) if per_rank % size == 0)
    overrides = f"optimization.update_freq=[{per_rank // fitting_size}]"
    if fitting_size != batch_size:
        overrides = f"dataset.batch_size={fitting_size} {overrides}"
    return f"{warning} {overrides} restores it."


def banner(run: Run, config: Config, sampler: Epochs, steps: int, settings: Mapping[str, Any]) -> Banner:
    """The first screen names the config file, and shows the settings that the command line changed."""
    ranks = run.world.size
    advice = batch_advice(config.file_keys, sampler.batch_size, ranks, sampler.step_size)
    if advice:
        run.log.warn(advice)
    smaller_batch = ""
    if sampler.batch_size % 2 == 0:
        keys = "dataset.batch_size={} optimization.update_freq=[{}]"
        smaller_batch = halved_batch(keys, sampler.batch_size, config[Optimization].update_freq[0])
        if "model.cls_rows" in settings:
            smaller_batch += f" model.cls_rows={settings['model.cls_rows']}"
    update_freq = math.ceil(sampler.micro_batches / ranks)
    return Banner(
        batch=f"{sampler.step_size} images ({sampler.batch_size} x {ranks} ranks x update_freq {update_freq})",
        epochs=steps / sampler.steps,
        lines=[f"Config: {config.file_keys.source}"],
        defaults={key: value for key, value in settings.items() if not config.given.typed(key)},
        smaller_batch=smaller_batch,
    )


def tracking(run: Run, output: Output) -> Tracking:
    """The trackers that common.report_to names; else, as in fairseq, each one whose folder or project is set."""
    places = {"tensorboard": output.board, "wandb": output.wandb_project, "comet": output.comet_project}
    trackers = chosen_trackers(output.report_to, default=[name for name, place in places.items() if place])
    services = (Service("wandb", output.wandb_project), Service("comet", output.comet_project))
    return Tracking.of(trackers, run.folder / (output.board or "tb"), *services)


def _squared_norm(module: torch.nn.Module) -> float:
    """The sum of squares of this rank's shard of the weights."""
    shards = [local(param.detach()) for param in module.parameters()]
    norms = torch.stack(torch._foreach_norm(shards))
    return norms.double().square().sum().item()


def weight_norms(trainer: Trainer) -> dict[str, float]:
    """The L2 norms of the student encoder's weights and of the teacher's. All ranks must call."""
    model: Any = trainer.model
    student, teacher = trainer.run.group.gather_numbers(_squared_norm(model.encoder), _squared_norm(model.teacher))
    replicas = trainer.run.world.size / trainer.engine.shards
    return {"model_norm": (sum(student) / replicas) ** 0.5, "ema_norm": (sum(teacher) / replicas) ** 0.5}


def _text(name: str, value: float) -> str:
    if name.startswith("lr_") or name == "loss_scale":
        return f"{value:g}"
    return f"{round(value, DIGITS.get(name, 3)):.12g}"


class Report:
    """fairseq's log lines. Their sums are in the run's extra state, so a resumed run logs as an unbroken one."""

    def __init__(self, trainer: Trainer, config: Config, sampler: Epochs) -> None:
        self.trainer = trainer
        self.config = config
        self.sampler = sampler
        self.began = time.monotonic()
        self.sums = trainer.extra_state.setdefault("sums", {INNER: {}, EPOCH: {}})

    def add(self, step: Step, averaged: Mapping[str, float]) -> None:
        """Counts an update. `averaged` holds other metrics, of which a line shows the mean."""
        by_weight = {"loss": step.loss * step.denominator, **step.sums}
        by_update = {
            "ntokens": step.denominator,
            "nsentences": step.items,
            "sample_size": step.denominator,
            **averaged,
            "gnorm": step.grad_norm,
        }
        clip = self.config[Optimization].clip_norm
        if clip:
            by_update["clip"] = 100.0 if step.grad_norm > clip else 0.0

        # A key's prefix says what `_flush` divides its sum by.
        increments = {"updates": 1, "seconds": step.metrics["seconds"]}
        for name, value in by_weight.items():
            increments[f"weighted/{name}"] = value
        for name, value in by_update.items():
            increments[f"mean/{name}"] = value
        for sums in self.sums.values():
            for key, value in increments.items():
                sums[key] = sums.get(key, 0) + value

    def log_steps(self, step: Step, due: Due, latest: Mapping[str, float]) -> None:
        """Writes the lines that are due. `latest` holds metrics that are shown as they are now."""
        unreadable = self.trainer.extra_state["unreadable"]
        if unreadable:
            latest = {**latest, "unreadable": unreadable}
        if due.interval_line:
            self._flush(INNER, step, latest)
        if due.epoch_line:
            self._flush(EPOCH, step, latest)

    def log_validation(self, epoch: int, scores: Mapping[str, float], images: float, unreadable: float) -> None:
        self.trainer.log({f"val_{name}": score for name, score in scores.items()})
        counts = {"nsentences": images, "num_updates": self.trainer.progress.step}
        if unreadable:
            counts["unreadable"] = unreadable
        self._line(self.config[Data].valid_subset, epoch, {**scores, **counts})

    def log_probe(self, epoch: int, accuracy: float) -> None:
        self.trainer.log({"knn_accuracy": accuracy})
        self._line("probe", epoch, {"knn_accuracy": accuracy, "num_updates": self.trainer.progress.step})

    def _flush(self, kind: str, step: Step, latest: Mapping[str, float]) -> None:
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
            "lr_default": self.trainer.job.optimizer.lr_schedule(step.number),
            **latest,
            **self._device_metrics(step),
            "train_wall": sums["seconds"],
            "wall": time.monotonic() - self.began,
        }

        # fairseq's "update" field is the progress in epochs.
        epoch, images_done = divmod(step.indices.position - 1, self.sampler.images)
        progress = epoch + (images_done // self.sampler.step_size + 1) / self.sampler.steps
        self._line(kind, epoch + 1, metrics, update=round(progress, 3) if kind == INNER else None)

    def _device_metrics(self, step: Step) -> dict[str, float]:
        metrics = {}
        loss_scale = fairseq_loss_scale(self.trainer, self.config)
        if loss_scale:
            metrics["loss_scale"] = loss_scale
        if "peak_memory_gib" in step.metrics:
            metrics["gb_free"] = self.trainer.run.launch.hardware.memory / 2**30 - step.metrics["peak_memory_gib"]
        return metrics

    def _line(self, kind: str, epoch: int, values: Mapping[str, float], update: float | None = None) -> None:
        """Sends metrics to the trackers, and logs them in common.log_format."""
        self.trainer.log(scalars={f"{kind}/{name}": value for name, value in values.items()})
        fields: dict[str, float | str] = {"epoch": epoch}
        if update is not None:
            fields["update"] = update
        prefix = "" if kind == INNER else f"{kind}_"
        for name, value in values.items():
            fields[prefix + name] = _text(name, value)

        log_format = self.config[Output].log_format
        if log_format == "none":
            return
        if log_format == "json":
            text = json.dumps(fields)
        else:
            text = " | ".join(f"{name} {value}" for name, value in fields.items())
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S,000")
        self.trainer.run.log.plain(f"[{timestamp}][{kind}][INFO] - {text}")
