"""The process group. Small collectives go over gloo on the host, so that they never make a GPU wait."""

from __future__ import annotations

import os
import re
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as td

from common.cli.errors import Halt, UserError
from common.cli.options import RunOptions
from common.cluster.hardware import require_driver
from common.cluster.host import bind_to_gpu
from common.dist import World, is_one_machine
from quintet_kernels import old_torch

T = TypeVar("T")
LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.005
LOST_PEER = re.compile(
    r"gloo/transport|Connection (closed|reset)|Timed out waiting|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|collective operation timeout"
)
SOURCE_LINE = re.compile(r"\[\S+\.(cc|cpp|h):\d+\] *")  # where in its own code gloo failed


@dataclass(frozen=True)
class Group:
    world: World = World()
    device: torch.device = torch.device("cpu")
    host: Any = None  # the gloo group; None when this process is alone
    cpus: str = ""  # those that this rank has bound itself to
    saving: Any = None  # another gloo group, for the thread that saves

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.host is None:
            return [value]
        values: list[Any] = [None] * self.world.size
        td.all_gather_object(values, value, group=self.host)
        return values

    def gather_numbers(self, *numbers: float) -> list[list[float]]:
        """For each number, its values on all ranks. One small collective."""
        local = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.host is None:
            return local[:, None].tolist()
        gathered = [torch.empty_like(local) for _ in range(self.world.size)]
        td.all_gather(gathered, local, group=self.host)
        return torch.stack(gathered, 1).tolist()

    def sum(self, *numbers: float) -> list[float]:
        """Each number's sum over the ranks."""
        return [sum(values) for values in self.gather_numbers(*numbers)]

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 while the others wait. All get its result, or its error."""
        if self.host is None:
            return work()
        outcome: list[Any] = [None]
        if self.world.main:
            try:
                outcome = [work()]
            except (Halt, OSError) as error:
                outcome = [error]
        td.broadcast_object_list(outcome, 0, group=self.host)
        if isinstance(outcome[0], (Halt, OSError)):
            raise outcome[0]
        return outcome[0]


def pick_device(world: World, cpu: bool = False) -> torch.device:
    visible = 0 if cpu else torch.cuda.device_count()
    if not visible:
        return torch.device("cpu")
    require_driver()
    if visible == 1 and world.launcher == "srun":  # Slurm may bind each task to one device
        return torch.device("cuda", 0)
    too_many_ranks = "LOCAL_WORLD_SIZE" in os.environ and world.local_size > visible
    if world.local_rank >= visible or too_many_ranks:
        raise UserError(
            f"{world.local_size} ranks run on this node, but it shows {visible} GPUs. "
            "Start fewer, or check CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES."
        )
    return torch.device("cuda", world.local_rank)


def _open_store(world: World, timeout: timedelta) -> Any:
    """The ranks' key-value store. It has no password, so on one machine it listens only on loopback."""
    torchrun_holds_port = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    is_server = world.main and not torchrun_holds_port
    is_private = is_one_machine(os.environ, world) and not torchrun_holds_port
    host = LOOPBACK if is_private else world.host
    options: dict[str, Any] = {"is_master": is_server, "timeout": timeout, "wait_for_workers": False}
    try:
        if is_server and is_private and not old_torch.IS_OLD:  # by itself torch listens on every interface
            options["master_listen_fd"] = socket.create_server((host, world.port)).detach()
        return td.TCPStore(host, world.port, world_size=world.size, **options)
    except (RuntimeError, OSError) as error:
        seconds = timeout.total_seconds()
        problem = "cannot listen on" if is_server else f"waited {seconds:g} s (--join_seconds) for rank 0 at"
        raise UserError(f"rank {world.rank} {problem} {world.address}: {str(error).splitlines()[0]}") from None


def _invite_ranks(store: Any, world: World, seconds: float) -> str:
    """Rank 0's side of the handshake. A greeting may be left from an earlier start, so it answers until one returns."""
    prefix = uuid.uuid4().hex
    deadline = time.monotonic() + seconds
    store.set(f"{prefix}/size-0", str(world.size))
    for rank in range(1, world.size):
        while not (size := store.add(f"{prefix}/size-{rank}", 0)):  # `add` reads a key without waiting for it
            if time.monotonic() > deadline:
                raise UserError(
                    f"rank {rank} of {world.size} did not reach {world.address} within {seconds:g} s "
                    "(--join_seconds). Check that every node started, with the same address and number of ranks."
                )
            greeting = store.add(f"quintet/greetings-{rank}", 0)
            store.set(f"quintet/answer-{rank}-{greeting}", prefix)
            time.sleep(POLL_SECONDS)
        if size != world.size:
            raise UserError(f"rank 0 expects {world.size} ranks, but rank {rank} expects {size}.")
    return prefix


