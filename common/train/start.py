"""Before the first step: choose the plan, check what is resumed, say what will run, and build the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.cli.errors import DryRunDone, UserError
from common.cli.flags import as_data
from common.cli.report_to import Service
from common.cluster.hardware import GIB, plans_for_other_torch
from common.data.feed import chunks, draws
from common.formats.resume_search import Shelf, supersede
from common.formats.resume_state import NONE_YET, State, read_state
from common.io import files
from common.io.tensors import check_shapes, first_not_finite
from common.train import limits, memory, metrics, resume_checks, trackers
from common.train.engine import Engine, shard_count
from common.train.job import Job
from common.train.kernel_choice import agreed_plan, raced_plan
from common.train.run import Run
from quintet_kernels import Plan, old_torch

SETTINGS_A_LINE = 8


@dataclass(frozen=True)
class Start:
    """What `start` has set up for the loop."""

    plan: Plan
    engine: Engine
    state: State  # its tensors are in the engine, and no longer here
    shelf: Shelf
    frozen: frozenset[str] = frozenset()  # the names of `Job.frozen`


def _checked_pretrained(weights: Mapping[str, Tensor], meta_model: nn.Module) -> dict[str, Tensor]:
    """Some or all of the model's weights."""
    shapes = {name: tensor.shape for name, tensor in meta_model.state_dict().items() if name in weights}
    check_shapes(weights, shapes, "The pretrained model")
    name = first_not_finite(weights)
    if name:
        raise UserError(f"the pretrained model holds weights that are not finite, as in {name}.")
    return dict(weights)


def _starting_state(run: Run, job: Job, meta_model: nn.Module, frozen: Mapping[str, Tensor]) -> State:
    """The resume state or checkpoint that the run goes on from, or a new run's pretrained weights, if any."""
    origin = run.origin
    shapes = {name: tensor.shape for name, tensor in meta_model.state_dict().items() if name not in frozen}
    source = origin.state or origin.checkpoint
    if source is None:
        weights = _checked_pretrained(job.pretrained(), meta_model) if job.pretrained else {}
        return State(weights, position=0)

    state = read_state(source) if origin.state else run.checkpoints.read(source)
    check_shapes(state.weights, shapes, source)
    resume_checks.require_finite(state, source)
    moment_shapes = {name: shape for name, shape in shapes.items() if name in state.exp_avg}
    for moments in (state.exp_avg, state.exp_avg_sq):
        check_shapes(moments, moment_shapes, f"{source}'s optimiser")
    if state.position is None:  # an original trainer's checkpoint: replay the data order up to its step
        state.position = 0
        for _, draw in zip(range(state.step), draws(job.feed, 0)):
            state.position = draw.position
    run.log.info(f"Resuming from {source}, after step {state.step}.")
    resume_checks.announce_changes(run, job, state)
    return state


def _fit_memory(run: Run, job: Job, plan: Plan, meta_model: nn.Module) -> tuple[bool, memory.Memory]:
    """Whether to use activation checkpointing, and the memory that a rank then needs."""
    shards = shard_count(run.options.engine, run.world.size, run.world.local_size)
    recompute = run.options.recompute
    if recompute is None:
        without = memory.estimate(job, meta_model, plan, recompute=False, shards=shards)
        recompute = without.total > _usable_memory(run)
    return recompute, memory.estimate(job, meta_model, plan, recompute, shards)


def _usable_memory(run: Run) -> float:
    """Bytes on one device. A CPU reports none, and has no limit."""
    device_memory = run.launch.hardware.memory
    return device_memory * memory.USABLE_SHARE if device_memory else float("inf")


def _print_banner(
    run: Run, job: Job, plan: Plan, *, choice: str, meta_model: nn.Module, recompute: bool, need: memory.Memory
) -> None:
    options = run.options
    world = run.world
    hardware = run.launch.hardware
    log = run.log
    trained = sum(param.numel() for param in meta_model.parameters() if param.requires_grad)

    for line in chunks([f"{key}={value}" for key, value in job.settings.items()], SETTINGS_A_LINE):
        log.info("Settings: " + ", ".join(line))
    rendezvous = f", at {world.address}" if world.size > 1 and not options.plan_for else ""
    log.info(f"Launcher: {world.launcher}; {world.size} x {hardware.name}{rendezvous}; engine {options.engine}")
    if run.group.cpus:
        log.info(f"Each rank is bound to its GPU's NUMA node; rank 0 to the CPUs {run.group.cpus}.")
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
    for line in job.banner:
        log.info(line)
    if options.skip_spikes:
        log.info(f"Spikes: an update is skipped at over {options.skip_spikes:g} times the usual gradient norm")
    build_peak = f"; {need.build / GIB:.1f} while the model is built" if need.build == need.total else ""
    log.info(
        f"Estimated memory a device: {need.total / GIB:.1f} GiB (state {need.state / GIB:.1f}, "
        f"working weights {need.copies / GIB:.1f}, activations {need.activations / GIB:.1f}{build_peak})"
    )
    if need.total > _usable_memory(run):
        log.warn(f"That may not fit in {hardware.memory / GIB:.0f} GiB. {run.out_of_memory}")


