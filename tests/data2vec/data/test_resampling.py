"""The fast ways to a training crop give Pillow's pixels, and a run keeps the way that it began with."""

import io
import json
import shutil
import sys
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageOps

from common.cli.errors import UserError
from common.data.sampler import seed_of
from data2vec.data import augment, resampling
from data2vec.data.images import Crop, Reader, decode, decode_crop
from data2vec.data.sampler import Batches, MicroBatch
from data2vec.data.sources import scan
from data2vec.settings import Classifying, Masking, Network, Unlabelled, Views
from tests.data2vec import runs

needs_new_torch = pytest.mark.skipif(not resampling.RESIZES_BYTES, reason="this torch resizes only floats")
BOX = (16, 40, 176, 200)


def photo(width=320, height=240, grain=8, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // grain, width // grain, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, form="JPEG", orientation=None, **how):
    if orientation:
        how["exif"] = Image.Exif()
        how["exif"][274] = orientation
    file = io.BytesIO()
    image.save(file, form, **how)
    return file.getvalue()


def difference(first, second):
    return np.abs(np.asarray(first).astype(float) - np.asarray(second))


@pytest.mark.parametrize("side", [64, 224, 400])
def test_a_resize_is_pillows_up_to_rounding(side):
    image = photo()
    for picture in (image, np.asarray(image)):
        errors = difference(resampling.resize(picture, side), image.resize((side, side), Image.Resampling.BICUBIC))
        assert errors.max() <= 3 and errors.mean() < 0.1  # the weights have 16 bits, and each of two passes rounds
    assert np.array_equal(resampling.mirror(np.asarray(image)), np.asarray(image)[:, ::-1])


@pytest.mark.parametrize("name", ["ShearX", "ShearY", "TranslateX", "TranslateY"])
@pytest.mark.parametrize("magnitude", [-1, -0.87, 0, 0.013, 0.93])
def test_a_shear_or_a_shift_is_pillows_up_to_rounding(name, magnitude):
    image = photo(128, 96, grain=2)
    image.paste((100, 37, 255), (0, 0, 50, 50))
    errors = difference(augment.FAST_OPERATIONS[name](image, magnitude), augment.OPERATIONS[name](image, magnitude))
    assert errors.max() <= 1 and errors.mean() < 0.01


def test_the_operations_on_values_are_pillows_at_every_strength():
    ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None]).convert("RGB")
    for magnitude in (0, 0.3, 0.6, 0.99):
        posterized = ImageOps.posterize(ramp, 4 - int(4 * magnitude))
        assert np.array_equal(augment.OPERATIONS["Posterize"](ramp, magnitude), posterized)
        solarized = ImageOps.solarize(ramp, 256 - int(256 * magnitude))
        assert np.array_equal(augment.OPERATIONS["Solarize"](ramp, magnitude), solarized)
    assert not np.asarray(augment.OPERATIONS["Posterize"](ramp, 1)).any()
    assert np.array_equal(augment.OPERATIONS["Solarize"](ramp, 1), ImageOps.invert(ramp))


@needs_new_torch
@pytest.mark.parametrize(
    ("mode", "how", "is_array"),
    [
        ("RGB", {}, True),
        ("RGB", {"subsampling": 0, "progressive": True}, True),
        ("RGB", {"orientation": 1}, True),
        ("RGB", {"orientation": 6}, False),
        ("RGB", {"xmp": b'<x tiff:Orientation="3"/>'}, False),
        ("L", {}, False),
        ("CMYK", {}, False),
        ("RGBA", {"form": "PNG"}, False),
    ],
)
def test_a_crop_has_the_pixels_of_the_whole_image(mode, how, is_array):
    data = saved(photo().convert(mode), **how)
    crop = decode_crop(io.BytesIO(data), Crop(lambda size: BOX, as_array=True))
    assert isinstance(crop, np.ndarray) == is_array
    assert np.array_equal(crop, decode(io.BytesIO(data)).crop(BOX))


