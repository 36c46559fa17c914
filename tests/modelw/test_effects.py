"""Each random or optional feature of the trainer does something: its test fails if it is switched off."""

import json

import pytest
import torch

import modelw
from common.models.fused_decoder import FusedDecoder
from modelw import trainer
from modelw.data.encoding_multitrack import Multitrack
from scripts.demos.modelw_data import write_songs
from tests.effects import ROUNDING, changed_weights, gradient_change, gradient_norm, matrices, record_inputs
from tests.modelw.data.test_data import session
from tests.modelw.tiny import flags
from tests.support import losses

ENCODING = Multitrack()
ONE_STEP = ("--max_steps=1", "--warmup_steps=0", "--n_layers=1", "--gradient_accumulation_steps=1")
ALL_OFF = (
    *("--dropout=0", "--weight_decay=0", "--grad_clip=0"),
    *("--pitch_augment=false", "--tempo_augment=false", "--label_dropout=0"),
)
ONE_WINDOW_A_PASS = ("--batch_size=1", "--gradient_accumulation_steps=16")


def train(songs, folder, *more):
    """One step with every feature off. Later flags win."""
    trainer.main([str(word) for word in (*flags(songs, folder), *ONE_STEP, *ALL_OFF, *more)])
    return folder


def windows(songs, folder, *more):
    """The ids of the first 16 training windows, and those of the validation windows."""
    inputs = record_inputs(FusedDecoder, train, songs, folder, *ONE_WINDOW_A_PASS, *more)
    training = [tuple(batch["ids"].tolist()) for batch in inputs.training]
    validation = [tuple(batch["ids"].tolist()) for batch in inputs.validation]
    return training, validation


def kind_of(token):
    return ENCODING.meanings[token][0]


@pytest.fixture(scope="module")
def baseline(songs, tmp_path_factory):
    return train(songs, tmp_path_factory.mktemp("baseline") / "run")


@pytest.fixture(scope="module")
def plain_windows(songs, tmp_path_factory):
    return windows(songs, tmp_path_factory.mktemp("plain") / "run")


def test_the_baseline_repeats(songs, baseline, tmp_path):
    assert not changed_weights(train(songs, tmp_path / "run"), baseline)


def test_dropout_acts_in_all_three_places(songs, baseline, tmp_path):
    folder = train(songs, tmp_path / "run", "--dropout=0.3")
    assert gradient_change(folder, baseline) > ROUNDING
    config = modelw.load(folder).config
    assert (config.embedding_dropout, config.attention_dropout, config.ffn_dropout) == (0.3, 0.3, 0.3)


def test_weight_decay_acts_on_all_matrices(songs, baseline, tmp_path):
    folder = train(songs, tmp_path / "run", "--weight_decay=0.5")
    assert changed_weights(folder, baseline) == matrices(baseline)


def test_clipping(songs, baseline, tmp_path):
    assert gradient_norm(baseline) == pytest.approx(losses(baseline, "grad_norm")[0], rel=1e-4)
    assert gradient_norm(train(songs, tmp_path / "run", "--grad_clip=0.05")) == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize(
    ("flag", "kinds"), [("--pitch_augment=true", {"PITCH", "KEY"}), ("--tempo_augment=true", {"TEMPO"})]
)
def test_an_augmentation_changes_its_own_tokens_in_some_training_windows(songs, plain_windows, tmp_path, flag, kinds):
    plain, plain_validation = plain_windows
    augmented, validation = windows(songs, tmp_path / "run", flag)
    pairs = [(before, after) for before, after in zip(plain, augmented, strict=True) if before != after]

    assert 3 <= len(pairs) <= 13  # about half of 16
    for before, after in pairs:
        assert {kind_of(old) for old, new in zip(before, after, strict=True) if old != new} == kinds
    assert validation
    assert validation == plain_validation


def test_label_dropout_hides_optional_labels_in_training(songs, plain_windows, tmp_path):
    plain, plain_validation = plain_windows
    augmented, validation = windows(songs, tmp_path / "run", "--label_dropout=0.5")
    hidden = [set(before) - set(after) for before, after in zip(plain, augmented, strict=True)]

    assert {kind_of(token) for tokens in hidden for token in tokens} == {"MOOD", "KEY"}  # the songs have no others
    assert set() in hidden
    assert validation == plain_validation


def test_a_window_is_augmented_anew_in_each_epoch(tmp_path):
    songs = write_songs(tmp_path / "songs", count=1, bars=1)
    plain, _ = windows(songs, tmp_path / "plain", "--min_seq_len=0")
    augmented, _ = windows(songs, tmp_path / "augmented", "--min_seq_len=0", "--pitch_augment=true")
    assert len(set(plain)) == 1
    assert len(set(augmented)) > 2


def test_the_seed_draws_the_order(songs, plain_windows, tmp_path):
    assert windows(songs, tmp_path / "run", "--seed=7")[0] != plain_windows[0]


@pytest.mark.parametrize(("ratio", "count"), [(0, 0), (0.25, 4), (1, 16)])
def test_sessions_are_blended_in_at_their_ratio(songs, tmp_path, ratio, count):
    (tmp_path / "sessions").mkdir()
    (tmp_path / "sessions/a.json").write_text(json.dumps(session()))
    blend = ("--session_dir", tmp_path / "sessions", "--session_blend_ratio", ratio, "--min_seq_len=0")
    training, _ = windows(songs, tmp_path / "run", *blend)
    from_sessions = [window for window in training if "ROLE" in map(kind_of, window)]  # a MIDI file has no role
    assert len(from_sessions) == count


def test_the_best_model_stays_while_the_validation_loss_rises(songs, tmp_path):
    # The warm-up's first update has an lr of 0, and the later ones wreck the model.
    schedule = ("--learning_rate=10", "--warmup_steps=4", "--eval_every=1", "--save_every=1")
    for steps in (2, 3):  # the rerun must remember the best as well
        folder = train(songs, tmp_path / "run", *schedule, "--max_steps", steps)
        first, *later = losses(folder, "val_loss")
        assert first < min(later)
        assert torch.load(folder / "best_model.pt", weights_only=True)["global_step"] == 1
