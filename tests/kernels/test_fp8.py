"""The FP8 kernels against their reference ops, where no rounding of the recipe can hide a fault."""

import pytest
import torch

from quintet_kernels import Rope, gpu, reference
from quintet_kernels.gpu import fp8, matmul, tiles
from quintet_kernels.operand import Blocks, Operand
from tests.kernels.oracle import BF16, FP8, awkward, error, needs_fp8, needs_mx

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
def test_matmuls(m, n, k, recipe):
    x, w, bias, start = awkward(m, k), awkward(n, k), torch.randn(n), torch.randn(m, n)

    def results(ops):
        if recipe == "mx":
            gemm, a, b = ops.mx_gemm, ops.quantize(x, Blocks.ROWS), ops.quantize(w, Blocks.ROWS)
        else:
            gemm, a, b = ops.gemm, reference.quantize(x, FP8), Operand(w.to(FP8), torch.tensor(0.5))
        padded = torch.zeros(m, n + -n % 4)[:, :n].copy_(start)  # rows that TMA can add into
        added = [gemm(a, b, torch.float32, None, into) for into in (start.clone(), padded)]
        assert added[1] is padded
        return [gemm(a, b, BF16, bias), gemm(a, b, torch.float32), *added]

    errors = [error(found, expected) for found, expected in zip(results(gpu), results(reference))]
    assert all(one < 4e-3 for one in errors), errors


@pytest.mark.parametrize("splits", [2, 3, 8])
@pytest.mark.parametrize("recipe", ["rows", "mx"])
def test_a_split_sum_gives_the_same_matmul(splits, recipe, monkeypatch):
    monkeypatch.setattr(matmul, "splits_for", lambda *_: splits)
    x, w, start = awkward(130, 530), awkward(20, 530), torch.randn(130, 20)

    def results(ops):
        a, b = (ops.quantize(y, Blocks.ROWS) if recipe == "mx" else Operand(y.to(FP8)) for y in (x, w))
        gemm, b = (ops.mx_gemm, b) if recipe == "mx" else (ops.gemm, Operand(b.data, torch.tensor(0.5)))
        return [gemm(a, b, torch.float32, None, into) for into in (None, start.clone())]

    assert all(error(found, expected) < 4e-3 for found, expected in zip(results(gpu), results(reference)))


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_mxfp8s_rival_tiles(dtype):
    """The first is warp-specialised."""
    needs_mx()
    a, b = (gpu.quantize(awkward(rows, 270), Blocks.ROWS) for rows in (130, 300))
    for tile in tiles.other_matmul_tiles("mx_gemm", dtype, 100, 270):
        assert error(gpu.mx_gemm(a, b, dtype, tile=tile), reference.mx_gemm(a, b, torch.float32)) < 4e-3, tile


def test_sums_are_split_only_where_a_wave_would_stand_idle():
    qkv, gate_up, small = 30 * 10, 108 * 10, 6 * 3  # tiles of weight gradients, on an H100's 132 processors
    assert [matmul.splits_for(count, 128, 132) for count in (qkv, gate_up, small, 132)] == [3, 1, 7, 1]


@pytest.mark.parametrize(("rows", "width"), [(1, 5), (131, 200)])
def test_transpose(rows, width):
    x, factor = awkward(rows, width) * 10, torch.rand(rows)
    for arguments in ((x.clamp(-448, 448).to(FP8),), (x, factor), (x.to(BF16).contiguous(), factor)):
        assert torch.equal(gpu.transpose(*arguments).float(), reference.transpose(*arguments).float())