def _prepare_folder(run: Run, job: Job, step: int, shelf: Shelf) -> None:
    """Moves checkpoints and metrics from after `step` into `superseded/`, and writes this start's settings."""
    supersede(shelf, run.checkpoints, run.origin, step, run.options.fresh)
    if not (run.origin.state or run.origin.checkpoint):
        files.write_text(run.folder / NONE_YET, "")

    def is_kept(row: dict[str, Any]) -> bool:
        if row.get("step") == step and run.recorded.get("unfinished"):  # its validation is run again
            return "loss" in row
        return step > 0 and row.get("step", 0) <= step

    metrics.rewind(run.folder / "metrics.jsonl", is_kept, shelf.place)
    files.write_json(run.folder / "settings.json", {**as_data(run.options), **job.settings})
    if run.race:
        files.write_json(run.folder / "kernels.json", run.race)
    else:  # one of an earlier start would name kernels that no longer run
        (run.folder / "kernels.json").unlink(missing_ok=True)
    if shelf.path:
        run.log.info(f"What came after step {step} is kept in {shelf.path}.")


def start(run: Run, job: Job) -> Start:
    """Builds the model and its optimiser, with the weights and moments that the run starts from.

    A dry run raises `DryRunDone` instead, before any weight is allocated or any file written.
    """
    device = run.group.device
    limits.check_lr(run, job)
    resume_checks.require_same_run(run, job)

    # Choose kernels and activation checkpointing, from a model that has only shapes.
    plan, choice = raced_plan(run, job, agreed_plan(run, job))
    meta_model = limits.meta_model(job, plan)
    recompute, need = _fit_memory(run, job, plan, meta_model)
    run.out_of_memory = memory.advice(job, recompute, run.options.engine, run.world.size)
    _print_banner(run, job, plan, choice=choice, meta_model=meta_model, recompute=recompute, need=need)
    limits.check_memory(run, need)

    frozen = _checked_pretrained(job.frozen(), meta_model) if job.frozen else {}
    state = _starting_state(run, job, meta_model, frozen)
    if run.options.dry_run:
        first_draw = job.feed.draw(state.position or 0)
        job.feed.load(first_draw.parts[0])
        run.log.info("Dry run: all is in order, and nothing was trained.")
        raise DryRunDone(0)

    # Build the real model, and spread it over the ranks.
    torch.manual_seed(job.seed)
    with old_torch.default_device(device):
        model = job.build(plan, recompute)
    model.to(device)
    model.load_state_dict({**frozen, **state.weights}, strict=False)
    model.train()
    engine = Engine(model, job.blocks(model), job.adam, run.group, run.options.engine)
    engine.restore_moments(state)

    # The output folder changes last, so that a start which fails above leaves it as it was.
    shelf = Shelf(run.folder)
    run.group.on_main(lambda: _prepare_folder(run, job, state.step, shelf))
    progress = State(weights={}, step=state.step, updates=state.updates, position=state.position, notes=state.notes)
    return Start(plan=plan, engine=engine, state=progress, shelf=shelf, frozen=frozenset(frozen))


def start_trackers(run: Run, job: Job, services: Sequence[Service], step: int) -> trackers.Trackers:
    """Opens TensorBoard and the `services` on rank 0, until the run ends. The other ranks get no sinks."""
    sinks = trackers.Trackers(run.log)
    run.cleanup.callback(sinks.close)
    if not run.world.main:
        return sinks
    if job.board:
        sinks.add_tensorboard(job.board, step)
    resumed = step > 0 and not run.options.fresh
    if not resumed:
        files.remove(run.folder / trackers.RUN_FILE)  # even without a service, as a rerun may name one
    if services:
        run_id = trackers.run_id_in(run.folder, run.log)
        sinks.add_services(services, folder=run.folder, run_id=run_id, config=job.settings)
    return sinks
