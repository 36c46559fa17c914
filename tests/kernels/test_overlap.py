"""Persistent matmuls leave NCCL its multiprocessors while it exchanges, and compute the same as without."""

import itertools
import os
import re

import pytest
import torch

from quintet_kernels import gpu, overlap_with_nccl
from quintet_kernels.gpu import matmul, tiles
from quintet_kernels.matmul import Plain
from quintet_kernels.operand import Operand
from quintet_kernels.overlap import matmul_programs
from tests.common import toy
from tests.kernels.oracle import BF16, FP8, needs_fp8
from tests.support import run


@pytest.mark.parametrize(
    ("channels", "programs"), [("16", 116), ("", 1000), ("many", 1000), ("0", 1000), ("132", 1000)]
)
def test_the_number_of_programs(channels, programs, monkeypatch):
    monkeypatch.setenv("NCCL_MAX_NCHANNELS", channels)
    with overlap_with_nccl():
        assert [matmul_programs(shares, 132) for shares in (5, 1000)] == [5, programs]
    assert [matmul_programs(shares, 132) for shares in (5, 1000)] == [5, 132]


class LaunchSpy:
    """Keeps the grid of each launch, and the numbers that choose its binary and its sums."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.grids = []
        self.numbers = []

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.grids.append(grid[0])
            self.numbers.append(([one for one in arguments if isinstance(one, int)], options))
            self.kernel[grid](*arguments, **options)

        return launch


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_only_the_grid_changes(device, dtype, monkeypatch):
    """For an fp32 result, these three tiles would have their sums split on two processors, but not on three."""
    needs_fp8()
    spy = LaunchSpy(matmul._gemm)
    monkeypatch.setattr(matmul, "_gemm", spy)
    monkeypatch.setattr(tiles, "processors", lambda device: 3)
    monkeypatch.setenv("NCCL_MAX_NCHANNELS", "1")
    assert [matmul.splits_for(3, 32, processors) for processors in (2, 3)] == [2, 1]
    a = Operand(torch.randn(300, 4096).to(FP8))
    b = Operand(torch.randn(16, 4096).to(FP8), torch.tensor(0.5))
    alone = gpu.gemm(a, b, dtype)
    with overlap_with_nccl():
        beside_nccl = gpu.gemm(a, b, dtype)
    assert spy.grids == [3, 2] and spy.numbers[0] == spy.numbers[1]
    assert torch.equal(beside_nccl, alone)


@pytest.mark.parametrize(
    ("engine", "ranks", "programs"),
    [("ddp", 1, [132] * 4), ("ddp", 2, [132, 132, 132, 116]), ("fsdp", 2, [116] * 4)],
)
def test_the_engine_makes_room_in_the_passes_that_exchange(engine, ranks, programs, tmp_path):
    """A step of two micro-batches has four passes. The fifth is the validation's."""
    flags = ["--out", tmp_path, "--engine", engine, "--steps", 1, "--accumulation", 2]
    env = {"NCCL_MAX_NCHANNELS": "16", "CUDA_VISIBLE_DEVICES": ""}
    printed = run("tests.kernels.test_overlap", *flags, ranks=ranks, env=env).out
    passes = [call for call, _ in itertools.groupby(re.findall(r"(output|input_grad) on (\d+)", printed))]
    assert passes[:4] == list(zip(["output", "input_grad"] * 2, map(str, programs)))


def report_programs(role):
    """Rank 0 prints how many programs each matmul of this role would start on an H100."""
    plain = getattr(Plain, role)

    def reporting(*arguments):
        if os.environ.get("RANK", "0") == "0":
            print(f"{role} on {matmul_programs(1000, 132)}", flush=True)
        return plain(*arguments)

    setattr(Plain, role, reporting)


if __name__ == "__main__":
    report_programs("output")
    report_programs("input_grad")
    toy.main()
