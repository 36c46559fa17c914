"""Weights & Biases and Comet, each in a process of its own, which is fed lines of JSON.

Their libraries patch torch, start threads, raise signals, and wait for the network when Python exits. In another
process none of that reaches training, and one that hangs can be killed. This module imports no torch.
"""

from __future__ import annotations

import importlib
import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from common.cli.errors import module_command
from common.cluster.signals import ignore_signals

LOGIN_SECONDS = 10
ORPHAN_SECONDS = 60  # how long the process outlives a trainer that was killed
# A service gets the metrics and the settings alone. By default these libraries also send the git repository's state
# and diff, the host's name and hardware, the installed packages and their own errors, and they probe for a cloud.
WANDB_PRIVACY = {
    "console": "off",
    "host": "hidden",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}
COMET_PRIVACY = {
    "log_code": False,
    "log_git_metadata": False,
    "log_git_patch": False,
    "log_env_details": False,
    "auto_log_co2": False,
    "auto_output_logging": False,
    "parse_args": False,
}
PRIVACY_VARIABLES = {
    "WANDB_ERROR_REPORTING": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
}


class Scalars(NamedTuple):
    """The metrics of one step, by tag, and the paths of its WAV files."""

    step: int
    epoch: int | None
    values: dict[str, float]
    audio: dict[str, str] | None = None


@dataclass(frozen=True)
class RemoteRun:
    """A run at a service. One that has this `run_id` already goes on."""

    tracker: str
    project: str | None
    run_name: str | None
    run_id: str
    folder: str  # gets the library's own files, and so a whole run in offline mode
    config: Mapping[str, Any]


class TrackerProcess:
    """The trainer's side. `write` and `close` may block; they raise RuntimeError with the cause of a failure."""

    def __init__(self, run: RemoteRun) -> None:
        self._first_line = json.dumps(asdict(run), default=str) + "\n"
        self._process = subprocess.Popen(
            module_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **PRIVACY_VARIABLES},
            start_new_session=True,  # so that `kill` reaches the library's own processes, and Ctrl-C reaches none
        )

    def open(self) -> None:
        self._send(self._first_line)

    def write(self, scalars: Scalars) -> None:
        self._send(json.dumps(scalars) + "\n")

    def close(self) -> None:
        # Closing the pipe would not do: loader processes were forked with a copy of it.
        self._send("null\n")
        self._wait()

    def kill(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self, line: str) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(line)
            self._process.stdin.flush()
        except BrokenPipeError:
            self._wait()

    def _wait(self) -> None:
        assert self._process.stdin and self._process.stdout
        with self._process.stdout as errors:
            cause = errors.read().strip()
        status = self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        if status:
            raise RuntimeError(cause or f"its process ended with status {status}")


def _log_to_wandb(run: RemoteRun, rows: Iterable[Scalars]) -> None:
    wandb = importlib.import_module("wandb")
    remote = wandb.init(
        project=run.project,
        name=run.run_name,
        id=os.environ.get("WANDB_RUN_ID") or run.run_id,
        resume="allow",
        dir=os.environ.get("WANDB_DIR") or run.folder,
        config=run.config,
        settings={"login_timeout": LOGIN_SECONDS, **WANDB_PRIVACY},
    )
    for row in rows:
        clips = {tag: wandb.Audio(path) for tag, path in (row.audio or {}).items()}
        remote.log({**row.values, **clips}, step=row.step)
    remote.finish()


def _log_to_comet(run: RemoteRun, rows: Iterable[Scalars]) -> None:
    os.environ.setdefault("COMET_OFFLINE_DIRECTORY", os.path.join(run.folder, "comet"))
    comet_ml = importlib.import_module("comet_ml")
    experiment = comet_ml.start(
        project_name=run.project,
        experiment_key=os.environ.get("COMET_EXPERIMENT_KEY") or run.run_id,
        mode="get_or_create",
        experiment_config=comet_ml.ExperimentConfig(name=run.run_name, **COMET_PRIVACY),
    )
    experiment.log_parameters(run.config)
    for row in rows:
        if row.values:
            experiment.log_metrics(row.values, step=row.step, epoch=row.epoch)
        for tag, path in (row.audio or {}).items():
            experiment.log_audio(path, file_name=f"{tag}.wav", step=row.step)
    experiment.end()


def _read_ahead(lines: Iterable[str]) -> Iterator[Scalars]:
    """The rows up to the end mark. A thread reads them, so that it sees the trainer go even while the library hangs."""
    rows: queue.SimpleQueue[Scalars | None] = queue.SimpleQueue()

    def read() -> None:
        with suppress(ValueError):  # a killed trainer may leave half a line
            for row in map(json.loads, lines):
                if row is None:
                    break
                rows.put(Scalars(*row))
        rows.put(None)
        time.sleep(ORPHAN_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=read, daemon=True).start()
    return (row for row in iter(rows.get, None) if row is not None)


def serve() -> None:
    """The tracker's side: reads a RemoteRun and then rows from stdin. Only the cause of a failure goes to stdout."""
    ignore_signals()  # a scheduler signals every process of a job, but the last rows are still to come

    # The pipes become private: the library's prompts find no input, and what it prints goes to stderr.
    lines = os.fdopen(os.dup(0))
    errors = os.fdopen(os.dup(1), "w")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)

    try:
        run = RemoteRun(**json.loads(lines.readline()))
        log_to = {"wandb": _log_to_wandb, "comet": _log_to_comet}[run.tracker]
        log_to(run, _read_ahead(lines))
    except BaseException as error:  # the libraries also end by sys.exit
        print(str(error) or type(error).__name__, file=errors, flush=True)
        os._exit(1)  # without their exit handlers, which may wait for the network


if __name__ == "__main__":
    serve()
