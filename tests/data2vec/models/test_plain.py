"""The plain encoder is the definition: the fused one agrees with it, it trains, and `load` returns it."""

import subprocess
import sys

import pytest
import torch
from pytest import approx

import data2vec
from data2vec.models.encoder import FusedEncoder
from data2vec.models.reference import NO_DROPOUT, Encoder
from data2vec.settings import Dropouts, Network
from quintet_kernels import Plan
from quintet_kernels.old_torch import torch_release
from tests.data2vec.runs import TRAIN, finetune, pretrain, pretraining
from tests.support import losses, run

NET = {"size": 12, "patch": 4, "hidden_size": 16, "heads": 2, "prenet_depth": 1, "depth": 2}
needs_new_torch = pytest.mark.skipif(torch_release() < (2, 10), reason="this torch is too old")


@pytest.mark.parametrize(
    ("options", "dropouts", "checkpointing"),
    [
        ({}, NO_DROPOUT, False),
        ({"mlp_ratio": 1.5, "eps": 0.1, "zero_cls": False}, NO_DROPOUT, True),
        ({"prenet_first_drop": 0.3, "last_drop": 0.5}, Dropouts(0.0, 0.2, 0.3, 0.4), True),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_the_fused_encoder_has_the_plain_ones_outputs_and_gradients(options, dropouts, checkpointing, masked):
    net = Network(**NET, **options)
    images = torch.randint(256, (2, 3, 12, 20), dtype=torch.uint8)
    visible = torch.rand(4, 15).argsort()[:, :5] if masked else None
    plain, fused = Encoder(net, dropouts, checkpointing), FusedEncoder(net, dropouts, Plan(), checkpointing)
    for param in plain.parameters():
        param.data += 0.1 * torch.randn_like(param)
    fused.load_state_dict(plain.state_dict())

    def outputs_and_gradients(model):
        torch.manual_seed(0)
        mlps = []
        tokens = model(images, visible, lambda number, output, mlp: mlps.append(mlp))
        tokens.sin().mean().backward()
        return tokens, mlps, [param.grad for param in model.parameters()]

    torch.testing.assert_close(outputs_and_gradients(fused), outputs_and_gradients(plain))


def test_it_imports_no_kernel():
    code = "import sys, data2vec.models.classifier; assert 'quintet_kernels' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--kernels plain", 1e-4),
        pytest.param("--kernels plain --precision bf16", 0.01, marks=needs_new_torch),
        pytest.param("--kernels compile", 1e-4, marks=[needs_new_torch, pytest.mark.exhaustive]),
    ],
)
def test_both_tasks_train_with_the_fused_losses(shapes, pretrained, tmp_path, monkeypatch, flags, tolerance):
    finetune(shapes, tmp_path / "fused", pretrained, "model.drop_path_rate=0")
    monkeypatch.setattr(FusedEncoder, "embed_patches", None)
    pretrain(shapes, tmp_path / "pretrained", *flags.split())
    finetune(shapes, tmp_path / "tuned", pretrained, "model.drop_path_rate=0", *flags.split())
    assert losses(tmp_path / "pretrained") == approx(losses(pretrained), rel=tolerance)
    for key in ("loss", "val_loss"):
        assert losses(tmp_path / "tuned", key) == approx(losses(tmp_path / "fused", key), rel=tolerance)


@needs_new_torch
@pytest.mark.parametrize("engine", ["fsdp", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("ddp", "zero1"))])
def test_it_trains_under_every_engine(shapes, pretrained, tmp_path, engine):
    flags = ["model.cls_rows=16", "dataset.batch_size=4", "--kernels", "plain", "--engine", engine, "--recompute"]
    run(TRAIN, *pretraining(shapes, tmp_path, *flags), ranks=2)
    assert losses(tmp_path) == approx(losses(pretrained), rel=1e-4)


def test_hooks_see_the_loaded_models_layers(pretrained):
    model, seen = data2vec.load(pretrained), []
    block = model.blocks[-1]
    block.fc2.register_forward_hook(lambda module, inputs, output: seen.append(output))
    block.norm1.register_forward_hook(lambda module, inputs, output: seen.append(output))
    features = model(torch.randn(2, 3, 28, 28))
    assert type(model) is Encoder
    torch.testing.assert_close(block.norm2(seen[0] + seen[1]), features)


@needs_new_torch
def test_torch_export_takes_the_loaded_model(pretrained):
    model, images = data2vec.load(pretrained), torch.randn(2, 3, 14, 35)
    torch.testing.assert_close(torch.export.export(model, (images,)).module()(images), model(images))