def _greet_rank_0(store: Any, world: World, seconds: float) -> str:
    greeting = store.add(f"quintet/greetings-{world.rank}", 1)
    try:
        prefix = store.get(f"quintet/answer-{world.rank}-{greeting}").decode()
        size = int(store.get(f"{prefix}/size-0"))
    except RuntimeError:
        raise UserError(
            f"rank {world.rank} got no answer from rank 0 at {world.address} within {seconds:g} s (--join_seconds). "
            "Check that every node started, with the same address and number of ranks."
        ) from None
    store.add(f"{prefix}/size-{world.rank}", world.size)
    if size != world.size:
        raise UserError(f"rank {world.rank} expects {world.size} ranks, but rank 0 expects {size}.")
    return prefix


def _rendezvous(world: World, seconds: float) -> Any:
    """A store that all ranks have reached, or an error that names one that did not.

    torchrun's store outlives a restart, and its nodes count their restarts apart. So rank 0 hands out a new prefix
    for the keys at each start.
    """
    store = _open_store(world, timedelta(seconds=seconds))
    handshake = _invite_ranks if world.main else _greet_rank_0
    return td.PrefixStore(handshake(store, world, seconds), store)


def _host_group(world: World, timeout: timedelta) -> Any:
    try:
        return td.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise _gloo_failure(world, error) from None


def _gloo_failure(world: World, error: RuntimeError) -> Halt:
    return Halt(
        f"rank {world.rank} cannot connect to the others over gloo: {str(error).splitlines()[0]} "
        "gloo listens on the address of the host's name, which in a container is often loopback. "
        "Set GLOO_SOCKET_IFNAME to the interface between the nodes, such as eth0."
    )


def explained(world: World, error: RuntimeError) -> Halt | None:
    """A failed collective in the user's terms, or None for any other error."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    if LOST_PEER.search(str(error)):
        cause = SOURCE_LINE.sub("", " ".join(lines)).split(". ")[0].rstrip(".")
        return Halt(
            f"rank {world.rank} lost a peer, which died or did not answer ({cause}). "
            "Run the same command to go on from the last saved state."
        )
    if "NCCL" not in str(error):
        return None
    # NCCL's first line names only a place in torch's source. The kind of error and its cause follow.
    advice = "Set NCCL_DEBUG=INFO to see more."
    if "Duplicate GPU" in str(error):
        advice = "Each rank needs a GPU of its own: start fewer tasks, or ask Slurm for a GPU a task."
    return Halt(f"NCCL failed on rank {world.rank}: {' '.join(lines[1:] or lines)} {advice}")


@contextmanager
def joined(world: World, options: RunOptions, cpu: bool = False) -> Iterator[Group]:
    """Joins the other ranks: NCCL (RCCL on HIP) between GPUs, else gloo. A dry run joins nobody."""
    if options.dry_run:
        yield Group(world)
        return
    device = pick_device(world, cpu)
    if device.type == "cuda":
        # Rows of ever new lengths fragment fixed segments. The allocator reads this at its first use.
        if not (torch.version.hip or old_torch.IS_OLD) and "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        torch.cuda.set_device(device)
    if world.size == 1:
        yield Group(world, device)
        return

    cpus = ""
    if device.type == "cuda" and options.bind_numa and world.local_size > 1:
        cpus = bind_to_gpu(torch.cuda.get_device_properties(device))
    if is_one_machine(os.environ, world):  # else they listen on the address of the host's name
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = _rendezvous(world, options.join_seconds)
    timeout = timedelta(seconds=options.peer_seconds)
    store.set_timeout(timeout)
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        try:
            td.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
        except RuntimeError as error:
            if backend == "gloo":
                raise _gloo_failure(world, error) from None
            raise
        yield Group(world, device, host=_host_group(world, timeout), cpus=cpus, saving=_host_group(world, timeout))
    except RuntimeError as error:
        halt = explained(world, error)
        if halt is None:
            raise
        raise halt from None
    finally:
        if td.is_initialized() and backend == "gloo":  # NCCL's shutdown would wait for a dead peer
            td.destroy_process_group()
    if td.is_initialized():
        td.destroy_process_group()
