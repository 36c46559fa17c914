"""Every trainer takes --optimizer muon, and goes on from a checkpoint that it wrote under it."""

import shutil

import pytest

from tests.effects import last_state
from tests.support import losses, run
from tests.test_stored_runs import STOPPED_RUNS, copy_of, read_case


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in STOPPED_RUNS if name.endswith(("/stopped", "/stopped-pretraining"))])
def test_muon_trains_the_matrices_and_its_checkpoints_open(name, tmp_path):
    folder = copy_of(name, tmp_path)
    case = read_case(folder)
    shutil.rmtree(folder / "run")
    command = " ".join(case["command"]).split()
    run(*command, cwd=folder)  # the stored losses would not do: a new run leaves validation data out of training
    adamw = losses(next(folder.glob("run/**/metrics.jsonl")).parent)
    shutil.rmtree(folder / "run")
    command += ["--optimizer", "muon"]
    assert "Optimizer: Muon" in run(*command, cwd=folder).out

    (metrics,) = folder.glob("run/**/metrics.jsonl")
    output = metrics.parent
    assert losses(output)[0] == pytest.approx(adamw[0], rel=1e-5)
    assert losses(output)[-1] != pytest.approx(adamw[-1], rel=1e-5)
    state = last_state(output)
    assert state.momentum and state.exp_avg and not state.momentum.keys() & state.exp_avg.keys()

    shutil.rmtree(output / "resume")
    if name.startswith("muse_sft"):  # after a finished run, the same command starts another
        command += ["--resume_from_checkpoint", min(output.glob("checkpoint-*"))]
    assert "Muon's starts at 0" in run(*command, cwd=folder).out
