"""The training loop of all five trainers. A recipe iterates over it, and logs, validates and saves in between:

trainer = build_trainer(run, job)
for step in trainer:
    if step.every(500):
        trainer.save(write_checkpoint)
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from common.data.sampler import Batch, StepIndices, load_steps, seed_of, to_device
from common.resume.saver import Saver
from common.resume.state import State
from common.train import validation
from common.train.divergence import DivergenceGuard
from common.train.engine import Engine
from common.train.job import Job, Progress, Step
from common.train.logging import Logger
from common.train.run import Run


def accumulate_gradients(engine: Engine, batches: Sequence[Batch], loss_factor: float) -> dict[str, Tensor]:
    """Runs forward and backward on this rank's micro-batches. Returns the loss and the other sums, on the device."""
    sums_by_batch = []
    with engine.weight_cache():  # each weight is cast to bf16 or FP8 once a step
        for number, batch in enumerate(batches, 1):
            # A rank that has run out of micro-batches runs a dummy one, to take part in the collectives.
            mask = 0.0 if batch.dummy else 1.0
            last = number == len(batches)  # the ranks exchange gradients during the last backward
            with engine.micro_batch(last):
                loss, sums = engine.forward(to_device(batch, engine.group.device))
                engine.backward(loss * (loss_factor * mask), last)
            sums = {"loss": loss, **sums}
            values = torch.stack([value.detach() for value in sums.values()])
            sums_by_batch.append(values * mask if batch.dummy else values)
    totals = torch.stack(sums_by_batch).sum(0, dtype=torch.float64)
    return dict(zip(sums, totals))


class Trainer:
    """Iterating over it trains, and yields each finished `Step`. All ranks must make the same calls."""

    def __init__(self, run: Run, job: Job, engine: Engine, progress: Progress) -> None:
        self.run = run
        self.job = job
        self.engine = engine  # the model and its optimizer, spread over the ranks
        self.model = engine.model
        self.progress = progress
        self.extra_state = progress.extra_state
        self.logger = Logger(run, job, progress)
        self.guard = DivergenceGuard(run, job, progress)
        self.saver = Saver(run, job, engine, progress, self.guard, self.logger.off_the_clock)

    def __iter__(self) -> Iterator[Step]:
        return self.saver.between(self._steps())

    def _steps(self) -> Generator[Step, None, None]:
        job = self.job
        loader = load_steps(job.sampler, self.progress.position, self.run.group, job.loader_workers)
        self.run.cleanup.callback(loader.close)
        self.logger.start_clock()
        with closing(loader):
            while self.progress.step < job.steps:
                indices, batches = next(loader)
                yield self.train_step(indices, batches)

    def train_step(self, indices: StepIndices, batches: Sequence[Batch]) -> Step:
        """One optimizer step on this rank's micro-batches."""
        job = self.job
        engine = self.engine
        progress = self.progress
        group = self.run.group

        # The loss is divided by the tokens of the whole step before backward. The result then does not depend on how
        # the step is split over ranks and micro-batches, and fp16 does not overflow.
        denominator, items = group.sum(sum(b.denominator for b in batches), sum(b.items for b in batches))
        loss_scale = progress.loss_scale.value if progress.loss_scale else 1.0
        loss_factor = loss_scale * group.world.size / (denominator or 1)  # DDP and FSDP2 average over the ranks

        # Each step seeds dropout anew, so that no rng state has to be saved.
        torch.manual_seed(seed_of(job.seed, progress.position, group.world.rank))
        local_sums = accumulate_gradients(engine, batches, loss_factor)

        # All-reduce the sums and the gradient norm. This is the step's one wait for the device.
        sums, scaled_grad_norm = engine.all_reduce(local_sums)
        loss = sums.pop("loss") / (denominator or 1)
        grad_norm = scaled_grad_norm / loss_scale

        # Clip the gradients and update the weights, unless the step is not finite or is a spike.
        lr = job.optimizer.lr_schedule(progress.step)
        skipped = self.guard.should_skip(loss, grad_norm)
        if not skipped:
            engine.optimizer_step(progress.step, grad_norm, loss_scale)
            progress.updates += 1
        engine.zero_grad()

        if job.skipped_steps_count or not skipped:
            progress.step += 1
        progress.position = indices.position
        if progress.items is not None:
            progress.items += int(items)
        step = Step(
            number=progress.step,
            indices=indices,
            loss=loss,
            sums=sums,
            denominator=denominator,
            items=items,
            lr=lr,
            grad_norm=grad_norm,
            skipped=skipped,
            last=progress.step == job.steps,
            metrics=self.logger.lap(items, loss),
        )
        self.logger.log_step(step)
        return step

    def evaluate(self, micro_batches: Sequence[Any], load: Callable[[Any], Batch]) -> dict[str, float]:
        """Validation. Sums over all micro-batches and ranks: `loss`, `denominator`, `items` and the model's others."""
        with self.logger.off_the_clock():
            outputs = validation.forward_passes(self.engine, micro_batches, load, self.job.loader_workers)
            return validation.sum_over_ranks(outputs, self.run.group)

    def log(self, values: Mapping[str, Any] | None = None, *, scalars: Mapping[str, float] | None = None) -> None:
        """Adds `values` to metrics.jsonl, and sends `scalars` to the trackers under the original's tags."""
        self.logger.log(values, scalars)

    def save(self, write_checkpoint: Callable[[State], None]) -> None:
        """Saves the run once the recipe is done with this step: the checkpoint, and a resume state beside it."""
        self.saver.request(write_checkpoint)
