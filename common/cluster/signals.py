"""Signals. A stop signal only sets a flag, which the ranks share after each step."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterable
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1)
PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


class Signals:
    """Catches stop signals. `received` is the number of the first one, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self._old_handlers: dict[int, Any] = {}

    def listen(self, numbers: Iterable[int] = STOP_SIGNALS) -> None:
        for number in numbers:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # under nohup the user wants the run to outlive the terminal
            old_handler = signal.signal(number, self._remember)
            self._old_handlers.setdefault(number, old_handler)

    def close(self) -> None:
        """Restores the old handlers. After a signal it ignores further ones: a launcher may repeat it during exit."""
        if self.received:
            self._old_handlers = dict.fromkeys(self._old_handlers, signal.SIG_IGN)
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)

    def _remember(self, number: int, _: object) -> None:
        if not self.received:
            self.received = number


def ignore_signals() -> None:
    """For loader processes: a signal to the process group must not kill them before the last step is done."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def end_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Has Linux send this process a signal once its `parent` has ended, even if that was killed."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:  # it has ended already
        os.kill(os.getpid(), number)


def requeue(number: int) -> str:
    """Requeues the Slurm job if the signal is its time-limit warning, USR1. Returns a sentence on how to resume."""
    job = os.environ.get("SLURM_JOB_ID")
    if number != signal.SIGUSR1 or not job:
        return "Run the same command to go on."
    if os.environ.get("SLURM_ARRAY_TASK_ID"):  # an array's last task has the id of the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", "") or error).strip()
        return f"Slurm job {job} could not be requeued ({cause}). Submit it again to go on."
    return f"Slurm job {job} is requeued, and will go on from there."
