"""What the tests of all packages share."""

import itertools
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from common import workers
from common.train.metrics import read_metrics

ROOT = Path(__file__).resolve().parent.parent
# Importing torch takes seconds, so commands are forked from a server that has done it once.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.utils.tensorboard", "torch.distributed.fsdp", "tests.support"]
)

# Each parallel worker walks its own range, so that a port is still free when the command that was given it starts.
FIRST_PORT = 10000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16)
PORTS = itertools.cycle(range(FIRST_PORT, FIRST_PORT + 500))


def free_port():
    return workers.free_port(itertools.islice(PORTS, 500))


def reference(name):
    """The folder of a trainer's reference case."""
    return Path(os.environ.get("QUINTET_REFERENCE") or ROOT / "tests" / "reference") / name


def shared(*parts):
    """A path in the folder `shared` beside the checkout. The test skips without it."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"needs {Path('..', 'shared', *parts)}, which is not part of the project")
    return path


def rows(folder, key="loss"):
    """The rows of a run's metrics.jsonl that have `key`."""
    return [row for row in read_metrics(Path(folder) / "metrics.jsonl") if key in row]


def losses(folder, key="loss"):
    return [row[key] for row in rows(folder, key)]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited condition never came"
        time.sleep(0.02)


def _command(module, argv, env, cwd, output):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{output}.{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the suite may run under nohup, which a trainer would honour
    sys.argv = [module, *argv]
    multiprocessing.set_start_method("fork", force=True)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


@dataclass
class Result:
    codes: list  # each rank's exit status
    out: str  # of all ranks together
    err: str

    @property
    def text(self):
        return self.out + self.err


@dataclass
class Writes:
    """How a command is told where to write, for tests/test_rules.py."""

    name: str  # of a new output in the test's folder
    arguments: object  # a function from the output's path to the whole command line
    inputs: list = ()  # paths that the command reads, each of which is tried as the output
    files: list = ()  # if the output is a folder or a prefix's folder: names in it that the command writes
    overwrite: bool = True  # it has --overwrite. False is for plots, reports and runs, which may simply run again
    is_run: bool = False  # the output is a training run's folder


@dataclass
class Refused:
    """A command line that breaks a rule, a part of its message, and the same without the fault, which succeeds."""

    arguments: list
    message: str
    corrected: list


class Ranks:
    """`python -m module args`, started once for each environment in `envs`."""

    def __init__(self, module, args, envs, cwd=None):
        self.folder = tempfile.TemporaryDirectory()
        self.output = Path(self.folder.name, "log")
        argv, cwd = [str(arg) for arg in args], cwd or os.getcwd()
        self.processes = [
            FORKS.Process(target=_command, args=(module, argv, {**os.environ, **env}, cwd, self.output)) for env in envs
        ]
        for process in self.processes:
            process.start()

    def wait(self, seconds=300):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        out, err = (self.output.with_suffix(name).read_text(errors="replace") for name in (".out", ".err"))
        self.folder.cleanup()
        assert None not in codes, f"still running after {seconds} s:\n{out}{err}"
        return Result(codes, out, err)


def torchrun_envs(ranks, per_node=None):
    per_node, address = per_node or ranks, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    sizes = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(per_node)}
    return [{"RANK": str(rank), "LOCAL_RANK": str(rank % per_node), **sizes, **address} for rank in range(ranks)]


def start(module, *args, ranks=1, env=None, cwd=None):
    """Starts a command as one plain process, or as several ranks with torchrun's variables."""
    return Ranks(module, args, [{**one, **(env or {})} for one in (torchrun_envs(ranks) if ranks > 1 else [{}])], cwd)


def run(module, *args, ranks=1, env=None, cwd=None, status=0):
    """Runs a command to its end. Every rank must exit with `status`, and none with a traceback."""
    result = start(module, *args, ranks=ranks, env=env, cwd=cwd).wait()
    assert result.codes == [status] * ranks and "Traceback" not in result.err, f"{result.codes}\n{result.text}"
    return result
