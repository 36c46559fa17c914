"""This process's rank, the world size and the rendezvous address, read from the launcher's environment variables.

The launchers are torchrun, Slurm's srun, Arnold and `common.workers`. Nothing here starts a process or opens a socket.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from common.cli.errors import UserError

DEFAULT_PORT = 29500
MAX_HOSTS = 100_000
# For each of torchrun's variables, the one that the Arnold platform sets in its place.
ARNOLD_NAMES = {
    "NPROC_PER_NODE": "ARNOLD_WORKER_GPU",
    "NNODES": "ARNOLD_WORKER_NUM",
    "NODE_RANK": "ARNOLD_ID",
    "MASTER_ADDR": "ARNOLD_WORKER_0_HOST",
    "MASTER_PORT": "ARNOLD_WORKER_0_PORT",
}
Env = Mapping[str, str]


@dataclass(frozen=True)
class World:
    """One process's place in a distributed run. `size` is the world size; `host` and `port` are rank 0's."""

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
        """The `init_method` for torch.distributed."""
        if ":" in self.host:  # IPv6
            return f"tcp://[{self.host}]:{self.port}"
        return f"tcp://{self.host}:{self.port}"


@dataclass(frozen=True)
class Node:
    """The worker processes that this process has to start. Without a port, a single node takes any free one."""

    workers: int
    nodes: int = 1
    node_rank: int = 0
    host: str = "127.0.0.1"
    port: int | None = None
    launcher: str = "own workers"


def _integer(env: Env, name: str, least: int = 0, default: int | None = None) -> int:
    """The variable as a whole number. Without a `default`, it must be set."""
    text = env.get(name)
    if not text:
        if default is not None:
            return default
        raise UserError(f"{name} is not set, though the launcher's other variables are. Set it, or unset them.")
    if not text.strip().isdecimal() or int(text) < least:
        raise UserError(f"{name} is {text!r}, but must be a whole number from {least} on.")
    return int(text)


def _port(env: Env, name: str) -> int:
    first = env.get(name, "").split(",")[0]  # Arnold lists several
    port = _integer({name: first}, name, least=1)
    if port > 65535:
        raise UserError(f"{name} is {port}, but a port is at most 65535.")
    return port


def _require_below(name: str, value: int, limit_name: str, limit: int) -> None:
    if value >= limit:
        raise UserError(f"{name} is {value}, but {limit_name} is {limit}: these variables contradict each other.")


def expand_hosts(text: str) -> list[str]:
    """Slurm's `n[08-10,15],gpu7` as a list of names."""
    if not re.fullmatch(r"(?:[^\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+", text):
        raise UserError(f"the Slurm node list {text!r} cannot be read.")
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):  # split at the commas outside brackets
        choices = []
        for index, piece in enumerate(re.split(r"[\[\]]", pattern)):
            in_brackets = index % 2 == 1
            choices.append(_expand_ranges(piece) if in_brackets else [piece])
        for pieces in itertools.islice(itertools.product(*choices), MAX_HOSTS + 1):
            hosts.append("".join(pieces))
    if not hosts:
        raise UserError(f"the Slurm node list {text!r} names no host.")
    if len(hosts) > MAX_HOSTS:
        raise UserError(f"the Slurm node list {text!r} is over the limit of {MAX_HOSTS:,} hosts.")
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    """`08-10,15` as 08, 09, 10 and 15. Each number is zero-padded to the width of its range's start."""
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        if last and int(last) < int(first):
            raise UserError(f"the Slurm node list has the range [{span}], which runs backwards.")
        for number in range(int(first), int(last or first) + 1)[: MAX_HOSTS + 1]:
            numbers.append(f"{number:0{len(first)}}")
    return numbers


def split_address(address: str) -> tuple[str, int]:
    """The host and the port of `tcp://HOST:PORT`."""
    try:
        parts = urlsplit(address)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UserError(f"the address {address!r} must look like tcp://HOST:PORT, or tcp://[::1]:PORT for IPv6.")


