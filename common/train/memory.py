"""How much memory a rank needs, by calculation."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from common.models.decoder import Decoder, LanguageModel
from common.train.job import Job
from quintet_kernels import Plan

USABLE_SHARE = 0.95  # the rest goes to the CUDA context, NCCL's buffers and fragments


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    state: int  # weights, gradients and Adam's moments
    copies: int  # 8- or 16-bit weights, or those that FSDP2 has gathered
    activations: int

    @property
    def total(self) -> int:
        return self.state + self.copies + self.activations


def _count(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _only_looked_up(model: nn.Module) -> int:
    """Parameters of embeddings that are not also a head. They enter no product, and so get no working copy."""
    total = 0
    for module in model.modules():
        is_head = isinstance(module, LanguageModel) and module.config.tied
        if isinstance(module, Decoder) and not is_head:
            total += _count(module.embedding)
    return total


def estimate(job: Job, model: nn.Module, plan: Plan, recompute: bool, shards: int) -> Memory:
    state = sum(param.numel() * (16 if param.requires_grad else 4) for param in model.parameters())
    blocks = [_count(block) for block in job.blocks(model)]
    if shards > 1:  # the root and two blocks are whole at a time, with their gradients
        copies = 8 * (_count(model) - sum(blocks) + 2 * max(blocks, default=0))
    elif plan.fp8 or plan.dtype != torch.float32:  # one in 16 bits, or two in 8
        copies = 2 * (_count(model) - _only_looked_up(model))
    else:
        copies = 0
    return Memory(state // shards, copies, job.activations(plan, recompute))


def advice(job: Job, recompute: bool, engine: str, ranks: int) -> str:
    """The flags that lower memory and leave the result alone."""
    ways = [
        job.smaller_batch,
        "" if recompute else "--recompute true",
        "--engine fsdp" * (engine != "fsdp" and ranks > 1),
    ]
    if not any(ways):
        return "Use more GPUs with --engine fsdp, or shorter sequences."
    return f"These keep the global batch and need less: {'; or '.join(filter(None, ways))}."
