"""A model and its optimizer spread over the ranks, by PyTorch's DDP or FSDP2.

ddp    Each rank holds everything. The gradients are averaged once a step.
zero1  As ddp, but each parameter has an owner, which alone keeps its optimizer state, updates it and broadcasts it.
fsdp   Each rank holds some rows of everything. A block's weights are gathered for each pass.
hsdp   As fsdp within a node, and as ddp between nodes.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.cli.errors import UserError
from common.cluster.group import Group
from common.resume.state import State
from common.train import sharding
from common.train.muon import Muon, MuonSettings, hidden_matrices
from common.train.optim import AdamW, Optimizer
from quintet_kernels import Plan, accumulate_in_place, cached_weights, graphs, overlap_with_nccl
from quintet_kernels.old_torch import torch_release

BUCKET_MB = 128


def shard_count(engine: str, size: int, local_size: int) -> int:
    """Over how many ranks one copy of the model is spread."""
    if engine == "hsdp" and size % local_size:
        raise UserError(f"--engine hsdp needs nodes of one size, but {size} ranks do not divide by {local_size}.")
    return {"auto": 1, "ddp": 1, "zero1": 1, "fsdp": size, "hsdp": local_size}[engine]


class Engine:
    """`model` is the bare module, with DTensor parameters if it is sharded; `wrapped` is the one to call.

    A model to be sharded may be on `meta`, and then comes back uninitialised. The `frozen` weights are not saved.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        adamw: AdamW,
        group: Group,
        kind: str,
        plan: Plan,
        muon: MuonSettings | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        world = group.world
        self.model = model
        self.group = group
        self.plan = plan
        self._frozen = frozen
        self.wrapped: Any = model
        self.sharded = kind in sharding.SHARDS_WEIGHTS and world.size > 1
        self.shards = shard_count(kind, world.size, world.local_size)
        self.graphs: graphs.Graphs | None = None  # `autotune` sets them
        self._grads_in_buckets = False
        self._exchanges = True  # whether DDP's hook all-reduces
        self._all_reduces: list[Any] = []
        if self.sharded:
            self._shard(blocks)
        elif world.size > 1 and any(param.requires_grad for param in model.parameters()):
            self._replicate()
        params = {name: param for name, param in model.named_parameters() if param.requires_grad}
        matrices = hidden_matrices(model, blocks) if muon else {}
        self.owners = sharding.update_owners(params, matrices, kind, world.size)
        elsewhere = {name for name, owner in self.owners.items() if owner != world.rank}
        self.optimizer = Optimizer(adamw, params, group.device, self.sharded, others={*elsewhere, *matrices})
        own_matrices = {name: params[name] for name in matrices if name not in elsewhere}
        self.muon = Muon(muon, adamw, own_matrices, matrices, self.sharded) if muon else None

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
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        device_type = self.group.device.type
        replicas = self.group.world.size // self.shards
        if replicas > 1:
            mesh = init_device_mesh(device_type, (replicas, self.shards), mesh_dim_names=("replicate", "shard"))
        else:
            mesh = init_device_mesh(device_type, (self.shards,), mesh_dim_names=("shard",))
        # A padded matmul's output is a view. FSDP2 warns against changing one in place, which nothing here does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        # Blocks are gathered in the matmuls' type, and their gradients are summed in fp32. The rest stays fp32.
        dtype = torch.float32 if self.plan.plain else self.plan.dtype  # the plain model is cast by autocast
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(self.model, mesh=mesh)
        if any(param.is_meta for param in self.model.parameters()):
            buffers = dict(self.model.named_buffers())
            self.model.to_empty(device=self.group.device)
            for name, buffer in self.model.named_buffers():
                buffer.copy_(buffers[name])

    def weight_cache(self) -> AbstractContextManager[None]:
        """The weight cache: inside it, each weight is cast or quantised once. Use it between two updates.

        A sharded model has none, because a cache of whole weights would undo the sharding.
        """
        return nullcontext() if self.sharded else cached_weights()

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        """Around one forward and backward."""
        with self._gradient_sync(last), graphs.using(self.graphs), overlap_with_nccl(self.sharded):
            yield

    @contextmanager
    def _gradient_sync(self, last: bool) -> Iterator[None]:
        """DDP syncs during a step's last backward; FSDP2 reduces in every one."""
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

    def forward(self, inputs: Mapping[str, Any]) -> Any:
        """The model's forward. Calling any other of its methods would bypass DDP and FSDP2."""
        plan = self.plan
        uses_autocast = plan.plain and plan.dtype != torch.float32  # the fused ops cast for themselves
        with torch.autocast(self.group.device.type, plan.dtype) if uses_autocast else nullcontext():
            return self.wrapped(**inputs)

    def backward(self, loss: Tensor, last: bool) -> None:
        """FSDP2 exchanges during every pass, and DDP during a step's `last` backward, or after its CUDA graph."""
        ddp_overlaps = last and self.group.world.size > 1 and self.graphs is None
        with overlap_with_nccl(self.sharded or ddp_overlaps):
            loss.backward()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around forward passes in eval mode, without gradients."""
        self.model.eval()
        with torch.no_grad(), self.weight_cache():
            yield
        if self.sharded:  # after a forward without a backward, FSDP2 leaves the root's weights gathered
            self.wrapped.reshard()
        self.model.train()

    def all_reduce(self, sums: Mapping[str, Tensor]) -> tuple[dict[str, float], float]:
        """`sums` over all ranks, and the gradient's norm. This is the step's one wait for the device."""
        self._release_buckets()
        # Every replica holds the same gradients, so each adds only its share of their squared norm.
        local_square_norm = self.optimizer.square_norm() * (self.shards / self.group.world.size)
        values = torch.stack([*sums.values(), local_square_norm])
        if self.group.world.size > 1:
            td.all_reduce(values)
        *totals, square_norm = values.tolist()
        return dict(zip(sums, totals)), square_norm**0.5

    def optimizer_step(self, step: int, grad_norm: float, loss_scale: float) -> None:
        """Clips and updates, with the arguments of `Optimizer.step`. Afterwards all replicas agree."""
        self.optimizer.step(step, grad_norm, loss_scale)
        if self.muon:
            self.muon.step(step, self.optimizer.divisor(grad_norm, loss_scale))
        params = self.optimizer.params
        broadcasts: list[Any] = [
            td.broadcast(params[name].detach(), owner, async_op=True) for name, owner in self.owners.items()
        ]
        for work in broadcasts:
            work.wait()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def trained_weights(self) -> dict[str, Tensor]:
        """The tensors that a resume state holds."""
        return {name: tensor for name, tensor in self.model.state_dict().items() if name not in self._frozen}

    def optimizer_state(self) -> dict[str, dict[str, Tensor]]:
        """The optimizers' state that this rank holds, by kind and parameter."""
        moments = {kind: self.optimizer.moments(kind) for kind in ("exp_avg", "exp_avg_sq")}
        return {**moments, "momentum": self.muon.momentum if self.muon else {}}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Some or all of the model's tensors."""
        for name, tensor in self.model.state_dict().items():
            if name in weights:
                sharding.fill(tensor, weights, name)

    def load_optimizer_state(self, state: State) -> None:
        """Loads this rank's share of the optimizers' state from a resume state or checkpoint."""
        for name, param in self.optimizer.updated.items():
            if name in state.exp_avg:
                exp_avg = sharding.fill(torch.empty_like(param), state.exp_avg, name)
                exp_avg_sq = sharding.fill(torch.empty_like(param), state.exp_avg_sq, name)
                self.optimizer.restore(name, exp_avg, exp_avg_sq, state.updates)
        for name, momentum in self.optimizer_state()["momentum"].items():
            if name in state.momentum:
                sharding.fill(momentum, state.momentum, name)

    def on_host(self, tensors: Mapping[str, Any], copy: bool = True) -> dict[str, Tensor]:
        """Whole copies in rank 0's host memory, gathered one at a time; nothing on the other ranks. All must call.

        Without `copy`, a tensor that is on the host already is given as it is.
        """
        copies = {}
        for name, tensor in tensors.items():
            whole = tensor.detach()
            if hasattr(whole, "full_tensor"):  # a DTensor
                whole = whole.full_tensor()
            if self.group.world.main:
                copies[name] = whole.to("cpu", copy=copy)
        return copies

    def optimizer_state_on_host(self, kind: str, copy: bool = True) -> dict[str, Tensor]:
        """`on_host` for one kind of `optimizer_state`, some of whose tensors only their owners may have."""
        held = self.optimizer_state()[kind]
        copies = self.on_host({name: tensor for name, tensor in held.items() if name not in self.owners}, copy)
        if not self.owners:
            return copies
        for owner, names in enumerate(self.group.gather([name for name in held if name in self.owners])):
            for name in names:
                tensor = held[name] if name in held else torch.empty_like(self.optimizer.params[name])
                td.broadcast(tensor, owner)
                copies.update(self.on_host({name: tensor}, copy))
        return copies
