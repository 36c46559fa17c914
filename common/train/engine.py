"""A model and its optimiser spread over the ranks, by PyTorch's DDP or FSDP2."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.cli.errors import UserError
from common.cluster.group import Group
from common.formats.resume_state import State
from common.train.optim import Adam, Optimizer
from quintet_kernels import accumulate_in_place, cached_weights
from quintet_kernels.toolchain import torch_release

BUCKET_MB = 128


def shard_count(engine: str, size: int, local_size: int) -> int:
    """Over how many ranks one copy of the model is spread."""
    if engine == "hsdp" and size % local_size:
        raise UserError(f"--engine hsdp needs nodes of one size, but {size} ranks do not divide by {local_size}.")
    return {"ddp": 1, "fsdp": size, "hsdp": local_size}[engine]


class Engine:
    """`model` is the bare module, with DTensor parameters if it is sharded; `wrapped` is the one to call."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], adam: Adam, group: Group, kind: str) -> None:
        world = group.world
        self.model = model
        self.group = group
        self.wrapped: Any = model
        self.sharded = kind != "ddp" and world.size > 1
        self.shards = shard_count(kind, world.size, world.local_size)
        self._grads_in_buckets = False
        self._exchanges = True  # whether DDP's hook all-reduces
        self._all_reduces: list[Any] = []
        if self.sharded:
            self._shard(blocks)
        elif world.size > 1:
            self._replicate()
        params = {name: param for name, param in model.named_parameters() if param.requires_grad}
        self.optimizer = Optimizer(adam, params, group.device, self.sharded)

    def _replicate(self) -> None:
        device = self.group.device
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in torch 2.13
        sync_buffers = "forward_sync_buffers" if renamed else "broadcast_buffers"
        no_buffer_sync: Any = {sync_buffers: False}
        self.wrapped = DistributedDataParallel(
            self.model,
            device_ids=[device.index] if device.type == "cuda" else None,
            bucket_cap_mb=BUCKET_MB,
            gradient_as_bucket_view=True,
            **no_buffer_sync,
        )
        # A lambda, because DDP refuses a hook whose annotations are strings.
        self.wrapped.register_comm_hook(None, lambda _, bucket: self._average(bucket.buffer()))

    def _average(self, bucket: Tensor) -> torch.futures.Future[Tensor]:
        """DDP's own exchange of a bucket of gradients, except that the all-reduce is kept for `_release_buckets`."""
        if not self._exchanges:
            unchanged: torch.futures.Future[Tensor] = torch.futures.Future()
            unchanged.set_result(bucket)
            return unchanged
        work: Any = td.all_reduce(bucket.div_(self.group.world.size), async_op=True)
        self._all_reduces.append(work)
        return work.get_future().then(lambda future: future.value()[0])

    def _release_buckets(self) -> None:
        """NCCL holds a tensor until its all-reduce is waited for, which blocks only the stream, not the host.

        DDP's first bucket has all gradients, and is then replaced by smaller ones: held, it would cost as much again.
        """
        for work in self._all_reduces:
            work.wait()
        self._all_reduces.clear()

    def _shard(self, blocks: list[nn.Module]) -> None:
        if torch_release() < (2, 7):
            raise UserError(f"--engine fsdp and hsdp need torch 2.7 or later; this is {torch.__version__}.")
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        device_type = self.group.device.type
        replicas = self.group.world.size // self.shards
        if replicas > 1:
            mesh = init_device_mesh(device_type, (replicas, self.shards), mesh_dim_names=("replicate", "shard"))
        else:
            mesh = init_device_mesh(device_type, (self.shards,), mesh_dim_names=("shard",))
        for module in [*blocks, self.model]:
            fully_shard(module, mesh=mesh)

    def still_weights(self) -> AbstractContextManager[None]:
        """The weight cache: inside it, each weight is cast or quantised once. Use it between two updates.

        A sharded model has none, because a cache of whole weights would undo the sharding.
        """
        return nullcontext() if self.sharded else cached_weights()

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        """Around one forward and backward. DDP syncs during the last backward; FSDP2 reduces every one."""
        if self.wrapped is self.model:
            with accumulate_in_place(not self.sharded):
                yield
        elif last or not self._grads_in_buckets:
            # Only a pass that DDP sees makes each gradient a view of its buckets; until then it is a second copy.
            # So DDP also sees a process's first pass, but exchanges nothing in it, which leaves every value as it is.
            self._exchanges = last
            self._grads_in_buckets = True
            with accumulate_in_place(False):
                yield
        else:
            with self.wrapped.no_sync(), accumulate_in_place():
                yield

    def totals(self, sums: Tensor) -> tuple[list[float], float]:
        """`sums` over all ranks, and the gradient's norm. This is the step's one wait for the device."""
        self._release_buckets()
        # Every replica holds the same gradients, so each adds only its share of their squared norm.
        local_square_norm = self.optimizer.square_norm() * (self.shards / self.group.world.size)
        values = torch.cat([sums.double(), local_square_norm[None]])
        if self.group.world.size > 1:
            td.all_reduce(values)
        *totals, square_norm = values.tolist()
        return totals, square_norm**0.5

    def reshard(self) -> None:
        """After a forward without a backward, FSDP2 leaves the root's weights gathered."""
        if self.sharded:
            self.wrapped.reshard()

    def restore_moments(self, state: State) -> None:
        """Loads Adam's state from a resume state or checkpoint."""
        for name, param in self.optimizer.params.items():
            if name in state.exp_avg:
                exp_avg = self._placed_like(state.exp_avg[name], param)
                exp_avg_sq = self._placed_like(state.exp_avg_sq[name], param)
                self.optimizer.restore(name, exp_avg, exp_avg_sq, state.updates)

    def _placed_like(self, whole: Tensor, param: Any) -> Tensor:
        """An fp32 copy of `whole` on the device, sharded as `param` is."""
        copy = whole.to(self.group.device, torch.float32, copy=True).contiguous()
        if not self.sharded:
            return copy
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(copy, param.device_mesh, param.placements, src_data_rank=None).clone()

    def on_host(self, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
        """Whole copies in rank 0's host memory, gathered one at a time; nothing on the other ranks. All must call."""
        copies = {}
        for name, tensor in tensors.items():
            whole = tensor.detach()
            if hasattr(whole, "full_tensor"):  # a DTensor
                whole = whole.full_tensor()
            if self.group.world.main:
                copies[name] = whole.to("cpu", copy=True)
        return copies
