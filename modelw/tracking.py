"""Weights & Biases, if it is installed. It is spoken to from a thread, so that it can neither stall nor end a run."""

from __future__ import annotations

import importlib
import os
import queue
import threading
from collections.abc import Mapping
from typing import Any

from common.log import Log

LOGIN_SECONDS, CLOSING_SECONDS = 10, 10


class Tracker:
    def __init__(self, project: str | None, name: str | None, config: Mapping[str, Any], log: Log) -> None:
        self._log = log
        self._rows: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        if not project or os.environ.get("WANDB_MODE") == "disabled":
            return
        try:
            wandb = importlib.import_module("wandb")
        except Exception as error:  # a broken install raises anything
            log.info(f"Weights & Biases is off ({error}); metrics.jsonl has the same figures.")
            return
        settings = {"login_timeout": LOGIN_SECONDS, "console": "off"}
        start = {"project": project, "name": name, "config": dict(config), "settings": settings}
        self._thread = threading.Thread(target=self._send, args=(wandb, start), daemon=True)
        self._thread.start()

    def _send(self, wandb: Any, start: dict[str, Any]) -> None:
        try:
            run = wandb.init(**start)
            while row := self._rows.get():
                run.log(row[1], step=row[0])
            run.finish()
        except Exception as error:
            self._log.warn(f"Weights & Biases failed, and training goes on without it: {error}")

    def send(self, step: int, values: dict[str, float]) -> None:
        if self._thread and self._thread.is_alive():
            self._rows.put((step, values))

    def close(self) -> None:
        if self._thread:
            self._rows.put(None)
            self._thread.join(CLOSING_SECONDS)
            if self._thread.is_alive():
                self._log.warn(f"Weights & Biases did not answer within {CLOSING_SECONDS} s, and is left behind.")
