"""The memory and the disk that a run needs, and the cheapest engine with which it fits the device."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from common.cli.errors import UserError
from common.cluster.hardware import GIB
from common.resume.state import KEPT
from common.train import sharding
from common.train.engine import shard_count
from common.train.job import Job, ModelSpec
from common.train.muon import hidden_matrices
from common.train.run import Run
from quintet_kernels import Plan
from quintet_kernels.old_torch import torch_release

USABLE_SHARE = 0.95  # of a device. The rest goes to the CUDA context, NCCL's buffers and fragments
ROOMY_SHARE = 0.85  # past it DDP gives way to zero1, which costs little more and leaves a margin
HOST_MARGIN = 2  # the estimate is rough, so a run on a CPU is refused only at this many times the machine's memory
MAX_BYTES = 2**44  # on one device
SAVED_BYTES = 12  # of a trained parameter in a save: itself and Adam's two moments, in fp32
ENGINES = ("ddp", "zero1", "hsdp", "fsdp")  # from the cheapest to the one that needs the least memory


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    state: int  # weights, gradients and the optimizer's state
    copies: int  # 8- or 16-bit weights, or those that FSDP2 has gathered
    activations: int
    build: int = 0  # a model that cannot start on `meta` is built whole before it is sharded

    @property
    def total(self) -> int:
        return max(self.build, self.state + self.copies + self.activations)


@dataclass(frozen=True)
class EngineChoice:
    engine: str
    activation_checkpointing: bool
    memory: Memory
    reason: str = ""  # why `auto` took it

    def __str__(self) -> str:
        return f"{self.engine} with activation checkpointing" if self.activation_checkpointing else self.engine


def _param_count(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _copied_params(model: nn.Module, plan: Plan) -> int:
    """Parameters that get a working copy: not an embedding that enters no matmul, nor what has the right type."""
    is_tied = getattr(getattr(model, "config", None), "tied", False)
    lookup_only = {module.weight for module in model.modules() if isinstance(module, nn.Embedding) and not is_tied}
    total = 0
    for param in model.parameters():
        if param not in lookup_only and (plan.fp8 or param.dtype != plan.dtype):
            total += param.numel()
    return total


def _optimizer_bytes(spec: ModelSpec, model: nn.Module, engine: str, ranks: int, muon: bool) -> int:
    """The optimizer's state on the rank that owns the most of it, before FSDP2 shards it."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    matrices = hidden_matrices(model, spec.blocks(model)) if muon else {}
    owners = sharding.update_owners(params, matrices, engine, ranks)
    by_owner: Counter[int | None] = Counter()
    for name, size in sharding.optimizer_state_bytes(params, matrices).items():
        by_owner[owners.get(name)] += size
    on_every_rank = by_owner.pop(None, 0)
    return on_every_rank + max(by_owner.values(), default=0)


