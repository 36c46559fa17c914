"""Folders, files, the cache, views and masks."""

import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

from common.cli.errors import UserError
from data2vec.data import augment
from data2vec.data.images import Reader, Unreadable, cache_folder
from data2vec.data.masking import draw_cells, hidden_mask
from data2vec.data.sampler import Batches, Epochs, MicroBatch
from data2vec.data.sources import scan
from data2vec.settings import Classifying, Masking, Network, Unlabelled, Views

GREYS = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


def put(path, colour=(200, 100, 50)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), colour).save(path, "BMP")
    return path


def test_classes_are_sorted_and_other_files_counted(tmp_path):
    for name in ("b/2.JPEG", "b/deep/1.png", "a/9.webp", "b/._2.JPEG", ".ipynb_checkpoints/0.png", "a/notes.txt"):
        put(tmp_path / name)
    folder = scan(tmp_path)
    assert [folder.name(index) for index in range(len(folder))] == ["a/9.webp", "b/2.JPEG", "b/deep/1.png"]
    assert (folder.classes, folder.labels.tolist(), folder.others[0]) == (("a", "b"), [0, 1, 1], 3)
    assert folder.labelled(["0", "b", "a"]).labels.tolist() == [2, 1, 1]
    with pytest.raises(UserError, match="b is not a class of the training images"):
        folder.labelled(["a", "bb"])


def test_folders_without_classes_and_several_roots(tmp_path):
    paths = [put(tmp_path / name) for name in ("one/고양이 1.jpg", "two/x/2.png")]
    folder = scan(tmp_path / "one", tmp_path / "two")
    assert [folder.path(0), folder.path(1)] == paths and folder.labels.tolist() == [-1, 0]
    with pytest.raises(UserError, match="고양이 1.jpg is in no class folder"):
        folder.labelled()


def test_empty_and_circular_folders_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        scan(tmp_path)
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(UserError, match="links back"):
        scan(tmp_path)


