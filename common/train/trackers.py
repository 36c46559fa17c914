"""The experiment trackers of a run, as one list of sinks. One that fails or hangs costs a warning, never the run."""

from __future__ import annotations

import importlib.util
import os
import queue
import threading
import time
import uuid
import wave
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from common.cli.errors import UserError
from common.cli.log import Log
from common.cli.options import Service, Tracking
from common.io import files
from common.io.text import read_json_object
from common.resume.checks import all_settings
from common.train.job import Job
from common.train.run import Run
from common.train.tracker_process import RemoteRun, Scalars, TrackerProcess

CLOSING_SECONDS = 30  # for all trackers together, to send what is left
RUN_FILE = "trackers.json"
FORMAT = 1
TITLES = {"wandb": "Weights & Biases", "comet": "Comet"}
PACKAGES = {"wandb": "wandb", "comet": "comet_ml"}


class Sink(Protocol):
    """Where metrics go. Any call but `kill` may block or raise."""

    def open(self) -> None: ...

    def write(self, scalars: Scalars) -> None: ...

    def close(self) -> None: ...

    def kill(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, step: int) -> None:
        # Not in `open`: a thread must not be importing while the loader's processes are forked.
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=30)

    def open(self) -> None:
        """It is open already."""

    def write(self, scalars: Scalars) -> None:
        for tag, value in scalars.values.items():
            self._writer.add_scalar(tag, value, scalars.step)
        for tag, path in (scalars.audio or {}).items():
            with wave.open(path) as file:  # mono, of 16 bits
                samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
                self._writer.add_audio(tag, samples, scalars.step, sample_rate=file.getframerate())

    def close(self) -> None:
        self._writer.close()

    def kill(self) -> None:
        """Its thread ends with the process."""


class _SinkThread(threading.Thread):
    """Hands a sink the rows of a queue, up to None, so that the training loop never waits for it."""

    def __init__(self, title: str, sink: Sink, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(name=title, daemon=True)
        self.sink = sink
        self.rows: queue.SimpleQueue[Scalars | None] = queue.SimpleQueue()
        self.abandoned = False
        self._on_failure = on_failure

    def run(self) -> None:
        try:
            self.sink.open()
            while (row := self.rows.get()) is not None:
                self.sink.write(row)
            self.sink.close()
        except Exception as error:
            if not self.abandoned:
                self._on_failure(error)


class Trackers:
    """Starts empty, and on every rank but the first stays so."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._threads: list[_SinkThread] = []

    def add(self, title: str, make_sink: Callable[[], Sink]) -> None:
        def warn(error: Exception) -> None:
            self._log.warn(f"{title} failed, and training goes on without it: {error}")

        try:
            thread = _SinkThread(title, make_sink(), warn)
        except Exception as error:  # a broken install raises anything
            warn(error)
            return
        thread.start()
        self._threads.append(thread)

    def add_tensorboard(self, folder: Path, step: int) -> None:
        """Points after `step`, from a run that was cut short, are hidden."""
        self.add("TensorBoard", partial(_TensorBoard, folder, step))

    def add_services(
        self, services: Sequence[Service], *, folder: Path, run_id: str, config: Mapping[str, Any]
    ) -> None:
        for service in services:
            run = RemoteRun(
                tracker=service.tracker,
                project=service.project,
                run_name=service.run_name,
                run_id=run_id,
                folder=os.path.abspath(folder),
                config=config,
            )
            self.add(TITLES[service.tracker], partial(TrackerProcess, run))

    def scalars(self, step: int, values: Mapping[str, float], epoch: int | None = None) -> None:
        """Queues metrics, by tag, for every sink."""
        self._queue(Scalars(step, epoch, {tag: float(value) for tag, value in values.items()}))

    def audio(self, step: int, paths: Mapping[str, Path]) -> None:
        """Queues 16-bit mono WAV files, by tag, for every sink. They are read later, so they must stay."""
        self._queue(Scalars(step, None, {}, audio={tag: os.path.abspath(path) for tag, path in paths.items()}))

    def _queue(self, row: Scalars) -> None:
        for thread in self._threads:
            if thread.is_alive():
                thread.rows.put(row)

    def close(self, seconds: float | None = None) -> None:
        """Lets the sinks send what is left, for `seconds` or else CLOSING_SECONDS."""
        seconds = CLOSING_SECONDS if seconds is None else seconds
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.rows.put(None)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                thread.abandoned = True
                thread.sink.kill()
                self._log.warn(f"{thread.name} did not answer within {seconds:g} s, and is left behind.")
        self._threads = []


def _why_off(service: Service) -> str | None:
    if service.tracker == "wandb" and os.environ.get("WANDB_MODE") == "disabled":
        return "WANDB_MODE is disabled"
    package = PACKAGES[service.tracker]
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError) as error:
        return f"{package} cannot be found: {error}"
    if spec is None or spec.origin is None:  # a folder wandb/ of earlier runs has no origin
        return f"{package} is not installed"
    return None


def announce(tracking: Tracking, log: Log) -> None:
    """The banner's lines: the trackers that run, and why each of the others does not."""
    parts = [f"TensorBoard in {tracking.tensorboard}"] if tracking.tensorboard else []
    for service in tracking.services:
        reason = _why_off(service)
        if reason:
            log.info(f"{TITLES[service.tracker]} is off ({reason}); metrics.jsonl has the run's metrics.")
        else:
            project = f", project {service.project}" if service.project else ""
            parts.append(TITLES[service.tracker] + project)
    log.info(f"Trackers: {'; '.join(parts) or 'none'}")


def start_trackers(run: Run, job: Job, step: int) -> Trackers:
    """Opens TensorBoard and the services on rank 0, until the run ends. The other ranks get no sinks."""
    trackers = Trackers(run.log)
    run.cleanup.callback(trackers.close)
    if not run.world.main:
        return trackers
    if job.tracking.tensorboard:
        trackers.add_tensorboard(job.tracking.tensorboard, step)
    if step == 0 or run.options.fresh:
        files.remove(run.folder / RUN_FILE)  # even without a service, as a rerun may name one
    services = [service for service in job.tracking.services if not _why_off(service)]
    if services:
        run_id = run_id_in(run.folder, run.log)
        trackers.add_services(services, folder=run.folder, run_id=run_id, config=all_settings(run, job))
    return trackers


def run_id_in(folder: Path, log: Log) -> str:
    """The id under which the services know the run in `folder`. It is made on first use, and kept there."""
    path = folder / RUN_FILE
    if path.exists():
        try:
            return str(read_json_object(path)["run_id"])
        except (UserError, KeyError):
            log.warn(f"{path} is damaged, so the trackers start a new run.")
    run_id = uuid.uuid4().hex  # Comet wants 32 to 50 letters and digits
    files.write_json(path, {"format": FORMAT, "run_id": run_id})
    return run_id
