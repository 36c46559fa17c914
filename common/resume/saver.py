"""When a run is saved: for a checkpoint, every --state_minutes, at its end, and on a stop signal."""

from __future__ import annotations

import copy
import dataclasses
import signal
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from typing import Any

from torch import Tensor

from common.cli.errors import Diverged, Stopped
from common.cluster.signals import requeue
from common.resume import writer
from common.resume.checks import all_settings
from common.resume.state import OPTIMIZER_STATES, State, as_pieces
from common.train.divergence import DivergenceGuard, way_back
from common.train.engine import Engine
from common.train.job import Job, Progress, Step
from common.train.run import Run

STORED_STEP_KEYS = {"indices": "draw", "denominator": "weight", "metrics": "figures"}  # as state.json spells them


class Saver:
    """It copies the run to the hosts, and writes it in the background. All ranks must make the same calls."""

    def __init__(
        self,
        run: Run,
        job: Job,
        engine: Engine,
        progress: Progress,
        guard: DivergenceGuard,
        off_the_clock: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.run = run
        self.job = job
        self.engine = engine
        self.progress = progress
        self._guard = guard
        self._off_the_clock = off_the_clock
        self._writer = writer.BackgroundWriter(run)
        self._checkpoints: list[Callable[[State], None]] = []  # those that the next save writes
        self._saved_at = time.monotonic()
        # On a stop signal: the step that is saved before the recipe has logged, validated and checkpointed it.
        self._unfinished: Mapping[str, Any] | None = run.resumed.saved("unfinished")
        run.launch.signals.listen()
        run.cleanup.callback(self._writer.wait)  # so the folder's lock outlives the last save
        run.cleanup.push(self._finish_if_left_early)
        # A start from a checkpoint is recorded at once, so that a rerun finds this run and not an older one.
        if run.resumed.checkpoint or self._given() != run.resumed.saved("given"):
            self._save()

    def request(self, write_checkpoint: Callable[[State], None]) -> None:
        """Has rank 0 call `write_checkpoint` in the background, with a copy of the run at the next save."""
        self._checkpoints.append(write_checkpoint)

    def between(self, steps: Generator[Step, None, None]) -> Iterator[Step]:
        """Yields the `steps` to the recipe, and after each one saves or stops as is due."""
        progress = self.progress
        if self._unfinished:
            yield from self._repeat_unfinished(self._unfinished)
        if progress.step >= self.job.steps:
            self.run.log.info(f"Nothing is left to do: the run is at step {progress.step} of {self.job.steps}.")
        position = progress.position
        with closing(steps):
            while step := self._next(steps):
                # Asked after the step, so that a signal costs the rest of this step and not the next one too.
                stop_signal, is_due = self._poll_ranks()
                if stop_signal:  # a kill may follow the signal, so the state does not wait for the recipe
                    step = dataclasses.replace(step, stopping=True)
                    fields = {**vars(step), "indices": position}
                    self._unfinished = {STORED_STEP_KEYS.get(name, name): value for name, value in fields.items()}
                    self._save()
                yield step
                self._unfinished = None
                position = progress.position
                if self._checkpoints and self._guard.is_diverging and not stop_signal:  # they would prune good ones
                    self.run.log.warn(f"Step {progress.step} is not saved, because the last updates were not finite.")
                    self._checkpoints = []
                if self._checkpoints or step.last or stop_signal or (is_due and not step.skipped):
                    self._save()
                if stop_signal and not step.last:
                    self._stop(stop_signal)
        self.finish()

    def _next(self, steps: Iterator[Step]) -> Step | None:
        try:
            return next(steps, None)
        except Diverged as cause:
            self.finish()  # the advice depends on what has been saved
            advice = self.run.group.on_main(lambda: way_back(self.run))
            raise Diverged(f"{cause} {advice}") from None

    def _poll_ranks(self) -> tuple[int, bool]:
        """The signal that any rank has received, or 0; and whether a resume state is due by rank 0's clock."""
        run = self.run
        is_due = time.monotonic() - self._saved_at >= 60 * run.options.state_minutes
        received, due, failed = run.group.gather_numbers(run.launch.signals.received, is_due, self._writer.failed)
        if any(failed):
            run.group.on_main(self._writer.wait)  # raises the background save's error on every rank
        stop_signal = signal.SIGUSR1 if signal.SIGUSR1 in received else int(max(received))  # USR1 asks for a requeue
        return stop_signal, bool(due[0])

    def _stop(self, stop_signal: int) -> None:
        self.finish()
        how_to_go_on = self.run.group.on_main(lambda: requeue(stop_signal))
        name = signal.Signals(stop_signal).name
        raise Stopped(f"Stopped by {name}; step {self.progress.step} is saved. {how_to_go_on}")

    def _repeat_unfinished(self, saved: Mapping[str, Any]) -> Iterator[Step]:
        """Yields the step once more whose checkpoints a kill cut off. Its indices were saved as a position."""
        number = self.progress.step
        self.run.log.info(f"The run was killed while it stopped: step {number}'s checkpoints are written now.")
        fields = {one.name: saved[STORED_STEP_KEYS.get(one.name, one.name)] for one in dataclasses.fields(Step)}
        fields["indices"] = self.job.sampler.indices(fields["indices"])
        fields["last"] = number >= self.job.steps
        yield Step(**fields)
        self._unfinished = None
        self._save()

    def _finish_if_left_early(self, error_type: type[BaseException] | None, *_: object) -> None:
        """After a `break`, the last step's checkpoints are still to be written. In a generator it is GeneratorExit."""
        if error_type in (None, GeneratorExit) and self._checkpoints:
            self.finish()

    def finish(self) -> None:
        """Writes the checkpoints that were asked for, and waits until they are safe. The loop's end calls it."""
        if self._checkpoints:
            self._unfinished = None
            self._save()
        self.run.group.on_main(self._writer.wait)

    def snapshot(self) -> State:
        """The state that a checkpoint is written from: a copy of the run in rank 0's host memory.

        The originals' optimizer files cannot hold Muon's state, so under Muon it has the weights alone.
        """
        return self._copy(weights=True, optimizer=self.engine.muon is None)

    def _copy(self, weights: bool, optimizer: bool, is_final: bool = False) -> State:
        """The run's progress, with the weights or the optimizer's state gathered on rank 0 if they are asked for."""
        engine = self.engine
        progress = self.progress
        gathered: dict[str, Any] = {
            kind: engine.optimizer_state_on_host(kind, copy=not is_final) for kind in OPTIMIZER_STATES if optimizer
        }
        return State(
            weights=engine.on_host(engine.trained_weights(), copy=not is_final) if weights else {},
            step=progress.step,
            updates=progress.updates,
            position=progress.position,
            extra_state=copy.deepcopy(progress.extra_state),
            **gathered,
        )

    def _copy_for_saving(self) -> tuple[State, dict[str, Tensor]]:
        """The state for the requested checkpoints, and this rank's pieces of the resume state."""
        if self._writer.on_all_ranks:
            state = self.snapshot() if self._checkpoints else self._copy(weights=False, optimizer=False)
            return state, writer.own_pieces(self.engine)
        # After the last step nothing changes any more, so a CPU need not hold its state twice.
        whole = self._copy(weights=True, optimizer=True, is_final=self.progress.step >= self.job.steps)
        without_optimizer: dict[str, Any] = {kind: {} for kind in OPTIMIZER_STATES if self.engine.muon}
        return dataclasses.replace(whole, **without_optimizer), as_pieces(whole)

    def _given(self) -> str | None:
        given = self.run.resumed.given
        return str(given) if given else None

    def _record(self) -> dict[str, Any]:
        """The core's own part of state.json."""
        run = self.run
        progress = self.progress
        return {
            "given": self._given(),
            "split": run.split,
            "skipped": progress.skipped,
            "items": progress.items,
            "loss_scale": dataclasses.asdict(progress.loss_scale) if progress.loss_scale else None,
            "identity": dict(self.job.identity),
            "settings": all_settings(run, self.job),
            "optimizer": run.options.optimizer,
            "kernels": str(self.engine.plan),
            "race": run.kernel_choice,
            "graphs": run.graph_choice,
            "next_lr": self.job.optimizer.lr_schedule(progress.step),
            "unfinished": self._unfinished,
        }

    def _save(self) -> None:
        with self._off_the_clock():
            self.run.group.on_main(self._writer.wait)  # so that a host holds one copy, not two
            state, pieces = self._copy_for_saving()
            checkpoints = self._checkpoints
            self._checkpoints = []
            self._saved_at = time.monotonic()
            self._writer.start(state, pieces, checkpoints, self._record())
