"""The launch script on a real Slurm, with two nodes."""

import functools
import sys

import pytest

from data2vec.compat.config import HERE
from tests.data2vec.runs import SHORT, TRAIN, assert_same_end, final_state, pretraining
from tests.slurm import finish, start_now, two_nodes, warn_of_the_time_limit
from tests.support import losses, rows, run, wait_for


@pytest.fixture
def submit(shapes, tmp_path):
    """As at a site, Python comes from two scripts. In the first a command fails; the second takes no arguments."""
    (tmp_path / "dtk.sh").write_text(f"false\nexport SITE_PYTHON='{sys.executable}'\n")
    (tmp_path / "activate").write_text('[[ $# == 0 ]] || exit 3\nPYTHON="$SITE_PYTHON"\n')
    site = {"ACTIVATE": f"{tmp_path}/dtk.sh:{tmp_path}/activate", "PYTHON": "false"}
    with two_nodes(tmp_path) as submit:
        yield functools.partial(submit, "data2vec.sbatch", DATA=str(shapes), OUT="out", CONFIG="tiny", **site)


def test_a_job_is_requeued_finishes_unchanged_and_is_fine_tuned(submit, shapes, tmp_path):
    # The job has no end until it is interrupted; then its config file gives it one.
    out, config, tiny = tmp_path / "out", tmp_path / "own.yaml", (HERE / "presets" / "tiny.yaml").read_text()
    config.write_text(tiny)
    flags = ["-cn", config, "optimization.max_update=1000000", "checkpoint.save_interval_updates=0", "common.cpu=true"]
    job = submit(*pretraining(shapes, out, *flags), CACHE=str(tmp_path / "cache"))
    wait_for(lambda: (out / "metrics.jsonl").exists() and rows(out), 300)
    warn_of_the_time_limit(job)
    config.write_text(tiny.replace("optimization: {", f"optimization: {{max_epoch: {final_state(out).step + 3}, "))
    start_now(job)
    log = finish(job, tmp_path)
    assert log.count("Launcher: srun; 2 x CPU") == 2 and "Resuming from" in log
    run(TRAIN, *pretraining(shapes, tmp_path / "whole", *flags), ranks=2)
    assert_same_end(out, tmp_path / "whole")
    assert losses(out) == losses(tmp_path / "whole")

    finish(submit(*SHORT, "common.cpu=true", FINETUNE="1"), tmp_path)
    assert len(losses(out / "finetune")) == 6 and (out / "finetune" / "checkpoint_best.pt").exists()
