"""An estimate of the GPU memory that a rank needs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from common.models.decoder import Decoder, LanguageModel
from common.train import sharding
from common.train.job import Job
from common.train.muon import hidden_matrices
from quintet_kernels import Plan

USABLE_SHARE = 0.95  # the rest goes to the CUDA context, NCCL's buffers and fragments


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    state: int  # weights, gradients and the optimiser's slots
    copies: int  # 8- or 16-bit weights, or those that FSDP2 has gathered
    activations: int
    build: int = 0  # a model that cannot start on `meta` is built whole before it is sharded

    @property
    def total(self) -> int:
        return max(self.build, self.state + self.copies + self.activations)


def _param_count(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _copied_params(model: nn.Module, plan: Plan) -> int:
    """Parameters that get a working copy: not an embedding that enters no product, nor what has the right type."""
    lookup_only: set[nn.Parameter] = set()
    for module in model.modules():
        is_head = isinstance(module, LanguageModel) and module.config.tied
        if isinstance(module, Decoder) and not is_head:
            lookup_only.update(module.embedding.parameters())
    total = 0
    for param in model.parameters():
        if param not in lookup_only and (plan.fp8 or param.dtype != plan.dtype):
            total += param.numel()
    return total


def _slot_bytes(job: Job, model: nn.Module, engine: str, ranks: int, muon: bool) -> int:
    """The optimiser's state on the rank that owns the most of it, before FSDP2 shards it."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    matrices = hidden_matrices(model, job.blocks(model)) if muon else {}
    owners = sharding.update_owners(params, matrices, engine, ranks)
    by_owner: Counter[int | None] = Counter()
    for name, size in sharding.slot_bytes(params, matrices).items():
        by_owner[owners.get(name)] += size
    on_every_rank = by_owner.pop(None, 0)
    return on_every_rank + max(by_owner.values(), default=0)


def estimate(
    job: Job,
    model: nn.Module,
    plan: Plan,
    recompute: bool,
    shards: int,
    engine: str = "ddp",
    ranks: int = 1,
    muon: bool = False,
) -> Memory:
    """`recompute` is activation checkpointing. `shards` is the number of ranks that share one copy of the model."""
    state = _slot_bytes(job, model, engine, ranks, muon)
    for param in model.parameters():
        state += param.numel() * (8 if param.requires_grad else param.element_size())  # a weight and its gradient
    blocks = [_param_count(block) for block in job.blocks(model)]
    build = 0
    if shards > 1:  # the root and two blocks are whole at a time, with their gradients
        copies = 8 * (_param_count(model) - sum(blocks) + 2 * max(blocks, default=0))
        if not sharding.can_start_on_meta(model):
            build = sum(param.numel() * param.element_size() for param in model.parameters())
    elif plan.fp8 or plan.dtype != torch.float32:  # one in 16 bits, or two in 8
        copies = 2 * _copied_params(model, plan)
    else:
        copies = 0
    return Memory(state=state // shards, copies=copies, activations=job.activations(plan, recompute), build=build)


def advice(job: Job, recompute: bool, engine: str, ranks: int) -> str:
    """The flags that lower memory and leave the result alone."""
    flags = []
    if job.smaller_batch:
        flags.append(job.smaller_batch)
    if not recompute:
        flags.append("--recompute true")
    if engine == "ddp" and ranks > 1:
        flags.append("--engine zero1")
    elif engine != "fsdp" and ranks > 1:
        flags.append("--engine fsdp")
    if not flags:
        return "Use more GPUs with --engine fsdp, or shorter sequences."
    return f"These keep the global batch and need less: {'; or '.join(flags)}."
