"""Runs that an earlier release (commit fc9b42c, or afa5123) left halfway go on as if nothing had happened.

Each folder holds synthetic data, and in `run/` what the release had written when SIGTERM stopped it, less the logs,
the older resume states and whatever names an absolute path. `case.json` has the command, the step of the stop, and
what the release gave without a stop. Never write these folders again with newer code: add new ones beside them.

The runs shuffle, crop and augment, but have no dropout, whose noise differs between builds of torch.
"""

import json
import re
import shutil

import pytest

from tests.support import ROOT, losses, run

STOPPED_RUNS = sorted(str(path.parent.relative_to(ROOT / "tests")) for path in ROOT.glob("tests/*/stored/*/case.json"))
TOLERANCES = {"loss": 1e-5, "val_loss": 1e-5, "grad_norm": 1e-4}  # relative; CPUs differ in their rounding


def read_case(folder):
    return json.loads((folder / "case.json").read_text())


def copy_of(name, tmp_path):
    """At another path and with new modification times, as after a move to another machine."""
    return shutil.copytree(ROOT / "tests" / name, tmp_path / "case", copy_function=shutil.copyfile)


def resume(folder):
    module, *flags = " ".join(read_case(folder)["command"]).split()
    return run(module, *flags, cwd=folder)


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_a_run_that_the_release_stopped_goes_on(name, tmp_path):
    folder = copy_of(name, tmp_path)
    case = read_case(folder)
    stop = case["stopped_after"]
    (metrics,) = folder.glob("run/**/metrics.jsonl")
    output = metrics.parent
    stored_rows = metrics.read_text()
    assert len(losses(output)) == stop

    result = resume(folder)

    assert re.search(rf"Resuming from \S*resume/step-{stop}, after step {stop}\b", result.out)
    assert metrics.read_text().startswith(stored_rows)  # their timings would differ, had those steps run again
    for key, tolerance in TOLERANCES.items():
        assert losses(output, key) == pytest.approx(case["unbroken"][key], rel=tolerance), key
    checkpoints = {path.name for pattern in ("checkpoint*", "*.pt") for path in output.glob(pattern)}
    assert checkpoints == set(case["unbroken"]["checkpoints"])
    assert not (output / "superseded").exists()


def test_the_best_validation_from_before_the_stop_still_counts(tmp_path):
    folder = copy_of("korean_llm/stored/stopped", tmp_path)
    best = folder / "run/checkpoint-best/model.pt"
    stored_best = best.read_bytes()

    resume(folder)

    first, *later = losses(folder / "run", "val_loss")
    assert first < min(later)
    assert best.read_bytes() == stored_best
