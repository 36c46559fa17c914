"""Starts a node's workers: `python -m common.workers --nproc_per_node 8 -m MODULE ...`.

Unlike torchrun, which kills its workers 30 s after a signal, it waits for as long as their save takes.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence

from common import log
from common.config import Parser
from common.dist import Node, find_node
from common.errors import Stopped, UserError, run_command
from common.signals import STOP_SIGNALS

GRACE_SECONDS = 15  # for the others to report a failure themselves


def free_port(candidates: Iterable[int] = ()) -> int:
    """The first candidate that can be bound. The default ones lie below those that the system hands to any socket."""
    for port in candidates or random.SystemRandom().sample(range(20000, 30000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise UserError("no free port was found. Set MASTER_PORT.")


def start_workers(node: Node, module: str, argv: Sequence[str]) -> int:
    """Runs `python -m module argv` once for each worker, passes signals on, and returns the first failure's status."""
    shared = {
        "OMP_NUM_THREADS": str(max(1, min(8, (os.cpu_count() or 1) // node.workers))),
        **os.environ,
        "WORLD_SIZE": str(node.workers * node.nodes),
        "LOCAL_WORLD_SIZE": str(node.workers),
        "MASTER_ADDR": node.host,
        "MASTER_PORT": str(node.port or free_port()),
        "QUINTET_LAUNCHER": node.launcher,
    }
    workers: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        for local in range(node.workers):
            env = {**shared, "RANK": str(node.node_rank * node.workers + local), "LOCAL_RANK": str(local)}
            workers.append(subprocess.Popen([sys.executable, "-m", module, *argv], env=env))
        return _wait(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait(workers: Sequence[subprocess.Popen[bytes]]) -> int:
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        codes = [worker.poll() for worker in workers]
        for local, code in enumerate(codes):
            if code and code != Stopped.status and not status:
                status, deadline = code if code > 0 else 128 - code, time.monotonic() + GRACE_SECONDS
                if code < 0:
                    log.note(f"error: worker {local} was killed by {signal.Signals(-code).name}.")
        if None not in codes:
            return status or max(code or 0 for code in codes)
        time.sleep(0.05)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("common.workers", __doc__)
    names = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port")
    for name in names:
        parser.add_argument(f"--{name}", help=f"As for torchrun; the default is ${name.upper()} or its Arnold twin.")
    parser.add_argument("-m", dest="command", nargs=argparse.REMAINDER, help="The module, then its arguments.")
    flags = parser.read(argv)
    given = {name.upper(): getattr(flags, name) for name in names if getattr(flags, name)}
    node = find_node({**os.environ, **given})
    if node is None or not flags.command:
        raise UserError("give --nproc_per_node N and -m MODULE, in a process that is not itself a worker.")
    return start_workers(node, flags.command[0], flags.command[1:])


if __name__ == "__main__":
    run_command(main)
