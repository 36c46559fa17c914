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
from common.cluster.heap import keep_freed_memory
from common.data.feed import chunks, draws
from common.formats.resume_search import Shelf, supersede
from common.formats.resume_state import NONE_YET, SLOTS, State, open_state
from common.formats.tensor_pieces import shapes_of
from common.io import files
from common.io.tensors import check_shapes, first_not_finite
from common.train import engine_choice, graph_choice, limits, memory, metrics, resume_checks, sharding, trackers
from common.train.engine import Engine
from common.train.job import Job
from common.train.kernel_choice import agreed_plan, raced_plan
from common.train.muon import MuonSettings, hidden_matrices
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

    state = open_state(source) if origin.state else run.checkpoints.read(source)
    check_shapes(shapes_of(state.weights), shapes, source)
    if not origin.record or origin.record["format"] == 1:  # later states were checked as they were saved
        resume_checks.require_finite(state, source)
    for slot in SLOTS:
        holders = state.momentum if slot == "momentum" else state.exp_avg
        slot_shapes = {name: shape for name, shape in shapes.items() if name in holders}
        check_shapes(shapes_of(getattr(state, slot)), slot_shapes, f"{source}'s optimiser")
    if state.position is None:  # an original trainer's checkpoint: replay the data order up to its step
        state.position = 0
        for _, draw in zip(range(state.step), draws(job.feed, 0)):
            state.position = draw.position
    run.log.info(f"Resuming from {source}, after step {state.step}.")
    resume_checks.announce_changes(run, job, state)
    return state


def _optimizer_line(run: Run, job: Job, meta_model: nn.Module) -> str:
    matrices = hidden_matrices(meta_model, job.blocks(meta_model))
    return (
        f"Optimiser: Muon with momentum {run.options.muon_momentum:g} for {len(matrices)} matrices, and Adam for the "
        "rest. The original's files cannot hold it: checkpoints get the weights, and resume/ has all."
    )


def _print_banner(
    run: Run, job: Job, plan: Plan, *, choice: str, meta_model: nn.Module, fit: engine_choice.Choice
) -> None:
    recompute = fit.recompute
    need = fit.need
    options = run.options
    world = run.world
    hardware = run.launch.hardware
    log = run.log
    trained = sum(param.numel() for param in meta_model.parameters() if param.requires_grad)

    for line in chunks([f"{key}={value}" for key, value in job.settings.items()], SETTINGS_A_LINE):
        log.info("Settings: " + ", ".join(line))
    rendezvous = f", at {world.address}" if world.size > 1 and not options.plan_for else ""
    log.info(f"Launcher: {world.launcher}; {world.size} x {hardware.name}{rendezvous}; engine {fit.engine}")
    if fit.reason:
        log.info(f"Engine: {fit}: {fit.reason}")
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
    if options.optimizer == "muon":
        log.info(_optimizer_line(run, job, meta_model))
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
    if need.total > engine_choice.usable_memory(run):
        log.warn(f"That may not fit in {hardware.memory / GIB:.0f} GiB. {run.out_of_memory}")


def _announce_graphs(run: Run, job: Job, fit: engine_choice.Choice) -> bool:
    """Returns whether CUDA graphs are to be tried."""
    if not graph_choice.is_wanted(run, job):
        return False
    obstacle = graph_choice.obstacle(run, job, fit)
    if obstacle and run.options.cuda_graphs:
        raise UserError(f"--cuda_graphs true cannot run: {obstacle}.")
    if obstacle:
        run.log.info(f"CUDA graphs: off; {obstacle}")
    elif run.options.dry_run:
        race = "" if run.options.cuda_graphs else ", and are faster"
        run.log.info(f"CUDA graphs: on if at the first start they give the plain result{race}")
    return not obstacle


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


def _build_engine(
    run: Run,
    job: Job,
    plan: Plan,
    fit: engine_choice.Choice,
    meta_model: nn.Module,
    weights: Sequence[Mapping[str, Tensor]],
) -> Engine:
    """Builds the real model, spreads it over the ranks, and loads the `weights`. What they lack is drawn."""
    device = run.group.device
    is_sharded = fit.engine in sharding.SHARDS_WEIGHTS and run.world.size > 1
    on_meta = is_sharded and sharding.can_start_on_meta(meta_model)
    muon = None
    if run.options.optimizer == "muon":
        dtype = torch.bfloat16 if plan.dtype == torch.bfloat16 else torch.float32  # fp16's range is too small
        muon = MuonSettings(run.options.muon_momentum, dtype)

    torch.manual_seed(job.seed)
    with old_torch.default_device("meta" if on_meta else device):
        model = job.build(plan, fit.recompute)
    if not on_meta:
        model.to(device)
    model.train()
    engine = Engine(model, job.blocks(model), job.adam, run.group, fit.engine, muon, plan.dtype)
    if on_meta:
        torch.manual_seed(job.seed)
        with torch.device(device):
            sharding.draw_weights(model, loaded={name for part in weights for name in part})
    for part in weights:
        engine.load_weights(part)
    return engine


def start(run: Run, job: Job) -> Start:
    """Builds the model and its optimiser, with the weights and moments that the run starts from.

    A dry run raises `DryRunDone` instead, before any weight is allocated or any file written.
    """
    limits.check_lr(run, job)
    resume_checks.require_same_run(run, job)

    # Choose kernels, the engine and activation checkpointing, from a model that has only shapes.
    plan, choice = raced_plan(run, job, agreed_plan(run, job))
    meta_model = limits.meta_model(job, plan)
    fit = engine_choice.choose(run, job, plan, meta_model)
    run.out_of_memory = memory.advice(job, fit.recompute, fit.engine, run.world.size)
    _print_banner(run, job, plan, choice=choice, meta_model=meta_model, fit=fit)
    tries_graphs = _announce_graphs(run, job, fit)
    limits.check_memory(run, fit.need)

    frozen = _checked_pretrained(job.frozen(), meta_model) if job.frozen else {}
    state = _starting_state(run, job, meta_model, frozen)
    if run.options.dry_run:
        first_draw = job.feed.draw(state.position or 0)
        job.feed.load(first_draw.parts[0])
        run.log.info("Dry run: all is in order, and nothing was trained.")
        raise DryRunDone(0)

    engine = _build_engine(run, job, plan, fit, meta_model, weights=[frozen, state.weights])
    engine.restore_moments(state)
    if run.group.device.type == "cpu":
        keep_freed_memory()
    if tries_graphs:
        graph_choice.choose(run, job, engine, state.position or 0)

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
