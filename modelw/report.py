"""Weights & Biases for a program with a loop of its own. The trainer logs through `Training.record`."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.cli.log import Log
from common.cli.report_to import Service
from common.train import tracker_process, trackers

LOGIN_SECONDS = tracker_process.LOGIN_SECONDS
CLOSING_SECONDS = trackers.CLOSING_SECONDS


class Tracker:
    """A new run in `project`. Without a project it does nothing."""

    def __init__(self, project: str | None, name: str | None, config: Mapping[str, Any], log: Log) -> None:
        self._trackers = trackers.Trackers(log)
        if project:
            services = trackers.usable_services([Service("wandb", project, name)], log)
            self._trackers.add_services(services, folder=Path.cwd(), run_id=uuid.uuid4().hex, config=config)

    def send(self, step: int, values: dict[str, float]) -> None:
        self._trackers.scalars(step, values)

    def close(self) -> None:
        self._trackers.close(CLOSING_SECONDS)
