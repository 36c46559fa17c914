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
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from common.cli.errors import Diverged, Stopped
from common.cluster.signals import requeue
from common.data import feed
from common.data.feed import Batch, Draw
from common.formats.resume_state import SLOTS, State, as_pieces
from common.train import divergence, evaluation, metrics, saving, trackers
from common.train.job import Job
from common.train.meter import Meter
from common.train.optim import LossScale
from common.train.run import Run
from common.train.spikes import Spikes
from common.train.start import start, start_trackers


@dataclass(frozen=True)
class Step:
    """A finished step. Its values are the same on all ranks, except for the timings."""

    number: int  # from 1
    draw: Draw  # which samples the step used, and its epoch
    loss: float  # the summed loss of all ranks, divided by `weight`
    sums: Mapping[str, float]  # the model's other sums, over all ranks
    weight: float  # the loss's denominator, such as the labelled tokens of all ranks
    items: float  # what throughput counts, such as all tokens
    lr: float  # the one applied
    grad_norm: float  # before clipping
    skipped: bool  # not finite, or a spike, so no update was made
    last: bool
    stopping: bool  # a signal came: the run saves and ends after this step
    figures: Mapping[str, float]  # metrics: seconds, seconds_left, <unit>_per_s; on a GPU also mfu and peak_memory_gib


def _items_before(job: Job, step: int) -> int | None:
    """For a start from something that has not counted them. None means that they are not known."""
    if step == 0:
        return 0
    return step * job.items_per_step if job.items_per_step else None


