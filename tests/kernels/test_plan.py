import pytest
import torch

from common.cluster.hardware import KNOWN
from quintet_kernels import Hardware, Plan, check, choose_plan, gpu
from tests.kernels.oracle import BF16, needs_fp8


@pytest.mark.parametrize(
    ("name", "wishes", "expected", "notice"),
    [
        ("B200", {"wants_fp8": True, "mx": True}, "Triton kernels, MXFP8 with bf16", ""),
        ("B200", {"wants_fp8": True}, "Triton kernels, FP8 (a scale a row) with bf16", ""),
        ("H100", {"wants_fp8": True, "mx": True}, "Triton kernels, FP8 (a scale a row) with bf16", "needs a B200"),
        ("4090", {"precision": "fp8"}, "Triton kernels, FP8 (a scale a row) with bf16", ""),
        ("H100", {}, "Triton kernels, bf16", ""),
        ("H100", {"wants_fp8": True, "precision": "bf16"}, "Triton kernels, bf16", ""),
        ("H100", {"precision": "fp32"}, "PyTorch twins, fp32", ""),
        ("H100", {"kernels": "torch"}, "PyTorch twins, bf16", ""),
        ("A100", {"precision": "fp8"}, "Triton kernels, bf16", "has none"),
        ("DCU", {"wants_fp8": True}, "PyTorch twins, fp16", "has none"),
        ("CPU", {"wants_fp8": True}, "PyTorch twins, fp32", "emulates it"),
        ("CPU", {"precision": "fp8", "mx": True}, "PyTorch twins, emulated MXFP8 with fp32", ""),
    ],
)
def test_the_device_decides(name, wishes, expected, notice):
    plan = choose_plan(KNOWN[name], **wishes)
    assert str(plan) == expected and bool(plan.notices) == bool(notice) and notice in "".join(plan.notices)


@pytest.mark.parametrize("wishes", [{"kernels": "triton"}, {"precision": "bf16"}])
def test_what_a_device_cannot_do_is_refused(wishes):
    with pytest.raises(ValueError, match="DCU"):
        choose_plan(KNOWN["DCU"], **wishes)


@pytest.fixture
def vet(device, monkeypatch):
    needs_fp8()
    monkeypatch.setattr(check, "LENGTHS", (9, 1, 6))
    for size in ("TOKENS", "MANY_TOKENS", "WIDE"):
        monkeypatch.setattr(check, size, 16)
    check.findings.cache_clear()
    with torch.device("cpu"):
        yield lambda plan: check.vetted(plan, Hardware("cuda", "a new GPU", 130), device)
    check.findings.cache_clear()


def test_sound_kernels_pass_the_start_up_check(vet):
    for fp8 in ("mx", "rows"):
        assert vet(Plan(BF16, True, fp8)) == Plan(BF16, True, fp8)


def test_a_wrong_or_failing_kernel_falls_back_with_a_line(vet, monkeypatch):
    sound = gpu.mx_gemm
    monkeypatch.setattr(gpu, "mx_gemm", lambda *arguments: sound(*arguments) * 1.1)
    plan = vet(Plan(BF16, True, "mx"))
    assert (plan.triton, plan.fp8) == (True, "rows") and "disagrees with its twin" in plan.notices[0]

    check.findings.cache_clear()
    monkeypatch.setattr(gpu, "swiglu", lambda *_: 1 / 0)
    plan = vet(Plan(BF16, True))
    assert not plan.triton and "ZeroDivisionError" in plan.notices[0]
