"""Sharding: ZeRO-1 assigns each parameter's optimizer state to one rank, and FSDP2 gives each rank some rows."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from common.resume.state import rows_of

SHARDS_WEIGHTS = ("fsdp", "hsdp")


def assign(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """A rank for each name: from the largest on, each goes to the rank that has the least so far."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, rank = loads[0]
        owners[name] = rank
        heapq.heapreplace(loads, (load + sizes[name], rank))
    return owners


def optimizer_state_bytes(params: Mapping[str, Tensor], matrices: Collection[str]) -> dict[str, int]:
    """The optimizer's state for each parameter: Muon's momentum for the `matrices`, and else Adam's two moments."""
    return {name: param.numel() * (4 if name in matrices else 8) for name, param in params.items()}


def update_owners(params: Mapping[str, Tensor], matrices: Collection[str], engine: str, ranks: int) -> dict[str, int]:
    """The parameters that one rank updates and sends to the others: under zero1 all, and under ddp Muon's."""
    if ranks == 1 or engine in SHARDS_WEIGHTS:
        return {}
    sizes = optimizer_state_bytes(params, matrices)
    return assign(sizes if engine == "zero1" else {name: sizes[name] for name in matrices}, ranks)


def local(x: Any) -> Tensor:
    """This rank's part of a tensor that FSDP2 may have sharded."""
    return x.to_local() if hasattr(x, "to_local") else x


def own_rows(tensor: Any) -> slice:
    """The rows of a DTensor that this rank has. FSDP2 splits them as `torch.chunk` does, along the mesh's last axis."""
    mesh = tensor.device_mesh
    per_rank = math.ceil(len(tensor) / mesh.shape[-1])
    start = min(len(tensor), per_rank * mesh.get_coordinate()[-1])
    return slice(start, min(len(tensor), start + per_rank))


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


@torch.no_grad()
def fill(target: Tensor, tensors: Mapping[str, Tensor], name: str) -> Tensor:
    """Copies `tensors[name]` into `target`. Of a sharded one, only this rank's rows are read."""
    values = rows_of(tensors, name, own_rows(target)) if is_sharded(target) else tensors[name]
    local(target).copy_(values)
    return target


def _initializer(model: nn.Module, name: str) -> Callable[[str, torch.Size], Tensor] | None:
    """The `initial_weight` method of the nearest module above the parameter `name` that has one."""
    while name:
        name = name.rpartition(".")[0]
        initializer = getattr(model.get_submodule(name), "initial_weight", None)
        if initializer:
            return initializer
    return None


def can_start_on_meta(meta_model: nn.Module) -> bool:
    """Whether each parameter can be initialised on its own, and each buffer has its values."""
    can_initialize = all(_initializer(meta_model, name) for name, _ in meta_model.named_parameters())
    return can_initialize and not any(buffer.is_meta for buffer in meta_model.buffers())


def initialize_weights(model: nn.Module, loaded: Collection[str]) -> None:
    """Fills the sharded parameters that are not `loaded`, one whole tensor at a time.

    They are drawn in the order in which they were built, so the weights are those of a model built on one device.
    """
    for name, param in model.named_parameters():
        initializer = _initializer(model, name)
        if initializer and name not in loaded:
            fill(param, {name: initializer(name, param.shape)}, name)
