"""Stop signals only set a flag, which the loop shares with the other ranks at each step."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Iterable
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1)


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def listen(self, numbers: Iterable[int] = STOP_SIGNALS) -> None:
        for number in numbers:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # under nohup the user wants the run to outlive the terminal
            self._before.setdefault(number, signal.signal(number, self._remember))

    def close(self) -> None:
        if self.received:  # a launcher may repeat the signal while this process exits
            self._before = dict.fromkeys(self._before, signal.SIG_IGN)
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _remember(self, number: int, _: object) -> None:
        self.received = self.received or number


def ignore_signals(_: int = 0) -> None:
    """For loader processes: a signal to the process group must not kill them before the last step is done."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def requeue(number: int) -> str:
    """Asks Slurm to run the job again if the signal is its time-limit warning, USR1. Returns how to go on."""
    job = os.environ.get("SLURM_JOB_ID")
    if number != signal.SIGUSR1 or not job:
        return "Run the same command to go on."
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", "") or error).strip()
        return f"Slurm job {job} could not be requeued ({cause}). Submit it again to go on."
    return f"Slurm job {job} is requeued, and will go on from there."