def estimate(run: Run, spec: ModelSpec, model: nn.Module, plan: Plan, engine: str, checkpointing: bool) -> Memory:
    """`model` needs only its shapes."""
    world = run.world
    shards = shard_count(engine, world.size, world.local_size)
    state = _optimizer_bytes(spec, model, engine, world.size, muon=run.options.optimizer == "muon")
    for param in model.parameters():
        state += param.numel() * (8 if param.requires_grad else param.element_size())  # a weight and its gradient
    blocks = [_param_count(block) for block in spec.blocks(model)]
    build = 0
    if shards > 1:  # the root and two blocks are whole at a time, with their gradients
        copies = 8 * (_param_count(model) - sum(blocks) + 2 * max(blocks, default=0))
        if not sharding.can_start_on_meta(model):
            build = sum(param.numel() * param.element_size() for param in model.parameters())
    elif plan.fp8 or plan.dtype != torch.float32:  # one in 16 bits, or two in 8
        copies = 2 * _copied_params(model, plan)
    else:
        copies = 0
    return Memory(state // shards, copies, spec.activation_bytes(plan, checkpointing), build)


def usable_memory(run: Run) -> float:
    """Bytes on the smallest device, so that all ranks choose alike. A CPU reports none, and has no limit."""
    device_memory = min(run.group.gather(run.launch.hardware.memory))
    return device_memory * USABLE_SHARE if device_memory else float("inf")


def _candidates(run: Run, lowest_engine: str) -> list[tuple[str, bool]]:
    """Engines with and without activation checkpointing, cheapest first. It costs less than gathering the weights."""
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
        allowed = ENGINES[ENGINES.index(lowest_engine) :]
        families = [[engine for engine in family if engine in allowed] for family in families]
    choices = [False, True] if options.recompute is None else [options.recompute]
    return [(engine, checkpointing) for family in families for checkpointing in choices for engine in family]


def choose_engine(run: Run, job: Job, plan: Plan, meta_model: nn.Module) -> EngineChoice:
    """The first candidate that fits, or else the last, which needs the least."""
    has_choice = run.options.engine == "auto" and run.world.size > 1
    usable = usable_memory(run)
    passed_over = []
    for engine, checkpointing in _candidates(run, job.lowest_engine):
        memory = estimate(run, job.model, meta_model, plan, engine, checkpointing)
        choice = EngineChoice(engine, checkpointing, memory)
        limit = usable
        if has_choice and engine == "ddp":
            limit *= ROOMY_SHARE / USABLE_SHARE
        if memory.total <= limit:
            break
        passed_over.append(f"{choice} would take {memory.total / GIB:.1f} GiB")
    if not has_choice:
        return choice
    if not passed_over:
        among = "" if job.lowest_engine == "ddp" else " that shards as much as was asked for"
        return replace(choice, reason=f"the cheapest{among}, and it fits with a margin")
    device = f"a device has {run.launch.hardware.memory / GIB:.0f}"
    return replace(choice, reason=f"{device} GiB, and {', '.join(passed_over)}")


def advice(job: Job, choice: EngineChoice, ranks: int) -> str:
    """The flags that lower memory and leave the result alone."""
    flags = []
    if job.banner.smaller_batch:
        flags.append(job.banner.smaller_batch)
    if not choice.activation_checkpointing:
        flags.append("--recompute true")
    if choice.engine == "ddp" and ranks > 1:
        flags.append("--engine zero1")
    elif choice.engine != "fsdp" and ranks > 1:
        flags.append("--engine fsdp")
    if not flags:
        return "Use more GPUs with --engine fsdp, or shorter sequences."
    return f"These keep the global batch and need less: {'; or '.join(flags)}."


def _memory_shortage(run: Run, memory: Memory) -> tuple[str, bool]:
    """Why the run may not fit in memory, or ""; and whether even an attempt would be in vain."""
    hardware = run.launch.hardware
    needs = (
        f"this run needs about {memory.total / GIB:,.0f} GiB a device ({memory.state / GIB:,.0f} for the model's "
        f"state, {memory.activations / GIB:,.0f} for a micro-batch)"
    )
    if memory.total > MAX_BYTES:
        raise UserError(f"{needs}, over the limit of {MAX_BYTES // GIB:,}. Check the model's sizes and the batch size.")
    if hardware.memory and memory.build > hardware.memory:
        raise UserError(
            f"each GPU builds the whole model in fp32 before it is sharded. That takes {memory.build / GIB:,.0f} "
            f"GiB, and {hardware.name} has {hardware.memory / GIB:.0f}. Use a smaller model, or larger GPUs."
        )
    if hardware.memory:
        fits = memory.total <= usable_memory(run)
        return "" if fits else f"{needs}, and {hardware.name} has {hardware.memory / GIB:.0f} GiB", False
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if memory.total <= host_memory:
        return "", False
    shortage = f"{needs}, and this machine has {host_memory / GIB:.0f} GiB and uses no GPU"
    return shortage, memory.total > HOST_MARGIN * host_memory


def _disk_shortage(run: Run, job: Job, meta_model: nn.Module) -> str:
    """Why the run's saves may not fit on its disk, or "". Those that it has made already count as room."""
    saves = job.kept_checkpoints + KEPT + 1  # the last is being written
    need = saves * SAVED_BYTES * sum(param.numel() for param in meta_model.parameters() if param.requires_grad)
    folder = run.folder.absolute()
    free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free
    saved = [*run.checkpoints.found(), folder / "resume"] if need > free else []
    used = sum(file.stat().st_size for path in saved for file in (path, *path.rglob("*")) if file.is_file())
    if need <= free + used:
        return ""
    return f"its checkpoints and states need up to {need / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free"


def check_fit(run: Run, job: Job, memory: Memory, meta_model: nn.Module) -> list[str]:
    """Refuses a run that cannot fit, and warns of one that may not, as the estimates are rough.

    A dry run refuses both. But one that stands in for another machine cannot know that machine's disk, nor without
    --plan_for its memory: it returns those shortages, for its last line.
    """
    options = run.options
    hardware = run.launch.hardware
    memory_shortage, is_hopeless = _memory_shortage(run, memory)
    disk_shortage = run.group.on_main(lambda: _disk_shortage(run, job, meta_model))
    ranks_without_gpus = run.world.size > 1 and not hardware.memory  # as a launch script has on a login node
    if options.dry_run:
        refuses_memory = bool(options.plan_for) or not ranks_without_gpus
        refuses_disk = not options.plan_for and not (memory_shortage and ranks_without_gpus)
    else:
        refuses_memory = is_hopeless
        refuses_disk = False
    if memory_shortage and refuses_memory:
        elsewhere = "" if hardware.memory else " A dry run plans for GPUs with a flag such as --plan_for 8xH100."
        raise UserError(f"{memory_shortage}. {run.out_of_memory}{elsewhere}")
    if disk_shortage and refuses_disk:
        raise UserError(f"this run does not fit on the disk: {disk_shortage}. Keep fewer, or use another folder.")
    if memory_shortage:
        run.log.warn(f"The run may not fit in memory: {memory_shortage}. {run.out_of_memory}")
    if disk_shortage:
        run.log.warn(f"The run may not fit on the disk: {disk_shortage}.")
    shortages = {
        "this machine's memory is too small": memory_shortage,
        "this machine's disk is too small": disk_shortage,
    }
    return [verdict for verdict, shortage in shortages.items() if shortage]
