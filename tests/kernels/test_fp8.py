"""The FP8 kernels against their twins, where no rounding of the recipe can hide a fault."""

import pytest
import torch

from quintet_kernels import Rope, gpu, twins
from quintet_kernels.operand import Operand
from tests.kernels.oracle import BF16, FP8, awkward, error, needs_fp8

SHAPES = [(1, 1, 1), (1, 40, 75), (300, 530, 270)]


@pytest.fixture(autouse=True)
def _fp8():
    needs_fp8()


def assert_same_operand(found, expected):
    """A few values in a thousand lie on a rounding boundary, and may fall the other way."""
    assert found.data.dtype == FP8 and error(found.scale, expected.scale) < 1e-5
    assert torch.isfinite(found.values()).all() and error(found.data.float(), expected.data.float()) < 0.01


@pytest.mark.usefixtures("each_table")
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize("recipe", ["rows", "mx"])
def test_products(m, n, k, recipe):
    x, w, bias, start = awkward(m, k), awkward(n, k), torch.randn(n), torch.randn(m, n)

    def results(ops):
        if recipe == "mx":
            gemm, a, b = ops.mx_gemm, ops.mx_quantize(x), ops.mx_quantize(w)
        else:
            gemm, a, b = ops.gemm, twins.quantize(x, FP8), Operand(w.to(FP8), torch.tensor(0.5))
        padded = torch.zeros(m, n + -n % 4)[:, :n].copy_(start)  # rows that TMA can add into
        added = [gemm(a, b, torch.float32, None, into) for into in (start.clone(), padded)]
        assert added[1] is padded
        return [gemm(a, b, BF16, bias), gemm(a, b, torch.float32), *added]

    errors = [error(found, expected) for found, expected in zip(results(gpu), results(twins))]
    assert all(one < 4e-3 for one in errors), errors


@pytest.mark.parametrize(("rows", "width"), [(1, 5), (131, 200)])
def test_transpose(rows, width):
    x, factor = awkward(rows, width) * 10, torch.rand(rows)
    for arguments in ((x.clamp(-448, 448).to(FP8),), (x, factor), (x.to(BF16).contiguous(), factor)):
        assert torch.equal(gpu.transpose(*arguments).float(), twins.transpose(*arguments).float())


@pytest.mark.parametrize(("rows", "width"), [(1, 5), (131, 200)])
def test_mx_quantize_gives_the_twins_bits_in_the_hardwares_order(rows, width):
    x = awkward(rows, width) * torch.logspace(-20, 20, rows)[:, None]
    found, expected = gpu.mx_quantize(x), twins.mx_quantize(x)
    down, across, _ = found.scale.shape
    exponents = found.scale.view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)
    assert torch.equal(exponents[:rows, : expected.scale.shape[1]], expected.scale)
    assert torch.equal(found.data.float(), expected.data.float())


def test_mx_scales_round_up_so_that_nothing_is_clipped():
    x = torch.tensor([[448.0], [449.0], [0.0], [7.0]]).expand(4, 32)
    quantized = twins.mx_quantize(x)
    assert quantized.scale[:, 0].tolist() == [127, 128, 1, 121]
    assert twins.mx_values(quantized)[:, 0].tolist() == [448, 448, 0, 7]


@pytest.mark.parametrize(("rows", "width"), [(1, 123), (19, 250)])
def test_row_kernels_write_the_twins_fp8(rows, width):
    x, y, gate_up = awkward(rows, width), awkward(rows, width, BF16), awkward(rows, 2 * width, BF16)
    weight, angles, qkv = torch.randn(width), torch.randn(rows, 40), awkward(rows, 320, BF16)
    rope, gains = Rope(angles.cos(), angles.sin(), 2, 1), torch.randn(2, 80)

    def operands(ops):
        _, dbranch, _, normed = ops.norm_backward(y, x, x, weight, 1e-6, FP8, FP8)
        return [
            ops.quantize(y, FP8),
            ops.add_norm(x, y, weight, 1e-6, FP8)[1],
            dbranch,
            normed,
            ops.swiglu(gate_up, FP8),
            *ops.swiglu_backward(y, gate_up, FP8),
            ops.rotate_backward(qkv, None, rope, None, 1e-6, FP8)[0],
            ops.rotate_backward(qkv, qkv.flip(0), rope, gains, 1e-6, FP8)[0],
        ]

    for found, expected in zip(operands(gpu), operands(twins)):
        assert_same_operand(found, expected)
