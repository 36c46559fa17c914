"""FP8 matmuls stay within 0.01 of the exact sum, although Hopper's and Ada's tensor cores cut sums toward zero."""

from dataclasses import replace

import pytest
import torch

from common.models.config import DecoderConfig
from common.models.cost import kernel_shapes
from common.models.fused_decoder import FusedDecoder
from quintet_kernels import Plan, gpu, vendor
from quintet_kernels.autotune.candidates import entries
from quintet_kernels.choices import INPUT_GRAD, OUTPUT, WEIGHT_GRAD
from quintet_kernels.gpu import tiles
from quintet_kernels.matmul import fp8_matmul
from quintet_kernels.operand import Operand
from tests.kernels import accumulator, sum_errors
from tests.kernels.oracle import BF16, FP8, error, needs_fp8
from tests.support import shared

LIMIT = 0.01
PLAN = Plan(BF16, True, "rows")
KOREAN = DecoderConfig(64000, 2560, 1, 32, 8, 80, 6912)


@pytest.fixture(autouse=True)
def _fp8(hopper_sums):
    needs_fp8()


def exact(a, b):
    return a.double() @ b.double().T


def error_of(gemm, a, b, dtype):
    return error(gemm(Operand(a), Operand(b, torch.tensor(1.0)), dtype), exact(a, b))


def test_the_model_cuts_terms_toward_zero_at_13_bits():
    with torch.device("cpu"):
        a = torch.tensor([[256, 2**-5, 2**-6], [256, -(2**-5), -(2**-6)], [2**-6, 2**-5, 2**-9]]).to(FP8)
        sums = accumulator.matmul(a, torch.ones(1, 3).to(FP8))
    assert sums[:, 0].tolist() == [256 + 2**-5, 256 - 2**-5, 2**-6 + 2**-5 + 2**-9]


def test_the_model_has_an_h200s_error_on_random_values():
    """An H200 gave 3.1e-3 for weight gradients over 16,384 tokens."""
    a, b = (torch.randn(2, 32, 16384, device="cpu") * 64).to(FP8)
    assert error(accumulator.matmul(a, b), exact(a, b)) == pytest.approx(3.1e-3, rel=0.2)


@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize(
    ("role", "outputs", "inputs", "terms"),
    [(WEIGHT_GRAD, 3840, 2560, 2048), (OUTPUT, 2560, 6912, 6912), (INPUT_GRAD, 3840, 2560, 3840)],
)
def test_each_candidate_for_a_long_sum_is_exact_enough(device, monkeypatch, arch, role, outputs, inputs, terms):
    """No term is negative, so nothing cancels. The result is a corner of the 2.39B model's."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(tiles, "describe", lambda device: (arch, 1))
    elif tiles.describe(device)[0] != arch:
        pytest.skip("these candidates are for another architecture")
    op = f"{role} {outputs}x{inputs}"
    (entry,) = [entry for entry in entries(PLAN, kernel_shapes(KOREAN, 1, 2048), arch, device) if entry.op == op]
    a, b = (torch.randn(2, 16, terms).abs() * 64).to(FP8)
    assert error(accumulator.matmul(a.cpu(), b.cpu()), exact(a, b).cpu()) > LIMIT
    assert {kernel.name for kernel in entry.candidates} == {"triton", "scaled_mm"}
    for kernel in entry.candidates:
        gemm = fp8_matmul(replace(PLAN, choices={op: kernel}), role, outputs, inputs)
        assert error_of(gemm, a, b, torch.float32 if role == WEIGHT_GRAD else BF16) < LIMIT / 3, kernel


@pytest.mark.skipif(torch.cuda.is_available(), reason="it compares with the model's bits")
@pytest.mark.parametrize("gemm", [gpu.gemm, vendor.gemm], ids=["triton", "scaled_mm"])
def test_a_short_sum_stays_in_the_tensor_cores(gemm):
    a, b = (torch.randn(2, 16, 1024).abs() * 64).to(FP8)
    found = gemm(Operand(a), Operand(b, torch.tensor(1.0)), BF16)
    assert torch.equal(found, accumulator.matmul(a, b).to(BF16))
    assert not torch.equal(found, accumulator.matmul(a, b, 128).to(BF16))


@pytest.mark.parametrize("tokens", [4096, pytest.param(65536, marks=pytest.mark.slow)])
def test_the_decoders_real_weight_gradient(device, tokens):
    """qkv's, past the first layer and at initialisation, is the worst."""
    model = FusedDecoder(DecoderConfig(sum_errors.VOCABULARY, 128, 2, 4, 1, 32, 128)).to(device)
    rows = sum_errors.read_rows(shared("data", "korean", "train.jsonl.xz"), tokens // sum_errors.LENGTH)
    a, b = sum_errors.real_operands(model, rows)[WEIGHT_GRAD, "layers.1.qkv"]
    assert error(accumulator.matmul(a.cpu(), b.cpu()), exact(a, b).cpu()) > LIMIT
    assert error_of(gpu.gemm, a, b, torch.float32) < LIMIT / 3
    assert error_of(vendor.gemm, a, b, torch.float32) < LIMIT / 3