def test_a_damaged_jpeg_is_read_or_named_as_pillow_decides(tmp_path):
    data = saved(photo())
    lines = []
    reader = Reader(warn=lines.append)
    crop = Crop(lambda size: BOX, as_array=resampling.RESIZES_BYTES)
    (tmp_path / "padded.jpg").write_bytes(data[:-2] + bytes(99) + data[-2:])
    assert np.array_equal(reader.read_or_skip(tmp_path / "padded.jpg", crop), decode(io.BytesIO(data)).crop(BOX))
    size_at = data.index(b"\xff\xc0") + 5
    for content in (data[: len(data) // 2], data[:3], data[:size_at] + b"\x70\0\x70\0" + data[size_at + 4 :]):
        (tmp_path / "bad.jpg").write_bytes(content)
        assert reader.read_or_skip(tmp_path / "bad.jpg", crop) is None
    assert "truncated" in lines[0] and "not an image" in lines[1] and "over the limit" in lines[2]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("least_side", "scale"), [(20, 8), (21, 4), (80, 2), (81, 1)])
def test_a_draft_is_the_same_part_at_a_smaller_size(orientation, least_side, scale):
    data = saved(photo(grain=40), orientation=orientation, quality=95, subsampling=0)
    whole = decode(io.BytesIO(data))
    crop = Crop({whole.size: BOX}.get, least_side, as_array=resampling.RESIZES_BYTES)
    assert difference(decode_crop(io.BytesIO(data), crop), whole.crop(BOX).reduce(scale)).mean() < 1


def test_each_way_draws_the_same_crops_flips_and_operations(tmp_path):
    (tmp_path / "a").mkdir()
    for seed in range(8):
        (tmp_path / f"a/{seed}.jpg").write_bytes(saved(photo(640, 480, 40, seed), quality=95))

    def images(way):
        batches = Batches(scan(tmp_path), Reader(), Network(96, 16), Views(resampling=way))
        part = MicroBatch(range(8))
        pretraining = batches.masked(part, Masking(2, 0.8, 0, 3, True), Unlabelled())
        return pretraining.inputs["images"], 58 * batches.mixed(part, Classifying()).inputs["images"]  # in levels

    for exact, fast, draft in zip(images("pillow"), images("fast"), images("draft")):
        assert difference(exact, fast).mean() < 0.1 < difference(exact, draft).mean() < 3


def test_pillows_way_is_a_crop_a_resize_and_a_flip(tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved(photo()))
    batches = Batches(scan(tmp_path), Reader(), Network(96, 16), Views(flip=1, resampling="pillow"))
    [view] = batches.masked(MicroBatch([0]), Masking(2, 0.8, 0, 3, True), Unlabelled()).inputs["images"]
    box = augment.random_box((320, 240), 0.2, Random(seed_of(0, 0, 0)))
    wanted = Image.open(tmp_path / "a.jpg").crop(box).resize((96, 96), Image.Resampling.BICUBIC)
    assert np.array_equal(view.permute(1, 2, 0), np.asarray(wanted)[:, ::-1])


def test_a_run_keeps_its_resampling_and_resumes_exactly(tmp_path):
    (tmp_path / "data/train").mkdir(parents=True)
    for seed in range(8):
        (tmp_path / f"data/train/{seed}.jpg").write_bytes(saved(photo(seed=seed)))

    def train(name, *keys):
        fixed = ("dataset.disable_validation=true", "probe.images=0", "optimization.max_update=4")
        runs.pretrain(tmp_path / "data", tmp_path / name, *fixed, *keys)
        return json.loads((tmp_path / name / "settings.json").read_text())["augment.resampling"]

    assert train("default") == "fast"
    assert train("fairseq", "task.fairseq_images=true") == "pillow"
    for way in ("fast", "draft"):
        assert train(way, f"augment.resampling={way}") == way
        stopped = shutil.copytree(tmp_path / way, tmp_path / f"stopped-{way}", ignore=shutil.ignore_patterns("*.pt"))
        shutil.rmtree(stopped / "resume/step-4")
        assert train(stopped.name) == way
        runs.assert_same_end(stopped, tmp_path / way)


@needs_new_torch
def test_a_missing_decoder_is_named_at_the_start(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(UserError, match="pip install simplejpeg"):
        runs.pretrain(shapes, tmp_path)
