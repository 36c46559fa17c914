"""A model and its optimiser spread over the ranks, by PyTorch's DDP or FSDP2."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.errors import UserError
from common.group import Group
from common.optim import Adam, Optimizer
from common.state import State
from quintet_kernels import accumulate_in_place, cached_weights

BUCKET_MB = 128


def shard_count(engine: str, size: int, local_size: int) -> int:
    """Over how many ranks one copy of the model is spread."""
    if engine == "hsdp" and size % local_size:
        raise UserError(f"--engine hsdp needs nodes of one size, but {size} ranks do not divide by {local_size}.")
    return {"ddp": 1, "fsdp": size, "hsdp": local_size}[engine]


class Engine:
    """`model` is the bare module, with DTensor parameters if it is sharded; `wrapped` is the one to call."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], adam: Adam, group: Group, kind: str) -> None:
        world, device = group.world, group.device
        self.model, self.group = model, group
        self.wrapped: Any = model
        self.sharded = kind != "ddp" and world.size > 1
        self.shards = shard_count(kind, world.size, world.local_size)
        if self.sharded:
            self._shard(blocks)
        elif world.size > 1:
            ids = [device.index] if device.type == "cuda" else None
            unsynced: Any = {"forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers": False}
            self.wrapped = DistributedDataParallel(
                model, ids, bucket_cap_mb=BUCKET_MB, gradient_as_bucket_view=True, **unsynced
            )
        params = {name: param for name, param in model.named_parameters() if param.requires_grad}
        self.optimizer = Optimizer(adam, params, device, self.sharded)

    def _shard(self, blocks: list[nn.Module]) -> None:
        if torch.__version__ < "2.7":
            raise UserError(f"--engine fsdp and hsdp need torch 2.7 or later; this is {torch.__version__}.")
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        copies = self.group.world.size // self.shards
        shape, names = ((copies, self.shards), ("replicate", "shard")) if copies > 1 else ((self.shards,), ("shard",))
        mesh = init_device_mesh(self.group.device.type, shape, mesh_dim_names=names)
        for module in [*blocks, self.model]:
            fully_shard(module, mesh=mesh)

    def still_weights(self) -> AbstractContextManager[None]:
        """Around passes between two updates. A cache of whole weights would undo sharding."""
        return nullcontext() if self.sharded else cached_weights()

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        """Around one forward and backward. DDP syncs during the last backward; FSDP2 reduces every one."""
        ddp = self.wrapped is not self.model
        with (
            self.wrapped.no_sync() if ddp and not last else nullcontext(),
            accumulate_in_place(not self.sharded and not (ddp and last)),
        ):
            yield

    def totals(self, sums: Tensor) -> tuple[list[float], float]:
        """`sums` over all ranks, and the gradient's norm. This is the step's one wait for the device."""
        square = self.optimizer.square_norm() * (self.shards / self.group.world.size)
        values = torch.cat([sums.double(), square[None]])
        if self.group.world.size > 1:
            td.all_reduce(values)
        *totals, square_norm = values.tolist()
        return totals, square_norm**0.5

    def reshard(self) -> None:
        """After a forward without a backward, FSDP2 leaves the root's weights gathered."""
        if self.sharded:
            self.wrapped.reshard()

    def restore_moments(self, state: State) -> None:
        for name, param in self.optimizer.params.items():
            if name in state.exp_avg:
                moments = (self._like(part[name], param) for part in (state.exp_avg, state.exp_avg_sq))
                self.optimizer.restore(name, next(moments), next(moments), state.updates)

    def _like(self, whole: Tensor, param: Any) -> Tensor:
        x = whole.to(self.group.device, torch.float32, copy=True).contiguous()
        if not self.sharded:
            return x
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(x, param.device_mesh, param.placements, src_data_rank=None).clone()

    def on_host(self, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
        """Whole copies in rank 0's host memory, gathered one at a time; nothing on the other ranks. All must call."""
        copies = {}
        for name, tensor in tensors.items():
            whole = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()
            if self.group.world.main:
                copies[name] = whole.to("cpu", copy=True)
        return copies