class Training:
    """Iterating over it trains, and yields each finished `Step`. All ranks must make the same calls.

    `notes` is the trainer's own JSON, saved with each resume state. Resumed values override the given ones, and
    `new_notes` override both.
    """

    def __init__(
        self, run: Run, job: Job, notes: Mapping[str, Any] | None = None, new_notes: Mapping[str, Any] | None = None
    ) -> None:
        services = trackers.usable_services(job.services, run.log) if run.world.main else []
        run.log.info(trackers.describe(job.board, services))
        started = start(run, job)  # a dry run ends here, with DryRunDone
        self.run = run
        self.job = job
        self.plan = started.plan
        self.engine = started.engine
        self.model = started.engine.model
        self.shelf = started.shelf
        self._frozen = started.frozen

        # Progress, as resumed.
        self.step = started.state.step
        self.updates = started.state.updates
        self.position = started.state.position or 0
        self.notes = {**(notes or {}), **started.state.notes, **(new_notes or {})}
        self.skipped = run.recorded.get("skipped", 0)
        self.items = run.recorded.get("items", _items_before(job, self.step))  # such as the tokens of all steps
        self.loss_scale = None
        if self.plan.dtype == torch.float16:
            self.loss_scale = LossScale(**(run.recorded.get("loss_scale") or job.loss_scale))

        self.board = start_trackers(run, job, services, self.step)  # TensorBoard and the other sinks behind `record`
        self._spikes = Spikes(self.notes, run.options.skip_spikes) if run.options.skip_spikes else None
        self._meter: Meter | None = None
        self._bad_in_a_row = 0
        self._first_updates = self.updates
        # On a stop signal: the step that is saved before the trainer has logged, validated and checkpointed it.
        self._unfinished: dict[str, Any] | None = run.recorded.get("unfinished")
        self._epoch: int | None = None  # of the last step
        self._writers: list[Callable[[State], None]] = []  # the checkpoints that the next save writes
        self._saved_at = time.monotonic()
        self._saves_together = saving.all_ranks_can_write(run)
        self._pin_memory = run.group.device.type == "cuda"
        run.launch.signals.listen()
        run.cleanup.push(self._finish_if_left_early)
        # A start from a checkpoint is recorded at once, so that a rerun finds this run and not an older one.
        if run.origin.checkpoint or run.origin.given != run.recorded.get("given"):
            self._save()

    def __iter__(self) -> Iterator[Step]:
        run = self.run
        job = self.job
        if self._unfinished:
            yield from self._repeat_unfinished(self._unfinished)
        if self.step >= job.steps:
            run.log.info(f"Nothing is left to do: the run is at step {self.step} of {job.steps}.")
        meter = Meter(run, job, self.step)
        self._meter = meter
        with closing(feed.steps(job.feed, self.position, run.world, job.loader_workers, self._pin_memory)) as loader:
            while self.step < job.steps:
                draw, batches = next(loader)
                self._epoch = draw.epoch
                weight, items, save_is_due = self._sync_before_step(batches)
                position = self.position
                step, stop_signal = self._step(draw, batches, weight, items, meter)
                if step.stopping:  # a kill may follow the signal, so the state does not wait for the trainer
                    self._unfinished = {**vars(step), "draw": position}
                    self._save()
                yield step  # the trainer logs, validates and asks for checkpoints
                self._unfinished = None
                if not step.stopping:
                    self._drop_checkpoints_if_diverging()
                if self._writers or step.last or step.stopping or (save_is_due and not step.skipped):
                    self._save()
                if step.stopping and not step.last:
                    self._stop(stop_signal)
        self.finish()

    def _repeat_unfinished(self, saved: Mapping[str, Any]) -> Iterator[Step]:
        """Yields the step once more whose checkpoints a kill cut off. Its `draw` was saved as a position."""
        self.run.log.info(f"The run was killed while it stopped: step {self.step}'s checkpoints are written now.")
        draw = self.job.feed.draw(saved["draw"])
        self._epoch = draw.epoch
        fields = {**saved, "draw": draw, "last": self.step >= self.job.steps}
        yield Step(**fields)
        self._unfinished = None
        self._save()

    def _drop_checkpoints_if_diverging(self) -> None:
        """Checkpoints of a run that no longer moves would only prune the sound ones. One bad step is no such run."""
        never_updated = self.updates == self._first_updates
        diverging = self._bad_in_a_row > 1 or (self._bad_in_a_row == 1 and never_updated)
        if diverging and self._writers:
            self.run.log.warn(f"Step {self.step} is not saved, because the last updates were not finite.")
            self._writers = []

    def _finish_if_left_early(self, error_type: type[BaseException] | None, *_: object) -> None:
        """After a `break`, the last step's checkpoints are still to be written. In a generator it is GeneratorExit."""
        if error_type in (None, GeneratorExit) and self._writers:
            self.finish()

    def _sync_before_step(self, batches: list[tuple[Batch, bool]]) -> tuple[float, float, bool]:
        """The step's weight and items over all ranks, and whether a resume state is due by rank 0's clock."""
        run = self.run
        weight = sum(batch.weight for batch, _ in batches)
        items = sum(batch.items for batch, _ in batches)
        save_is_due = time.monotonic() - self._saved_at >= 60 * run.options.state_minutes
        all_weights, all_items, due, failed = run.group.gather_numbers(weight, items, save_is_due, run.saver.failed)
        if any(failed):
            run.group.on_main(run.saver.wait)  # raises the background save's error on every rank
        return sum(all_weights), sum(all_items), bool(due[0])

    def _step(
        self, draw: Draw, batches: list[tuple[Batch, bool]], weight: float, items: float, meter: Meter
    ) -> tuple[Step, int]:
        """One optimiser step. Returns it with the signal that stops the run, or 0."""
        job = self.job
        loss_scale = self.loss_scale.value if self.loss_scale else 1.0
        denominator = weight or 1

        # Accumulate gradients. Each step seeds the rng anew, so that no rng state has to be saved.
        torch.manual_seed(feed.seed_of(job.seed, self.position, self.run.world.rank))
        loss_factor = loss_scale * self.run.world.size / denominator  # DDP and FSDP2 average over ranks
        local_sums, sum_names = self.engine.forward_backward(batches, loss_factor)

        # All-reduce the loss and the gradient norm: the step's one wait for the device.
        (loss_sum, *other_sums), scaled_grad_norm = self.engine.totals(local_sums)
        loss = loss_sum / denominator
        grad_norm = scaled_grad_norm / loss_scale

        # Clip and update, unless the step is not finite or is a spike.
        lr = job.adam.rate(self.step)
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        is_spike = finite and self._is_spike(grad_norm)
        skipped = is_spike or not finite
        if not skipped:
            self.engine.update(self.step, grad_norm, loss_scale)
        self.engine.optimizer.clear()
        self._count_step(finite, is_spike, loss, grad_norm)
        if self.items is not None:
            self.items += int(items)
        self.position = draw.position

        # Asked after the passes, so that a signal costs the rest of this step and not the next one too.
        stop_signal = self._stop_signal()
        step = Step(
            number=self.step,
            draw=draw,
            loss=loss,
            sums=dict(zip(sum_names, other_sums)),
            weight=weight,
            items=items,
            lr=lr,
            grad_norm=grad_norm,
            skipped=skipped,
            last=self.step == job.steps,
            stopping=bool(stop_signal),
            figures=meter.lap(self.step, items, loss),
        )
        if job.skips_count or not skipped:
            self._record_step(step)
        return step, stop_signal

    def _is_spike(self, grad_norm: float) -> bool:
        spikes = self._spikes
        if spikes is None or not spikes.observe(grad_norm):
            return False
        cause = f"its gradient norm is {grad_norm:.4g}, and the usual one {spikes.usual_norm:.4g}"
        self.run.log.warn(f"Update {self.step + 1} is skipped as a spike: {cause}; {spikes.count} spikes so far.")
        return True

    def _count_step(self, finite: bool, is_spike: bool, loss: float, grad_norm: float) -> None:
        """Advances the counters and fp16's loss scale, and ends a run that has diverged."""
        backed_off = self.loss_scale is not None and self.loss_scale.update(finite)
        if is_spike:
            self.skipped += 1
            self._bad_in_a_row = 0
        elif finite:
            self.updates += 1
            self._bad_in_a_row = 0
        else:
            self.skipped += 1
            if not backed_off:  # fp16 lowering its loss scale is no sign of divergence
                self._bad_in_a_row += 1
            details = f"loss {loss:.4g}, gradient norm {grad_norm:.4g}"
            if self.loss_scale:
                details += f"; the loss scale is now {self.loss_scale.value:g}"
            self.run.log.warn(f"Update {self.step + 1} is skipped ({details}); {self.skipped} skipped so far.")
        if self._bad_in_a_row >= self.run.options.max_bad_steps:
            self._diverge(f"{self._bad_in_a_row} steps in a row were not finite, up to step {self.step + 1}.")
        if self._bad_in_a_row and self.job.skips_count and self.step + 1 == self.job.steps:
            self._diverge(f"the last step, {self.job.steps}, was not finite, so the weights may be of no use.")
        if self.job.skips_count or (finite and not is_spike):
            self.step += 1

    def _diverge(self, cause: str) -> NoReturn:
        self.finish()
        advice = self.run.group.on_main(lambda: divergence.way_back(self.run))
        raise Diverged(f"{cause} {advice}")

    def _stop_signal(self) -> int:
        """The signal that any rank has received, or 0. SIGUSR1 wins, because it asks for a requeue."""
        (received,) = self.run.group.gather_numbers(self.run.launch.signals.received)
        return signal.SIGUSR1 if signal.SIGUSR1 in received else int(max(received))

    def _stop(self, stop_signal: int) -> NoReturn:
        self.finish()
        how_to_go_on = self.run.group.on_main(lambda: requeue(stop_signal))
        raise Stopped(f"Stopped by {signal.Signals(stop_signal).name}; step {self.step} is saved. {how_to_go_on}")

    def _record_step(self, step: Step) -> None:
        row = {"loss": step.loss, "lr": step.lr, "grad_norm": step.grad_norm, **step.figures, "epoch": step.draw.epoch}
        if self.items is not None:
            row[self.job.unit] = self.items
        row["time"] = round(time.time(), 3)
        if step.skipped:
            row["skipped"] = self.skipped
        if self._spikes:
            row["spikes"] = self._spikes.count
        self.record(row)

    def record(self, values: Mapping[str, Any] | None = None, *, scalars: Mapping[str, float] | None = None) -> None:
        """Logs metrics of this step, on rank 0.

        `values` become a row of metrics.jsonl, such as `{"val_loss": ...}`. `scalars` go to every tracker, under the
        tags that the trainer's original uses, such as `{"val/loss": ...}`.
        """
        if values is not None and self.run.world.main:
            metrics.append_row(self.run.folder / "metrics.jsonl", {"step": self.step, **values})
        if scalars:
            self.board.scalars(self.step, scalars, self._epoch)

    def off_the_clock(self) -> AbstractContextManager[None]:
        """Around validation, sampling and saving, which the speed and the time left leave out."""
        return self._meter.paused() if self._meter else nullcontext()

    def outputs(self, parts: Sequence[Any], load: Callable[[Any], Batch]) -> list[tuple[Batch, Any]]:
        """This rank's share of `parts` through the model, in eval mode without gradients. Inputs are not kept."""
        with self.off_the_clock():
            return evaluation.forward_passes(self.engine, parts, load, self.job.loader_workers, self._pin_memory)

    def evaluate(self, parts: Sequence[Any], load: Callable[[Any], Batch]) -> dict[str, float]:
        """Validation. Sums over all `parts` and ranks: `loss`, `weight`, `items`, and the model's other sums."""
        with self.off_the_clock():
            return evaluation.sum_over_ranks(self.outputs(parts, load), self.run.group)

    def checkpoint(self, write: Callable[[State], None]) -> None:
        """Has rank 0 call `write` in the background, with a copy of the run as it is when this step's body ends."""
        self._writers.append(write)

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.model.state_dict().items() if name not in self._frozen}

    def _copy(self, weights: bool, slots: bool) -> State:
        """The run's progress, with the weights or the optimiser's slots gathered on rank 0 if they are asked for."""
        engine = self.engine
        gathered: dict[str, Any] = {slot: engine.slot_on_host(slot) for slot in SLOTS if slots}
        return State(
            weights=engine.on_host(self._weights()) if weights else {},
            step=self.step,
            updates=self.updates,
            position=self.position,
            notes=copy.deepcopy(self.notes),
            **gathered,
        )

    def snapshot(self) -> State:
        """What a checkpoint's writer gets: a copy of the run in rank 0's host memory, and elsewhere no tensors.

        The originals' optimiser files cannot hold Muon's state, so under Muon it has the weights alone.
        """
        return self._copy(weights=True, slots=self.engine.muon is None)

    def _copy_for_saving(self) -> tuple[State, dict[str, Tensor]]:
        """The state for the pending checkpoints' writers, and this rank's pieces of the resume state."""
        if self._saves_together:
            state = self.snapshot() if self._writers else self._copy(weights=False, slots=False)
            return state, saving.own_pieces(self.engine, self._weights())
        whole = self._copy(weights=True, slots=True)
        without_slots: dict[str, Any] = {slot: {} for slot in SLOTS if self.engine.muon}
        return dataclasses.replace(whole, **without_slots), as_pieces(whole)

    def _save(self) -> None:
        """Copies the run to the hosts. The pending checkpoints and a resume state are written in the background."""
        run = self.run
        with self.off_the_clock():
            run.group.on_main(run.saver.wait)  # so that a host holds one copy, not two
            state, pieces = self._copy_for_saving()
        writers = self._writers
        self._writers = []
        self._saved_at = time.monotonic()
        record = {
            "given": run.origin.given,
            "split": run.split,
            "skipped": self.skipped,
            "items": self.items,
            "loss_scale": dataclasses.asdict(self.loss_scale) if self.loss_scale else None,
            "identity": dict(self.job.identity),
            "settings": dict(self.job.settings),
            "optimizer": run.options.optimizer,
            "kernels": str(self.plan),
            "race": run.race,
            "graphs": run.graphs,
            "next_lr": self.job.adam.rate(self.step),
            "unfinished": self._unfinished,
        }
        with self.off_the_clock():
            saving.start_save(run, state, pieces, writers, record, self._saves_together)

    def finish(self) -> None:
        """Writes the checkpoints that were asked for, and waits until they are safe. The loop's end calls it."""
        if self._writers:
            self._unfinished = None
            self._save()
        self.run.group.on_main(self.run.saver.wait)