def _torchrun_world(env: Env) -> World:
    """From torchrun's variables, which `common.workers` sets too."""
    rank = _integer(env, "RANK")
    size = _integer(env, "WORLD_SIZE", least=1)
    local_rank = _integer(env, "LOCAL_RANK")
    local_size = _integer(env, "LOCAL_WORLD_SIZE", least=1, default=size)
    _require_below("RANK", rank, "WORLD_SIZE", size)
    _require_below("LOCAL_RANK", local_rank, "LOCAL_WORLD_SIZE", local_size)
    if local_size > size:
        raise UserError(f"LOCAL_WORLD_SIZE is {local_size}, but WORLD_SIZE is only {size}.")
    if not env.get("MASTER_ADDR"):
        raise UserError("MASTER_ADDR is not set, though RANK is. Set it to the host of rank 0.")
    launcher = "srun + torchrun" if "SLURM_STEP_ID" in env else "torchrun"
    return World(
        launcher=env.get("QUINTET_LAUNCHER") or launcher,
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=local_size,
        host=env["MASTER_ADDR"].strip("[]"),
        port=_port(env, "MASTER_PORT"),
    )


def _tasks_per_node(text: str) -> list[int]:
    """Slurm's `2(x3),1` as [2, 2, 2, 1]."""
    tasks = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        tasks += [int(count)] * int(repeats or 1)
    return tasks


def _srun_rendezvous(env: Env, address: str | None) -> tuple[str, int]:
    """Rank 0's host and port. Unless they are given, every task derives the same ones from the Slurm job."""
    if address:
        return split_address(address)
    host = env.get("MASTER_ADDR", "").strip("[]")
    if not host:
        host = expand_hosts(env.get("SLURM_STEP_NODELIST", ""))[0]
    if env.get("MASTER_PORT"):
        return host, _port(env, "MASTER_PORT")
    step = _integer(env, "SLURM_STEP_ID", default=0)  # steps of one job may run side by side
    return host, 20000 + (_integer(env, "SLURM_JOB_ID") + 997 * step) % 10000


def _srun_world(env: Env, address: str | None) -> World:
    """From Slurm's variables, where srun starts one task for each rank."""
    rank = _integer(env, "SLURM_PROCID")
    size = _integer(env, "SLURM_STEP_NUM_TASKS")
    _require_below("SLURM_PROCID", rank, "SLURM_STEP_NUM_TASKS", size)
    tasks = _tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", str(size)))
    node = _integer(env, "SLURM_NODEID", default=0)
    _require_below("SLURM_NODEID", node, "the number of nodes in SLURM_STEP_TASKS_PER_NODE", len(tasks))
    host, port = _srun_rendezvous(env, address)
    return World(
        launcher="srun",
        rank=rank,
        size=size,
        local_rank=_integer(env, "SLURM_LOCALID"),
        local_size=tasks[node],
        host=host,
        port=port,
    )


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _in_interactive_shell(env: Env) -> bool:
    """Whether this command was typed in the shell of `srun --pty`, whose variables it has only inherited.

    The tasks of an srun typed there inherit SLURM_PTY_PORT too, but they have no terminal.
    """
    is_the_task = env.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in env and not is_the_task and _has_terminal()


def _is_srun_task(env: Env) -> bool:
    """Whether srun started this process as one of several tasks."""
    if _in_interactive_shell(env):
        return False
    return "SLURM_STEP_ID" in env and _integer(env, "SLURM_STEP_NUM_TASKS", default=1) > 1


def is_worker(env: Env) -> bool:
    """Whether a launcher started this process as one of its ranks."""
    return bool(env.get("RANK")) or _is_srun_task(env)


def is_one_machine(env: Env, world: World) -> bool:
    """Whether all ranks are known to run on this machine, so that they can meet on its loopback interface."""
    knows_local_size = world.launcher == "srun" or bool(env.get("LOCAL_WORLD_SIZE"))
    host_is_loopback = re.fullmatch(r"localhost|::1|127(\.\d+){3}", world.host) is not None
    return host_is_loopback or (knows_local_size and world.local_size == world.size)


