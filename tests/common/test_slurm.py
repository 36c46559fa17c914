"""Job arrays and one task a node, on a real Slurm cluster."""

from tests.common.test_processes import ENDLESS, TOY, steps_done
from tests.slurm import finish, slurm, state_of, two_nodes, warn_of_the_time_limit
from tests.support import ROOT, losses, run, wait_for

ARRAY = """#!/usr/bin/env bash
#SBATCH --array=0-1
source "$ROOT/scripts/checkout.sh"
exec srun --nodes=1 --ntasks=1 "$PYTHON" -m "$@" --out "task-$SLURM_ARRAY_TASK_ID"
"""


def test_one_tasks_time_limit_requeues_that_task_of_an_array_alone(tmp_path):
    (tmp_path / "array.sbatch").write_text(ARRAY)
    with two_nodes(tmp_path) as submit:
        job = submit(tmp_path / "array.sbatch", TOY, *ENDLESS, ROOT=str(ROOT))
        wait_for(lambda: steps_done(tmp_path / "task-0") and steps_done(tmp_path / "task-1"), 300)
        assert slurm("squeue", "-h", "-j", f"{job}_1", "-o", "%A") == job  # the last task has the array's own id
        warn_of_the_time_limit(f"{job}_1")
        done = steps_done(tmp_path / "task-0")
        wait_for(lambda: steps_done(tmp_path / "task-0") > done + 5)
        assert state_of(f"{job}_0") == "RUNNING"
    assert "Stopped" not in (tmp_path / "task-0/train.log").read_text()


def test_one_task_a_node_starts_each_nodes_workers(tmp_path):
    flags = ("--steps", 3, "--accumulation", 1)
    with two_nodes(tmp_path) as submit:
        workers = ("common.workers", "--nproc_per_node", 2, "-m", TOY, "--out", "run", *flags)
        log = finish(submit("requeue.sbatch", *workers, QUINTET_ROOT=str(ROOT)), tmp_path)
    assert "4 x CPU" in log
    run(TOY, "--out", tmp_path / "whole", *flags, ranks=4)
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
