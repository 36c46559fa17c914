"""Each random or optional feature of both tasks does something: its test fails if it is switched off."""

import gc

import pytest
import torch
import torch.nn.functional as F

from data2vec.compat.checkpoint_read import CheckpointFile
from data2vec.models.classifier import Classifier
from data2vec.models.encoder import FusedEncoder
from data2vec.models.pretrainer import Pretrainer
from data2vec.settings import Dropouts, Network
from quintet_kernels import Plan
from tests.data2vec import runs
from tests.data2vec.runs import GROUP, IMAGE
from tests.effects import ROUNDING, changed_weights, gradient_change, gradient_norm, last_state, record_inputs
from tests.support import losses

CLASSES = 5
ONE_STEP = ("optimization.max_update=1", f"{GROUP}lr_scheduler.warmup_updates=0", "checkpoint.no_save=true")
SHARED_OFF = (
    *("optimization.clip_norm=0", f"{GROUP}optimizer.weight_decay=0", "dataset.disable_validation=true"),
    *("augment.min_crop_area=1", "augment.flip_prob=0"),
)
PRETRAINING_OFF = ("probe.images=0", f"{IMAGE}mask_noise_std=0")
FINETUNING_OFF = (
    *("model.drop_path_rate=0", "model.layer_decay=0", "model.label_smoothing=0", "model.mixup=0", "model.cutmix=0"),
    *("augment.rand_ops=0", "augment.erase_prob=0"),
)
DROPOUTS = (
    "model.attention_dropout=0.5",
    "model.encoder_dropout=0.5",
    "model.activation_dropout=0.5",
    "model.post_mlp_drop=0.5",
)
TWO_EPOCHS = ("optimization.max_update=2", "dataset.batch_size=20")


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """The trainer collects garbage after each job, which takes longer than these jobs if it walks all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def pretrain(shapes):
    """One step with every feature off. Later keys win."""

    def train(folder, *keys):
        runs.pretrain(shapes, folder, *ONE_STEP, *SHARED_OFF, *PRETRAINING_OFF, *keys)
        return folder

    return train


@pytest.fixture(scope="module")
def finetune(shapes, pretrained):
    """The same for fine-tuning."""

    def train(folder, *keys):
        runs.finetune(shapes, folder, pretrained / "checkpoint_last.pt", *ONE_STEP, *SHARED_OFF, *FINETUNING_OFF, *keys)
        return folder

    return train


@pytest.fixture(scope="module")
def baseline(pretrain, tmp_path_factory):
    return pretrain(tmp_path_factory.mktemp("baseline"))


@pytest.fixture(scope="module")
def tuned_baseline(finetune, tmp_path_factory):
    return finetune(tmp_path_factory.mktemp("tuned"))


def first_batch(model_class, train, folder, *keys):
    return record_inputs(model_class, train, folder, *keys).training[0]


@pytest.fixture(scope="module")
def plain_batch(pretrain, tmp_path_factory):
    return first_batch(Pretrainer, pretrain, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def labelled_batch(finetune, tmp_path_factory):
    return first_batch(Classifier, finetune, tmp_path_factory.mktemp("labelled"))


def as_bytes(images):
    return [image.numpy().tobytes() for image in images]


def test_the_baselines_repeat(pretrain, finetune, baseline, tuned_baseline, tmp_path):
    assert not changed_weights(pretrain(tmp_path / "pretrained"), baseline)
    assert not changed_weights(finetune(tmp_path / "tuned"), tuned_baseline)


# Pretraining


@pytest.mark.parametrize(
    "key",
    [
        *DROPOUTS,
        "model.start_drop_path_rate=0.5",
        "model.end_drop_path_rate=0.5",
        f"{IMAGE}start_drop_path_rate=0.5",
        f"{IMAGE}decoder.input_dropout=0.5",
        f"{IMAGE}decoder.decoder_residual=false",
        f"{IMAGE}mask_noise_std=0.5",
        f"{IMAGE}mask_length=2",
        "model.average_top_k_layers=1",
        "model.end_of_block_targets=true",
        "model.instance_norm_target_layer=false",
        "model.layer_norm_target_layer=true",
        "model.layer_norm_targets=false",
        "model.instance_norm_targets=true",
        "model.loss_beta=0.5",
        "model.cls_loss=0",
    ],
)
def test_a_key_changes_the_gradient_of_pretraining(pretrain, baseline, tmp_path, key):
    assert gradient_change(pretrain(tmp_path, key), baseline) > ROUNDING


def test_activation_dropout_acts_before_and_after_the_mlps_second_layer():
    net = Network(size=8, patch=4, hidden_size=16, heads=2, prenet_depth=0, depth=1)
    dropouts = Dropouts(attention=0.0, projection=0.0, activation=0.5, post_mlp=0.0)
    encoder = FusedEncoder(net, dropouts, Plan())
    images = torch.randn(4, 3, 8, 8)
    outputs = []
    for training in (False, True):
        encoder.train(training)(images, tap=lambda number, output, mlp: outputs.append(mlp))
    plain, noisy = outputs
    kept = noisy != 0

    assert 0.3 < kept.float().mean() < 0.7
    assert not torch.allclose(noisy[kept], 2 * plain[kept])  # as they would be with the second dropout alone


def test_a_smaller_crop_changes_the_images(pretrain, plain_batch, tmp_path):
    images = first_batch(Pretrainer, pretrain, tmp_path, "augment.min_crop_area=0.2")["images"]
    assert not set(as_bytes(images)) & set(as_bytes(plain_batch["images"]))


def test_beit_transforms_jitter_the_colours(pretrain, plain_batch, tmp_path):
    images = first_batch(Pretrainer, pretrain, tmp_path, "task.beit_transforms=true")["images"]
    papers = images.flatten(2).median(2).values.float()  # the background, which no crop or flip changes
    plain_papers = plain_batch["images"].flatten(2).median(2).values.float()
    assert (papers - plain_papers).abs().mean() > 4


def test_flipping_mirrors_the_images(pretrain, plain_batch, tmp_path):
    images = first_batch(Pretrainer, pretrain, tmp_path, "augment.flip_prob=1")["images"]
    assert torch.equal(images, plain_batch["images"].flip(-1))
    assert not torch.equal(images, plain_batch["images"])


def test_the_teacher_gets_its_own_jitter(pretrain, tmp_path, monkeypatch):
    seen = []
    targets = Pretrainer.targets

    def recording(model, images):
        seen.append(images)
        return targets(model, images)

    monkeypatch.setattr(Pretrainer, "targets", recording)
    batch = first_batch(Pretrainer, pretrain, tmp_path, "task.target_transform=true")
    assert not set(as_bytes(seen[0])) & set(as_bytes(batch["images"]))


def test_each_clone_has_its_own_mask(plain_batch):
    assert len(set(as_bytes(plain_batch["cells"]))) == 8 * 2


def test_each_epoch_has_new_crops_and_masks(pretrain, tmp_path):
    keys = (*TWO_EPOCHS, "task.rebuild_batches=false", "augment.min_crop_area=0.2")
    first, second = record_inputs(Pretrainer, pretrain, tmp_path, *keys).training
    assert not set(as_bytes(first["images"])) & set(as_bytes(second["images"]))
    assert not torch.equal(first["cells"], second["cells"])


@pytest.mark.parametrize("reshuffle", [True, False])
def test_each_epoch_has_a_new_order_unless_that_is_off(pretrain, tmp_path, reshuffle):
    keys = (*TWO_EPOCHS, "task.no_transform=true", f"task.rebuild_batches={reshuffle}")
    batches = record_inputs(Pretrainer, pretrain, tmp_path, *keys).training
    first, second = (as_bytes(batch["images"]) for batch in batches)
    assert sorted(first) == sorted(second)
    assert (first != second) == reshuffle


def test_the_seed_draws_the_order_and_the_masks(pretrain, tmp_path):
    keys = ("dataset.batch_size=20", "task.no_transform=true")
    one = first_batch(Pretrainer, pretrain, tmp_path / "one", *keys, "common.seed=1")
    other = first_batch(Pretrainer, pretrain, tmp_path / "other", *keys, "common.seed=2")
    assert not torch.equal(one["images"], other["images"])
    assert sorted(as_bytes(one["cells"])) != sorted(as_bytes(other["cells"]))


def test_subsampling_leaves_a_share_of_the_images(pretrain, tmp_path):
    batch = first_batch(Pretrainer, pretrain, tmp_path, "dataset.batch_size=20", "task.subsample=0.5")
    assert len(batch["images"]) == 10


def test_the_teacher_follows_the_student_at_its_decay(pretrain, tmp_path):
    weights = {}
    for decay in (1, 0.75):
        folder = pretrain(tmp_path / str(decay), f"model.ema_decay={decay}", f"model.ema_end_decay={decay}")
        weights[decay] = last_state(folder).weights
    start = weights[1]["teacher.blocks.0.fc1.weight"]
    student = weights[0.75]["encoder.blocks.0.fc1.weight"]

    assert (student - start).abs().max() > 1e-3
    torch.testing.assert_close(weights[0.75]["teacher.blocks.0.fc1.weight"], 0.75 * start + 0.25 * student)


@pytest.mark.parametrize("decay_1d", [False, True])
def test_weight_decay_spares_the_norms_unless_told_otherwise(pretrain, baseline, tmp_path, decay_1d):
    pretrain(tmp_path, f"{GROUP}optimizer.weight_decay=0.5", f"optimizer.decay_1d={decay_1d}")
    changed = changed_weights(tmp_path, baseline)
    assert {"encoder.blocks.0.fc1.weight", "decoder.proj.weight"} <= changed
    assert ("encoder.blocks.0.norm1.weight" in changed) == decay_1d


def test_clipping(pretrain, baseline, tmp_path):
    assert gradient_norm(baseline) == pytest.approx(losses(baseline, "grad_norm")[0], rel=1e-4)
    assert gradient_norm(pretrain(tmp_path, "optimization.clip_norm=0.05")) == pytest.approx(0.05, rel=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="an old torch has no fp16 products on a CPU")
def test_fp16_does_not_overflow_again_after_a_resume(pretrain, tmp_path):
    keys = ("--precision=fp16", "common.fp16_init_scale=65536", "optimization.max_update=4")
    unbroken = pretrain(tmp_path / "unbroken", *keys)
    pretrain(tmp_path / "resumed", *keys, "optimization.max_epoch=1")
    overflows = (tmp_path / "resumed/hydra_train.log").read_text().count("is skipped")
    resumed = pretrain(tmp_path / "resumed", *keys)

    log = (resumed / "hydra_train.log").read_text()
    assert overflows > 0
    assert "Resuming from" in log
    assert log.count("is skipped") == (unbroken / "hydra_train.log").read_text().count("is skipped")
    assert not changed_weights(resumed, unbroken)


# Fine-tuning


@pytest.mark.parametrize(
    "key",
    [*DROPOUTS, "model.drop_path_rate=0.5", "model.prediction_mode=CLS_TOKEN", "model.no_pretrained_weights=true"],
)
def test_a_key_changes_the_gradient_of_fine_tuning(finetune, tuned_baseline, tmp_path, key):
    assert gradient_change(finetune(tmp_path, key), tuned_baseline) > ROUNDING


@pytest.mark.parametrize(
    "key", ["augment.min_crop_area=0.2", "augment.flip_prob=1", "augment.rand_ops=2", "augment.erase_prob=1"]
)
def test_an_augmentation_changes_the_images_and_not_their_labels(finetune, labelled_batch, tmp_path, key):
    batch = first_batch(Classifier, finetune, tmp_path, key)
    assert not torch.equal(batch["images"], labelled_batch["images"])
    assert torch.equal(batch["targets"], labelled_batch["targets"])


def test_rand_augment_follows_its_magnitude(finetune, tmp_path):
    weak = first_batch(Classifier, finetune, tmp_path / "weak", "augment.rand_ops=2", "augment.rand_magnitude=2")
    strong = first_batch(Classifier, finetune, tmp_path / "strong", "augment.rand_ops=2", "augment.rand_magnitude=9")
    assert not torch.equal(weak["images"], strong["images"])


def test_label_smoothing(finetune, labelled_batch, tuned_baseline, tmp_path):
    batch = first_batch(Classifier, finetune, tmp_path, "model.label_smoothing=0.2")
    one_hot = F.one_hot(labelled_batch["targets"].argmax(1), CLASSES)
    torch.testing.assert_close(batch["targets"], 0.8 * one_hot + 0.2 / CLASSES)
    assert gradient_change(tmp_path, tuned_baseline) > ROUNDING


@pytest.mark.parametrize(
    ("keys", "cuts"),
    [
        ("model.mixup=8", False),
        ("model.cutmix=8", True),
        ("model.mixup=8 model.cutmix=8 model.mixup_switch_prob=0", False),
        ("model.mixup=8 model.cutmix=8 model.mixup_switch_prob=1", True),
    ],
)
def test_mixup_blends_pixels_and_cutmix_swaps_them(finetune, labelled_batch, tmp_path, keys, cuts):
    batch = first_batch(Classifier, finetune, tmp_path, "model.mixup_prob=1", *keys.split())
    plain = labelled_batch["images"]
    unblended = (batch["images"] == plain) | (batch["images"] == plain.flip(0))

    assert not torch.equal(batch["images"], plain)
    assert not torch.equal(batch["targets"], labelled_batch["targets"])
    assert unblended.all().item() == cuts


def test_nothing_is_mixed_at_a_chance_of_zero(finetune, labelled_batch, tmp_path):
    batch = first_batch(Classifier, finetune, tmp_path, "model.mixup=8", "model.cutmix=8", "model.mixup_prob=0")
    assert torch.equal(batch["images"], labelled_batch["images"])


def test_layer_decay_halves_the_update_from_each_block_to_the_one_before(finetune, pretrained, tmp_path):
    finetune(tmp_path, "model.layer_decay=0.5", f"{GROUP}lr_float=0.008")
    before = last_state(pretrained).weights
    after = last_state(tmp_path).weights
    names = [f"encoder.blocks.{block}.fc2.weight" for block in range(3)]
    largest_updates = [(after[name] - before[name]).abs().max().item() for name in names]
    assert largest_updates == pytest.approx([0.001, 0.002, 0.004], rel=0.01)  # Adam's first update is the lr itself


def test_validation_has_no_augmentation_or_dropout(finetune, tmp_path):
    frozen = ("dataset.disable_validation=false", f"{GROUP}lr_float=0", f"{GROUP}lr_scheduler.min_lr=0")
    augmentations = ("augment.flip_prob=1", "augment.rand_ops=2", "augment.erase_prob=1", "model.mixup=8")
    plain = finetune(tmp_path / "plain", *frozen)
    noisy = finetune(tmp_path / "noisy", *frozen, *augmentations, *DROPOUTS, "model.drop_path_rate=0.5")
    assert losses(noisy) != losses(plain)
    assert len(losses(plain, "val_loss")) == 1
    assert losses(noisy, "val_loss") == losses(plain, "val_loss")


def test_the_best_checkpoint_stays_while_the_validation_loss_rises(finetune, tmp_path):
    best = ("checkpoint.best_checkpoint_metric=loss", "checkpoint.maximize_best_checkpoint_metric=false")
    saving = ("dataset.disable_validation=false", "checkpoint.no_save=false", "dataset.batch_size=20")
    # The warm-up's first update has an lr near 0, and the later ones wreck the model.
    schedule = (f"{GROUP}lr_float=10", f"{GROUP}lr_scheduler.warmup_updates=4")
    for updates in (2, 3):  # the rerun must remember the best as well
        finetune(tmp_path, *best, *saving, *schedule, f"optimization.max_update={updates}")
        first, *later = losses(tmp_path, "val_loss")
        assert first < min(later)
        assert CheckpointFile.read(tmp_path / "checkpoint_best.pt").updates == 1
