"""A run's length, its learning rate at each step, and which of its checkpoints are milestones."""

from __future__ import annotations

import math
from dataclasses import replace

from common.cli.errors import UserError
from common.train import schedules
from korean_llm.settings import Train

FINAL_RATE = 0.1  # the original's last lr, as a share of the peak


def with_length(train: Train, tokens_per_step: int) -> Train:
    """The settings with `max_tokens`, if that is set, as `max_steps`."""
    if train.max_tokens:
        train = replace(train, max_steps=math.ceil(train.max_tokens / tokens_per_step))
    if train.lr_schedule == "wsd" and train.warmup_steps > decay_start(train):
        raise UserError(
            f"{train.warmup_steps:,} steps of warm-up and {_decay_steps(train):,} of decay do not fit into "
            f"{train.max_steps:,}. Lower --warmup_steps, --decay_fraction or --decay_steps."
        )
    return train


def _decay_steps(train: Train) -> int:
    return round(train.decay_fraction * train.max_steps) if train.decay_steps is None else train.decay_steps


def decay_start(train: Train) -> int:
    """Under wsd, the last step up to which the run does not depend on its length."""
    return train.max_steps - _decay_steps(train)


def _floor(train: Train) -> float:
    """The last lr, as a share of the peak."""
    if train.min_lr is None or not train.lr:
        return FINAL_RATE if train.lr_schedule == "cosine" else 0.0
    return train.min_lr / train.lr


def learning_rate(train: Train, steps_done: int) -> float:
    warmup = train.warmup_steps
    floor = _floor(train)
    if train.lr_schedule == "constant" or steps_done < warmup:
        return train.lr * schedules.warmup_constant(steps_done, warmup)
    if train.lr_schedule == "cosine":
        return train.lr * schedules.warmup_cosine(steps_done, warmup, train.max_steps, floor)
    if train.lr_schedule == "linear":
        remaining = schedules.warmup_linear(steps_done, warmup, train.max_steps)
    else:
        remaining = schedules.warmup_stable_decay(steps_done, warmup, train.max_steps, _decay_steps(train))
    return train.lr * (floor + (1 - floor) * remaining)


def is_milestone(train: Train, step: int) -> bool:
    """Under wsd the step before the decay always is one: a longer run goes on from there without a jump."""
    if train.lr_schedule == "wsd" and step == decay_start(train):
        return True
    return train.milestone_interval is not None and step % train.milestone_interval == 0


def describe(train: Train) -> str:
    """The banner's line."""
    line = f"Schedule: {train.lr_schedule}, {train.warmup_steps:,} steps of warm-up to {train.lr:.3g}"
    if train.lr_schedule != "constant":
        line += f", down to {train.lr * _floor(train):.3g}"
    if train.lr_schedule == "wsd":
        line += f" after step {decay_start(train):,}, which is a milestone"
    if train.milestone_interval:
        line += f"; a milestone every {train.milestone_interval:,} steps"
    return line
