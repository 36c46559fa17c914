"""Throughput, MFU, peak memory and time left, and the progress bar that shows on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from common.cluster.hardware import GIB, peak_flops
from common.train.job import Job
from common.train.run import Run

SMOOTHING = 0.1  # the newest step's weight in the moving average of step times


class Meter:
    def __init__(self, run: Run, job: Job, step: int) -> None:
        self.job = job
        self.device = run.group.device
        self.ranks = run.world.size
        self.peak = peak_flops(run.launch.hardware)
        self.last = time.perf_counter()  # when the last step ended
        self.pace = 0.0  # seconds a step, as a moving average
        self.laps = 0  # steps timed so far
        shown = run.world.main and sys.stderr.isatty()
        self.bar = tqdm(total=job.steps, initial=step, unit="step", disable=not shown, dynamic_ncols=True, leave=False)
        run.cleanup.callback(self.bar.close)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside counts against no step. Pauses may nest."""
        elapsed = time.perf_counter() - self.last
        yield
        self.last = time.perf_counter() - elapsed

    def lap(self, step: int, items: float, loss: float) -> dict[str, Any]:
        """The metrics of the step that just ended, by the wall clock."""
        now = time.perf_counter()
        seconds = now - self.last
        self.last = now
        self.laps += 1
        smoothing = 1 if self.laps <= 2 else SMOOTHING  # the first step compiles, so the average starts at the second
        self.pace += (seconds - self.pace) * smoothing
        metrics = {
            f"{self.job.unit}_per_s": items / seconds,
            "seconds": seconds,
            "seconds_left": round(self.pace * (self.job.steps - step), 1),
        }
        if self.peak and self.job.flops:
            metrics["mfu"] = items * self.job.flops / seconds / self.ranks / self.peak
        if self.device.type == "cuda":
            metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated(self.device) / GIB
        self.bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
        self.bar.update(step - self.bar.n)
        return metrics
