"""Writing a resume state from all ranks: each copies its own share to its host, and writes that in the background."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from common.cli.errors import Diverged, Halt
from common.cluster.group import Group, explained
from common.io import files
from common.io.tensors import first_not_finite
from common.resume.state import MILESTONE, MILESTONE_STATE, State, new_state, piece_key, write_index, write_pieces
from common.train import divergence, sharding
from common.train.engine import Engine
from common.train.run import Run
from common.train.sharding import local

WriteCheckpoint = Callable[[State], None]


class BackgroundWriter:
    """Writes one save at a time, in a thread. All errors end up on rank 0."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.on_all_ranks = _all_ranks_can_write(run)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="saver")
        self._saving: Future[None] | None = None
        self._step = 0

    def start(
        self, state: State, pieces: Mapping[str, Tensor], checkpoints: Sequence[WriteCheckpoint], record: Any
    ) -> None:
        """Rank 0 writes the `checkpoints` from `state`, and then the ranks write the resume state's `pieces`."""
        run = self.run
        group = replace(run.group, host=run.group.saving if self.on_all_ranks else None)  # only this thread uses it

        def save() -> None:
            try:
                _write(run, group, state, pieces, checkpoints, record)
            except RuntimeError as error:
                raise explained(run.world, error) or error from None

        if self.on_all_ranks or run.world.main:
            self.wait()
            self._step = state.step
            if threading.main_thread().is_alive():
                self._saving = self._thread.submit(save)
            else:  # Python is exiting, and its thread pools take no more work
                save()

    @property
    def failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Returns once the last save is safe, and raises if it failed."""
        saving = self._saving
        if saving is None:
            return
        self._saving = None
        error = saving.exception()  # blocks until the save has ended
        if error and type(error) in (Diverged, Halt):  # these say what to do
            raise error
        if error:
            raise Halt(
                f"saving step {self._step} failed: {type(error).__name__}: {error}. What was saved before is whole. "
                "Mend the cause (a full disk?) and run the same command to go on."
            ) from error


def _all_ranks_can_write(run: Run) -> bool:
    """Whether there are several ranks, and all see rank 0's output folder. If not, rank 0 writes for all."""
    if run.world.size == 1:
        return False
    name = run.group.on_main(lambda: f"{files.PARTIAL}{uuid.uuid4().hex}")
    probe = run.folder / name
    run.group.on_main(probe.touch)
    visible = all(run.group.gather(probe.exists()))
    run.group.on_main(probe.unlink)
    if not visible:
        run.log.warn(
            f"Not all ranks see {run.folder}, so rank 0 saves for all. To resume, each must be able to read it."
        )
    return visible


def own_pieces(engine: Engine) -> dict[str, Tensor]:
    """Host copies of this rank's share of a state. Of what several ranks hold, each takes about as much."""
    world = engine.group.world
    weights = engine.trained_weights()
    replica, shard = divmod(world.rank, engine.shards)
    sizes = {name: param.numel() for name, param in engine.model.named_parameters() if name in weights}
    writing_replica = sharding.assign(sizes, world.size // engine.shards)
    pieces = {}
    for part, tensors in {"weights": weights, **engine.optimizer_state()}.items():
        for name, tensor in tensors.items():
            first_row = 0
            if part != "weights" and name in engine.owners:  # no other rank has it
                is_mine = True
            elif sharding.is_sharded(tensor):
                first_row = sharding.own_rows(tensor).start
                is_mine = writing_replica[name] == replica and len(local(tensor)) > 0
            else:  # a buffer may differ between the ranks, and is rank 0's
                is_mine = writing_replica.get(name, 0) == replica and shard == 0
            if is_mine:
                pieces[piece_key(part, name, first_row)] = local(tensor).detach().to("cpu", copy=True)
    return pieces


def _require_finite(run: Run, group: Group, step: int, pieces: Mapping[str, Tensor]) -> bool:
    """Raises on rank 0 if any rank's pieces are not finite. The others only learn of it."""
    keys = [key for key in group.gather(first_not_finite(pieces)) if key]
    if keys and run.world.main:
        name = keys[0].partition("/")[2].partition("@")[0]
        cause = f"after step {step}, {name} is not finite, so that step is not saved."
        raise Diverged(f"{cause} Is Adam's epsilon 0? {divergence.way_back(run)}")
    return not keys


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """A rank whose work fails must still meet the others, so its error is handed back."""
    try:
        return work(), None
    except Exception as error:
        return None, error


def _link_into_milestone(run: Run, state_folder: Path, step: int) -> None:
    """A checkpoint cannot hold Muon's state, so a milestone keeps the resume state's files after that is pruned."""
    for checkpoint, saved_step in run.checkpoints.numbered().items():
        if saved_step == step and (checkpoint / MILESTONE).exists():
            files.link(state_folder, checkpoint / MILESTONE_STATE)


def _write(
    run: Run,
    group: Group,
    state: State,
    pieces: Mapping[str, Tensor],
    checkpoints: Sequence[WriteCheckpoint],
    record: Any,
) -> None:
    if not _require_finite(run, group, state.step, pieces):
        return
    with contextlib.ExitStack() as on_rank_0:

        def begin() -> Any:
            # The state goes last: were it first, a kill in between would lose the checkpoint for good.
            for write in checkpoints:
                write(state)
            return on_rank_0.enter_context(new_state(run.folder, state.step))

        folder, error = _attempt(begin) if run.world.main else (None, None)
        folder = group.gather(folder)[0]
        if error:
            raise error
        if folder is None:
            return
        checksums, error = _attempt(lambda: write_pieces(folder, pieces, run.world.rank))
        receipts = group.gather((checksums, str(error)))
        if not run.world.main:
            return
        all_checksums = {}
        for rank, (checksums, cause) in enumerate(receipts):
            if checksums is None:
                raise error or OSError(f"on rank {rank}: {cause}")
            all_checksums.update(checksums)
        write_index(folder, state, record, all_checksums)
        if checkpoints and run.options.optimizer == "muon":
            _link_into_milestone(run, folder, state.step)
