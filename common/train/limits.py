"""Sizes and learning rates that no run can mean. They are checked before a model or a batch is built."""

from __future__ import annotations

import itertools
import os

from torch import nn

from common.cli.errors import UserError
from common.cluster.hardware import GIB
from common.train.job import Job
from common.train.memory import Memory
from common.train.run import Run
from quintet_kernels import Plan, old_torch

MAX_TENSORS = 20_000  # of a model
MAX_BYTES = 2**44  # on one device
HOST_MARGIN = 2  # the estimate is rough, so a run on a CPU is refused only at this many times the machine's memory
MAX_LR = 1000.0
HIGH_LR = 1.0  # Adam moves each weight by about the lr
LR_SAMPLES = 1000


def check_lr(run: Run, job: Job) -> None:
    stride = max(1, job.steps // LR_SAMPLES)
    peak = max(job.adam.rate(done) for done in [1, *range(0, job.steps, stride)])
    if peak > MAX_LR:
        raise UserError(f"the learning rate reaches {peak:.3g}, over the limit of {MAX_LR:g}. Is a minus sign missing?")
    if peak <= 0 and job.steps > 1:  # a single step may be the start of a warm-up
        run.log.warn("The learning rate is 0 at every step, so nothing will be learnt.")
    if peak >= HIGH_LR:
        run.log.warn(f"The learning rate reaches {peak:.3g}. Adam is likely to diverge at that.")


def meta_model(job: Job, plan: Plan) -> nn.Module:
    """The model with shapes and no storage."""
    tensors = itertools.count(1)

    def count_tensor(*_: object) -> None:
        if next(tensors) > MAX_TENSORS:
            raise UserError(f"the model is over the limit of {MAX_TENSORS:,} tensors. Check its number of layers.")

    try:
        with old_torch.on_new_parameter(count_tensor), old_torch.default_device("meta"):
            return job.build(plan, False)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise UserError(f"the model is too large to build: {str(error).splitlines()[0]}. Check its sizes.") from None


def check_memory(run: Run, need: Memory) -> None:
    """Refuses what cannot fit. On a CPU it also warns of what may not."""
    hardware = run.launch.hardware
    needs = (
        f"this run needs about {need.total / GIB:,.0f} GiB a device ({need.state / GIB:,.0f} for the model's state, "
        f"{need.activations / GIB:,.0f} for a micro-batch)"
    )
    if need.total > MAX_BYTES:
        raise UserError(f"{needs}, over the limit of {MAX_BYTES // GIB:,}. Check the model's sizes and the batch size.")
    if hardware.memory:
        if need.build > hardware.memory:
            raise UserError(
                f"each GPU builds the whole model in fp32 before it is sharded. That takes {need.build / GIB:,.0f} "
                f"GiB, and {hardware.name} has {hardware.memory / GIB:.0f}. Use a smaller model, or larger GPUs."
            )
        return
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shortage = f"{needs}, and this machine has {host_memory / GIB:.0f} GiB and uses no GPU. {run.out_of_memory}"
    if need.total > HOST_MARGIN * host_memory and not run.options.dry_run:  # a dry run may be for another machine
        raise UserError(shortage)
    if need.total > host_memory:
        run.log.warn(f"Memory may not do: {shortage}")
