"""Runs contenders in processes of their own, which take turns step by step, so that a busy machine slows all alike."""

from __future__ import annotations

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.cli import log
from common.io.text import read_json_object


class Worker:
    """A `scripts.bench.worker`. It has built its model and warmed up, or has failed, when this returns."""

    def __init__(self, order: Mapping[str, Any], env: Mapping[str, str]) -> None:
        self.folder = Path(order["folder"])
        self.laps: list[float] = []  # seconds
        self.failed = False
        self.pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", "scripts.bench.worker", json.dumps({**order, "pipe": theirs.fileno()})]
        with theirs, open(self.folder / "stderr.txt", "wb") as errors:
            self.process = subprocess.Popen(
                command, env=env, stdout=subprocess.DEVNULL, stderr=errors, pass_fds=[theirs.fileno()]
            )
        self._answer()

    def _answer(self) -> Any:
        """A dead worker's loaders may hold the pipe open, so its end is not waited for."""
        try:
            while not self.pipe.poll(1):
                if self.process.poll() is not None:
                    raise EOFError
            return self.pipe.recv()
        except EOFError:
            self.failed = True
            return None

    def lap(self) -> None:
        self.pipe.send(True)
        seconds = self._answer()
        if not self.failed:
            self.laps.append(seconds)

    def result(self) -> dict[str, Any]:
        """Ends the worker. Its results, or why it has none: running out of memory is a result too."""
        if not self.failed:
            self.pipe.send(False)
        status = self.process.wait()
        if (self.folder / "result.json").exists():
            return read_json_object(self.folder / "result.json")
        printed = (self.folder / "stderr.txt").read_text(encoding="utf-8", errors="replace")
        log.note(printed[-4000:])
        lines = printed.strip().splitlines()
        errors = [line for line in lines if "error" in line.lower()] or lines or [f"status {status}"]
        return {"failure": errors[-1][:200]}


def take_turns(workers: Sequence[Worker], steps: int, seconds: float) -> None:
    """Until each has been timed for that many steps and seconds."""
    while any(len(one.laps) < steps or sum(one.laps) < seconds for one in workers if not one.failed):
        for worker in workers:
            if not worker.failed:
                worker.lap()
