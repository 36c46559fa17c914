"""Starts a node's workers: `python -m common.workers --nproc_per_node 8 -m MODULE ...`.

Unlike torchrun, which kills its workers 30 s after a signal, it waits for as long as their save takes.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Iterable, Sequence

from common.cli import log
from common.cli.errors import Stopped, UserError, module_command, run_command
from common.cli.flags import Parser
from common.cluster.signals import STOP_SIGNALS, end_with_parent
from common.dist import Node, find_node

GRACE_SECONDS = 15  # after one worker fails, the others get this long to report their own errors


def free_port(candidates: Iterable[int] = ()) -> int:
    """The first candidate port that can be bound. By default they are random, and below the ephemeral range."""
    for port in candidates or random.SystemRandom().sample(range(20000, 30000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise UserError("no free port was found. Set MASTER_PORT.")


def start_workers(node: Node, module: str, argv: Sequence[str]) -> int:
    """Runs `python -m module argv` once for each worker, forwards signals, and returns the first failure's status."""
    cores_per_worker = (os.cpu_count() or 1) // node.workers
    shared_env = {
        "OMP_NUM_THREADS": str(max(1, min(8, cores_per_worker))),  # first, so that the user's value wins
        **os.environ,
        "WORLD_SIZE": str(node.workers * node.nodes),
        "LOCAL_WORLD_SIZE": str(node.workers),
        "MASTER_ADDR": node.host,
        "MASTER_PORT": str(node.port or free_port()),
        "QUINTET_LAUNCHER": node.launcher,
    }
    workers: list[subprocess.Popen[bytes]] = []
    stop_with_us = functools.partial(end_with_parent, os.getpid(), signal.SIGTERM)  # on which a worker saves

    def forward_signal(number: int, _: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    old_handlers = {}
    for number in STOP_SIGNALS:
        old_handlers[number] = signal.signal(number, forward_signal)
    try:
        for local_rank in range(node.workers):
            rank = node.node_rank * node.workers + local_rank
            env = {**shared_env, "RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            workers.append(subprocess.Popen([*module_command(module), *argv], env=env, preexec_fn=stop_with_us))
        return _wait(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def _wait(workers: Sequence[subprocess.Popen[bytes]]) -> int:
    """Waits until all workers have ended, or until GRACE_SECONDS after the first failure. Returns the exit status."""
    status = 0
    deadline = float("inf")
    while time.monotonic() < deadline:
        codes = [worker.poll() for worker in workers]
        for local_rank, code in enumerate(codes):
            if code and code != Stopped.status and not status:  # the first failure
                deadline = time.monotonic() + GRACE_SECONDS
                if code > 0:
                    status = code
                else:
                    status = 128 - code  # as a shell reports a death by signal
                    log.note(f"error: worker {local_rank} was killed by {signal.Signals(-code).name}.")
        if None not in codes:
            return status or max(code or 0 for code in codes)
        time.sleep(0.05)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("common.workers", __doc__)
    names = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port")
    for name in names:
        value = name.rpartition("_")[2].upper() if "_per_" not in name else "COUNT"
        parser.add_argument(
            f"--{name}", metavar=value, help=f"As for torchrun; the default is ${name.upper()} or Arnold's variable."
        )
    parser.add_argument("-m", dest="command", nargs=argparse.REMAINDER, help="The module, then its arguments.")
    flags = parser.read(argv)
    given = {name.upper(): getattr(flags, name) for name in names if getattr(flags, name)}
    node = find_node({**os.environ, **given})
    if node is None or not flags.command:
        raise UserError("give --nproc_per_node N and -m MODULE, in a process that is not itself a worker.")
    return start_workers(node, flags.command[0], flags.command[1:])


if __name__ == "__main__":
    run_command(main)
