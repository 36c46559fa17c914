"""Each random or optional feature of fine-tuning does something: its test fails if it is switched off."""

import json
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

import muse_sft.train
from common.cli.errors import UserError
from common.cli.options import Service
from common.models.fused_decoder import FusedDecoder
from common.models.model_folder import find_model
from quintet_kernels import Rows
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
from tests.support import losses, rows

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
    inputs = record_inputs(FusedDecoder, train, folder, "--max_steps", 2 * ROWS, *flags)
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
    inputs = record_inputs(FusedDecoder, train, tmp_path, *split)
    trained = set(lengths(inputs.training))
    validated = set(lengths(inputs.validation))
    assert len(trained) + len(validated) == ROWS and len(trained) > len(validated) > 0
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


def test_packing_makes_a_row_of_several_samples_that_do_not_see_each_other(tmp_path):
    packed = ("--packing", "--max_length", 100, "--max_steps=-1", "--num_train_epochs", 1, "--learning_rate", 0)
    batches = record_inputs(FusedDecoder, train, tmp_path / "packed", *packed).training
    assert 1 < len(batches) < ROWS and max(lengths(batches)) <= 100
    assert sum(len(batch["sequences"].lengths) for batch in batches) == ROWS

    together = train(tmp_path / "together", "--packing", "--max_length", 100, "--per_device_train_batch_size", ROWS)
    apart = train(tmp_path / "apart", "--gradient_accumulation_steps", ROWS)
    assert gradient_change(together, apart) < 1e-5
    with pytest.raises(UserError, match="packing_length was None"):
        train(tmp_path / "apart", "--gradient_accumulation_steps", ROWS, "--packing", "--max_steps", 2)


def test_a_messages_weight_multiplies_its_loss_but_not_the_end_of_its_turn(tmp_path):
    gradients = []
    for weight in (1, 2, 3):
        row = chat("q", "<AUDIO_1><AUDIO_2>")
        row["messages"][1]["weight"] = weight
        data = write_rows(tmp_path / f"{weight}.jsonl", [row])
        gradients.append(first_gradient(train(tmp_path / str(weight), "--dataset", data)))
    once, twice, thrice = gradients
    torch.testing.assert_close(thrice - twice, twice - once, atol=1e-5, rtol=1e-4)
    assert (twice - once).norm() / once.norm() > 0.1 and not torch.allclose(twice, 2 * once, atol=1e-3)


def test_neftune_adds_noise_of_its_size_in_training_only(baseline, tmp_path):
    assert gradient_change(train(tmp_path, "--neftune_noise_alpha", 5), baseline) > ROUNDING
    model = muse_sft.load(MODEL)
    model.config = replace(model.config, neftune_alpha=5.0)
    ids = torch.arange(104)
    noise = model.train().embed(ids, Rows.of([4, 100])) - model.eval().embed(ids)
    bounds = [part.abs().max().item() for part in noise.split([4, 100])]
    assert bounds == pytest.approx([5 / (4 * 48) ** 0.5, 5 / (100 * 48) ** 0.5], rel=0.1)
    assert torch.equal(model(ids[None]), muse_sft.load(MODEL)(ids[None]))


@pytest.mark.parametrize(
    ("flags", "trained"),
    [
        (("--freeze_parameters", "model.embed_tokens", "model.layers.0."), r"layers\.1|norm\."),
        (("--freeze_parameters_ratio", 1, "--trainable_parameters_regex", "mlp"), r".*(gate_up|down)"),
        (("--freeze_parameters_ratio", 0.45), r"layers|norm\."),  # it ends within the first q, k and v
    ],
)
def test_frozen_tensors_stay_and_have_no_optimizer_state(flags, trained, tmp_path):
    state = last_state(train(tmp_path, *flags, "--save_strategy", "steps"))
    before = muse_sft.load(MODEL).state_dict()
    after = muse_sft.load(tmp_path).state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == set(state.exp_avg) == {name for name in before if re.match(trained, name)}


def test_a_run_that_gets_worse_stops_early_and_stands_for_its_best(tmp_path, capsys):
    val = write_rows(tmp_path / "val.jsonl", [chat("q", "<AUDIO_2>" * 30)])
    schedule = ("--learning_rate", 10, "--warmup_steps", 4, "--save_strategy", "steps", "--save_steps", 1)
    watching = ("--early_stop_interval", 2, "--load_best_model_at_end", "--eval_on_start", "--eval_samples", 1)
    for _ in range(2):  # the rerun trains no further
        folder = train(tmp_path / "run", "--val_dataset", val, *schedule, *watching, "--max_steps", 9)
        assert [row["step"] for row in rows(folder, "val_loss")] == [0, 1, 2, 3]
    assert find_model(str(folder)).name == "checkpoint-1"
    assert losses(folder, "val_well_formed") == [0] * 4
    assert 'Sample at step 3: {"prompt": "user\\nq\\nassistant\\n", "reply": ' in capsys.readouterr().out


def test_samples_show_a_learnt_section_as_well_formed(tmp_path, capsys):
    data = write_rows(tmp_path / "song.jsonl", [chat("q", "[SOA]<AUDIO_1>[EOA]")])
    val = write_rows(tmp_path / "val.jsonl", [chat("q", "[SOA]<AUDIO_2>[EOA]")])
    watching = ("--val_dataset", val, "--eval_strategy", "steps", "--eval_on_start", "--eval_samples", 2)
    train(tmp_path, "--dataset", data, *watching, "--max_steps", 30, "--template", "chatml")
    assert losses(tmp_path, "val_well_formed") == [0, 1]
    assert '"reply": "[SOA]<AUDIO_1>[EOA]", "ended": true' in capsys.readouterr().out


def test_the_run_name_reaches_the_trackers(tmp_path):
    with mock.patch("muse_sft.recipe.build_trainer", side_effect=SystemExit) as build, pytest.raises(SystemExit):
        train(tmp_path, "--run_name", "first", "--report_to", "wandb")
    assert build.call_args.args[1].tracking.services == (Service("wandb", run_name="first"),)


def test_a_rerun_without_the_frozen_tensors_flag_is_refused(tmp_path):
    train(tmp_path, "--freeze_parameters", "model.embed_tokens")
    with pytest.raises(UserError, match="frozen_tensors was .'embedding.weight'. and is now None"):
        train(tmp_path, "--max_steps", 2)


@pytest.mark.parametrize("flags", [(), ("--lora_dropout", 0, "--train_audio_tokens")], ids=["full", "lora"])
@pytest.mark.parametrize("kernels", ["plain", pytest.param("compile", marks=pytest.mark.slow)])
def test_the_plain_model_trains_as_the_fused_one(kernels, flags, tmp_path):
    flags = (*flags, "--max_steps", 3, "--per_device_train_batch_size", 3)
    plain = train(tmp_path / "plain", *flags, "--kernels", kernels)
    assert losses(plain) == pytest.approx(losses(train(tmp_path / "fused", *flags)), abs=1e-5)


def test_load_gives_a_plain_module_for_hooks_and_export():
    model = muse_sft.load(MODEL)
    seen = []
    hook = model.layers[0].down.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    ids = torch.arange(12)[None]
    logits = model(ids)
    hook.remove()
    assert seen == [(1, 12, 48)]
    torch.testing.assert_close(torch.export.export(model, (ids,)).module()(ids), logits)
