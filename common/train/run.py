"""One run in one output folder: its ranks, its lock, its log, and where it starts."""

from __future__ import annotations

import atexit
import math
import multiprocessing.util  # noqa: F401  (its exit handler must be older than ours, so that it runs later)
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator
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
from common.io import files
from common.resume.checkpoints import CheckpointFolder
from common.resume.search import Archive, Resume, Resumed, find_resumed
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


def _start_marker() -> Path | None:
    """A file in the folder that torchrun makes for one launch on this node, above each worker's error file."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parents[2] / "quintet-started" if error_file.name == "error.json" else None


def mark_started() -> None:
    """torchrun does not count a restart for a node that joins or leaves, so a start leaves a mark for the next."""
    marker = _start_marker()
    if marker and marker.parent.is_dir():
        marker.touch()


def _is_restart() -> bool:
    """Whether Slurm or torchrun has started this job before."""
    marker = _start_marker()
    counts = [os.environ.get(f"{launcher}_RESTART_COUNT", "0") for launcher in ("SLURM", "TORCHELASTIC")]
    return counts != ["0", "0"] or (marker is not None and marker.exists())


@contextmanager
def launched(options: RunOptions, address: str | None = None, cpu: bool = False) -> Iterator[Launch]:
    """Joins the ranks that the environment describes. `address` is a tcp:// flag; `cpu` leaves the GPUs alone."""
    world = find_world(os.environ, address)
    if options.plan_for and not options.dry_run:
        raise UserError("--plan_for has a meaning only with --dry_run.")
    if options.dry_run and not world.main:
        sys.exit(0)
    hardware = None
    if options.plan_for:
        count, hardware = imagined(options.plan_for)
        world = World("planned", size=count, local_size=min(count, 8))
    signals = Signals()
    signals.listen([signal.SIGUSR1])  # until training starts, the other signals lose nothing by ending the process
    try:
        with joined(world, options, cpu) as group:
            if any(group.gather(_is_restart())):
                options = replace(options, fresh=False)  # the job's first start already started over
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
    checkpoints: CheckpointFolder
    resumed: Resumed  # where the run stands at its start
    archive: Archive  # for files that this start would otherwise replace
    cleanup: ExitStack  # closed when the run ends, however it ends
    split: dict[str, int] = field(default_factory=dict)  # of the global batch, as `micro_batches` chose it
    out_of_memory: str = ""  # the advice to give if that happens
    kernel_choice: dict[str, Any] | None = None  # the autotuner's results on this GPU, as in kernels.json
    graph_choice: dict[str, Any] | None = None  # whether CUDA graphs run, if they were tried

    @property
    def options(self) -> RunOptions:
        return self.launch.options

    @property
    def group(self) -> Group:
        return self.launch.group

    @property
    def world(self) -> World:
        return self.launch.group.world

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
        saved = self.resumed.record.get("split")
        if saved:
            saved_global_batch = saved["count"] * saved["batch_size"]
            same_batch_per_rank = saved["batch_size"] * saved["accumulation"] == batch_size * accumulation
            count_to_keep, remainder = divmod(saved_global_batch, batch_size)
            if self.resumed.continues and same_batch_per_rank and count_to_keep != count and not remainder:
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
def open_run(
    launch: Launch, folder: Path, resume: Resume, log_file: Path | None = None, notices: Iterable[str] = ()
) -> Iterator[Run]:
    """Locks the output folder and finds what to resume from. No checkpoint moves until training starts.

    The log goes to `log_file`, by default train.log in the folder. It opens with the `notices` about the settings.
    """
    options = launch.options
    group = launch.group
    log_file = None if options.dry_run else log_file or folder / "train.log"
    with ExitStack() as cleanup:

        def lock_and_find() -> Resumed:
            if not options.dry_run:
                cleanup.enter_context(files.locked(folder))
                files.tidy(folder)
                files.tidy(folder / "resume")
            return find_resumed(folder, resume, options.fresh)

        resumed = group.on_main(lock_and_find)
        log = Log(active=group.world.main, path=log_file)
        for _, cause in resumed.damaged:
            log.warn(f"{cause} An earlier one is used.")
        if resumed.passed_best:
            log.warn(
                f"{resume.given} is this run's best checkpoint, but the run has gone further, and goes on from "
                "there. To go back to the best, add --fresh for one start."
            )
        for notice in notices:
            log.info(notice)
        # A program may exit and leave a recipe's generator suspended. Its checkpoints are then still written, and its
        # loader processes are stopped, which Python would otherwise wait for without end.
        atexit.register(cleanup.close)
        cleanup.callback(atexit.unregister, cleanup.close)
        run = Run(launch, folder, log, resume.checkpoints, resumed, Archive(folder), cleanup)

        try:
            yield run
        except (RuntimeError, MemoryError) as error:
            failure = _rank_failure(run, error)
            if failure is None:
                raise
            # Rank 0 may not know of it, or be dead, so this rank writes the line.
            Log(path=log_file).keep(printable(str(failure)))
            raise failure from None
        except Halt as halt:
            log.keep(printable(str(halt)))
            raise
