"""Set-up before the first step: choose kernels and engine, check what is resumed, and build the model."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from common.cli.errors import DryRunDone, UserError
from common.cluster.host import keep_freed_memory
from common.data.sampler import steps_from
from common.io import files
from common.io.outputs import IsKind, json_with
from common.io.tensors import check_shapes, first_not_finite
from common.resume import checks
from common.resume.search import supersede
from common.resume.state import NONE_YET, OPTIMIZER_STATES, State, open_state, read_record, shapes_of
from common.train import autotune, memory, metrics, sharding
from common.train.banner import log_banner
from common.train.engine import Engine
from common.train.job import Job, ModelSpec, Progress, Weights
from common.train.loop import Trainer
from common.train.memory import EngineChoice
from common.train.muon import MuonSettings
from common.train.optim import LossScale
from common.train.run import Run, mark_started
from quintet_kernels import Plan, old_torch

MAX_TENSORS = 20_000  # of a model
MAX_LR = 1000.0
HIGH_LR = 1.0  # Adam moves each weight by about the lr
LR_SAMPLES = 1000


@dataclass(frozen=True)
class Setup:
    """How a job will run. It is chosen before any weight is allocated."""

    plan: Plan
    choice: EngineChoice
    meta_model: nn.Module
    shortages: list[str]  # of memory or disk
    tries_graphs: bool


def plan_training(run: Run, job: Job) -> Setup:
    """Checks the job, chooses how it runs, and logs the banner."""
    _check_lr(run, job)
    checks.require_same_run(run, job)

    # Choose kernels, the engine and activation checkpointing, from a model that has only shapes.
    plan, kernel_choice = autotune.choose_kernels(run, job.model)
    meta_model = _meta_model(job.model, plan)
    choice = memory.choose_engine(run, job, plan, meta_model)
    run.out_of_memory = memory.advice(job, choice, run.world.size)
    log_banner(run, job, plan, kernel_choice, choice, meta_model)
    shortages = memory.check_fit(run, job, choice.memory, meta_model)
    tries_graphs = autotune.announce_graphs(run, job.model, plan, choice)
    return Setup(plan, choice, meta_model, shortages, tries_graphs)


def build_trainer(run: Run, job: Job, setup: Setup | None = None) -> Trainer:
    """The trainer, with the weights and the optimizer's state that the run starts from.

    A dry run raises `DryRunDone` instead, before any weight is allocated or any file written.
    """
    setup = setup or plan_training(run, job)
    plan = setup.plan
    meta_model = setup.meta_model
    frozen = _read_pretrained(job.model.frozen, meta_model)
    state = _starting_state(run, job, meta_model, frozen)
    progress = _progress(run, job, plan, state)
    if run.options.dry_run:
        job.sampler.load(job.sampler.indices(progress.position).micro_batches[0])
        shortages = " and ".join(setup.shortages)
        verdict = f"the flags and the data are right, but {shortages}" if shortages else "all is in order"
        run.log.info(f"Dry run: {verdict}. Nothing was trained.")
        raise DryRunDone(0)

    engine = _build_engine(run, job, plan, setup.choice, meta_model, frozen, state.weights)
    engine.load_optimizer_state(state)
    if run.group.device.type == "cpu":
        keep_freed_memory()
    if setup.tries_graphs:
        autotune.choose_graphs(run, job, engine, progress.position)

    # The output folder changes last, so that a start which fails above leaves it as it was.
    run.group.on_main(lambda: _prepare_folder(run, job, progress.step))
    mark_started()
    del state, frozen  # a start from a checkpoint saves at once, and the host should not hold two copies
    return Trainer(run, job, engine, progress)


def frozen_engine(run: Run, job: Job, setup: Setup) -> Engine:
    """The job's pretrained model for forward passes only, such as DPO's reference. It is sharded as `setup` says."""

    def build(plan: Plan, activation_checkpointing: bool) -> nn.Module:
        return job.model.build(plan, activation_checkpointing).requires_grad_(False)

    spec = replace(job.model, build=build)
    meta_model = _meta_model(spec, setup.plan)
    frozen = _read_pretrained(spec.frozen, meta_model)
    weights = _read_pretrained(spec.pretrained, meta_model)
    return _build_engine(run, replace(job, model=spec), setup.plan, setup.choice, meta_model, frozen, weights)


def _check_lr(run: Run, job: Job) -> None:
    stride = max(1, job.steps // LR_SAMPLES)
    peak = max(job.optimizer.lr_schedule(step) for step in [1, *range(0, job.steps, stride)])
    if peak > MAX_LR:
        raise UserError(f"the learning rate reaches {peak:.3g}, over the limit of {MAX_LR:g}. Is a minus sign missing?")
    if peak <= 0 and job.steps > 1:  # a single step may be the start of a warm-up
        run.log.warn("The learning rate is 0 at every step, so nothing will be learnt.")
    if peak >= HIGH_LR:
        run.log.warn(f"The learning rate reaches {peak:.3g}. Adam is likely to diverge at that.")


def _meta_model(spec: ModelSpec, plan: Plan) -> nn.Module:
    """The model with shapes and no storage."""
    places = set()

    def count_tensor(module: nn.Module, name: str, _: object) -> None:
        places.add((module, name))
        if len(places) > MAX_TENSORS:
            raise UserError(f"the model is over the limit of {MAX_TENSORS:,} tensors. Check its number of layers.")

    try:
        with old_torch.on_new_parameter(count_tensor), old_torch.default_device("meta"):
            return spec.build(plan, False)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise UserError(f"the model is too large to build: {str(error).splitlines()[0]}. Check its sizes.") from None


def _read_pretrained(read: Weights | None, meta_model: nn.Module) -> dict[str, Tensor]:
    """Some or all of the model's weights, checked."""
    weights = dict(read()) if read else {}
    shapes = {name: tensor.shape for name, tensor in meta_model.state_dict().items() if name in weights}
    check_shapes(weights, shapes, "The pretrained model")
    name = first_not_finite(weights)
    if name:
        raise UserError(f"the pretrained model holds weights that are not finite, as in {name}.")
    return weights


