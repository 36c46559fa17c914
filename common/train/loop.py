"""The training loop. A trainer iterates over it, and logs, validates and checkpoints on its own schedule:

training = Training(run, job)
for step in training:
    if step.number % 500 == 0 or step.last:
        training.checkpoint(write)
"""

from __future__ import annotations

import copy
import dataclasses
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from common.cli.errors import Diverged, Stopped
from common.cli.report_to import Service
from common.cluster.signals import requeue
from common.data import feed
from common.data.feed import Batch, Draw
from common.formats.resume_state import State, write_state
from common.io import files
from common.train import metrics, trackers
from common.train.job import Job
from common.train.meter import Meter
from common.train.optim import LossScale
from common.train.run import Run
from common.train.start import start


@dataclass(frozen=True)
class Step:
    """A finished step. Its values are the same on all ranks, except for the timings."""

    number: int  # from 1
    draw: Draw
    loss: float  # the mean over the whole step's weight
    sums: Mapping[str, float]  # the model's other sums, over all ranks
    weight: float
    items: float
    lr: float  # the one applied
    grad_norm: float  # before clipping
    skipped: bool  # not finite, so no update was made
    last: bool
    stopping: bool  # a signal came: the run saves and ends after this step
    figures: Mapping[str, float]  # seconds, seconds_left, <unit>_per_s; on a GPU also mfu and peak_memory_gib


