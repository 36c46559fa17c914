"""The --report_to flag: which experiment trackers a run logs to, and under which names."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from common.cli.flags import option

TRACKERS = ("tensorboard", "wandb", "comet")
CHOICES = (*TRACKERS, "all", "none", "comet_ml")  # the last is transformers' name for Comet


@dataclass(frozen=True)
class Service:
    """Weights & Biases or Comet. A project or name that is None is left to the service's own environment variables."""

    tracker: str  # "wandb" or "comet"
    project: str | None = None
    run_name: str | None = None


def report_to_option(unset: str, key: str | None = None) -> Any:
    """The field of a trainer's settings. `unset` says what the trainer logs to without it."""
    return option(None, f"The trackers to log to, beside metrics.jsonl. Unset: {unset}.", choices=CHOICES, key=key)


def chosen_trackers(report_to: Sequence[str] | None, default: Collection[str] = ()) -> list[str]:
    """The names in TRACKERS that a value of --report_to means."""
    names = set(default if report_to is None else report_to)
    if "comet_ml" in names:
        names.add("comet")
    return [name for name in TRACKERS if name in names or "all" in names]


def services(trackers: Collection[str], *named: Service) -> tuple[Service, ...]:
    """The services among `trackers`, for `Job.services`. `named` are those that the trainer has names for."""
    by_tracker = {service.tracker: service for service in named}
    return tuple(by_tracker.get(name, Service(name)) for name in trackers if name != "tensorboard")
