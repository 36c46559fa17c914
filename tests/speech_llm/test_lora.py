"""Adding a voice by LoRA. tests/muse_sft/test_lora.py compares the adapters themselves with PEFT's."""

import json
import shutil

import pytest
import torch

import speech_llm
from common.cli.errors import UserError
from speech_llm import evaluate
from speech_llm.train import main
from tests.effects import last_state
from tests.speech_llm.helpers import flags
from tests.support import losses, run

SHORT = ("--max_epoch", 1, "--save_per_step", 0, "--report_to", "none", "--scheduler", "constantlr")


def train(data, folder, *more):
    main([str(word) for word in (*flags(data, folder), *SHORT, *more)])
    return folder


def changed_modules(folder, base):
    before = speech_llm.load(base).state_dict()
    after = speech_llm.load(folder).state_dict()
    return {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}


@pytest.fixture(scope="module")
def base(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("base")) / "epoch_0_whole.pt"


def test_only_the_adapters_train_and_the_checkpoint_is_the_merged_model(data, base, tmp_path, capsys):
    train(data, tmp_path, "--train_type", "lora", "--pretrained_model", base, "--target_modules", "v_proj", "up_proj")
    assert all(".adapters." in name for name in last_state(tmp_path).weights)
    assert changed_modules(tmp_path, base) == {"qkv", "gate_up"}
    capsys.readouterr()
    evaluate.main(["--checkpoint", str(tmp_path), "--data", str(data / "cv")])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(losses(tmp_path, "val_loss")[-1], rel=1e-4)


@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 1), pytest.param("fsdp", 2, marks=pytest.mark.exhaustive)])
def test_the_plain_model_trains_adapters_to_the_same_losses(engine, ranks, data, base, tmp_path):
    lora = ("--train_type", "lora", "--pretrained_model", base, "--lora_dropout", 0)
    train(data, tmp_path / "fused", *lora, "--accum_grad", ranks)
    plain = ("--kernels", "plain", "--engine", engine)
    run("speech_llm.train", *flags(data, tmp_path / "plain"), *SHORT, *lora, *plain, ranks=ranks)
    for key in ("loss", "grad_norm", "val_loss"):
        assert losses(tmp_path / "plain", key) == pytest.approx(losses(tmp_path / "fused", key), rel=1e-4)


def test_saved_and_new_modules_train_whole(data, base, tmp_path):
    lora = ("--train_type", "lora", "--target_modules", "o_proj")
    saved = train(data, tmp_path / "saved", *lora, "--pretrained_model", base, "--modules_to_save", "llm_decoder")
    assert changed_modules(saved, base) == {"out", "llm_decoder"}
    from_qwen = train(data, tmp_path / "qwen", *lora)
    assert {"speech_embedding", "speaker_encoder"} < {name.split(".")[0] for name in last_state(from_qwen).weights}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_goes_on_exactly_but_only_on_its_own_base(ranks, data, base, tmp_path):
    own_base = shutil.copyfile(base, tmp_path / "llm.pt")
    lora = ("--train_type", "lora", "--pretrained_model", own_base, "--accum_grad", 2 // ranks)
    for name, epochs in (("unbroken", 2), ("resumed", 1), ("resumed", 2)):
        if ranks == 1:
            train(data, tmp_path / name, *lora, "--max_epoch", epochs)
        else:
            run("speech_llm.train", *flags(data, tmp_path / name), *SHORT, *lora, "--max_epoch", epochs, ranks=ranks)
    assert losses(tmp_path / "resumed") == losses(tmp_path / "unbroken")

    shutil.copyfile(base.with_name("init.pt"), own_base)
    with pytest.raises(UserError, match="frozen_weights was"):
        train(data, tmp_path / "resumed", *lora, "--max_epoch", 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [("--lora_rank 4", "needs --train_type lora"), ("--train_type lora --checkpoint a.pt", "--pretrained_model")],
)
def test_flags_that_would_not_do_what_they_say_are_refused(words, message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        train(data, tmp_path, *words.split())
