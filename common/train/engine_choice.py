"""The cheapest engine that fits the device, and whether to recompute activations."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import nn

from common.cluster.hardware import GIB
from common.train import memory
from common.train.engine import shard_count
from common.train.job import Job
from common.train.run import Run
from quintet_kernels import Plan
from quintet_kernels.toolchain import torch_release

ROOMY_SHARE = 0.85  # of a device. Past it DDP gives way to zero1, which costs little more and leaves a margin


@dataclass(frozen=True)
class Choice:
    engine: str
    recompute: bool
    need: memory.Memory
    reason: str = ""  # why `auto` took it

    def __str__(self) -> str:
        return f"{self.engine} with recomputing" if self.recompute else self.engine


def usable_memory(run: Run) -> float:
    """Bytes on the smallest device, so that all ranks choose alike. A CPU reports none, and has no limit."""
    device_memory = min(run.group.gather(run.launch.hardware.memory))
    return device_memory * memory.USABLE_SHARE if device_memory else float("inf")


def _candidates(run: Run) -> list[tuple[str, bool]]:
    """Pairs of engine and `recompute`, cheapest first. Recomputing costs less than gathering weights in each pass."""
    options = run.options
    world = run.world
    if options.engine != "auto":
        families = [[options.engine]]
    elif world.size == 1:
        families = [["ddp"]]
    else:
        node_sizes = set(run.group.gather(world.local_size))
        has_equal_nodes = len(node_sizes) == 1 and world.size % world.local_size == 0
        families = [["ddp", "zero1"]]
        if torch_release() >= (2, 7):
            families += [["hsdp"], ["fsdp"]] if has_equal_nodes and 1 < world.local_size < world.size else [["fsdp"]]
    recomputing = [False, True] if options.recompute is None else [options.recompute]
    return [(engine, recompute) for family in families for recompute in recomputing for engine in family]


def choose(run: Run, job: Job, plan: Plan, meta_model: nn.Module) -> Choice:
    """The first candidate that fits, or else the last, which needs the least."""
    world = run.world
    has_choice = run.options.engine == "auto" and world.size > 1
    muon = run.options.optimizer == "muon"
    usable = usable_memory(run)
    passed_over = []
    for engine, recompute in _candidates(run):
        shards = shard_count(engine, world.size, world.local_size)
        need = memory.estimate(job, meta_model, plan, recompute, shards, engine, world.size, muon)
        choice = Choice(engine, recompute, need)
        limit = usable
        if has_choice and engine == "ddp":
            limit *= ROOMY_SHARE / memory.USABLE_SHARE
        if need.total <= limit:
            break
        passed_over.append(f"{choice} would take {need.total / GIB:.1f} GiB")
    if not has_choice:
        return choice
    if not passed_over:
        return replace(choice, reason="the cheapest, and it fits with a margin")
    device = f"a device has {run.launch.hardware.memory / GIB:.0f}"
    return replace(choice, reason=f"{device} GiB, and {', '.join(passed_over)}")
