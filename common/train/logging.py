"""A run's metrics as it trains: throughput, MFU and time left, the rows of metrics.jsonl, and the progress bar."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from common.cluster.hardware import GIB, peak_flops
from common.train.job import Job, Progress, Step
from common.train.metrics import append_row
from common.train.run import Run
from common.train.trackers import start_trackers

SMOOTHING = 0.1  # the newest step's weight in the moving average of step times


class Logger:
    """Only rank 0 writes, but all ranks keep the time."""

    def __init__(self, run: Run, job: Job, progress: Progress) -> None:
        self.run = run
        self.job = job
        self.progress = progress
        self.trackers = start_trackers(run, job, progress.step)
        self._peak_flops = peak_flops(run.launch.hardware)
        self._epoch: int | None = None  # of the last step
        self._last = time.perf_counter()  # when the last step ended
        self._pace = 0.0  # seconds a step, as a moving average
        self._laps = 0  # steps timed so far
        self._bar = tqdm(disable=True)

    def start_clock(self) -> None:
        """Just before the first step. It also opens the progress bar, which shows on a terminal."""
        self._last = time.perf_counter()
        shown = self.run.world.main and sys.stderr.isatty()
        steps = self.job.steps
        self._bar = tqdm(
            total=steps, initial=self.progress.step, unit="step", disable=not shown, dynamic_ncols=True, leave=False
        )
        self.run.cleanup.callback(self._bar.close)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Around validation, sampling and saving, which the speed and the time left leave out. It may nest."""
        elapsed = time.perf_counter() - self._last
        yield
        self._last = time.perf_counter() - elapsed

    def lap(self, items: float, loss: float) -> dict[str, Any]:
        """The metrics of the step that just ended, by the wall clock."""
        job = self.job
        step = self.progress.step
        device = self.run.group.device
        now = time.perf_counter()
        seconds = now - self._last
        self._last = now
        self._laps += 1
        smoothing = 1 if self._laps <= 2 else SMOOTHING  # the first step compiles, so the average starts at the second
        self._pace += (seconds - self._pace) * smoothing
        metrics = {
            f"{job.unit}_per_s": items / seconds,
            "seconds": seconds,
            "seconds_left": round(self._pace * (job.steps - step), 1),
        }
        if self._peak_flops and job.model.flops:
            metrics["mfu"] = items * job.model.flops / seconds / self.run.world.size / self._peak_flops
        if device.type == "cuda":
            metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated(device) / GIB
        self._bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
        self._bar.update(step - self._bar.n)
        return metrics

    def log_step(self, step: Step) -> None:
        """The row that metrics.jsonl has for every step."""
        progress = self.progress
        self._epoch = step.indices.epoch
        if step.skipped and not self.job.skipped_steps_count:
            return
        row = {"loss": step.loss, "lr": step.lr, "grad_norm": step.grad_norm, **step.metrics, "epoch": self._epoch}
        if progress.items is not None:
            row[self.job.unit] = progress.items
        row["time"] = round(time.time(), 3)
        if step.skipped:
            row["skipped"] = progress.skipped
        if self.run.options.skip_spikes:
            row["spikes"] = progress.extra_state.get("spikes", 0)
        self.log(row)

    def log(self, values: Mapping[str, Any] | None, scalars: Mapping[str, float] | None = None) -> None:
        step = self.progress.step
        if values is not None and self.run.world.main:
            append_row(self.run.folder / "metrics.jsonl", {"step": step, **values})
        if scalars:
            self.trackers.scalars(step, scalars, self._epoch)
