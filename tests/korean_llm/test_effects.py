"""Each random or optional feature of pretraining does something: its test fails if it is switched off."""

import numpy as np
import pytest
import torch

from common.models.fused_decoder import FusedDecoder
from korean_llm import pretrain
from tests.effects import ROUNDING, changed_weights, gradient_change, gradient_norm, matrices, record_inputs
from tests.support import losses

MODEL = "vocab_size: 64, d_model: 16, n_layers: 1, n_heads: 2, d_ffn: 32, max_seq_len: 8"
WINDOWS = 8


def train(folder, *flags, dropout=0.0):
    """One step with every feature off, on a file that counts from 0 to 63. Later flags win."""
    folder.mkdir(exist_ok=True)
    (folder / "model.yaml").write_text(f"{{{MODEL}, dropout: {dropout}}}")
    np.arange(64, dtype="<u2").tofile(folder / "train.bin")
    paths = ["--config", folder / "model.yaml", "--train_data", folder / "train.bin", "--checkpoint_dir", folder]
    schedule = ["--max_steps", 1, "--batch_size", WINDOWS, "--lr", 0.01, "--warmup_steps", 0]
    off = ["--weight_decay", 0, "--max_grad_norm", 0]
    pretrain.main([str(word) for word in (*paths, *schedule, *off, *flags)])
    return folder


def window_orders(folder, *flags):
    """The first token of each window, for each of two epochs."""
    inputs = record_inputs(FusedDecoder, train, folder, "--max_steps", 2, *flags)
    return [batch["ids"][:, 0].tolist() for batch in inputs.training]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return train(tmp_path_factory.mktemp("baseline"))


def test_the_baseline_repeats(baseline, tmp_path):
    assert not changed_weights(train(tmp_path), baseline)


def test_dropout(baseline, tmp_path):
    assert gradient_change(train(tmp_path, dropout=0.5), baseline) > ROUNDING


def test_weight_decay_acts_on_the_matrices_of_the_blocks(baseline, tmp_path):
    train(tmp_path, "--weight_decay", 0.5)
    assert changed_weights(tmp_path, baseline) == matrices(baseline) - {"embedding.weight"}


def test_clipping(baseline, tmp_path):
    assert gradient_norm(baseline) == pytest.approx(losses(baseline, "grad_norm")[0], rel=1e-4)
    assert gradient_norm(train(tmp_path, "--max_grad_norm", 0.05)) == pytest.approx(0.05, rel=1e-4)


def test_the_seed_draws_the_weights(baseline, tmp_path):
    assert gradient_change(train(tmp_path, "--seed", 7), baseline) > ROUNDING  # the step holds all windows


def test_each_epoch_and_seed_has_its_own_order(tmp_path):
    first, second = window_orders(tmp_path / "default")
    assert sorted(first) == sorted(second) == list(range(0, 64, 8))
    assert first != sorted(first)
    assert first != second
    assert first != window_orders(tmp_path / "other", "--seed", 7)[0]


def test_the_best_checkpoint_stays_while_the_validation_loss_rises(tmp_path):
    np.arange(64, dtype="<u2")[::-1].tofile(tmp_path / "val.bin")  # ever less likely, for a model that counts upwards
    flags = ("--val_data", tmp_path / "val.bin", "--eval_interval", 10, "--lr", 0.03)
    for steps in (20, 30):  # the rerun must remember the best as well
        folder = train(tmp_path / "run", *flags, "--max_steps", steps)
        first, *later = losses(folder, "val_loss")
        assert first < min(later)
        assert torch.load(folder / "checkpoint-best/train_state.pt", weights_only=True)["step"] == 10


def test_pruning_spares_the_checkpoint_that_the_run_resumed_from(tmp_path):
    train(tmp_path, "--max_steps", 2, "--save_interval", 1)
    resume = ("--resume", tmp_path / "checkpoint-0000002")
    train(tmp_path, *resume, "--max_steps", 5, "--save_interval", 1, "--keep_checkpoints", 1)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-0000002", "checkpoint-0000005"]
