import sys
from types import SimpleNamespace

import pytest
import torch
from torch.torch_version import TorchVersion

from common.cluster.hardware import KNOWN, imagined
from quintet_kernels import Hardware, Plan, check, choose_plan, gpu, old_torch
from tests.kernels.oracle import BF16, needs_fp8, needs_mx


@pytest.mark.parametrize(
    ("name", "wishes", "expected", "notice"),
    [
        ("B200", {"wants_fp8": True, "mx": True}, "Triton kernels, MXFP8 with bf16", ""),
        ("B200", {"wants_fp8": True}, "Triton kernels, FP8 (a scale a row) with bf16", ""),
        ("H100", {"wants_fp8": True, "mx": True}, "Triton kernels, FP8 (a scale a row) with bf16", "needs a B200"),
        ("4090", {"precision": "fp8"}, "Triton kernels, FP8 (a scale a row) with bf16", ""),
        ("H100", {}, "Triton kernels, bf16", ""),
        ("H100", {"wants_fp8": True, "precision": "bf16"}, "Triton kernels, bf16", ""),
        ("H100", {"precision": "fp32"}, "PyTorch reference ops, fp32", ""),
        ("H100", {"kernels": "torch"}, "PyTorch reference ops, bf16", ""),
        ("A100", {"precision": "fp8"}, "Triton kernels, bf16", "has none"),
        ("DCU", {"wants_fp8": True}, "PyTorch reference ops, fp16", "has none"),
        ("CPU", {"wants_fp8": True}, "PyTorch reference ops, fp32", "emulates it"),
        ("CPU", {"precision": "fp8", "mx": True}, "PyTorch reference ops, emulated MXFP8 with fp32", ""),
    ],
)
def test_the_device_decides(name, wishes, expected, notice):
    plan = choose_plan(KNOWN[name], **wishes)
    assert str(plan) == expected and bool(plan.notices) == bool(notice) and notice in "".join(plan.notices)


@pytest.mark.parametrize("wishes", [{"kernels": "triton"}, {"kernels": "vendor"}, {"precision": "bf16"}])
def test_what_a_device_cannot_do_is_refused(wishes):
    with pytest.raises(ValueError, match="DCU"):
        choose_plan(KNOWN["DCU"], **wishes)


@pytest.fixture
def wrong(device, monkeypatch):
    """What `python -m quintet_kernels.check` finds wrong under a plan, at small sizes."""
    needs_fp8()
    monkeypatch.setattr(check, "LENGTHS", (9, 1, 6))
    for size in ("TOKENS", "MANY_TOKENS", "WIDE"):
        monkeypatch.setattr(check, size, 16)
    with torch.device("cpu"):
        yield lambda plan: [finding for finding in check.findings(plan, device) if not finding.ok]


@pytest.mark.parametrize("fp8", ["rows", pytest.param("mx", marks=pytest.mark.exhaustive)])
def test_the_check_command_passes_correct_kernels(wrong, fp8):
    needs_mx() if fp8 == "mx" else needs_fp8()
    assert wrong(Plan(BF16, True, fp8)) == []


def test_the_check_command_names_a_wrong_and_a_failing_kernel(wrong, monkeypatch):
    correct = gpu.add_layer_norm
    monkeypatch.setattr(gpu, "add_layer_norm", lambda *arguments: [1.1 * y for y in correct(*arguments)])
    monkeypatch.setattr(gpu, "swiglu", lambda *_: 1 / 0)
    failing, inexact = wrong(Plan(BF16, True))
    assert "SwiGLU: ZeroDivisionError" in str(failing)
    assert inexact.op == "layer norm" and inexact.error == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("version", ["2.10.0a0+b4e4ee81d3.nv25.12", "2.11.0a0+eb65b36914.nv26.02"])
def test_nvidias_containers_get_fp8(version, monkeypatch):
    card = SimpleNamespace(name="NVIDIA B200", major=10, minor=0, total_memory=2**37)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    for hardware in (Hardware.of(torch.device("cuda")), imagined("8xB200")[1]):
        assert str(choose_plan(hardware, wants_fp8=True, mx=True)) == "Triton kernels, MXFP8 with bf16"
    assert old_torch.torch_release() == (2, int(version.split(".")[1]))


def test_a_dry_run_plans_for_the_triton_that_is_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "quintet_kernels.gpu", None)  # as where Triton lacks what the kernels import
    plan = choose_plan(imagined("H100")[1], wants_fp8=True)
    (notice,) = plan.notices
    assert str(plan) == "PyTorch reference ops, bf16" and plan.vendor and "triton is older than 3.5" in notice
