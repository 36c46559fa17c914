"""Before the first step: choose the plan, check what is resumed, say what will run, and build the engine."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.cluster.hardware import GIB, plans_for_other_torch
from common.data.feed import draws
from common.formats.resume_search import Shelf, supersede
from common.formats.resume_state import NONE_YET, State, read_state
from common.io import files
from common.io.tensors import check_shapes
from common.train import memory, metrics
from common.train.engine import Engine, shard_count
from common.train.job import Job
from common.train.kernel_choice import agreed_plan, raced_plan
from common.train.run import Run
from quintet_kernels import Plan


@dataclass(frozen=True)
class Start:
    plan: Plan
    engine: Engine
    state: State  # its tensors are in the engine, and no longer here
    shelf: Shelf


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    now = json.loads(json.dumps(now))
    return [
        f"{key} was {before[key]} and is now {now[key]}" for key in now if key in before and before[key] != now[key]
    ]


def _require_same_run(run: Run, job: Job) -> None:
    changes = _changes(run.recorded.get("identity", {}), job.identity)
    if changes:
        raise UserError(
            f"{run.origin.state} belongs to another model or data set: {'; '.join(changes)}. "
            "Restore that, choose another output folder, or pass --fresh."
        )


def _starting_state(run: Run, job: Job, outline: nn.Module) -> State:
    origin = run.origin
    shapes = {name: x.shape for name, x in outline.state_dict().items()}
    source = origin.state or origin.checkpoint
    if source is None:
        weights = dict(job.pretrained()) if job.pretrained else {}
        check_shapes(weights, {name: shapes[name] for name in shapes if name in weights}, "The pretrained model")
        return State(weights, position=0)
    state = read_state(source) if origin.state else run.checkpoints.read(source)
    check_shapes(state.weights, shapes, source)
    for moments in (state.exp_avg, state.exp_avg_sq):
        check_shapes(moments, {name: shapes[name] for name in shapes if name in state.exp_avg}, f"{source}'s optimiser")
    if state.position is None:
        state.position = 0
        for _, draw in zip(range(state.step), draws(job.feed, 0)):
            state.position = draw.position
    run.log.info(f"Resuming from {source}, after step {state.step}.")
    for change in _changes(run.recorded.get("settings", {}), job.settings):
        run.log.info(f"Changed since then: {change}.")
    return state


def _announce(run: Run, job: Job, plan: Plan, choice: str, outline: nn.Module) -> bool:
    """Prints the banner. Returns whether to recompute activations."""
    options, world, hardware, log = run.options, run.world, run.launch.hardware, run.log
    shards = shard_count(options.engine, world.size, world.local_size)
    limit = hardware.memory * memory.USABLE_SHARE or float("inf")
    recompute = options.recompute
    if recompute is None:
        recompute = memory.estimate(job, outline, plan, False, shards).total > limit
    need = memory.estimate(job, outline, plan, recompute, shards)
    run.out_of_memory = memory.advice(job, recompute, options.engine, world.size)
    trained = sum(param.numel() for param in outline.parameters() if param.requires_grad)

    log.info("Settings: " + ", ".join(f"{key}={value}" for key, value in job.settings.items()))
    meeting = f", at {world.address}" if world.size > 1 and not options.plan_for else ""
    log.info(f"Launcher: {world.launcher}; {world.size} x {hardware.name}{meeting}; engine {options.engine}")
    log.info(f"Kernels: {plan}{'; activations are recomputed' if recompute else ''}")
    if choice:
        log.info(f"Kernel choice: {choice}")
    if options.plan_for and hardware.kind == "cuda" and plans_for_other_torch():
        log.warn(f"torch {torch.__version__} is a CPU build. This plan is for a CUDA build, with triton and gcc.")
    for notice in plan.notices:
        log.warn(notice)
    log.info(f"Parameters: {trained:,}")
    log.info(f"Effective batch: {job.batch}")
    log.info(f"Steps: {job.steps:,}; epochs: {job.epochs:,.2f}")
    log.info(
        f"Estimated memory a device: {need.total / GIB:.1f} GiB (state {need.state / GIB:.1f}, "
        f"working weights {need.copies / GIB:.1f}, activations {need.activations / GIB:.1f})"
    )
    if need.total > limit:
        log.warn(f"That may not fit in {hardware.memory / GIB:.0f} GiB. {run.out_of_memory}")
    return recompute


def _clear_the_way(run: Run, job: Job, step: int, shelf: Shelf) -> None:
    supersede(shelf, run.checkpoints, run.origin, step, run.options.fresh)
    if not (run.origin.state or run.origin.checkpoint):
        files.write_text(run.folder / NONE_YET, "")
    metrics.rewind(run.folder / "metrics.jsonl", lambda row: step > 0 and row.get("step", 0) <= step, shelf.place)
    files.write_json(run.folder / "settings.json", {**as_data(run.options), **job.settings})
    if run.race:
        files.write_json(run.folder / "kernels.json", run.race)
    else:  # one of an earlier start would name kernels that no longer run
        (run.folder / "kernels.json").unlink(missing_ok=True)
    if shelf.path:
        run.log.info(f"What came after step {step} is kept in {shelf.path}.")


def start(run: Run, job: Job) -> Start:
    """A dry run exits here, before any weight is allocated or any file written."""
    options = run.options
    device = run.group.device
    _require_same_run(run, job)
    plan, choice = raced_plan(run, job, agreed_plan(run, job))
    with torch.device("meta"):
        outline = job.build(plan, False)
    recompute = _announce(run, job, plan, choice, outline)
    state = _starting_state(run, job, outline)
    if options.dry_run:
        job.feed.load(job.feed.draw(state.position or 0).parts[0])
        run.log.info("Dry run: all is in order, and nothing was trained.")
        sys.exit(0)

    torch.manual_seed(job.seed)
    with torch.device(device):
        model = job.build(plan, recompute)
    model.to(device).load_state_dict(state.weights, strict=False)
    engine = Engine(model.train(), job.blocks(model), job.adam, run.group, options.engine)
    engine.restore_moments(state)
    shelf = Shelf(run.folder)
    run.group.on_main(lambda: _clear_the_way(run, job, state.step, shelf))
    return Start(plan, engine, State({}, {}, {}, state.step, state.updates, state.position, state.notes), shelf)