def _starting_state(run: Run, job: Job, meta_model: nn.Module, frozen: Mapping[str, Tensor]) -> State:
    """The resume state or checkpoint that the run goes on from, or a new run's pretrained weights, if any."""
    resumed = run.resumed
    source = resumed.path
    if source is None:
        return State(_read_pretrained(job.model.pretrained, meta_model), position=0)

    if resumed.state:
        state = replace(open_state(source), extra_state=dict(resumed.extra_state))
    else:
        state = job.read_checkpoint(source)
    shapes = {name: tensor.shape for name, tensor in meta_model.state_dict().items() if name not in frozen}
    check_shapes(shapes_of(state.weights), shapes, source)
    was_checked = resumed.state and read_record(source)["format"] > 1  # as it was saved
    broken = None if was_checked else first_not_finite(state.weights)
    if broken:
        raise UserError(
            f"{source} holds weights that are not finite, as in {broken}. Start from an earlier checkpoint or, "
            "with --fresh, from the beginning."
        )
    for kind in OPTIMIZER_STATES:
        holders = state.momentum if kind == "momentum" else state.exp_avg
        held_shapes = {name: shape for name, shape in shapes.items() if name in holders}
        check_shapes(shapes_of(getattr(state, kind)), held_shapes, f"{source}'s optimizer")
    if state.position is None:  # an original trainer's checkpoint: replay the data order up to its step
        state.position = 0
        for indices in itertools.islice(steps_from(job.sampler, 0), state.step):
            state.position = indices.position
    run.log.info(f"Resuming from {source}, after step {state.step}.")
    checks.announce_changes(run, job, state)
    return state


def _progress(run: Run, job: Job, plan: Plan, state: State) -> Progress:
    resumed = run.resumed
    items = None
    if state.step == 0 or job.items_per_step:
        items = state.step * (job.items_per_step or 0)
    loss_scale = None
    if plan.dtype == torch.float16:
        saved_scale = resumed.saved("loss_scale")
        loss_scale = LossScale(**saved_scale) if saved_scale else copy.copy(job.loss_scale or LossScale())
    return Progress(
        step=state.step,
        updates=state.updates,
        position=state.position or 0,
        extra_state={**state.extra_state, **job.extra_state},
        skipped=resumed.saved("skipped", 0),
        items=resumed.saved("items", items),
        loss_scale=loss_scale,
    )


def _build_engine(
    run: Run,
    job: Job,
    plan: Plan,
    choice: EngineChoice,
    meta_model: nn.Module,
    frozen: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
) -> Engine:
    """Builds the real model, spreads it over the ranks, and loads the weights. Those that are missing are random."""
    device = run.group.device
    is_sharded = choice.engine in sharding.SHARDS_WEIGHTS and run.world.size > 1
    on_meta = is_sharded and sharding.can_start_on_meta(meta_model)
    muon = None
    if run.options.optimizer == "muon" and any(param.requires_grad for param in meta_model.parameters()):
        dtype = torch.bfloat16 if plan.dtype == torch.bfloat16 else torch.float32  # fp16's range is too small
        muon = MuonSettings(run.options.muon_momentum, dtype)

    torch.manual_seed(job.seed)
    with old_torch.default_device("meta" if on_meta else device):
        model = job.model.build(plan, choice.activation_checkpointing)
    if not on_meta:
        model.to(device)
    model.train()
    blocks = job.model.blocks(model)
    if plan.compiled:
        for block in blocks:  # they share one compiled graph, so a deep model compiles as fast as a shallow one
            block.compile()
    engine = Engine(model, blocks, job.optimizer, run.group, choice.engine, plan, muon, frozen=frozenset(frozen))
    if on_meta:
        torch.manual_seed(job.seed)
        with torch.device(device):
            sharding.initialize_weights(model, loaded={*frozen, *weights})
    engine.load_weights(frozen)
    engine.load_weights(weights)
    return engine


def _prepare_folder(run: Run, job: Job, step: int) -> None:
    """Moves checkpoints and metrics from after `step` into `superseded/`, and writes this start's settings."""
    supersede(run.archive, run.checkpoints, run.resumed, step, run.options.fresh)
    if not run.resumed.path:
        files.write_text(run.folder / NONE_YET, "")

    def is_kept(row: dict[str, Any]) -> bool:
        if row.get("step") == step and run.resumed.saved("unfinished"):  # its validation is run again
            return "loss" in row
        return step > 0 and row.get("step", 0) <= step

    metrics.rewind(run.folder / "metrics.jsonl", is_kept, run.archive.place)
    _write_record(run, "settings.json", checks.all_settings(run, job), json_with("precision", "engine"))
    _write_record(run, "kernels.json", run.kernel_choice, json_with("device", "ops"))
    if run.archive.path:
        run.log.info(f"What this start would have replaced is kept in {run.archive.path}.")


def _write_record(run: Run, name: str, value: Any, is_ours: IsKind) -> None:
    """Writes a JSON file of this start, or for None removes it. Another run's or program's file is kept."""
    path = run.folder / name
    if path.exists() and (run.options.fresh or not is_ours(path)):
        path.rename(run.archive.place(path))
    if value is None:
        path.unlink(missing_ok=True)
    else:
        files.write_json(path, value)
