"""A real `swift sft` command is taken, or all that stands in its way is named at once."""

import pytest

from common.cli.errors import UserError
from muse_sft.settings import read_flags


def flags(words):
    return read_flags(None, ["--model", "m", "--dataset", "a.jsonl", *words.split()])


def test_all_that_is_refused_comes_in_one_message(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1\nquant_bits: 4\nlora_rank: none\n")
    words = f"--use_dora --tuner_type boft --optim adamw_8bit --lora-alhpa=3 --eval_on_start --config {tmp_path}/a.yaml"
    with pytest.raises(UserError) as refusal:
        flags(words)
    first, *lines = str(refusal.value).splitlines()
    assert first == "7 things in this command cannot run:"
    for wanted in (
        "--use_dora true is not implemented. Plain --train_type lora",
        "--train_type boft is not implemented. Use --train_type lora",
        "--optim is 'adamw_8bit'",
        "Did you mean --lora_alpha?",
        "--eval_on_start needs --val_dataset",
        "a.yaml:2: --quant_bits 4 is not implemented",
        "a.yaml:3: lora_rank is 'none'",
    ):
        assert sum(wanted in line for line in lines) == 1, wanted


def test_harmless_flags_and_values_are_taken():
    read = flags("--use_dora false --metric_for_best_model loss --padding_free true --freeze_vit true --fsdp fsdp2")
    assert read.options.engine == "fsdp"
    assert sum("has no effect" in line for line in read.notices()) == 2


@pytest.mark.parametrize(
    ("words", "train_type", "learning_rate", "notice"),
    [
        ("", "full", 1e-5, "swift's default is lora"),
        ("--tuner_type lora", "lora", 1e-4, None),
        ("--lora_rank 4 --learning_rate 1e-5", "lora", 1e-5, None),
        ("--train_type full --lora_rank 4", "full", 1e-5, "--lora_rank has no effect"),
    ],
)
def test_the_train_type_and_its_learning_rate(words, train_type, learning_rate, notice):
    read = flags(words)
    assert (read.train.train_type, read.train.learning_rate) == (train_type, learning_rate)
    assert [notice in line for line in read.notices()] == ([True] if notice else [])


def test_early_stopping_needs_each_checkpoint_validated():
    with pytest.raises(UserError, match="multiple of --eval_steps"):
        flags("--val_dataset b.jsonl --early_stop_interval 2 --save_steps 5 --eval_steps 2")
