"""A run's first screen: what will run, on what, and the settings that differ from the defaults."""

from __future__ import annotations

import json
import textwrap

import torch
from torch import nn

from common.cli.flags import defaults_of
from common.cli.options import RunOptions
from common.cluster.hardware import GIB, plans_for_other_torch
from common.resume.checks import all_settings
from common.train import trackers
from common.train.job import Job
from common.train.memory import EngineChoice
from common.train.muon import hidden_matrices
from common.train.run import Run
from quintet_kernels import Plan

SETTINGS_WIDTH = 160  # characters of a line


def _changed_settings(run: Run, job: Job) -> list[str]:
    """Those that differ from the defaults, as `name=value` without spaces between the items of a list."""
    defaults = {**job.banner.defaults, **defaults_of(RunOptions)}
    changed = []
    for name, value in all_settings(run, job).items():
        if value != defaults.get(name):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            changed.append(f"{name}={text}")
    return changed


def _log_devices(run: Run, plan: Plan, kernel_choice: str, choice: EngineChoice) -> None:
    options = run.options
    world = run.world
    hardware = run.launch.hardware
    log = run.log
    rendezvous = f", at {world.address}" if world.size > 1 and not options.plan_for else ""
    log.info(f"Launcher: {world.launcher}; {world.size} x {hardware.name}{rendezvous}; engine {choice.engine}")
    unused = torch.cuda.device_count() - world.local_size
    if world.launcher == "srun" and unused > 0 and not options.dry_run:
        log.warn(
            f"{unused} of this node's GPUs are not used. Start one task a GPU, or one a node with `quintet workers`."
        )
    if choice.reason:
        log.info(f"Engine: {choice}: {choice.reason}")
    if run.group.cpus:
        log.info(f"Each rank is bound to its GPU's NUMA node; rank 0 to the CPUs {run.group.cpus}.")
    log.info(f"Kernels: {plan}{'; activation checkpointing' if choice.activation_checkpointing else ''}")
    if kernel_choice:
        log.info(f"Kernel choice: {kernel_choice}")
    if options.plan_for and hardware.kind == "cuda" and plans_for_other_torch():
        log.warn(f"torch {torch.__version__} is a CPU build. This plan is for a CUDA build, with triton and gcc.")
    for notice in plan.notices:
        log.warn(notice)


def log_banner(run: Run, job: Job, plan: Plan, kernel_choice: str, choice: EngineChoice, meta_model: nn.Module) -> None:
    options = run.options
    log = run.log
    memory = choice.memory
    trained = sum(param.numel() for param in meta_model.parameters() if param.requires_grad)
    total = sum(param.numel() for param in meta_model.parameters())

    changed = ", ".join(_changed_settings(run, job))
    for line in textwrap.wrap(changed, SETTINGS_WIDTH, break_long_words=False, break_on_hyphens=False):
        log.info(f"Settings: {line}")
    _log_devices(run, plan, kernel_choice, choice)
    log.info(f"Parameters: {trained:,}" + (f" train, of {total:,}" if trained < total else ""))
    if options.optimizer == "muon":
        matrices = hidden_matrices(meta_model, job.model.blocks(meta_model))
        log.info(
            f"Optimizer: Muon with momentum {options.muon_momentum:g} for {len(matrices)} matrices, and Adam for the "
            "rest. The original's files cannot hold it: checkpoints get the weights, and resume/ has all."
        )
    log.info(f"Effective batch: {job.banner.batch}")
    log.info(f"Steps: {job.steps:,}; epochs: {job.banner.epochs:,.2f}")
    for line in job.banner.lines:
        log.info(line)
    if options.skip_spikes:
        log.info(f"Spikes: an update is skipped at over {options.skip_spikes:g} times the usual gradient norm")
    trackers.announce(job.tracking, log)
    build_peak = f"; {memory.build / GIB:.1f} while the model is built" if memory.build == memory.total else ""
    log.info(
        f"Estimated memory a device: {memory.total / GIB:.1f} GiB (state {memory.state / GIB:.1f}, "
        f"working weights {memory.copies / GIB:.1f}, activations {memory.activations / GIB:.1f}{build_peak})"
    )
