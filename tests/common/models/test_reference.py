"""The plain decoder is the definition: the fused one has its parameters and its results, for every option."""

import dataclasses
from dataclasses import replace

import pytest
import torch
from torch import nn

from common.data.sampler import pack
from common.models.config import DecoderConfig, Yarn
from common.models.fused_decoder import FusedDecoder, load_decoder
from common.models.reference import Decoder
from tests.common.train.test_effects import train
from tests.support import losses, run

BASE = DecoderConfig(50, 32, layers=2, heads=4, kv_heads=4, head_size=8, intermediate_size=40, init_std=0.3)
OPTIONS = {
    "vocab_size": 67,
    "hidden_size": 24,
    "layers": 3,
    "heads": 8,
    "kv_heads": 2,
    "head_size": 16,
    "intermediate_size": 33,
    "rope_theta": 50.0,
    "rope_scaling": (8.0, 1.0, 4.0, 16),
    "eps": 0.1,
    "ffn_eps": 0.1,
    "qkv_bias": True,
    "out_bias": True,
    "ffn_bias": True,
    "qk_norm": True,
    "tied": False,
    "embedding_dropout": 0.3,
    "attention_dropout": 0.3,
    "ffn_dropout": 0.3,
    "init_std": 0.1,
    "neftune_alpha": 5.0,
    "rope_linear_factor": 4.0,
    "yarn": Yarn(4.0, 16, attention_factor=1.2),
    "layers_without_rope": (1,),
}
RNG = torch.Generator().manual_seed(0)
IDS = torch.randint(50, (2, 21), generator=RNG)
SEQUENCES = [torch.randint(50, (length,), generator=RNG) for length in (5, 1, 19)]
BATCHES = {
    "whole": {"ids": IDS, "labels": IDS.roll(-1, 1).masked_fill(IDS % 5 == 0, -1)},
    "packed": pack(
        SEQUENCES,
        [ids.masked_fill(ids % 5 == 0, -100) for ids in SEQUENCES],
        sequence_means=True,
        loss_weights=[torch.linspace(0.5, 2, len(ids)) for ids in SEQUENCES],
    ).inputs,
}


def results(kind, config, batch, **options):
    """The loss, the other sums and the gradients of one training pass. Both models draw their noise alike."""
    torch.manual_seed(0)
    model = kind(config, **options)
    for param in model.parameters():
        param.data += 0.2 * torch.randn(param.shape) * (param.ndim == 1)  # so that gains and biases show
    loss, sums = model(**BATCHES[batch])
    loss.backward()
    return {"loss": loss.detach(), **sums, **{name: param.grad for name, param in model.named_parameters()}}


def test_every_option_of_the_config_is_tried():
    assert set(OPTIONS) == {field.name for field in dataclasses.fields(DecoderConfig)}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("option", OPTIONS)
def test_the_fused_decoder_gives_the_plain_ones_loss_and_gradients(option, batch):
    config = replace(BASE, **{option: OPTIONS[option]})
    expected = results(Decoder, config, batch)
    torch.testing.assert_close(results(FusedDecoder, config, batch), expected, atol=2e-4, rtol=1e-4)
    assert abs(expected["loss"] - results(Decoder, BASE, batch)["loss"]) > 1e-3, "the option has no effect"


def test_activation_checkpointing_changes_no_bit():
    config = replace(BASE, ffn_dropout=0.2)
    found = results(Decoder, config, "packed", activation_checkpointing=True)
    torch.testing.assert_close(found, results(Decoder, config, "packed"), atol=0, rtol=0)


def test_a_loaded_model_is_an_ordinary_module_for_hooks_and_export():
    model = load_decoder(BASE, FusedDecoder(BASE).state_dict())
    seen = {}
    for name, module in model.named_modules():
        if type(module) in (nn.Linear, nn.RMSNorm, nn.Embedding):
            module.register_forward_hook(lambda _, __, y, name=name: seen.update({name: y.shape[:2]}))
    logits = model(IDS)
    assert seen == {name.removesuffix(".weight"): IDS.shape for name in model.state_dict()}

    model = load_decoder(BASE, model.state_dict())
    sizes = {"ids": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=4096)}}
    exported = torch.export.export(model, (IDS,), dynamic_shapes=sizes).module()
    torch.testing.assert_close(exported(IDS[:1, :9]), logits[:1, :9], atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def fused_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("fused"), "--steps", 4)


@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 1), ("ddp", 2), ("zero1", 2), ("fsdp", 2), ("hsdp", 2)])
def test_the_plain_model_trains_to_the_fused_ones_losses_under_every_engine(fused_run, tmp_path, engine, ranks):
    flags = ("--out", tmp_path, "--steps", 4, "--accumulation", 6 // ranks, "--engine", engine)
    assert "Kernels: the plain model" in run("tests.common.toy", *flags, "--kernels", "plain", ranks=ranks).out
    for key in ("loss", "grad_norm", "val_loss"):
        assert losses(tmp_path, key) == pytest.approx(losses(fused_run, key), rel=1e-4), key


def test_a_run_goes_on_with_the_other_model(fused_run, tmp_path):
    train(tmp_path, "--steps", 2, "--kernels", "plain")
    assert losses(train(tmp_path, "--steps", 4)) == pytest.approx(losses(fused_run), rel=1e-4)


def test_in_bf16_the_plain_model_runs_under_autocast(fused_run, tmp_path):
    found = losses(train(tmp_path, "--steps", 4, "--kernels", "plain", "--precision", "bf16"))
    assert found == pytest.approx(losses(fused_run), rel=5e-3)
    assert found != pytest.approx(losses(fused_run), rel=1e-6)


@pytest.mark.exhaustive
def test_compiled_it_gives_those_losses_and_sequences_of_new_lengths_compile_nothing(fused_run, tmp_path, capsys):
    with torch._dynamo.config.patch(recompile_limit=6, fail_on_recompile_limit_hit=True):
        train(tmp_path, "--steps", 4, "--kernels", "compile", "--batch", 2, "--accumulation", 3)
    assert "the plain model under torch.compile" in capsys.readouterr().out
    assert losses(tmp_path) == pytest.approx(losses(fused_run), rel=1e-4)
