"""These tests run the commands on the null GPU (CONTRIBUTING.md). They assert on counts, never on times or values."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.nullgpu.inputs import write_inputs
from tests.support import ROOT, Result, torchrun_envs

ARCHITECTURES = {"T4": 75, "A100": 80, "L40S": 89, "H100": 90, "B200": 100}
SCRIPT = ROOT / "scripts" / "nullgpu.sh"
# Read on import, since data2vec's tests point XDG_CACHE_HOME elsewhere for the rest of their process.
CACHES = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
INSTALLATION = Path(os.environ.get("NULLGPU_CACHE") or Path(CACHES, "quintet-nullgpu"))


@dataclass
class Counted(Result):
    lines: list  # the null GPU's, of all ranks

    def of(self, event, **wanted):
        lines = [line for line in self.lines if line["nullgpu"] == event]
        return [line for line in lines if wanted.items() <= line.items()]

    @property
    def estimate(self):
        return float(re.search(r"Estimated memory a device: ([\d.]+) GiB", self.out)[1])

    @property
    def room_for_graphs(self):
        """What a run must have free before it tries them: a second micro-batch."""
        return sum(map(float, re.search(r"working weights ([\d.]+), activations ([\d.]+)", self.out).groups()))

    @property
    def parameters(self):
        return int(re.search(r"Parameters: ([\d,]+)", self.out)[1].replace(",", ""))

    @property
    def peak(self):
        return max(line["peak_gib"] for line in self.lines)


@pytest.fixture(scope="session")
def null_env(tmp_path_factory):
    """Reports are cached for this run of the tests alone, so that no test leans on one that older code ran."""
    if not (INSTALLATION / "packages").is_dir():
        pytest.skip("the null GPU is not installed: run `bash scripts/nullgpu.sh install`")
    caches = {"NULLGPU_CACHE": str(INSTALLATION), "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    return {**os.environ, "PYTHON": sys.executable, **caches}


@pytest.fixture(scope="session")
def server(null_env):
    command = ["bash", SCRIPT, sys.executable, "-m", "tests.nullgpu.server"]
    with subprocess.Popen(command, env=null_env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture(scope="session")
def data(null_env, tmp_path_factory):
    """Each test's `tmp_path` has this as `../data`."""
    folder = tmp_path_factory.getbasetemp() / "data"
    write_inputs(folder)
    return folder


@pytest.fixture
def null(server, data, tmp_path):
    """`null("module args", STEPS=2)` runs a command. A keyword in capitals is a NULLGPU_ variable."""
    log = tmp_path / "counts.jsonl"

    def run(command, gpu="H100", ranks=1, status=0, env=None, **settings):
        settings = {"ARCH": ARCHITECTURES[gpu], "COUNT": ranks, "COMPILE": 0, "LOG": log, **settings}
        settings.setdefault("SAVE", 0 if "STEPS" in settings else 1)
        variables = {f"NULLGPU_{name}": str(value) for name, value in settings.items()} | (env or {})
        envs = [launcher | variables for launcher in (torchrun_envs(ranks) if ranks > 1 else [{}])]
        log.write_text("")
        request = {"command": shlex.split(command), "envs": envs, "cwd": str(tmp_path), "seconds": 900}
        print(json.dumps(request), file=server.stdin, flush=True)
        answer = json.loads(server.stdout.readline())
        result = Counted(**answer, lines=[json.loads(line) for line in log.read_text().splitlines()])
        assert result.codes == [status] * ranks and "Traceback" not in result.err, f"{result.codes}\n{result.text}"
        return result

    return run