def find_world(env: Env, address: str | None = None) -> World:
    """This process's rank and world size. `address` is a trainer's own tcp:// flag, which is used only under srun."""
    if env.get("RANK"):
        return _torchrun_world(env)
    if _is_srun_task(env):
        return _srun_world(env, address)
    outside_srun = "SLURM_STEP_ID" not in env or _in_interactive_shell(env)
    if outside_srun and _integer(env, "SLURM_NTASKS", default=1) > 1:
        return World(launcher=f"one process (Slurm granted {env['SLURM_NTASKS']} tasks: start them with srun)")
    return World()


def _variable(env: Env, name: str) -> str:
    """Which variable to read: `name`, unless only its Arnold equivalent is set."""
    if not env.get(name) and env.get(ARNOLD_NAMES[name]):
        return ARNOLD_NAMES[name]
    return name


def _platform_defaults(env: Env) -> dict[str, str] | None:
    """What a platform that starts one process a node says about the nodes. None if this process is itself a worker."""
    if env.get("RANK"):  # without LOCAL_RANK it counts nodes, as on Alibaba's DLC and on Kubeflow
        if env.get("LOCAL_RANK"):
            return None
        return {"NODE_RANK": env["RANK"], "NNODES": env.get("WORLD_SIZE", "")}
    if not _is_srun_task(env):
        return {}
    world = _srun_world(env, None)
    if max(_tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", str(world.size)))) > 1:
        return None
    values = {"NODE_RANK": world.rank, "NNODES": world.size, "MASTER_ADDR": world.host, "MASTER_PORT": world.port}
    return {name: str(value) for name, value in values.items()}


def find_node(env: Env) -> Node | None:
    """The workers that NPROC_PER_NODE and NNODES, or their Arnold equivalents, ask a command to start, if any."""
    names = {name: _variable(env, name) for name in ARNOLD_NAMES}
    asked = env.get(names["NPROC_PER_NODE"]) or env.get(names["NNODES"])
    defaults = _platform_defaults(env) if asked else None
    if defaults is None:
        return None
    env = {**env, **{name: value for name, value in defaults.items() if not env.get(names[name])}}
    if "NNODES" in defaults and _is_srun_task(env) and not env.get("RANK"):
        tasks = defaults["NNODES"]
        if _integer(env, names["NNODES"]) != int(tasks):
            raise UserError(f"{names['NNODES']} is {env[names['NNODES']]}, but srun runs on {tasks} nodes.")

    # How many processes there are, and which node this is.
    workers = _integer(env, names["NPROC_PER_NODE"], least=1, default=1)
    nodes = _integer(env, names["NNODES"], least=1, default=1)
    node_rank = _integer(env, names["NODE_RANK"], default=0 if nodes == 1 else None)
    _require_below(names["NODE_RANK"], node_rank, names["NNODES"], nodes)
    world_size = _integer(env, "WORLD_SIZE", default=workers * nodes)
    if world_size not in (workers * nodes, nodes):  # some platforms put the number of nodes there
        raise UserError(f"WORLD_SIZE is {env['WORLD_SIZE']}, but {nodes} nodes of {workers} workers are asked for.")

    # Where they meet.
    host = env.get(names["MASTER_ADDR"], "").strip("[]")
    if nodes > 1 and not host:
        raise UserError(f"{names['NNODES']} is {nodes}, but MASTER_ADDR is not set. Set it to the host of node 0.")
    port = None
    if env.get(names["MASTER_PORT"]):
        port = _port(env, names["MASTER_PORT"])
    elif nodes > 1:
        port = DEFAULT_PORT

    on_arnold = any(env.get(name) for name in ARNOLD_NAMES.values())
    return Node(
        workers=workers,
        nodes=nodes,
        node_rank=node_rank,
        host=host or Node.host,
        port=port,
        launcher="Arnold" if on_arnold else Node.launcher,
    )
