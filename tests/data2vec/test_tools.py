"""load, features, evaluate, masks and convert, and checkpoints as others wrote them."""

import argparse
import enum
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import data2vec
from common.cli.errors import UserError
from data2vec import convert, evaluate, features, masks
from data2vec.compat import pt_file
from data2vec.compat.names import MODALITY, POSITIONS
from data2vec.data import augment
from data2vec.infer import probes
from tests.data2vec.runs import finetune
from tests.support import losses

LAST = "checkpoint_last.pt"
loads_pt = pytest.mark.skipif(pt_file.needs_copy(), reason="this torch cannot load a .pt file safely")


def evaluated(capsys, *flags):
    capsys.readouterr()
    evaluate.main([str(flag) for flag in flags])
    return json.loads(capsys.readouterr().out)


def test_features_are_the_loaded_models(shapes, pretrained, tmp_path, capsys):
    data = shutil.copytree(shapes / "val", tmp_path / "data")
    (data / "disc" / "broken.png").touch()
    flags = ["--checkpoint", str(pretrained), "--data", str(data), "--batch_size", "1", "--out", f"{tmp_path}/f.npz"]
    features.main([*flags, "--pool", "none"])
    saved, model = dict(np.load(tmp_path / "f.npz")), data2vec.load(pretrained)
    assert "1 unreadable" in capsys.readouterr().out and not model.training
    assert [path.split("/")[0] for path in saved["paths"]] == saved["classes"][saved["labels"]].tolist()
    views = augment.pixels([augment.centre_crop(Image.open(data / path), 28, 1) for path in saved["paths"]])
    torch.testing.assert_close(torch.from_numpy(saved["features"]), model(augment.normalise(views)))
    features.main([*flags, "--overwrite"])
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["features"], saved["features"][:, 1:].mean(1), atol=1e-6)


def test_evaluate_probes_features(shapes, pretrained, tmp_path, capsys):
    shutil.copytree(shapes / "train", tmp_path / "train")
    for path in shutil.copytree(shapes / "train", tmp_path / "val").rglob("*.png"):
        Image.open(path).copy().save(path, "BMP")  # the same pixels in other bytes, so the right answers are known
    flags = ["--checkpoint", pretrained, "--data", tmp_path, "--neighbours", 1]
    result = evaluated(capsys, *flags)
    assert result["knn"] == {"top1": 100, "top5": 100} and result["linear"]["top1"] > 50
    assert (result["train_images"], result["val_images"], result["updates"]) == (20, 20, 6)
    fewer = evaluated(capsys, *flags, "--untrained", "--train_images", 3, "--methods", "knn")
    assert fewer["knn"]["top1"] <= 60 and fewer["updates"] == 0 and "linear" not in fewer
    with pytest.raises(UserError, match="needs a fine-tuned model"):
        evaluated(capsys, *flags, "--methods", "head")


