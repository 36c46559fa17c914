"""Each random or optional feature of fine-tuning does something: its test fails if it is switched off."""

import json

import pytest

import muse_sft.train
from common.models.decoder import LanguageModel
from tests.effects import (
    ROUNDING,
    changed_weights,
    first_gradient,
    gradient_change,
    gradient_norm,
    last_state,
    matrices,
    record_inputs,
)
from tests.muse_sft.helpers import MODEL, call, chat, edited_model, write_rows
from tests.support import losses

ROWS = 8
ONE_STEP = (
    *("--max_steps", 1, "--learning_rate", 0.01, "--gradient_accumulation_steps", 1, "--add_version", "false"),
    *("--save_strategy", "no", "--report_to", "none", "--dataloader_num_workers", 0),
)
ALL_OFF = ("--weight_decay", 0, "--max_grad_norm", 0, "--dataset_shuffle=false", "--train_dataloader_shuffle=false")


def train(folder, *flags):
    """One step with every feature off, on rows that grow by a token each. Later flags win."""
    folder.mkdir(exist_ok=True)
    data = write_rows(folder / "rows.jsonl", [chat("q", "<AUDIO_1>" * (row + 1)) for row in range(ROWS)])
    call(muse_sft.train, "--model", MODEL, "--dataset", data, "--output_dir", folder, *ONE_STEP, *ALL_OFF, *flags)
    return folder


def lengths(batches):
    """A row is known by its length."""
    return [len(batch["ids"]) for batch in batches]


def epoch_orders(folder, *flags):
    inputs = record_inputs(LanguageModel, train, folder, "--max_steps", 2 * ROWS, *flags)
    order = lengths(inputs.training)
    return order[:ROWS], order[ROWS:]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return train(tmp_path_factory.mktemp("baseline"))


def test_the_baseline_repeats(baseline, tmp_path):
    assert not changed_weights(train(tmp_path), baseline)


def test_the_models_attention_dropout_acts_and_follows_the_seed(baseline, tmp_path):
    model = edited_model(tmp_path / "model", "config.json", lambda config: config.update(attention_dropout=0.5))
    noisy = train(tmp_path / "noisy", "--model", model)
    reseeded = train(tmp_path / "reseeded", "--model", model, "--seed", 7)
    assert gradient_change(noisy, baseline) > ROUNDING
    assert gradient_change(reseeded, noisy) > ROUNDING


def test_weight_decay_acts_on_all_matrices(baseline, tmp_path):
    assert changed_weights(train(tmp_path, "--weight_decay", 0.5), baseline) == matrices(baseline)


def test_clipping(baseline, tmp_path):
    assert gradient_norm(baseline) == pytest.approx(losses(baseline, "grad_norm")[0], rel=1e-4)
    assert gradient_norm(train(tmp_path, "--max_grad_norm", 0.05)) == pytest.approx(0.05, rel=1e-4)


def test_adams_betas(baseline, tmp_path):
    train(tmp_path, "--adam_beta1", 0.5, "--adam_beta2", 0.75)
    norm = gradient_norm(baseline)
    second_moment = sum(tensor.sum().item() for tensor in last_state(tmp_path).exp_avg_sq.values())
    assert first_gradient(tmp_path, beta1=0.5).norm().item() == pytest.approx(norm, rel=1e-4)
    assert second_moment == pytest.approx(0.25 * norm**2, rel=1e-4)


def test_without_shuffling_the_rows_come_in_the_files_order(tmp_path):
    first, second = epoch_orders(tmp_path)
    assert first == second == sorted(set(first))


@pytest.mark.parametrize(("flag", "each_epoch"), [("--dataset_shuffle", False), ("--train_dataloader_shuffle", True)])
def test_each_shuffle_acts_and_follows_the_data_seed(tmp_path, flag, each_epoch):
    first, second = epoch_orders(tmp_path / "default", flag, "true")
    assert sorted(first) == sorted(second)
    assert first != sorted(first)
    assert (first != second) == each_epoch
    assert first != epoch_orders(tmp_path / "other", flag, "true", "--data_seed", 7)[0]


@pytest.mark.parametrize(("drop_last", "steps"), [("false", 3), ("true", 2)])
def test_drop_last_leaves_out_the_short_batch(tmp_path, drop_last, steps):
    one_epoch = ("--max_steps=-1", "--num_train_epochs", 1, "--per_device_train_batch_size", 3)
    train(tmp_path, *one_epoch, "--dataloader_drop_last", drop_last)
    assert len(losses(tmp_path)) == steps


def test_held_out_rows_validate_and_never_train(tmp_path):
    split = ("--split_dataset_ratio", 0.25, "--eval_strategy", "steps", "--max_steps", ROWS)
    inputs = record_inputs(LanguageModel, train, tmp_path, *split)
    trained = set(lengths(inputs.training))
    validated = set(lengths(inputs.validation))
    assert (len(trained), len(validated)) == (6, 2)
    assert not trained & validated


def test_the_best_checkpoint_stays_while_the_validation_loss_rises(tmp_path):
    val = write_rows(tmp_path / "val.jsonl", [chat("q", "<AUDIO_2>" * 30)])
    # The warm-up's first update has an lr of 0, and the later ones wreck the model.
    schedule = ("--learning_rate", 10, "--warmup_steps", 4, "--save_strategy", "steps", "--save_steps", 1)
    for steps in (2, 3):  # the rerun must remember the best as well
        folder = train(tmp_path / "run", "--val_dataset", val, *schedule, "--max_steps", steps)
        first, *later = losses(folder, "val_loss")
        assert first < min(later)
        state = json.loads((folder / f"checkpoint-{steps}/trainer_state.json").read_text())
        assert state["best_global_step"] == 1
