"""The adapters' own mathematics. tests/muse_sft/test_lora.py compares whole runs with PEFT, which needs dropout off."""

import pytest
import torch

from common.models import lora
from common.models.config import DecoderConfig
from common.models.reference import Decoder
from quintet_kernels import Adapter, Plan, low_rank
from tests.kernels.interpreter import mend

CONFIG = DecoderConfig(
    70, hidden_size=32, layers=2, heads=2, kv_heads=1, head_size=16, intermediate_size=40, qkv_bias=True, tied=False
)
IDS = torch.randint(60, 70, (1, 37), generator=torch.Generator().manual_seed(0))


def adapted(plan, dropout, rslora=False):
    targets = lora.find_modules(CONFIG, ["all-linear"], "")
    spec = lora.Lora(targets, rank=3, alpha=32, dropout=dropout, rslora=rslora, tokens=(65, 62))
    model = lora.adapted(CONFIG, spec, plan)
    torch.manual_seed(0)
    for name, param in model.named_parameters():
        param.data.copy_(torch.ones(param.shape) if "norm" in name else 0.1 * torch.randn(param.shape))
    return model


def loss_of(model):
    torch.manual_seed(1)  # the same dropout
    ids = IDS.to(model.norm.weight.device)
    return model(ids, ids.roll(-1), loss_weights=torch.linspace(0, 2, 37, device=ids.device))[0]


def gradients(model):
    loss_of(model).backward()
    return {name: param.grad.cpu() for name, param in model.named_parameters() if param.grad is not None}


def test_with_dropout_each_gradient_is_the_slope_of_the_loss():
    model = adapted(Plan(), dropout=0.3)
    grads = gradients(model)
    assert len(grads) == 2 * 7 * 2 + 2
    for name, grad in grads.items():
        param = model.get_parameter(name)
        step = 1e-3 * grad / grad.norm()
        ends = []
        for shift in (step, -2 * step):
            param.data += shift
            ends.append(loss_of(model).item())
        param.data += step
        assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(grad.norm().item(), rel=0.02), name


def with_adapters_added(model, scale):
    """The plain model whose matrices are W + scale * B A, and whose tables have the rows that train."""
    plain = Decoder(CONFIG)
    plain.load_state_dict({name: model.get_parameter(name) for name in plain.state_dict()})
    for name, module in model.named_modules():
        if isinstance(module, lora.Adapter):
            weight = plain.get_submodule(name.partition(".adapters")[0]).weight
            weight.data[module.start : module.start + len(module.b)] += scale * module.b.data @ module.a.data
        if isinstance(module, lora.TokenRows):
            plain.get_submodule(name.removesuffix(".token_rows")).weight.data[module.ids] = module.weight.data
    return plain


@pytest.mark.parametrize("plain", [False, True])
def test_in_eval_mode_the_adapters_have_no_dropout(plain):
    model = adapted(Plan(plain=plain), dropout=0.3).eval()
    torch.testing.assert_close(model(IDS), with_adapters_added(model, 32 / 3)(IDS), atol=1e-4, rtol=0)


def test_the_plain_model_with_adapters_has_the_fused_ones_gradients():
    plain, fused = (gradients(adapted(Plan(plain=plain), dropout=0)) for plain in (True, False))
    assert len(plain) == 2 * 7 * 2 + 2
    torch.testing.assert_close(plain, fused, atol=1e-4, rtol=1e-4)


def test_rslora_divides_alpha_by_the_root_of_the_rank():
    model = adapted(Plan(), dropout=0, rslora=True)
    torch.testing.assert_close(model(IDS), with_adapters_added(model, 32 / 3**0.5)(IDS), atol=1e-4, rtol=0)


def test_dropout_keeps_its_share_and_the_mean_and_differs_between_adapters():
    torch.manual_seed(0)
    adapters = [Adapter(torch.ones(1, 333), torch.ones(1, 1), start, scale=1 / 333, dropout=0.2) for start in (0, 1)]
    y = torch.zeros(501, 2)
    first_mask, _, second_mask, _ = low_rank.add_output_(y, torch.ones(501, 333), adapters, Plan())
    assert first_mask.float().mean().item() == pytest.approx(0.8, abs=0.005)
    assert (first_mask & second_mask).float().mean().item() == pytest.approx(0.64, abs=0.005)
    assert y.mean().item() == pytest.approx(1, abs=0.005)


@pytest.mark.exhaustive
def test_on_the_kernels_the_base_has_16_bits_and_the_gradients_are_the_references():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        mend()
    model = adapted(Plan(torch.float16, triton=True), dropout=0).to(device)
    assert {param.dtype for param in model.parameters() if param.ndim == 2 and not param.requires_grad} == {torch.half}
    wanted = gradients(adapted(Plan(), dropout=0))
    for name, grad in gradients(model).items():
        assert grad.dtype == torch.float32 and (grad - wanted[name]).norm() < 0.02 * wanted[name].norm(), name
