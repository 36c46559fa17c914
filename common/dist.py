"""Who this process is among its peers, from the launcher's environment. Pure: nothing here starts anything."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from common.errors import UserError

DEFAULT_PORT = 29500
MAX_HOSTS = 100_000
ARNOLD_TWINS = {
    "NPROC_PER_NODE": "ARNOLD_WORKER_GPU",
    "NNODES": "ARNOLD_WORKER_NUM",
    "NODE_RANK": "ARNOLD_ID",
    "MASTER_ADDR": "ARNOLD_WORKER_0_HOST",
    "MASTER_PORT": "ARNOLD_WORKER_0_PORT",
}
Env = Mapping[str, str]


@dataclass(frozen=True)
class World:
    launcher: str = "one process"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT

    @property
    def main(self) -> bool:
        return self.rank == 0

    @property
    def address(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"


@dataclass(frozen=True)
class Node:
    """The workers that this process has to start. Without a port, one node takes any free one."""

    workers: int
    nodes: int = 1
    node_rank: int = 0
    host: str = "127.0.0.1"
    port: int | None = None
    launcher: str = "own workers"


def _integer(env: Env, name: str, least: int = 0, default: int | None = None) -> int:
    if not env.get(name) and default is not None:
        return default
    if not env.get(name):
        raise UserError(f"{name} is not set, though the launcher's other variables are. Set it, or unset them.")
    if not env[name].strip().isdecimal() or int(env[name]) < least:
        raise UserError(f"{name} is {env[name]!r}, but must be a whole number from {least} on.")
    return int(env[name])


def _port(env: Env, name: str) -> int:
    port = _integer({name: env.get(name, "").split(",")[0]}, name, 1)  # Arnold lists several
    if port > 65535:
        raise UserError(f"{name} is {port}, but a port is at most 65535.")
    return port


def _below(name: str, value: int, limit_name: str, limit: int) -> None:
    if value >= limit:
        raise UserError(f"{name} is {value}, but {limit_name} is {limit}: these variables contradict each other.")


def expand_hosts(text: str) -> list[str]:
    """Slurm's `n[08-10,15],gpu7` as a list of names."""
    hosts: list[str] = []
    if not re.fullmatch(r"(?:[^\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+", text):
        raise UserError(f"the Slurm node list {text!r} cannot be read.")
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        pieces = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(re.split(r"[\[\]]", pattern))]
        hosts += map("".join, itertools.islice(itertools.product(*pieces), MAX_HOSTS + 1))
    if len(hosts) > MAX_HOSTS:
        raise UserError(f"the Slurm node list {text!r} is over the limit of {MAX_HOSTS:,} hosts.")
    return hosts


def _numbers(ranges: str) -> list[str]:
    spans = [(span.split("-")[0], span.split("-")[-1]) for span in ranges.split(",")]
    return [f"{n:0{len(low)}}" for low, high in spans for n in range(int(low), int(high) + 1)[: MAX_HOSTS + 1]]


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UserError(f"the address {address!r} must look like tcp://HOST:PORT, or tcp://[::1]:PORT for IPv6.")


def _torchrun(env: Env) -> World:
    rank, size, local_rank = _integer(env, "RANK"), _integer(env, "WORLD_SIZE", 1), _integer(env, "LOCAL_RANK")
    local_size = _integer(env, "LOCAL_WORLD_SIZE", 1, default=size)
    _below("RANK", rank, "WORLD_SIZE", size)
    _below("LOCAL_RANK", local_rank, "LOCAL_WORLD_SIZE", local_size)
    if local_size > size:
        raise UserError(f"LOCAL_WORLD_SIZE is {local_size}, but WORLD_SIZE is only {size}.")
    if not env.get("MASTER_ADDR"):
        raise UserError("MASTER_ADDR is not set, though RANK is. Set it to the host of rank 0.")
    launcher = env.get("QUINTET_LAUNCHER") or ("srun + torchrun" if "SLURM_STEP_ID" in env else "torchrun")
    return World(
        launcher, rank, size, local_rank, local_size, env["MASTER_ADDR"].strip("[]"), _port(env, "MASTER_PORT")
    )


def _srun(env: Env, address: str | None) -> World:
    rank, size = _integer(env, "SLURM_PROCID"), _integer(env, "SLURM_STEP_NUM_TASKS")
    _below("SLURM_PROCID", rank, "SLURM_STEP_NUM_TASKS", size)
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", str(size)))  # as in 2(x3),1
    tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
    node = _integer(env, "SLURM_NODEID", default=0)
    _below("SLURM_NODEID", node, "the number of nodes in SLURM_STEP_TASKS_PER_NODE", len(tasks))
    if address:
        host, port = split_address(address)
    else:
        host = env.get("MASTER_ADDR", "").strip("[]") or expand_hosts(env.get("SLURM_STEP_NODELIST", ""))[0]
        port = _port(env, "MASTER_PORT") if env.get("MASTER_PORT") else 20000 + _integer(env, "SLURM_JOB_ID") % 10000
    return World("srun", rank, size, _integer(env, "SLURM_LOCALID"), tasks[node], host, port)


def is_worker(env: Env) -> bool:
    """Whether a launcher started this process as one of its ranks."""
    return bool(env.get("RANK")) or ("SLURM_STEP_ID" in env and _integer(env, "SLURM_STEP_NUM_TASKS", default=1) > 1)


def find_world(env: Env, address: str | None = None) -> World:
    """This process's place. `address` is a trainer's own tcp:// flag, which counts under srun."""
    if is_worker(env):
        return _torchrun(env) if env.get("RANK") else _srun(env, address)
    if "SLURM_STEP_ID" not in env and _integer(env, "SLURM_NTASKS", default=1) > 1:
        return World(f"one process (Slurm granted {env['SLURM_NTASKS']} tasks: start them with srun)")
    return World()


def find_node(env: Env) -> Node | None:
    """What NPROC_PER_NODE, its companions or their Arnold twins ask a command to start, if anything."""
    names = {name: name if env.get(name) or not env.get(twin) else twin for name, twin in ARNOLD_TWINS.items()}
    if is_worker(env) or not (env.get(names["NPROC_PER_NODE"]) or env.get(names["NNODES"])):
        return None
    workers, nodes = _integer(env, names["NPROC_PER_NODE"], 1, 1), _integer(env, names["NNODES"], 1, 1)
    node_rank = _integer(env, names["NODE_RANK"], default=0 if nodes == 1 else None)
    _below(names["NODE_RANK"], node_rank, names["NNODES"], nodes)
    if _integer(env, "WORLD_SIZE", default=workers * nodes) not in (workers * nodes, nodes):  # some count nodes
        raise UserError(f"WORLD_SIZE is {env['WORLD_SIZE']}, but {nodes} nodes of {workers} workers are asked for.")
    host = env.get(names["MASTER_ADDR"], "").strip("[]")
    if nodes > 1 and not host:
        raise UserError(f"{names['NNODES']} is {nodes}, but MASTER_ADDR is not set. Set it to the host of node 0.")
    port = _port(env, names["MASTER_PORT"]) if env.get(names["MASTER_PORT"]) else DEFAULT_PORT if nodes > 1 else None
    launcher = "Arnold" if any(env.get(twin) for twin in ARNOLD_TWINS.values()) else Node.launcher
    return Node(workers, nodes, node_rank, host or Node.host, port, launcher)
