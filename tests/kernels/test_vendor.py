"""The vendor's kernels on our operands, and plans that mix kernels of several kinds."""

import pytest
import torch

import quintet_kernels as qk
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder
from quintet_kernels import Plan, gpu, reference, vendor
from quintet_kernels.choices import ATTENTION, CUDNN, CUDNN_PADDED, FLASH, REFERENCE, SCALED_MM, Kernel, matmul_op
from quintet_kernels.gpu import tiles
from quintet_kernels.operand import Blocks, Operand, plain_exponents, tiled_exponents
from tests.kernels.oracle import BF16, FP8, awkward, error, needs_fp8, needs_mx
from tests.kernels.test_attention import check


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (32, 48, 64), (131, 41, 75)])
@pytest.mark.parametrize("recipe", ["rows", "mx"])
def test_matmuls(m, n, k, recipe):
    needs_mx() if recipe == "mx" else needs_fp8()
    x = awkward(m, k)
    w = awkward(n, k)
    bias = torch.randn(n).to(BF16).float()
    start = torch.randn(m, n)
    if recipe == "mx":
        name = "mx_gemm"
        a = summed = gpu.quantize(x, Blocks.ROWS)
        b = gpu.quantize(w, Blocks.ROWS)
    else:
        name = "gemm"
        a = gpu.quantize(x, FP8)
        summed = Operand(a.data)
        b = Operand(w.to(FP8), torch.tensor(0.5))

    def results(ops):
        gemm = getattr(ops, name)
        into = start.clone()
        assert gemm(summed, b, torch.float32, None, into) is into
        return [gemm(a, b, BF16), gemm(a, b, BF16, bias), gemm(summed, b, torch.float32, bias), into]

    errors = [error(found, expected) for found, expected in zip(results(vendor), results(reference))]
    assert all(one < 4e-3 for one in errors), errors


def test_our_exponents_are_in_the_order_that_torchao_gives_cublas():
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils", reason="needs the bench extra").to_blocked
    needs_fp8()
    x = awkward(256, 200) * torch.logspace(-9, 9, 200) * torch.logspace(-9, 9, 256)[:, None]
    plain = reference.quantize(x, Blocks.ROWS)
    tiled = gpu.quantize(x, Blocks.ROWS)
    assert torch.equal(tiled.scale.flatten(), to_blocked(plain.scale).clamp_min(1))
    assert torch.equal(tiled_exponents(plain), tiled.scale)
    assert torch.equal(plain_exponents(tiled), plain.scale)


@pytest.mark.parametrize(
    ("kernel", "lengths", "causal"),
    [
        (FLASH, (40, 40), False),
        (FLASH, (131, 1, 40), True),
        (CUDNN, (197, 197), False),
        (CUDNN_PADDED, (300, 1, 256), True),
    ],
    ids=str,
)
def test_attention(device, kernel, lengths, causal):
    check(device, Plan(BF16, choices={ATTENTION: kernel}), lengths, 4, 2, 64, causal)


def test_padding_for_cudnn_leaves_few_shapes_and_adds_little():
    padded = {length: vendor.bucket(length) for length in range(1, 16385)}
    assert len(set(padded.values())) == 32
    assert all(length <= bucket <= max(length + 255, length * 9 / 8) for length, bucket in padded.items())


@pytest.mark.parametrize("arch", tiles.OTHER_ATTENTION_TILES)
def test_attentions_rival_tiles(device, arch):
    if torch.cuda.is_available() and tiles.describe(device)[0] != arch:
        pytest.skip("these tiles are for another architecture")
    for rival in tiles.other_attention_tiles(80, arch, device):
        check(device, Plan(BF16, True, choices={ATTENTION: Kernel("triton", rival)}), (131, 1, 40), 2, 1, 80, True)


def gradients(plan):
    torch.manual_seed(0)
    model = FusedDecoder(DecoderConfig(31, 32, 1, 2, 1, 16, 48, init_std=0.1), plan).to(torch.get_default_device())
    ids = torch.randint(31, (1, 9))
    model(ids, ids)[0].backward()
    return torch.cat([param.grad.flatten() for param in model.parameters()])


@pytest.mark.parametrize("recipe", ["rows", "mx"])
def test_references_and_vendor_kernels_mix_with_ours(recipe, monkeypatch):
    """Each op hands its operands to, and takes them from, kernels of another kind."""
    needs_mx() if recipe == "mx" else needs_fp8()
    expected = gradients(Plan(BF16, True, recipe))
    choices = dict.fromkeys(["add_norm", "swiglu_backward", "transpose", "cross_entropy_"], REFERENCE)
    for name in choices:
        monkeypatch.setattr(gpu, name, None)
    choices |= {"weight_grad": SCALED_MM, matmul_op("output", 96, 32): SCALED_MM, "input_grad": REFERENCE}
    assert error(gradients(Plan(BF16, True, recipe, choices=choices)), expected) < 0.06


def test_each_matmul_runs_the_kernel_that_was_chosen_for_it(monkeypatch):
    needs_fp8()
    calls = []

    def spy(name):
        def gemm(*arguments, tile=None):
            calls.append((name, tile))
            return reference.gemm(*arguments)

        return gemm

    monkeypatch.setattr(gpu, "gemm", spy("ours"))
    monkeypatch.setattr(vendor, "gemm", spy("vendor"))
    choices = {"output 48x32": Kernel.parse("triton 1x2"), "weight_grad 48x32": SCALED_MM, "output": SCALED_MM}
    x = torch.randn(4, 32).to(BF16).requires_grad_()
    plan = Plan(BF16, True, "rows", choices=choices)
    qk.linear(x, torch.randn(48, 32, requires_grad=True), None, plan).sum().backward()
    qk.linear(x, torch.randn(16, 32), None, plan)
    assert calls == [("ours", (1, 2)), ("ours", None), ("vendor", None), ("vendor", None)]


def test_the_layer_norm_references_stand_in_for_the_kernels():
    x = torch.randn(9, 48)
    inputs = (x, torch.randn(9, 48).to(BF16), torch.randn(48), torch.randn(48))

    def results(plan):
        leaves = [one.clone().requires_grad_() for one in inputs]
        outputs = qk.add_layer_norm(*leaves, 1e-5, plan)
        torch.autograd.backward(outputs, [x.cos(), x.sin().to(BF16)])
        return [*(y.detach() for y in outputs), *(leaf.grad for leaf in leaves)]

    dropped = Plan(BF16, True, choices=dict.fromkeys(["add_layer_norm", "layer_norm_backward"], REFERENCE))
    assert all(error(found, expected) < 1e-3 for found, expected in zip(results(dropped), results(Plan(BF16))))
