"""The formulas for torch.compile against their twins, and `--kernels compile` in a trainer."""

import copy
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from common.models.decoder import DecoderConfig
from quintet_kernels import Plan, fused, twins
from quintet_kernels.race.row_inputs import RowInputs
from quintet_kernels.race.trials import _values
from tests.effects import changed_weights
from tests.kernels.oracle import BF16, error
from tests.support import ROOT, losses, run

CONFIG = DecoderConfig(31, 32, 1, 3, 1, 16, 48)


@pytest.mark.parametrize("op", fused.__all__)
@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize(
    ("plan", "limit"),
    [(Plan(), 1e-6), (Plan(BF16), 2e-3), (Plan(BF16, fp8="rows"), 2e-3), (Plan(BF16, fp8="mx"), 2e-3)],
)
def test_each_formula_is_its_twin(device, op, qk_norm, plan, limit):
    torch.manual_seed(0)
    shapes = replace(CONFIG, qk_norm=qk_norm).shapes(1, 37)
    assert getattr(replace(plan, compiled=True).ops, op) is getattr(fused, op)
    for call in getattr(RowInputs(plan, shapes, 37, device), op)():
        with torch.compiler.set_stance("force_eager"):
            found = getattr(fused, op)(*copy.deepcopy(call))
        for ours, theirs in zip(_values(found), _values(getattr(twins, op)(*call)), strict=True):
            assert error(ours, theirs) <= limit


def test_without_a_compiler_the_twins_run_with_one_line(tmp_path):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.common.toy", "--out", tmp_path / "run", "--steps=1", "--kernels=compile"]
    out = subprocess.check_output(command, env=os.environ | env, cwd=ROOT, text=True)  # torch reads CXX on import
    (warning,) = [line for line in out.splitlines() if "[WARN]" in line]
    assert "torch.compile does not work here" in warning and "Kernels: PyTorch twins, fp32" in out


@pytest.mark.exhaustive
def test_a_compiled_run_on_two_ranks_follows_the_twins_and_resumes_exactly(tmp_path):
    def train(folder, kernels, steps):
        flags = ["--out", tmp_path / folder, "--kernels", kernels, "--steps", steps, "--accumulation", 2]
        return run("tests.common.toy", *flags, ranks=2, env={"CUDA_VISIBLE_DEVICES": ""})

    train("plain", "torch", 4)
    assert "Kernels: PyTorch twins with torch.compile" in train("whole", "compile", 4).out
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "plain"), rel=1e-5)
    assert changed_weights(tmp_path / "whole", tmp_path / "plain"), "fused sums round in another way"
    train("resumed", "compile", 2)
    assert "after step 2" in train("resumed", "compile", 4).out
    assert not changed_weights(tmp_path / "resumed", tmp_path / "whole")
