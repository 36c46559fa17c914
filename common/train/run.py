"""One run in one output folder: its ranks, its lock, its log, and where it starts."""

from __future__ import annotations

import math
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from common.cli.errors import Halt, UserError, lacks_host_memory
from common.cli.log import Log, printable
from common.cli.options import RunOptions
from common.cluster.group import Group, explained, joined, pick_device
from common.cluster.hardware import imagined
from common.cluster.signals import Signals
from common.dist import World, find_world
from common.formats.async_save import Saver
from common.formats.resume_search import Checkpoints, Origin, find_origin
from common.io import files
from quintet_kernels import Hardware

GPU_FAULT = re.compile(r"^(CUDA error|HIP error|Triton Error \[CUDA\])")
MAX_STEP_SAMPLES = 2**20  # in a global batch


@dataclass(frozen=True)
class Launch:
    """The ranks, joined, before they have an output folder."""

    options: RunOptions
    group: Group
    hardware: Hardware
    signals: Signals


@contextmanager
def launched(options: RunOptions, address: str | None = None, cpu: bool = False) -> Iterator[Launch]:
    """Joins the ranks that the environment describes. `address` is a tcp:// flag; `cpu` leaves the GPUs alone."""
    world = find_world(os.environ, address)
    if options.plan_for and not options.dry_run:
        raise UserError("--plan_for has a meaning only with --dry_run.")
    if options.dry_run and not world.main:
        sys.exit(0)
    if any(os.environ.get(f"{launcher}_RESTART_COUNT", "0") != "0" for launcher in ("SLURM", "TORCHELASTIC")):
        options = replace(options, fresh=False)  # the job's first start already started over
    hardware = None
    if options.plan_for:
        count, hardware = imagined(options.plan_for)
        world = World("planned", size=count, local_size=min(count, 8))
    signals = Signals()
    signals.listen([signal.SIGUSR1])  # until training starts, the other signals lose nothing by ending the process
    try:
        with joined(world, options, cpu) as group:
            device = pick_device(World(), cpu) if options.dry_run else group.device
            yield Launch(options, group, hardware or Hardware.of(device), signals)
    finally:
        signals.close()


@dataclass
class Run:
    """The ranks with their output folder, which `open_run` has locked."""

    launch: Launch
    folder: Path
    log: Log
    checkpoints: Checkpoints
    origin: Origin  # what the run resumes from
    cleanup: ExitStack  # closed when the run ends, however it ends
    saver: Saver = field(default_factory=Saver)
    split: dict[str, int] = field(default_factory=dict)  # of the global batch, as `micro_batches` chose it
    out_of_memory: str = ""  # the advice to give if that happens
    race: dict[str, Any] | None = None  # how the kernels were chosen on this GPU, as in kernels.json
    graphs: dict[str, Any] | None = None  # whether CUDA graphs won their race, if there was one

    @property
    def options(self) -> RunOptions:
        return self.launch.options

    @property
    def group(self) -> Group:
        return self.launch.group

    @property
    def world(self) -> World:
        return self.launch.group.world

    @property
    def recorded(self) -> dict[str, Any]:
        """What the core saved with the state that this run goes on from; empty if there is none."""
        return self.origin.record["run"] if self.origin.record else {}

    @property
    def earlier(self) -> dict[str, Any]:
        """`recorded`, or for a checkpoint what its run recorded last. This start is compared with it."""
        return self.origin.home_record["run"] if self.origin.home_record else self.recorded

    @property
    def continues(self) -> bool:
        """Whether this start goes on with an earlier run, rather than starting a new one from its checkpoint."""
        if self.origin.state:
            return True
        home = self.origin.home
        return home is not None and home.resolve() == self.folder.resolve() and not self.options.fresh

    @property
    def notes(self) -> dict[str, Any]:
        """The trainer's notes in that state, for settings that are kept on resume."""
        return self.origin.record["notes"] if self.origin.record else {}

    def micro_batches(self, batch_size: int, accumulation: int) -> int:
        """The micro-batches of one step on all ranks together.

        That is ranks x accumulation, except that a resumed run keeps its global batch on another number of ranks.
        """
        ranks = self.world.size
        count = ranks * accumulation
        if batch_size * count > MAX_STEP_SAMPLES:
            raise UserError(
                f"a batch size of {batch_size:,} x {accumulation:,} accumulation steps x {ranks} ranks is over the "
                f"limit of {MAX_STEP_SAMPLES:,} samples a step."
            )
        saved = self.earlier.get("split")
        if saved:
            saved_global_batch = saved["count"] * saved["batch_size"]
            same_batch_per_rank = saved["batch_size"] * saved["accumulation"] == batch_size * accumulation
            count_to_keep, remainder = divmod(saved_global_batch, batch_size)
            if self.continues and same_batch_per_rank and count_to_keep != count and not remainder:
                count = count_to_keep
                message = f"Keeping the global batch on {ranks} ranks: accumulation is {math.ceil(count / ranks)}."
                if count % ranks:
                    message += f" {ranks - count % ranks} ranks idle in the last round."
                self.log.info(message)
            if saved_global_batch != count * batch_size:
                self.log.warn(f"This start changes the global batch from {saved_global_batch} to {count * batch_size}.")
        self.split = {"batch_size": batch_size, "accumulation": accumulation, "count": count}
        return count


