"""A whole trainer on the FP8 kernels, in the interpreter."""

import pytest
import torch

from common.formats.resume_state import PARTS, read_state
from tests.support import losses, run


@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="bits repeat only in the interpreter, and two GPUs are needed")
def test_a_stopped_run_on_two_ranks_goes_on_with_the_unbroken_runs_bits(tmp_path):
    flags = ["tests.common.toy", "--kernels", "triton", "--precision", "fp8", "--accumulation", 2, "--steps", 2]
    flags += ["--samples", 8, "--save_every", 100]

    def train(folder, *more, status=0):
        return run("tests.kernels.interpreter", *flags, "--out", tmp_path / folder, *more, ranks=2, status=status)

    assert "Triton kernels, FP8" in train("whole").out
    train("broken", "--signal_at", 1, 15, status=75)
    assert "after step 1" in train("broken").out
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    whole, broken = (read_state(tmp_path / name / "resume" / "step-2") for name in ("whole", "broken"))
    for part in PARTS:
        assert all(torch.equal(x, getattr(broken, part)[name]) for name, x in getattr(whole, part).items())
