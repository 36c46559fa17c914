"""Each random or optional feature of training does something: its test fails if it is switched off."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

import speech_llm
from scripts.demos.speech_llm_data import write_utterance
from speech_llm.models.model import SpeechModel
from speech_llm.train import main
from tests.effects import ROUNDING, changed_weights, gradient_change, gradient_norm, last_state, record_inputs
from tests.speech_llm.helpers import flags
from tests.support import losses

TINY = Path(speech_llm.__file__).parent / "presets/tiny.yaml"
MASK = 64 + 1
FILL = 64 + 2  # the target that ends a bistream block
TEXTS = ("abcd", "bcde", "cdef", "defg")
EPOCHS = 6
ONE_STEP = ("--max_epoch", 1, "--batch_type", "static", "--batch_size", 4, "--warmup_steps", 0, "--save_per_step", 0)
ALL_OFF = ("--weight_decay", 0, "--grad_clip", 0)


@pytest.fixture(scope="module")
def few(data, tmp_path_factory):
    """Two takes of four utterances, each longer than a crop and with enough speech for the bistream layout."""
    folder = tmp_path_factory.mktemp("few")
    shutil.copytree(data / "qwen", folder / "qwen")
    for number, text in enumerate(TEXTS):
        write_utterance(folder / f"corpus/{text}.wav", text, range(number, number + 12), "low", number)
        write_utterance(folder / f"cv/{text}.wav", text, range(number, number + 12), "low", 4 + number)
    return folder


def train(data, folder, *more):
    """One step, which is an epoch, with every feature off. Later flags win."""
    main([str(word) for word in (*flags(data, folder), "--cv_data", data / "cv", *ONE_STEP, *ALL_OFF, *more)])
    return folder


def edited_config(folder, old, new):
    text = TINY.read_text()
    assert old in text
    (folder / "edited.yaml").write_text(text.replace(old, new))
    return folder / "edited.yaml"


def single_utterances(data, folder, *more):
    return record_inputs(SpeechModel, train, data, folder, "--batch_size", 1, "--accum_grad", 4, *more)


def text_of(batch):
    return tuple(batch["text"].tolist())


def is_bistream(batch):
    return FILL in batch["targets"].tolist()


def crop_of(batch):
    return batch["mels"].numpy().tobytes()


def variants(batches, feature):
    """How many different values of `feature` each utterance came with."""
    found = defaultdict(set)
    for batch in batches:
        found[text_of(batch)].add(feature(batch))
    return [len(values) for values in found.values()]


@pytest.fixture(scope="module")
def baseline(few, tmp_path_factory):
    return train(few, tmp_path_factory.mktemp("baseline"))


@pytest.fixture(scope="module")
def inputs(few, tmp_path_factory):
    return single_utterances(few, tmp_path_factory.mktemp("epochs"), "--max_epoch", EPOCHS)


def test_the_baseline_repeats(few, baseline, tmp_path):
    assert not changed_weights(train(few, tmp_path), baseline)


def test_about_half_of_training_is_bistream_and_none_of_validation(inputs):
    bistream = [batch for batch in inputs.training if is_bistream(batch)]
    assert len(inputs.training) == len(inputs.validation) == 24
    assert 6 <= len(bistream) <= 18
    assert not any(map(is_bistream, inputs.validation))


def test_an_utterance_gets_a_new_layout_and_crop_in_each_epoch_of_training(inputs):
    assert 2 in variants(inputs.training, is_bistream)
    assert variants(inputs.training, crop_of) == [EPOCHS] * 4
    assert variants(inputs.validation, crop_of) == [1] * 4


def test_token_dropout_hides_its_share_of_the_inputs_and_no_target(few, inputs, tmp_path):
    hidden = single_utterances(few, tmp_path, "--max_epoch", EPOCHS, "--token_dropout", 0.25)
    masks = []
    for batch, whole in zip(hidden.training, inputs.training, strict=True):
        is_mask = batch["speech"] == MASK
        assert batch["speech"][~is_mask].equal(whole["speech"][~is_mask]) and batch["targets"].equal(whole["targets"])
        masks += is_mask.tolist()
    assert sum(masks) / len(masks) == pytest.approx(0.25, abs=0.07)
    assert min(variants(hidden.training, lambda batch: tuple(batch["speech"].tolist()))) > EPOCHS / 2
    assert not any(MASK in batch["speech"] for batch in (*hidden.validation, *inputs.training))


def test_each_epoch_and_seed_has_its_own_order(few, inputs, tmp_path):
    order = [text_of(batch) for batch in inputs.training]
    reseeded = single_utterances(few, tmp_path, "--max_epoch", 2, "--seed", 7)
    assert order != order[:4] * EPOCHS
    assert order[:8] != [text_of(batch) for batch in reseeded.training]


def test_the_config_can_turn_random_crops_off(few, tmp_path):
    config = edited_config(tmp_path, "num_crops: 1", "training: False")
    inputs = single_utterances(few, tmp_path / "run", "--config", config, "--max_epoch", 2)
    assert variants(inputs.training, crop_of) == [1] * 4


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lsm_weight: 0", "lsm_weight: 0.2"),
        ("length_normalized_loss: True", "length_normalized_loss: False"),
        ("mix_ratio: [2, 3]", "mix_ratio: [1, 2]"),
        ("num_crops: 1", "num_crops: 3"),
    ],
    ids=["label smoothing", "loss per utterance", "mix ratio", "several crops"],
)
def test_a_key_of_the_config_changes_the_gradient(few, baseline, tmp_path, old, new):
    folder = train(few, tmp_path / "run", "--config", edited_config(tmp_path, old, new))
    assert gradient_change(folder, baseline) > ROUNDING


def test_qwens_attention_dropout(few, baseline, tmp_path):
    qwen = shutil.copytree(few / "qwen", tmp_path / "qwen")
    config = json.loads((qwen / "config.json").read_text())
    (qwen / "config.json").write_text(json.dumps({**config, "attention_dropout": 0.5}))
    folder = train(few, tmp_path / "run", "--qwen_pretrain_path", qwen)
    assert gradient_change(folder, baseline) > ROUNDING


def test_the_speaker_encoder_learns(baseline):
    assert last_state(baseline).exp_avg["speaker_encoder.init.weight"].norm() > 0


def test_adamw_decays_the_weights_and_adam_adds_the_decay_to_the_gradient(few, baseline, tmp_path):
    adamw = train(few, tmp_path / "adamw", "--weight_decay", 0.5)
    adam = train(few, tmp_path / "adam", "--weight_decay", 0.5, "--optim", "adam")
    assert {"llm.embedding.weight", "llm.norm.weight", "llm_decoder.bias"} <= changed_weights(adamw, baseline)
    assert gradient_change(adamw, baseline) == 0
    assert gradient_change(adam, baseline) > ROUNDING


def test_clipping(few, baseline, tmp_path):
    assert gradient_norm(baseline) == pytest.approx(losses(baseline, "grad_norm")[0], rel=1e-4)
    assert gradient_norm(train(few, tmp_path, "--grad_clip", 0.05)) == pytest.approx(0.05, rel=1e-4)


def test_the_best_checkpoint_outlives_pruning_while_the_validation_loss_rises(few, tmp_path):
    # The warm-up's first update has an lr near 0, and the later ones wreck the model.
    schedule = ("--lr", 10, "--warmup_steps", 4, "--keep_epochs", 1)
    for epochs in (2, 3):  # the rerun must remember the best as well
        train(few, tmp_path, *schedule, "--max_epoch", epochs)
        first, *later = losses(tmp_path, "val_loss")
        assert first < min(later)
        assert json.loads((tmp_path / "best.json").read_text())["checkpoint"] == "epoch_0_whole.pt"
    assert sorted(path.name for path in tmp_path.glob("epoch_*.pt")) == ["epoch_0_whole.pt", "epoch_2_whole.pt"]


def test_pruning_spares_the_checkpoint_that_the_run_resumed_from(few, tmp_path):
    train(few, tmp_path)
    train(few, tmp_path, "--checkpoint", tmp_path / "epoch_0_whole.pt", "--max_epoch", 3, "--keep_epochs", 1)
    assert sorted(path.name for path in tmp_path.glob("epoch_*.pt")) == ["epoch_0_whole.pt", "epoch_2_whole.pt"]
