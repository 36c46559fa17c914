"""The loop's inputs and outputs: the `Job` that a recipe hands it, and the `Step` that it hands back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.cli.options import Tracking
from common.data.sampler import Sampler, StepIndices
from common.resume.state import State
from common.train.optim import AdamW, LossScale
from quintet_kernels import Plan, Shapes

Weights = Callable[[], Mapping[str, Tensor]]  # reads tensors under the model's names


@dataclass(frozen=True)
class ModelSpec:
    """A model that is still to be built, with what the choice of kernels and engine must know beforehand."""

    # build(plan, activation_checkpointing) makes it with new fp32 weights on the default device, which may be `meta`.
    # Its forward(**batch.inputs) returns the loss summed over the batch, and a dict of other scalar sums to log.
    build: Callable[[Plan, bool], nn.Module]
    blocks: Callable[[Any], list[nn.Module]]  # the modules that FSDP2 gathers, and torch.compile compiles, one by one
    activation_bytes: Callable[[Plan, bool], int]  # of the largest micro-batch, given the arguments of `build`
    flops: float = 0.0  # of forward and backward, for one token or image
    shapes: Shapes | None = None  # at which kernels are autotuned; without them, a sample model's are only checked
    pretrained: Weights | None = None  # some or all weights of a new run
    frozen: Weights | None = None  # weights that never train, such as LoRA's base: read at each start, never saved
    wants_fp8: bool = False
    wants_mxfp8: bool = False
    cuda_graphs: bool = False  # it has sections for CUDA graphs, and is small enough to wait for the host


@dataclass(frozen=True)
class Banner:
    """The trainer's part of a run's first screen."""

    batch: str  # the global batch, in words
    epochs: float
    lines: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # settings that have these values are not shown
    smaller_batch: str = ""  # flags that lower memory and keep the global batch, as advice


def halved_batch(flags: str, batch_size: int, accumulation: int) -> str:
    """`Banner.smaller_batch`, from a pattern such as "--batch_size {} --grad_accum {}". It is "" for a batch of 1."""
    if batch_size == 1:
        return ""
    factor = batch_size if batch_size % 2 else 2
    return flags.format(batch_size // factor, accumulation * factor)


@dataclass(frozen=True)
class Job:
    """A training run: model, data, optimizer and length."""

    model: ModelSpec
    sampler: Sampler
    optimizer: AdamW
    steps: int
    seed: int
    identity: Mapping[str, Any]  # JSON about model and data, always with the same keys; a resumed run must match it
    settings: Mapping[str, Any]  # the trainer's values in force, which are printed and saved
    banner: Banner
    read_checkpoint: Callable[[Path], State]  # for a start from one of the trainer's or its original's checkpoints
    extra_state: Mapping[str, Any] = field(default_factory=dict)  # JSON to save with the run; it overrides the resumed
    tracking: Tracking = Tracking()
    loader_workers: int = 0
    unit: str = "tokens"  # what `Batch.items` counts
    items_per_step: int | None = None  # if it is constant; a checkpoint's step then tells how many it has seen
    skipped_steps_count: bool = True  # whether a skipped update still takes a step number
    loss_scale: LossScale | None = None  # fp16's first loss scale, where it is not the default
    kept_checkpoints: int = 1  # how many will be on disk at the end, for the check of free space
    lowest_engine: str = "ddp"  # --engine auto takes this one, or one that shards more


@dataclass
class Progress:
    """The counters of a run, which are saved and resumed with it."""

    step: int
    updates: int  # the steps that were not skipped, which Adam's bias correction counts
    position: int  # in the data
    extra_state: dict[str, Any]  # the trainer's own JSON, such as its best loss
    skipped: int = 0
    items: int | None = 0  # the tokens or images of all steps; None after a checkpoint that has not counted them
    loss_scale: LossScale | None = None  # under fp16


@dataclass(frozen=True)
class Step:
    """A finished step. Its values are the same on all ranks, except for the timings."""

    number: int  # from 1
    indices: StepIndices  # the samples that the step used, and its epoch
    loss: float  # the summed loss of all ranks, divided by `denominator`
    sums: Mapping[str, float]  # the model's other sums, over all ranks
    denominator: float  # the terms of the loss, such as the labelled tokens of all ranks
    items: float  # the tokens or images of all ranks
    lr: float  # the one applied
    grad_norm: float  # before clipping
    skipped: bool  # not finite, or a spike, so no update was made
    last: bool
    metrics: Mapping[str, float]  # seconds, seconds_left, <unit>_per_s; on a GPU also mfu and peak_memory_gib
    stopping: bool = False  # a signal came: the run saves and ends after this step

    def every(self, interval: int) -> bool:
        """Whether the step's number is a multiple of `interval`, or it is the last."""
        return self.last or self.number % interval == 0
