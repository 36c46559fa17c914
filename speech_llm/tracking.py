"""Comet, if it is installed. No fault of it ends a run."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from common.run import Run
from speech_llm.flags import Flags


class Comet:
    def __init__(self, run: Run, flags: Flags, settings: Mapping[str, Any]) -> None:
        self._log = run.log
        self._experiment: Any = None

        def begin() -> None:
            self._experiment = importlib.import_module("comet_ml").Experiment(project_name=flags.comet_project)
            self._experiment.set_name(flags.comet_experiment_name)
            self._experiment.log_parameters(dict(settings))

        if run.world.main and not flags.comet_disabled:
            self._attempt(begin)
            run.cleanup.callback(self._attempt, lambda: self._experiment and self._experiment.end())

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # not installed, no key, no network
            self._experiment = None
            self._log.warn(f"The run goes on without Comet: {error}. --comet_disabled silences this.")

    def scalars(self, step: int, epoch: int, values: Mapping[str, float]) -> None:
        if self._experiment:
            self._attempt(lambda: self._experiment.log_metrics(dict(values), step=step, epoch=epoch))
