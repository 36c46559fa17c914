"""Against what fairseq itself computed. Tolerances are those of the case's README."""

import json
from contextlib import closing
from unittest import mock

import pytest
import torch
import yaml
from PIL import Image
from pytest import approx

import data2vec
from common.cli.options import RunOptions
from common.data.sampler import Batch
from common.io.tensors import load_safetensors
from common.train.run import launched
from common.train.setup import build_trainer
from data2vec import recipe, recipe_finetuning
from data2vec.compat import pt_file
from data2vec.compat.checkpoint_read import CheckpointFile
from data2vec.compat.config import compose, read_config
from data2vec.compat.hydra import flatten
from data2vec.compat.names import POSITIONS, layout_of
from data2vec.compat.report import weight_norms
from data2vec.data import augment
from data2vec.data.images import decode
from data2vec.data.masking import draw_cells, hidden_mask
from data2vec.data.sampler import Epochs
from data2vec.models.classifier import lr_scale, tuned_network
from data2vec.models.pretrainer import Pretrainer
from data2vec.models.reference import drop_path_rates, position_table
from data2vec.settings import FINETUNING, Classifying, Decoding, Dropouts, Masking, Network, Objective, Optimization
from data2vec.train import read_command_line
from quintet_kernels import Plan
from tests.data2vec.runs import GROUP

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def expected(case):
    return json.loads((case / "expected.json").read_text())


@pytest.fixture(scope="module")
def tensors(case):
    return load_safetensors(case / "expected.safetensors")


@pytest.fixture
def model(case):
    saved = CheckpointFile.read(case / "checkpoint.pt")
    config = compose(flatten(saved.data["cfg"], "cfg"))
    model = Pretrainer(*(config[group] for group in (Network, Dropouts, Masking, Decoding, Objective)), Plan())
    model.load_state_dict(saved.weights(model.state_dict()))
    return model


def cells_of(masks):
    return masks.long().argsort(dim=1, stable=True)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def their_names(model, tuned=False):
    net = model.encoder.net
    return {ours: next(iter(parts)) for ours, parts in layout_of(model.state_dict(), net, tuned).pieces.items()}


def test_features_targets_and_predictions(case, model, tensors):
    images, cells = tensors["images"], cells_of(tensors["masks"])
    close(data2vec.load(case / "checkpoint.pt")(images), tensors["features"])
    close(model.targets(images), tensors["targets"])
    patches, cls = model.predict(images, cells, torch.zeros(*cells.shape, model.net.hidden_size))
    close(patches, tensors["predictions"])
    close(cls, tensors["cls_predictions"])
    stored = pt_file.read(case / "checkpoint.pt")["model"][POSITIONS][0]
    torch.testing.assert_close(position_table(model.net.side, model.net.hidden_size), stored, rtol=0, atol=1e-6)


def test_losses_and_gradients(model, tensors, expected):
    size = expected["sample_size"]
    loss, sums = model(tensors["images"], cells_of(tensors["masks"]), range(len(tensors["images"])))
    for name, value in {"loss": loss, **sums}.items():
        assert value.item() / size == approx(expected[name], abs=1e-4), name
    (loss / size).backward()
    names = their_names(model)
    norms = {names[name]: x.grad.norm().item() for name, x in model.named_parameters() if x.requires_grad}
    assert norms == approx(expected["grad_norms"], rel=1e-3)
    assert torch.tensor(list(norms.values())).norm().item() == approx(expected["grad_norm"], rel=1e-3)


def test_noise_in_the_hidden_cells(model, tensors, expected):
    images, cells = tensors["images"], cells_of(tensors["masks"])
    noise = torch.full((*cells.shape, model.net.hidden_size), torch.nan)
    noise[tensors["masks"].bool()] = tensors["mask_noise"]
    loss, sums = model.losses(model.targets(images), cells, *model.predict(images, cells, noise))
    for name in ("loss", "loss_IMAGE_regression", "loss_cls", "pred_var"):
        value = {"loss": loss, **sums}[name].item() / expected["sample_size"]
        assert value == approx(expected["with_noise"][name], abs=1e-4), name


def blank_images(root, classes, each):
    for split in ("train", "val"):
        for number in range(classes * each):
            (folder := root / split / f"class{number % classes:04}").mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8 + (split == "val"))).save(folder / f"{number}.png")


