"""Held-out images are not trained on, few are dropped, and all keep their content."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from common.cli.errors import UserError
from common.resume import search
from data2vec import evaluate, features, masks, train
from data2vec.data import checks
from data2vec.data.folder import Folder
from data2vec.data.images import BACKGROUND, Reader, decode
from data2vec.data.sources import scan
from data2vec.models.pretrainer import Pretrainer
from scripts.bench.data2vec_shards import WRITERS
from tests.data2vec.runs import assert_same_end, final_state, finetune, pretrain
from tests.effects import record_inputs
from tests.support import ROOT

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


def encoded(image, form, **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(form, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    file = encoded(Image.fromarray(PIXELS), form, exif=exif)
    assert np.array_equal(decode(file), ImageOps.exif_transpose(Image.open(file)))
    assert decode(file).size == ((6, 10) if orientation > 4 else (10, 6))
    assert np.array_equal(decode(file, as_fairseq=True), Image.open(file).convert("RGB"))


def test_broken_exif_leaves_the_image_readable():
    assert np.array_equal(decode(encoded(Image.fromarray(PIXELS), "PNG", exif=b"Exif\0\0nonsense")), PIXELS)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "RGB", "I;16"])
def test_a_black_shape_on_a_clear_ground_shows(mode):
    shape = np.eye(4, dtype=bool)
    if mode in ("RGBA", "LA"):
        image = Image.new(mode, (4, 4))
        image.putalpha(Image.fromarray(shape.astype(np.uint8) * 255))
        file = encoded(image, "PNG")
    else:  # the value 1 is clear
        image = Image.fromarray((~shape).astype(np.uint16 if mode == "I;16" else np.uint8))
        image = image if mode == "I;16" else image.convert(mode)
        file = encoded(image, "PNG", transparency=(1, 1, 1) if mode == "RGB" else 1)
    assert np.array_equal(decode(file), np.where(shape[..., None], 0, BACKGROUND))
    assert np.asarray(decode(file, as_fairseq=True)).max() <= 1


@pytest.mark.parametrize("as_fairseq", [False, True])
def test_the_key_reaches_training_and_its_checkpoint(tmp_path, monkeypatch, as_fairseq):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    Image.new("RGBA", (28, 28)).save("data/clear.png")
    Image.new("RGB", (28, 28), (0, 0, 0) if as_fairseq else BACKGROUND).save("data/flat.png")
    keys = (f"task.fairseq_images={as_fairseq}", "optimization.max_update=1")
    [batch] = record_inputs(Pretrainer, pretrain, "data", "out", *keys).training
    assert batch["images"][0].equal(batch["images"][1])
    features.main(["--checkpoint", "out", "--data", "data"])
    np.testing.assert_allclose(*np.load("features.npz")["features"], atol=1e-6)


def test_16_bit_images_have_one_depth(tmp_path):
    (tmp_path / "data").mkdir()
    for value in (250, 260, 1000, 1030):
        Image.fromarray(np.full((28, 28), value, np.uint16)).save(tmp_path / "data" / f"{value}.png")
    inputs = record_inputs(Pretrainer, pretrain, tmp_path / "data", tmp_path / "out", "optimization.max_update=1")
    assert sorted(inputs.training[0]["images"][:, 0, 0, 0].tolist()) == [15, 16, 62, 64]
    assert json.loads((tmp_path / "out/settings.json").read_text())["task.image_bits"] == 12


def test_cached_copies_are_private(tmp_path):
    Image.fromarray(PIXELS).save(source := tmp_path / "a.png")
    Reader(tmp_path / "cache").read(source)
    [copy] = (tmp_path / "cache").rglob("*.png")
    copy.chmod(0o644)  # as an earlier release left it
    Reader(tmp_path / "cache").read(source)
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "cache").rglob("*")} == {0}


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("training val", ()),
        ("train_images val_images", ()),
        ("photos test2017", ()),
        ("train val", ("task.dataset_type=path",)),
    ],
)
def test_held_out_folders_are_not_pretrained_on(shapes, tmp_path, names, keys):
    for subset, name in zip(("train", "val"), names.split()):
        shutil.copytree(shapes / subset, tmp_path / "data" / name)
    pretrain(tmp_path / "data", tmp_path / "out", "optimization.max_epoch=1", *keys)
    assert final_state(tmp_path / "out").position == 20


def test_a_class_with_such_a_word_in_its_name_stays(shapes, tmp_path):
    data = shutil.copytree(shapes / "train", tmp_path / "data")
    (data / "ring").rename(data / "test tube")
    assert len(checks.without_held_out_folders(scan(data), "valid", print)) == 20


@pytest.fixture
def leaky(shapes, tmp_path):
    """`shapes`, with two of the validation images also among the training images under other names."""
    data = shutil.copytree(shapes, tmp_path / "leaky")
    for name in ("ring", "disc"):
        shutil.copyfile(next((data / "val" / name).iterdir()), data / "train" / name / "copy.png")
    return data


@pytest.mark.parametrize("kind", ["folder", *WRITERS])
def test_copies_of_validation_images_are_not_trained_on(shapes, leaky, pretrained, tmp_path, capsys, kind):
    data = leaky
    if kind != "folder":
        data = tmp_path / "shards"
        for subset in ("train", "val"):
            folder = scan(leaky / subset)
            WRITERS[kind](data / f"{subset}.{kind}", folder, range(len(folder)))
    finetune(data, tmp_path / "out", pretrained, "optimization.max_update=3")
    assert "2 of 22 training images are also in the validation set" in capsys.readouterr().out
    finetune(shapes, tmp_path / "clean", pretrained, "optimization.max_update=3")
    assert_same_end(tmp_path / "out", tmp_path / "clean")
    capsys.readouterr()
    evaluate.main(["--checkpoint", str(pretrained), "--data", str(data), "--methods", "knn"])
    assert json.loads(capsys.readouterr().out)["train_images"] == 20


def test_pretraining_leaves_them_out_without_validating_unless_told(leaky, pretrained, tmp_path):
    pretrain(leaky, tmp_path / "out")
    assert_same_end(tmp_path / "out", pretrained)
    pretrain(leaky, tmp_path / "all", "dataset.disable_validation=true", "optimization.max_epoch=1")
    assert final_state(tmp_path / "all").position == 22


def test_few_files_are_read_and_only_until_one_changes(tmp_path, monkeypatch):
    head = bytes(checks.HEAD_BYTES)
    contents = {"val/a": head + b"a", "train/copy": head + b"a", "train/tail": head + b"b", "train/head": b"a" + head}
    for name, data in {**contents, "train/size": head}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.png").write_bytes(data)
    reads, read_bytes = [], Folder.read_bytes
    monkeypatch.setattr(Folder, "read_bytes", lambda *args: reads.append(args[0].name(args[1])) or read_bytes(*args))

    def kept():
        folder = scan(tmp_path / "train")
        return [
            folder.name(i) for i in checks.not_in_validation(folder, scan(tmp_path / "val"), ("a", "b"), print, True)
        ]

    assert kept() == kept() == ["head.png", "size.png", "tail.png"]
    assert [reads.count(f"{name}.png") for name in ("size", "head", "tail", "copy")] == [0, 1, 2, 2]
    (tmp_path / "val/a.png").write_bytes(head + b"b")
    os.utime(tmp_path / "val/a.png", ns=(1, 1))
    assert kept() == ["copy.png", "head.png", "size.png"]


def test_images_in_a_format_that_is_not_read_count_as_dropped(shapes, tmp_path):
    data = shutil.copytree(shapes / "train", tmp_path / "data")
    for path in list(data.rglob("*.png")):
        path.with_suffix(".heic").touch()
    pretrain(data, tmp_path / "converted", "--dry_run")
    for path in sorted(data.rglob("*.png"))[:8]:
        path.unlink()
    with pytest.raises(UserError, match="8 of 20 images .*heic has a suffix.*task.max_bad_share=0.4"):
        pretrain(data, tmp_path / "out", "--dry_run")


def test_a_stored_run_goes_on_without_the_shards_that_it_took_twice(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(ROOT / "tests/data2vec/stored/stopped-shards-muon", tmp_path / "case")
    monkeypatch.chdir(folder)
    read_record = search.read_record

    def with_twice_the_images(*args, **options):
        record = read_record(*args, **options)
        record["run"]["identity"]["the number of images"] *= 2
        return record

    monkeypatch.setattr(search, "read_record", with_twice_the_images)
    command = " ".join(json.loads((folder / "case.json").read_text())["command"]).split()[1:]
    train.main(command)
    monkeypatch.setattr(search, "read_record", read_record)
    train.main(command)
    assert capsys.readouterr().out.count("An earlier release began this run") == 1
    assert final_state(folder / "run").step == 8


def test_default_names_take_the_next_free_number(shapes, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("masks.png")
    masks.main(["--image", str(next(shapes.rglob("*.png"))), "--config", "tiny"])
    for _ in range(2):
        features.main(["--checkpoint", str(pretrained), "--data", str(shapes / "val")])
    assert sorted(os.listdir()) == ["features-2.npz", "features.npz", "masks-2.png", "masks.png"]
    assert np.array_equal(Image.open("masks.png"), PIXELS)