@pytest.mark.parametrize(
    ("mode", "form"),
    [
        *(("L", "PNG"), ("L", "PPM"), ("LA", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("RGB", "BMP")),
        *(("CMYK", "TIFF"), ("CMYK", "JPEG"), ("L", "JPEG"), ("RGB", "WEBP")),
        *(("I;16", "PNG"), ("I;16", "TIFF"), ("I;16", "PPM")),
    ],
)
def test_any_mode_under_any_name_gives_the_same_pixels(tmp_path, mode, form):
    grey = Image.fromarray(GREYS.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(GREYS).convert(mode)
    grey.save(tmp_path / "misnamed.JPEG", form, **({"quality": 100} if form == "JPEG" else {"lossless": True}))
    image = Reader().read(tmp_path / "misnamed.JPEG")
    assert image.mode == "RGB"
    assert np.abs(np.asarray(image).astype(int) - GREYS[..., None]).max() <= (2 if form == "JPEG" else 0)


def png_header(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
        (png_header(8), "truncated"),
        (png_header(11_000), "over the limit of 100,000,000 pixels"),
        (png_header(2**30), "over the limit of 100,000,000 pixels"),
    ],
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, data, cause):
    (path := tmp_path / "bad.png").write_bytes(data)
    lines = []
    assert Reader(tmp_path / "cache", lines.append).read_or_skip(path) is None
    assert len(lines) == 1 and str(path) in lines[0] and cause in lines[0]


def test_float_pixels_are_not_guessed_at(tmp_path):
    Image.fromarray(GREYS.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(Unreadable, match="range is unknown"):
        Reader().read(tmp_path / "a.tif")


def test_the_cache_is_used_refreshed_and_mended(tmp_path):
    source, reader = put(tmp_path / "data" / "a.bmp"), Reader(tmp_path / "cache")
    copy, stamp = tmp_path / "cache" / source.relative_to("/"), source.stat().st_mtime_ns

    def colour():
        return reader.read(source).getpixel((0, 0))

    assert colour() == (200, 100, 50) and copy.read_bytes() == source.read_bytes()
    os.utime(put(copy, (1, 2, 3)), ns=(stamp, stamp))
    assert colour() == (1, 2, 3)
    copy.write_bytes(bytes(copy.stat().st_size))
    os.utime(copy, ns=(stamp, stamp))
    assert colour() == (200, 100, 50) and copy.read_bytes() == source.read_bytes()
    os.utime(put(source, (7, 8, 9)), ns=(stamp, stamp + 10**9))
    assert colour() == (7, 8, 9)


def test_readers_share_a_cache(tmp_path):
    paths, lines = [put(tmp_path / "data" / f"{n}.bmp", (n, 0, 0)) for n in range(20)], []

    def reds(_):
        return [Reader(tmp_path / "cache", lines.append).read(path).getpixel((0, 0))[0] for path in paths]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(reds, range(4))) == [list(range(20))] * 4
    assert not lines and sum(path.is_file() for path in (tmp_path / "cache").rglob("*")) == 20


def test_a_cache_that_takes_nothing_is_said_once(tmp_path, monkeypatch):
    lines, source = [], put(tmp_path / "a.bmp")
    reader = Reader(source, lines.append)
    assert reader.read(source).size == reader.read(source).size == (8, 8) and len(lines) == 1
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    assert cache_folder(Path("slurm_tmpdir")) == tmp_path


def test_the_order_is_the_same_for_any_split():
    def order(batch, parts, reshuffle=True):
        sampler, position, seen = Epochs(23, batch, parts, 1, reshuffle, None), 0, []
        while position < 46:
            draw = sampler.indices(position)
            seen += [index for part in draw.micro_batches for index in part.indices]
            assert draw.ends_epoch == (len(seen) % 23 == 0)
            position = draw.position
        return seen

    seen = order(1, 1)
    assert sorted(seen[:23]) == sorted(seen[23:]) == list(range(23)) and seen[:23] != seen[23:]
    assert order(3, 2) == order(5, 4) == order(64, 1) == seen and order(4, 1, False) == seen[:23] * 2


@pytest.mark.parametrize("switch", ["layout", "beit", "teacher_jitter", "plain"])
def test_an_images_view_and_masks_do_not_depend_on_its_batch(shapes, switch):
    task = Unlabelled() if switch == "layout" else Unlabelled(**{switch: True})
    batches, masking = Batches(scan(shapes / "train"), Reader(), Network(32, 4), Views()), Masking(3, 0.8, 0, 3, True)
    both, alone, later = (
        batches.masked(part, masking, task) for part in (MicroBatch([4, 9]), MicroBatch([9]), MicroBatch([9], 1))
    )
    assert torch.equal(both.inputs["images"][1:], alone.inputs["images"]) and both.denominator == 2 * 3 * 52
    assert torch.equal(both.inputs["cells"][3:], alone.inputs["cells"])
    assert not torch.equal(later.inputs["cells"], alone.inputs["cells"])
    assert torch.equal(later.inputs["images"], alone.inputs["images"]) == (switch == "plain")
    same_view = torch.equal(alone.inputs.get("teacher_images", alone.inputs["images"]), alone.inputs["images"])
    assert same_view == (switch != "teacher_jitter")


@pytest.mark.parametrize(
    ("inverse", "length", "visible"), [(True, 3, 39), (True, 1, 39), (False, 3, 40), (False, 4, 40)]
)
def test_each_mask_has_the_exact_count(inverse, length, visible):
    masking = Masking(8, 0.8, 0.07, length, inverse)
    cells = draw_cells(masking, 14, range(4))
    assert masking.visible(196) == visible and torch.equal(cells.sort().values, torch.arange(196).expand(32, -1))
    assert len(hidden_mask(cells, visible).unique(dim=0)) == 32


@pytest.mark.parametrize("inverse", [True, False])
def test_the_squares_are_the_visible_or_the_hidden_part(inverse):
    masking = Masking(200, 0.75 if inverse else 0.25, 0.0, 7, inverse)  # one square of 49 cells
    hidden = hidden_mask(draw_cells(masking, 14, [0]), masking.visible(196)).view(-1, 1, 14, 14)
    fullest = torch.nn.functional.avg_pool2d((hidden ^ inverse).float(), 4, 1).amax((1, 2, 3))
    assert (fullest == 1).all()  # cut at a corner, 4 x 4 of it is left


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (3, 40), (500, 375)])
def test_views_of_any_shape_are_square(size):
    image = Image.new("RGB", size, (9, 9, 9))
    for view in (
        augment.centre_crop(image, 32),
        augment.resize(image.crop(augment.random_box(size, 0.2, Random(0))), 32, fast=True),
    ):
        assert np.asarray(view).shape == (32, 32, 3) and (np.asarray(view) == 9).all()


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("Invert", 255 - GREYS),
        ("Posterize", GREYS & 128),
        ("Solarize", np.where(GREYS < 26, GREYS, 255 - GREYS)),
        ("SolarizeAdd", np.where(GREYS < 128, GREYS + np.uint8(99), GREYS)),
        ("Color", GREYS),
    ],
)
def test_rand_augment_values(name, wanted):
    result = augment.OPERATIONS[name](Image.fromarray(GREYS).convert("RGB"), -0.9)
    assert (np.asarray(result) == wanted[..., None]).all()


def test_rand_augment_moves_and_fills():
    image = Image.fromarray(GREYS).convert("RGB").resize((20, 20))
    moved = np.asarray(augment.OPERATIONS["TranslateX"](image, 1))
    assert (moved[:, :11] == np.asarray(image)[:, 9:]).all() and (moved[:, 11:] == augment.FILL).all()
    for operation in augment.OPERATIONS.values():
        assert {np.asarray(operation(image, strength)).shape for strength in (-1, 0, 1)} == {(20, 20, 3)}
    untouched = sum(augment.rand_augment(image, 2, 10, Random(seed)) is image for seed in range(400))
    assert len(augment.OPERATIONS) == 15 and 70 < untouched < 130


def test_erasing_fills_one_box_of_the_recipes_size():
    for seed in range(30):
        augment.erase(image := torch.zeros(3, 64, 64), Random(seed))
        filled = image[0] != 0
        assert filled.sum() == filled.any(0).sum() * filled.any(1).sum() and 0.015 < filled.float().mean() < 0.35


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.7, 0), (0, 1), (0.7, 1), (0, 0)])
def test_mixed_labels_match_the_mixed_pixels_of_an_odd_batch(mixup, cutmix):
    kept = []
    for seed in range(20):
        images = torch.eye(3)[:, :, None, None].repeat(1, 1, 16, 16)  # image i is all of channel i
        targets = augment.mix(images, torch.arange(3), 3, Classifying(mixup=mixup, cutmix=cutmix), Random(seed))
        torch.testing.assert_close(targets, 0.9 * images.mean((2, 3)) + 0.1 / 3)
        kept.append(images[0, 0].mean().item())
    assert (min(kept) < 0.6) == bool(mixup or cutmix)