def _rank_failure(run: Run, error: Exception) -> Halt | None:
    """A failure of this rank's GPU, host memory or peers as a message that says what to do; else None."""
    device = run.launch.hardware.name
    rank = run.world.rank
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return Halt(f"{device} ran out of memory on rank {rank}. {run.out_of_memory}")
    if lacks_host_memory(error):
        advice = run.out_of_memory if run.group.device.type == "cpu" else ""
        return Halt(
            f"the host ran out of memory on rank {rank}. {advice or 'Use fewer workers, or allow more memory.'}"
        )
    if GPU_FAULT.search(str(error)):
        return Halt(
            f"{device} faulted on rank {rank}: {str(error).splitlines()[0]}. "
            "What was saved is intact: run the same command to go on. If it happens again, add --kernels vendor "
            "or --kernels torch, and report the output of `python -m quintet_kernels.check`."
        )
    if isinstance(error, RuntimeError) and run.world.size > 1:
        return explained(run.world, error)
    return None


@contextmanager
def open_run(launch: Launch, folder: Path, checkpoints: Checkpoints, log_file: Path | None = None) -> Iterator[Run]:
    """Locks the output folder and finds what to resume from. No checkpoint moves until training starts."""
    options = launch.options
    group = launch.group
    with ExitStack() as cleanup:

        def lock_and_find_origin() -> Origin:
            if not options.dry_run:
                cleanup.enter_context(files.locked(folder))
                files.tidy(folder)
                files.tidy(folder / "resume")
            return find_origin(folder, checkpoints, options.fresh)

        origin = group.on_main(lock_and_find_origin)
        log = Log(active=group.world.main, path=None if options.dry_run else log_file)
        for _, cause in origin.damaged:
            log.warn(f"{cause} An earlier one is used.")
        if origin.passed_best:
            log.warn(
                f"{checkpoints.given} is this run's best checkpoint, but the run has gone further, and goes on from "
                "there. To go back to the best, add --fresh for one start."
            )
        run = Run(launch=launch, folder=folder, log=log, checkpoints=checkpoints, origin=origin, cleanup=cleanup)
        cleanup.callback(run.saver.wait)  # the lock outlives the last save

        try:
            yield run
        except (RuntimeError, MemoryError) as error:
            failure = _rank_failure(run, error)
            if failure is None:
                raise
            # Rank 0 may not know of it, or be dead, so this rank writes the line.
            Log(path=None if options.dry_run else log_file).keep(printable(str(failure)))
            raise failure from None
        except Halt as halt:
            log.keep(printable(str(halt)))
            raise
