"""The launch script on a real Slurm, with two nodes."""

import os
import shutil
import subprocess
import sys

import pytest

from data2vec.config import HERE
from tests.data2vec.runs import SHORT, TRAIN, assert_same_end, final_state, pretraining
from tests.support import ROOT, losses, rows, run, wait_for


def slurm(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=True, **options).stdout.strip()


@pytest.fixture
def submit(shapes, tmp_path):
    if not shutil.which("sbatch"):
        pytest.skip("needs sbatch")
    try:
        subprocess.run(["scontrol", "ping"], capture_output=True, timeout=3, check=True)
    except subprocess.SubprocessError:
        pytest.skip("no Slurm cluster answers")
    if len(set(slurm("sinfo", "-h", "-N", "-t", "idle", "-o", "%N").split())) < 2:
        pytest.skip("needs two idle Slurm nodes")
    jobs = []

    def submit(*args, **variables):
        env = {**os.environ, "PYTHON": sys.executable, "DATA": str(shapes), "OUT": "out", "CONFIG": "tiny", **variables}
        del env["PYTHONPATH"]
        options = ["--parsable", "--ntasks-per-node=1", "--cpus-per-task=1", "--gres=none"]
        jobs.append(slurm("sbatch", *options, ROOT / "scripts" / "data2vec.sbatch", *args, env=env, cwd=tmp_path))
        return jobs[-1]

    yield submit
    subprocess.run(["scancel", *jobs], capture_output=True)


def state_of(job):
    return slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")


def finish(job, tmp_path):
    wait_for(lambda: state_of(job) not in ("PENDING", "RUNNING", "COMPLETING"), 600)
    log = (tmp_path / f"slurm-{job}.out").read_text()
    assert state_of(job) == "COMPLETED", log
    return log


def test_a_job_is_requeued_finishes_unchanged_and_is_fine_tuned(submit, shapes, tmp_path):
    # The job has no end until it is interrupted; then its config file gives it one.
    out, config, tiny = tmp_path / "out", tmp_path / "own.yaml", (HERE / "presets" / "tiny.yaml").read_text()
    config.write_text(tiny)
    flags = ["-cn", config, "optimization.max_update=1000000", "checkpoint.save_interval_updates=0", "common.cpu=true"]
    job = submit(*pretraining(shapes, out, *flags), CACHE=str(tmp_path / "cache"))
    wait_for(lambda: (out / "metrics.jsonl").exists() and rows(out), 300)
    slurm("scancel", "--signal=USR1", job)
    wait_for(lambda: state_of(job) not in ("RUNNING", "COMPLETING"), 300)
    assert state_of(job) == "PENDING"
    config.write_text(tiny.replace("optimization: {", f"optimization: {{max_epoch: {final_state(out).step + 3}, "))
    slurm("scontrol", "update", f"jobid={job}", "StartTime=now")
    log = finish(job, tmp_path)
    assert log.count("Launcher: srun; 2 x CPU") == 2 and "Resuming from" in log
    run(TRAIN, *pretraining(shapes, tmp_path / "whole", *flags), ranks=2)
    assert_same_end(out, tmp_path / "whole")
    assert losses(out) == losses(tmp_path / "whole")

    finish(submit(*SHORT, "common.cpu=true", FINETUNE="1"), tmp_path)
    assert len(losses(out / "finetune")) == 6 and (out / "finetune" / "checkpoint_best.pt").exists()