def test_evaluate_agrees_with_validation_even_without_some_classes(shapes, pretrained, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.rmtree(data / "val" / "cross")
    finetune(data, tmp_path / "out", pretrained)
    shutil.rmtree(data / "train")
    head = evaluated(capsys, "--checkpoint", tmp_path / "out", "--data", data)["head"]
    assert head["loss"] == pytest.approx(losses(tmp_path / "out", "val_loss")[-1], rel=1e-5)
    assert (head["top1"], head["top5"]) == (losses(tmp_path / "out", "val_accuracy")[-1], 100)


def test_probes_tell_good_features_from_collapsed_ones():
    labels = torch.arange(200) % 4
    good = torch.eye(4)[labels] + 0.1 * torch.randn(200, 4)
    for values, least, most in ((good, 100, 100), (torch.ones(200, 4), 0, 25)):
        bank = probes.Labelled(values[:100], labels[:100])
        for scores in (probes.knn_votes(bank, values[100:], 4), probes.linear_logits(bank, values[100:], 4)):
            assert least <= probes.accuracy(scores, labels[100:]) <= most


def test_the_picture_of_masks(tmp_path):
    Image.new("RGB", (300, 240), "red").save(tmp_path / "red.jpg", "PNG")
    masks.main(["--image", f"{tmp_path}/red.jpg", "--out", f"{tmp_path}/masks.png", "--set", "model.clone_batch=3"])
    sheet = np.asarray(Image.open(tmp_path / "masks.png"))
    assert (sheet == masks.GREY).all(2).sum() == 3 * 157 * 16 * 16
    assert (sheet == (255, 0, 0)).all(2).sum() == (196 + 3 * 39) * 16 * 16


class Mode(enum.Enum):
    CLS_TOKEN = 2


class Node:
    """Pickles as omegaconf's nodes do."""

    def __init__(self, value, parent=None):
        self._parent = parent
        if isinstance(value, dict):
            self._content = {key: Node(item, self) for key, item in value.items()}
        else:
            self._val = value


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copyfile, (__file__, str(self.path))


@loads_pt
def test_an_older_file_loads_without_running_what_it_names(case, tmp_path):
    data, images = pt_file.read(case / "finetuned.pt"), torch.randn(2, 3, 32, 32)
    data["cfg"]["model"] |= {"prediction_mode": Mode.CLS_TOKEN, "mae_masking": True, "mixup": np.float64(0.25)}
    data |= {"cfg": Node(data["cfg"]), "args": argparse.Namespace(a=1), "task_state": Command(tmp_path / "ran")}
    old = f"model.{MODALITY}positional_encoder.pos_embed"
    data["model"] |= {old: data["model"].pop(f"model.{POSITIONS}").half(), f"model.{MODALITY}encoder_mask": images}
    torch.save(data, tmp_path / "old.pt")
    model, wanted = data2vec.load(tmp_path / "old.pt"), data2vec.load(case / "finetuned.pt")
    wanted.pooling, images = "cls", torch.randn(2, 3, *[wanted.encoder.net.size] * 2)
    assert torch.equal(model(images), wanted(images)) and not (tmp_path / "ran").exists()
    assert pt_file.read(tmp_path / "old.pt")["cfg"]["model"]["mixup"] == 0.25


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data["model"].clear(), "not a checkpoint of data2vec 2.0"),
        (lambda data: data["model"].pop("blocks.1.mlp.fc2.bias"), "blocks.1.mlp.fc2.bias is missing"),
        (lambda data: data["model"].update({"norm.weight": torch.ones(1)}), "norm.weight is not part of the model"),
        (lambda data: data["model"].update({POSITIONS: data["model"][POSITIONS] + 1}), "not the fixed sines"),
        (lambda data: data["cfg"]["model"].update(layer_norm_first=True), "layer_norm_first is True"),
        (lambda data: data["extra_state"]["quintet"].update(format=99), "newer Quintet"),
    ],
    ids=["foreign", "missing", "extra", "positions", "pre-norm", "newer"],
)
def test_a_file_that_would_be_misread_is_refused(pretrained, tmp_path, change, message):
    change(data := pt_file.read(pretrained / LAST))
    pt_file.write(tmp_path / LAST, data)
    with pytest.raises(UserError, match=message):
        data2vec.load(tmp_path)


@loads_pt
def test_an_old_torch_reads_the_converted_copy(pretrained, tmp_path, monkeypatch):
    path, wanted = shutil.copyfile(pretrained / LAST, tmp_path / "model.pt"), data2vec.load(pretrained).state_dict()
    with monkeypatch.context() as old, pytest.raises(UserError, match="python -m data2vec.convert model.pt"):
        old.setattr(pt_file, "needs_copy", lambda: True)
        data2vec.load(path)
    convert.main([str(path)])
    monkeypatch.setattr(pt_file, "needs_copy", lambda: True)
    for name in ("model.pt", "model.safetensors"):
        torch.testing.assert_close(data2vec.load(tmp_path / name).state_dict(), wanted, rtol=0, atol=0)
    shutil.copyfile(pretrained / "checkpoint_2_4.pt", path)
    with pytest.raises(UserError, match="was not made from this model.pt"):
        data2vec.load(path)
