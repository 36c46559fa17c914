"""What a trainer hands the loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.cli.report_to import Service
from common.data.feed import Feed
from common.train.optim import Adam
from quintet_kernels import Plan, Shapes


@dataclass(frozen=True)
class Job:
    """A model, its data and its optimiser. `recompute` below means activation checkpointing."""

    # build(plan, recompute) makes a model with fresh fp32 weights on the default device, which may be `meta`.
    # Its forward(**batch.inputs) returns the loss summed over the batch, and a dict of other scalar sums to log.
    build: Callable[[Plan, bool], nn.Module]
    blocks: Callable[[Any], list[nn.Module]]  # the modules that FSDP2 gathers one at a time
    feed: Feed  # the data: its order, and how a micro-batch is loaded
    adam: Adam
    steps: int
    seed: int
    identity: Mapping[str, Any]  # JSON about model and data; a resumed run must match it
    settings: Mapping[str, Any]  # all values in force: printed, saved, and compared on resume
    batch: str  # the effective batch, in words
    epochs: float
    activations: Callable[[Plan, bool], int]  # bytes for the largest micro-batch, given (plan, recompute)
    smaller_batch: str  # flags that halve the micro-batch and keep the global batch; "" if there are none
    unit: str = "tokens"  # what Batch.items counts
    flops: float = 0.0  # of forward and backward, for one item
    pretrained: Callable[[], Mapping[str, Tensor]] | None = None  # some or all weights of a new run
    wants_fp8: bool = False
    mx: bool = False  # the config asks for MXFP8
    loader_workers: int = 0
    board: Path | None = None  # TensorBoard's folder
    skips_count: bool = True  # whether a skipped update still takes a step number
    loss_scale: Mapping[str, float] = field(default_factory=dict)  # fields of optim.LossScale, for fp16
    shapes: Shapes | None = None  # at which kernels race on a GPU; without them, a sample model's are only checked
    services: tuple[Service, ...] = ()  # the trackers beside TensorBoard
    # Weights that never train, such as the base under LoRA. They are read from here at each start, and never saved.
    frozen: Callable[[], Mapping[str, Tensor]] | None = None
    banner: tuple[str, ...] = ()  # the trainer's own lines of the plan
    items_per_step: int | None = None  # if it is constant; a checkpoint's step then tells how many it has seen
    graphs: bool = False  # the model has sections for CUDA graphs, and is small enough to wait for the host
