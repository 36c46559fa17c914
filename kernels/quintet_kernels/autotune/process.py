"""Runs trials in a process of its own: a kernel that faults breaks its process's CUDA context for good."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import torch

from quintet_kernels.autotune.trials import Outcome, Trial, run_trial

COMMAND = [sys.executable, "-m", __spec__.name]


class CannotStart(Exception):
    """The process did not get as far as the GPU. One in exclusive mode, for instance, admits no second process."""


class TrialProcess:
    """Starts on the first trial, and again after a crash."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as this object)

    def run(self, trial: Trial, seconds: float) -> Outcome | None:
        """The trial's outcome, or None if `seconds` have passed without one."""
        deadline = time.monotonic() + seconds
        if self._process is None and not self._start(trial.device, deadline):
            return None
        try:
            self._pipe.send(trial)
            if not self._answers_by(deadline):
                return None
            outcome = self._pipe.recv()
        except (EOFError, OSError):
            outcome = Outcome(failure=f"its process died ({self._last_words()})", crashed=True, transient=True)
        if outcome.crashed:
            self.close()
        return outcome

    def close(self) -> None:
        """Ends the process, and so frees all that it holds on the GPU."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
            self._process = None

    def _start(self, device: torch.device, deadline: float) -> bool:
        self._pipe, far_end = Pipe()
        self._stderr.truncate(0)
        self._stderr.seek(0)
        # The child must import what this process has, also where a program has put it on `sys.path` itself.
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        self._process = subprocess.Popen(
            [*COMMAND, str(far_end.fileno()), str(device)],
            env={**os.environ, "PYTHONPATH": path},
            pass_fds=[far_end.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._stderr,
            start_new_session=True,  # a signal to the trainer's group is no fault of a kernel
        )
        far_end.close()
        try:
            return self._answers_by(deadline) and self._pipe.recv()
        except (EOFError, OSError):
            cause = self._last_words()
            self.close()
            raise CannotStart(cause) from None

    def _answers_by(self, deadline: float) -> bool:
        answers = self._pipe.poll(max(0.0, deadline - time.monotonic()))
        if not answers:
            self.close()
        return answers

    def _last_words(self) -> str:
        assert self._process
        status = self._process.wait()
        if status < 0:
            return signal.Signals(-status).name
        self._stderr.seek(0)
        lines = self._stderr.read().decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if "Error" in line] or lines or [f"status {status}"]
        return errors[-1][:300]


def serve(descriptor: str, device_name: str) -> None:
    """The child's side: answers trials until the other end is closed."""
    pipe = Connection(int(descriptor))
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    torch.zeros(1, device=device)
    pipe.send(True)
    while True:
        try:
            trial = pipe.recv()
        except EOFError:
            return
        pipe.send(run_trial(trial))


if __name__ == "__main__":
    serve(*sys.argv[1:])
