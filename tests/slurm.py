"""Jobs on a real Slurm cluster, for tests that skip where there is none."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support import ROOT, wait_for


def slurm(*command, **options):
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, timeout=600, check=True, **options).stdout.strip()


@contextmanager
def two_nodes(folder):
    """Yields a function that submits a script from `folder`, with one CPU task on each of two nodes."""
    if not shutil.which("sbatch"):
        pytest.skip("needs sbatch")
    try:
        subprocess.run(["scontrol", "ping"], capture_output=True, timeout=3, check=True)
    except subprocess.SubprocessError:
        pytest.skip("no Slurm cluster answers")
    if len(set(slurm("sinfo", "-h", "-N", "-t", "idle,mixed", "-o", "%N").split())) < 2:
        pytest.skip("needs two free Slurm nodes")
    jobs = []

    def submit(script, *args, **variables):
        env = {**os.environ, "PYTHON": sys.executable, **variables}
        del env["PYTHONPATH"]
        options = ["--parsable", "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1", "--gres=none"]
        jobs.append(slurm("sbatch", *options, ROOT / "scripts" / script, *args, env=env, cwd=folder))
        return jobs[-1]

    try:
        yield submit
    finally:
        subprocess.run(["scancel", *jobs], capture_output=True)


def state_of(job):
    return slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")


def warn_of_the_time_limit(job):
    slurm("scancel", "--signal=USR1", job)
    wait_for(lambda: state_of(job) not in ("RUNNING", "COMPLETING"), 300)
    assert state_of(job) == "PENDING"


def start_now(job):
    slurm("scontrol", "update", f"jobid={job}", "StartTime=now")


def finish(job, folder):
    """The log of a job that completed."""
    wait_for(lambda: state_of(job) not in ("PENDING", "RUNNING", "COMPLETING"), 600)
    log = (folder / f"slurm-{job}.out").read_text()
    assert state_of(job) == "COMPLETED", log
    return log