def steps_from(cfg, tmp_path, *overrides, kernels="auto"):
    """The steps of the real trainer, configured by a checkpoint's whole `cfg`."""
    (tmp_path / "cfg.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(cfg))))
    places = [f"task.data={tmp_path / 'data'}", f"checkpoint.save_dir={tmp_path / 'out'}", "dataset.num_workers=0"]
    _, [(config, outputs)] = read_command_line(["-cd", str(tmp_path), "-cn", "cfg", *places, *overrides])
    module, trainers = recipe_finetuning if config.kind == FINETUNING else recipe, []

    def recording(run, job):
        trainers.append(build_trainer(run, job))
        return trainers[0]

    with (
        launched(RunOptions(kernels=kernels), cpu=True) as launch,
        mock.patch.object(module, "build_trainer", recording),
        closing(module.train(config, outputs, launch)) as steps,
    ):
        yield from ((step, trainers[0]) for step in steps)


@pytest.mark.parametrize(
    ("name", "parts", "flags"),
    [
        ("train", 1, "optimizer.decay_1d=true"),
        ("train_no_decay_1d", 1, ""),
        ("train_two_micro_batches", 2, "optimizer.decay_1d=true"),
        ("train", 2, "optimizer.decay_1d=true model.cls_rows={rows}"),
    ],
)
@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_resumed_training(case, tensors, expected, tmp_path, monkeypatch, name, parts, flags, kernels):
    saved, wanted, images = CheckpointFile.read(case / "checkpoint.pt"), expected[name], tensors["images"]
    pieces = (pair for masks in tensors["train_masks"] for pair in zip(images.chunk(parts), masks.chunk(parts)))

    def load(self, part):
        some, masks = next(pieces)
        return Batch({"images": some, "cells": cells_of(masks), "seeds": [0] * len(some)}, int(masks.sum()), len(some))

    monkeypatch.setattr(Epochs, "load", load)
    blank_images(tmp_path / "data", 1, len(images))
    split = [f"dataset.batch_size={len(images) // parts}", f"optimization.update_freq=[{parts}]"]
    flags = [*flags.format(rows=len(tensors["masks"])).split(), *split, "checkpoint.save_interval_updates=1"]
    steps = steps_from(saved.data["cfg"], tmp_path, f"checkpoint.restore_file={saved.path}", *flags, kernels=kernels)
    for row, (step, trainer) in zip(wanted["steps"], steps):
        assert (step.number, step.lr) == (row["update"], approx(row["lr"], rel=1e-9))
        assert step.loss == approx(row["loss"], abs=1e-4)
        assert step.grad_norm == approx(row["grad_norm"], rel=1e-3)
        for key in ("loss_cls", "loss_IMAGE_regression"):
            assert step.sums[key] / step.denominator == approx(row[key], abs=1e-4)
        assert recipe.ema_decay(trainer.model.objective, step.number) == approx(row["ema_decay"], rel=1e-9)
        assert weight_norms(trainer) == approx({key: row[key] for key in ("model_norm", "ema_norm")}, rel=1e-5)
    trainer.saver.finish()
    steps.close()

    written = pt_file.read(tmp_path / "out" / "checkpoint_last.pt")
    assert written["optimizer_history"][-1]["num_updates"] == wanted["steps"][-1]["update"]
    teacher = written["model"].pop("_ema")
    finals = {"final_weight_norms": written["model"], "final_ema_norms": teacher}
    for ours, theirs in ((finals[key], wanted[key]) for key in finals if name == "train"):
        assert ours.keys() == theirs.keys()
        for key, norm in theirs.items():
            assert ours[key].norm().item() == approx(norm, rel=1e-2 if key.endswith("attn.qkv.bias") else 1e-3), key


def outline(tree):
    """A checkpoint's keys in order, and its tensors' shapes."""
    if isinstance(tree, dict):
        return [(str(key), outline(value)) for key, value in tree.items()]
    return tuple(tree.shape) if isinstance(tree, torch.Tensor) else None


def assert_same_layout(ours, theirs):
    assert outline(ours["model"]) == outline(theirs["model"])
    assert outline(ours["optimizer_history"][-1]) == outline(theirs["optimizer_history"][-1])
    assert ours["extra_state"].keys() >= theirs["extra_state"].keys()
    assert ours["extra_state"]["train_iterator"].keys() == theirs["extra_state"]["train_iterator"].keys()
    ours, theirs = (flatten(data["cfg"], "") for data in (ours, theirs))
    assert not [key for key in theirs if key not in ours and not key.startswith("job_logging_cfg")]
    assert not [key for key in ours.keys() - theirs.keys() if not key.startswith(GROUP)]
    for key in theirs:
        if key.startswith("model.") and not key.startswith(("model.data", "model.model_path", "model.pretrained_")):
            assert ours[key] == theirs[key], key


def test_our_checkpoint_has_fairseqs_layout(case, tmp_path, expected, model):
    theirs = pt_file.read(case / "checkpoint.pt")
    blank_images(tmp_path / "data", 1, 2)
    list(steps_from(theirs["cfg"], tmp_path))
    ours = pt_file.read(tmp_path / "out" / "checkpoint_last.pt")
    assert list(ours) == list(theirs)
    assert_same_layout(ours, theirs)
    for group, names in expected["optimizer_order"].items():
        mine, other = (data["last_optimizer_state"][group] for data in (ours, theirs))
        assert outline(mine["state"]) == outline(other["state"]) and len(mine["state"]) == len(names)
        assert mine["param_groups"][0].keys() == other["param_groups"][0].keys()


def test_fine_tuned_logits(case, tensors, expected):
    model, wanted = data2vec.load(case / "finetuned.pt"), expected["finetune"]
    close(model(tensors["images"]), tensors["logits"])
    loss, sums = model(tensors["images"], tensors["labels"].long())
    assert loss.item() / len(tensors["labels"]) == approx(wanted["val_loss"], abs=1e-4)
    assert 100 * sums["correct"].item() / len(tensors["labels"]) == approx(wanted["val_accuracy"])
    view = augment.pixels([augment.centre_crop(decode(case / "image.png", as_fairseq=True), model.encoder.net.size)])
    close(augment.normalise(view).view_as(tensors["image_val"]), tensors["image_val"])
    close(model(view).view_as(tensors["image_logits"]), tensors["image_logits"])
    model.pooling = "cls"
    close(model(tensors["images"]), tensors["logits_cls_token"])


def test_fine_tuning_rates_drop_path_and_layout(case, expected, tmp_path):
    theirs, wanted = pt_file.read(case / "finetuned.pt"), expected["finetune"]
    blank_images(tmp_path / "data", theirs["cfg"]["model"]["num_classes"], 1)
    steps = steps_from(theirs["cfg"], tmp_path, f"model.model_path={case / 'checkpoint.pt'}")
    for row, (_, trainer) in zip(wanted["lr_by_update"], steps):
        model, groups = trainer.model, trainer.engine.optimizer.inner.param_groups
        rates = {param: group["lr"] for group in groups for param in group["params"]}
        applied = {"head": rates[model.head.weight], "first_block": rates[model.encoder.blocks[0].qkv.weight]}
        assert applied == approx(row, rel=1e-9)
    list(steps)
    config, names = compose(flatten(theirs["cfg"], "cfg")), their_names(model, tuned=True)
    net, head, peak = model.encoder.net, config[Classifying], config[Optimization].lr
    assert {names[name]: peak * lr_scale(name, net, head) for name in names} == approx(wanted["peak_lr"])
    blocks = {names[f"encoder.blocks.{i}.norm1.weight"]: x.drop_path for i, x in enumerate(model.encoder.blocks)}
    assert {name.removesuffix(".norm1.weight"): rate for name, rate in blocks.items()} == approx(wanted["drop_path"])
    assert_same_layout(pt_file.read(tmp_path / "out" / "checkpoint_last.pt"), theirs)


@pytest.mark.parametrize(("size", "preset"), [("base", "mae_imagenet_clean"), ("large", "mae_imagenet_large_clean")])
def test_presets_give_the_shipped_recipes(expected, size, preset):
    wanted, tuning = expected["finetune_recipes"][size], compose(read_config(None, preset)[0])
    net = tuned_network(compose(read_config(None, f"{size}_images_only_task")[0])[Network], tuning[Classifying])
    names = [*(f"encoder.blocks.{i}.qkv.weight" for i in range(net.blocks)), "encoder.cls"]
    rates = [tuning[Optimization].lr * lr_scale(name, net, tuning[Classifying]) for name in names]
    assert rates == approx([*wanted["block_peak_lr"], wanted["other_peak_lr"]])
    assert drop_path_rates(net) == approx(wanted["drop_path"])


@pytest.mark.parametrize("size", ["base", "large"])
def test_masks_have_fairseqs_statistics(expected, size):
    wanted = expected["mask_stats"][size]
    masking = Masking(16, wanted["mask_prob"], wanted["mask_prob_adjust"], wanted["mask_length"], True)
    assert compose(read_config(None, f"{size}_images_only_task")[0])[Masking] == masking
    side = wanted["side"]
    cells = draw_cells(masking, side, range(250))
    shown = ~hidden_mask(cells, masking.visible(side * side)).view(-1, side, side)
    assert (shown.sum((1, 2)) == wanted["visible"]).all()
    padded = torch.nn.functional.pad(shown.float(), (1, 1, 1, 1))
    neighbours = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
    counts = {"adjacent_pairs": neighbours * shown / 2, "isolated": (shown & (neighbours == 0)).float()}
    for name, count in counts.items():
        assert count.sum((1, 2)).mean().item() == approx(wanted[name]["mean"], abs=0.4)
        assert count.sum((1, 2)).std().item() == approx(wanted[name]["std"], abs=0.4)
    torch.testing.assert_close(shown.float().mean(0), torch.tensor(wanted["visible_rate"]), rtol=0, atol=0.04)