def in_reference_order(x):
    """Each matrix of an MXFP8 operand. Its exponents must be written to the end of their tiles."""
    (rows, width), (down, across, _) = x.data.shape, x.scale.shape
    exponents = x.scale.view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)[:rows]
    assert (exponents[:, -(-width // 32) :] == 1).all()
    return [Operand(x.data, exponents[:, : -(-width // 32)]), *(in_reference_order(x.turned) if x.turned else [])]


def matrices(x):
    return [x, x.turned] if x.turned else [x]


@pytest.mark.parametrize(("rows", "width"), [(1, 5), (131, 200)])
@pytest.mark.parametrize("to", [Blocks.ROWS, Blocks.COLUMNS, Blocks.BOTH])
def test_mxfp8_has_the_references_bits_in_the_hardwares_order(rows, width, to):
    x = awkward(rows, width) * torch.logspace(-20, 20, rows)[:, None]
    x[0, 0] = torch.tensor(448.0).nextafter(torch.tensor(449.0))
    x[-1] = x[-1].clamp(-448, 448)
    for found, expected in zip(
        in_reference_order(gpu.quantize(x, to)), matrices(reference.quantize(x, to)), strict=True
    ):
        assert torch.equal(found.scale, expected.scale) and torch.equal(found.data.float(), expected.data.float())


@pytest.mark.parametrize(("rows", "width"), [(1, 23), (37, 200), (133, 128)])
def test_row_kernels_write_the_references_mxfp8(rows, width):
    """In fp32, so that a result that waits for a second pass is not rounded on the way."""
    x, y, gate_up, weight = awkward(rows, width), awkward(rows, width), awkward(rows, 2 * width), torch.randn(width)
    angles, qkv = torch.randn(rows, 8), awkward(rows, 64)

    def operands(ops):
        _, dbranch, _, normed = ops.norm_backward(y, x, x, weight, 1e-6, Blocks.COLUMNS, Blocks.BOTH)
        return [
            ops.add_norm(x, y, weight, 1e-6, Blocks.ROWS)[1],
            dbranch,
            normed,
            ops.swiglu(gate_up, Blocks.ROWS),
            *ops.swiglu_backward(y, gate_up, Blocks.BOTH, Blocks.COLUMNS),
            ops.rotate_backward(qkv, None, Rope(angles.cos(), angles.sin(), 2, 1), None, 1e-6, Blocks.BOTH)[0],
        ]

    for ours, reference_op in zip(operands(gpu), operands(reference)):
        for found, expected in zip(in_reference_order(ours), matrices(reference_op), strict=True):
            assert error(reference.mx_values(found), reference.mx_values(expected)) < 0.01


def test_mx_scales_round_up_so_that_nothing_is_clipped():
    x = torch.tensor([[448.0], [449.0], [0.0], [7.0]]).expand(4, 32)
    quantized = reference.quantize(x, Blocks.ROWS)
    assert quantized.scale[:, 0].tolist() == [127, 128, 1, 121]
    assert reference.mx_values(quantized)[:, 0].tolist() == [448, 448, 0, 7]


@pytest.mark.parametrize(("rows", "width"), [(1, 123), (19, 250)])
def test_row_kernels_write_the_references_fp8(rows, width):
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
            *ops.swiglu_backward(y, gate_up, FP8, FP8),
            ops.rotate_backward(qkv, None, rope, None, 1e-6, FP8)[0],
            ops.rotate_backward(qkv, qkv.flip(0), rope, gains, 1e-6, FP8)[0],
        ]

    for found, expected in zip(operands(gpu), operands(reference)):
        assert_same_operand(found, expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (130, 75), (40, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_weight_is_quantised_both_ways_with_one_scale(rows, width, dtype, monkeypatch):
    monkeypatch.setattr(fp8, "PEAK_PROGRAMS", 2)  # so that a program searches several blocks
    weight = awkward(rows, width, dtype)
    weight[-1, -1] = -1.5 * weight.abs().max()
    for found, expected in zip(gpu.quantize_weight(weight), reference.quantize_weight(weight), strict=True):
        assert torch.equal(found.scale, expected.scale)
        assert torch.equal(found.data.float(), expected.data.float())
    assert expected.data.float()[-1, -1] == -448


@pytest.mark.parametrize("by_reciprocal", [False, True], ids=["as on a CPU", "as on CUDA"])
def test_scales_have_the_references_bits_however_torch_divides(by_reciprocal, monkeypatch):
    """90 / 448 is 0.20089285, and 90 x (1 / 448) is 0.20089287. MXFP8's exponent changes just above 448."""
    divide = torch.Tensor.__truediv__
    if by_reciprocal:
        monkeypatch.setattr(
            torch.Tensor, "__truediv__", lambda x, y: x * (1 / y) if isinstance(y, float) else divide(x, y)
        )
    peaks = torch.tensor([90.0, 448 - 2**-15, 448, 448 + 2**-15, *range(1, 13)])
    x = peaks[:, None] * torch.linspace(-1, 1, 32)
    pairs = [
        (gpu.quantize(x, FP8), reference.quantize(x, FP8)),
        (gpu.quantize_weight(x[:1])[0], reference.quantize_weight(x[:1])[0]),
        (in_reference_order(gpu.quantize(x, Blocks.ROWS))[0], reference.quantize(x, Blocks.ROWS)),
    ]
    for found, expected in pairs:
        assert torch.equal(found.scale, expected.scale)
        assert torch.equal(found.data.float(), expected.data.float())
    assert pairs[2][1].scale[1:4, 0].tolist() == [127, 127, 128]


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 1, 1), (130, 75, 140), (4100, 3, 5)])
def test_the_operands_of_a_weight_gradient(tokens, outputs, inputs):
    dy, x = (reference.quantize(awkward(tokens, width), FP8) for width in (outputs, inputs))
    dy.scale[-1] = 2 * dy.scale.max()
    x.scale[-1] = x.scale.max()
    found, expected = gpu.transpose_pair(dy, x), reference.transpose_pair(dy, x)
    assert found[0].scale is None and found[1].scale == dy.scale[-1] * x.scale[-1]
    assert all(torch.equal(a.data.float(), b.data.float()) for a, b in zip(found, expected))
    assert error(reference.gemm(*found, torch.float32), dy.values().T @ x.values()) < 0.06


def test_zeros_get_scales_that_can_be_divided_by():
    zeros = gpu.quantize(torch.zeros(3, 20), FP8)
    for operand in (*gpu.transpose_pair(zeros, zeros), *gpu.quantize_weight(torch.zeros(3, 20))):
        assert not operand.values().any()