class Training:
    """All ranks must make the same calls.

    `notes` is the trainer's own JSON, saved with each state. It starts as the given one, under what was resumed.
    """

    def __init__(self, run: Run, job: Job, notes: Mapping[str, Any] | None = None) -> None:
        services = trackers.usable_services(job.services, run.log) if run.world.main else []
        run.log.info(trackers.describe(job.board, services))
        begun = start(run, job)
        self.run, self.job, self.plan, self.engine, self.shelf = run, job, begun.plan, begun.engine, begun.shelf
        self.model, self.notes = self.engine.model, {**(notes or {}), **begun.state.notes}
        self.step, self.updates, self.position = begun.state.step, begun.state.updates, begun.state.position or 0
        self.skipped, self._bad_in_a_row = run.recorded.get("skipped", 0), 0
        self.loss_scale = None
        if self.plan.dtype == torch.float16:
            self.loss_scale = LossScale(**(run.recorded.get("loss_scale") or job.loss_scale))
        self._epoch: int | None = None  # of the last step
        self.board = trackers.Trackers(run.log)  # TensorBoard and the other sinks behind `record`
        run.cleanup.callback(self.board.close)
        if run.world.main:
            self._open_trackers(services)
        self._writers: list[Callable[[State], None]] = []
        self._saved_at = time.monotonic()
        self._pin = run.group.device.type == "cuda"
        run.launch.signals.listen()
        # A start from a checkpoint is recorded at once, so that a rerun finds this run and not an older one.
        if run.origin.checkpoint or run.origin.given != run.recorded.get("given"):
            self._save()

    def _open_trackers(self, services: Sequence[Service]) -> None:
        run = self.run
        if self.job.board:
            self.board.add_tensorboard(self.job.board, self.step)
        resumed = self.step > 0 and not run.options.fresh
        if not resumed:
            files.remove(run.folder / trackers.RUN_FILE)  # even without a service, as a rerun may name one
        if services:
            run_id = trackers.run_id_in(run.folder, run.log)
            self.board.add_services(services, folder=run.folder, run_id=run_id, config=self.job.settings)

    def __iter__(self) -> Iterator[Step]:
        run, job = self.run, self.job
        if self.step >= job.steps:
            run.log.info(f"Nothing is left to do: the run is at step {self.step} of {job.steps}.")
        meter = Meter(run, job, self.step)
        with closing(feed.steps(job.feed, self.position, run.world, job.loader_workers, self._pin)) as data:
            while self.step < job.steps:
                draw, batches = next(data)
                self._epoch = draw.epoch
                weight, items, due = self._agree(batches)
                step, stop = self._step(draw, batches, weight, items, meter)
                yield step
                if self._writers or step.last or stop or (due and not step.skipped):
                    self._save()
                if stop and not step.last:
                    self.finish()
                    how = run.group.on_main(lambda: requeue(stop))  # noqa: B023
                    raise Stopped(f"Stopped by {signal.Signals(stop).name}; step {self.step} is saved. {how}")
        self.finish()

    def _agree(self, batches: list[tuple[Batch, bool]]) -> tuple[float, float, bool]:
        """The whole step's weight and items, and whether the timer asks for a state."""
        due = time.monotonic() - self._saved_at >= 60 * self.run.options.state_minutes
        weight, items = sum(batch.weight for batch, _ in batches), sum(batch.items for batch, _ in batches)
        weights, counts, dues, failed = self.run.group.gather_numbers(weight, items, due, self.run.saver.failed)
        if any(failed):
            self.run.group.on_main(self.run.saver.wait)
        return sum(weights), sum(counts), bool(dues[0])

    def _step(
        self, draw: Draw, batches: list[tuple[Batch, bool]], weight: float, items: float, meter: Meter
    ) -> tuple[Step, int]:
        job, engine, world, device = self.job, self.engine, self.run.world, self.run.group.device
        torch.manual_seed(feed.seed_of(job.seed, self.position, world.rank))  # so no generator has to be saved
        scale = self.loss_scale.value if self.loss_scale else 1.0
        share = scale * world.size / (weight or 1)  # the engines average over ranks
        rows = []
        with engine.still_weights():
            for index, (batch, counts) in enumerate(batches, 1):
                with engine.micro_batch(last=index == len(batches)):
                    loss, sums = engine.wrapped(**feed.to_device(batch, device))
                    (loss * (share * counts)).backward()
                rows.append(torch.stack([x.detach().double() for x in (loss, *sums.values())]) * counts)
        (total, *totals), norm = engine.totals(torch.stack(rows).sum(0))
        norm, lr, loss = norm / scale, job.adam.rate(self.step), total / (weight or 1)
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            engine.optimizer.step(self.step, norm, scale)
        engine.optimizer.clear()
        self._count(finite, loss, norm)
        self.position = draw.position
        # Asked after the passes, so that a signal costs the rest of this step and not the next one too.
        received = self.run.group.gather_numbers(self.run.launch.signals.received)[0]
        stop = signal.SIGUSR1 if signal.SIGUSR1 in received else int(max(received))
        figures = meter.lap(self.step, items, loss)
        if finite or job.skips_count:
            flag = {} if finite else {"skipped": self.skipped}
            self.record({"loss": loss, "lr": lr, "grad_norm": norm, **figures, "epoch": draw.epoch, **flag})
        results = (loss, dict(zip(sums, totals)), weight, items, lr, norm)
        return Step(self.step, draw, *results, not finite, self.step == job.steps, bool(stop), figures), stop

    def _count(self, finite: bool, loss: float, norm: float) -> None:
        backed_off = self.loss_scale is not None and self.loss_scale.update(finite)
        self.updates, self.skipped = self.updates + finite, self.skipped + (not finite)
        self._bad_in_a_row = 0 if finite else self._bad_in_a_row + (not backed_off)
        if not finite:
            scale = f"; the loss scale is now {self.loss_scale.value:g}" if self.loss_scale else ""
            what = f"loss {loss:.4g}, gradient norm {norm:.4g}{scale}"
            self.run.log.warn(f"Update {self.step + 1} is skipped ({what}); {self.skipped} skipped so far.")
        if self._bad_in_a_row >= self.run.options.max_bad_steps:
            self.finish()
            raise Diverged(
                f"{self._bad_in_a_row} steps in a row were not finite, up to step {self.step + 1}. What was saved in "
                f"{self.run.folder} is intact: run the same command with a lower rate or a wider --precision."
            )
        self.step += finite or self.job.skips_count

    def record(self, values: Mapping[str, Any] | None = None, *, scalars: Mapping[str, float] | None = None) -> None:
        """Logs metrics of this step, on rank 0.

        `values` become a row of metrics.jsonl, such as `{"val_loss": ...}`. `scalars` go to every tracker, under the
        tags that the trainer's original uses, such as `{"val/loss": ...}`.
        """
        if values is not None and self.run.world.main:
            metrics.append_row(self.run.folder / "metrics.jsonl", {"step": self.step, **values})
        if scalars:
            self.board.scalars(self.step, scalars, self._epoch)

    def outputs(self, parts: Sequence[Any], load: Callable[[Any], Batch]) -> list[tuple[Batch, Any]]:
        """This rank's share of `parts` through the model, in eval mode without gradients. Inputs are not kept."""
        results, shares = [], feed.deal(parts, self.run.world)
        self.model.eval()
        with torch.no_grad(), self.engine.still_weights():
            for batch, counts in feed.loaded(load, shares, min(self.job.loader_workers, len(shares) // 8), self._pin):
                output = self.engine.wrapped(**feed.to_device(batch, self.run.group.device))
                if counts:
                    results.append((Batch({}, batch.weight, batch.items), output))
        self.engine.reshard()
        self.model.train()
        return results

    def evaluate(self, parts: Sequence[Any], load: Callable[[Any], Batch]) -> dict[str, float]:
        """Sums over all `parts` and ranks: `loss`, `weight`, `items`, and the model's other sums."""
        rows = [
            {
                "loss": float(loss),
                "weight": batch.weight,
                "items": batch.items,
                **{k: float(x) for k, x in sums.items()},
            }
            for batch, (loss, sums) in self.outputs(parts, load)
        ]
        rows = [row for rank in self.run.group.gather(rows) for row in rank]
        return {key: math.fsum(row[key] for row in rows) for key in (rows[0] if rows else ())}

    def checkpoint(self, write: Callable[[State], None]) -> None:
        """Has rank 0 call `write` in the background, with a copy of the run as it is when this step's body ends."""
        self._writers.append(write)

    def snapshot(self) -> State:
        """A copy of the run in rank 0's host memory. The other ranks get it without tensors."""
        engine = self.engine
        parts = (self.model.state_dict(), engine.optimizer.moments("exp_avg"), engine.optimizer.moments("exp_avg_sq"))
        weights, exp_avg, exp_avg_sq = map(engine.on_host, parts)
        return State(weights, exp_avg, exp_avg_sq, self.step, self.updates, self.position, copy.deepcopy(self.notes))

    def _save(self) -> None:
        run, job = self.run, self.job
        run.group.on_main(run.saver.wait)  # so that the host holds one copy, not two
        state, writers, self._writers, self._saved_at = self.snapshot(), self._writers, [], time.monotonic()
        scale = dataclasses.asdict(self.loss_scale) if self.loss_scale else None
        record = {"given": run.origin.given, "split": run.split, "skipped": self.skipped, "loss_scale": scale}
        record |= {"identity": dict(job.identity), "settings": dict(job.settings), "kernels": str(self.plan)}
        record["race"] = run.race

        def save() -> None:
            # The state goes last: were it first, a kill in between would lose the checkpoint for good.
            for write in writers:
                write(state)
            write_state(run.folder, state, record)

        if run.world.main:
            run.saver.start(state.step, save)

    def finish(self) -> None:
        """Writes the checkpoints that were asked for, and waits until they are safe. The loop's end calls it."""
        if self._writers:
            self._save()
        self.run.group.on_main(self.run.saver.wait)
