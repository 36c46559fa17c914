"""Other sizes, the teacher and inner layers, and exports as their users open them."""

import importlib.util
import json
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import data2vec
from common.cli.errors import Halt, UserError
from data2vec import evaluate, export, features
from data2vec.data import augment
from data2vec.infer import exports
from data2vec.models.reference import position_table
from quintet_kernels.old_torch import torch_release
from tests.data2vec.runs import final_state, finetune

traces = pytest.mark.skipif(torch_release() < exports.EXPORTING_TORCH, reason="this torch is too old to export")
has_timm = pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="timm is in test_floor.sh's environment")


@pytest.fixture(scope="module")
def tuned(shapes, pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    finetune(shapes, out, pretrained, "optimization.max_update=3", "model.norm_eps=0.01")
    return out


def run_export(checkpoint, out, *flags):
    export.main(["--checkpoint", str(checkpoint), "--out", str(out), *map(str, flags)])
    return json.loads((out / "export.json").read_text())


def assert_reproduces(exported, model, size):
    for count in (1, 5):
        images = torch.randn(count, 3, *size)
        torch.testing.assert_close(exported(images), model(images), rtol=0, atol=1e-4)


def test_positions_of_another_grid_cover_the_trained_ones():
    table = position_table(4, 16).view(4, 4, 16)
    finer = position_table(4, 16, (4, 12)).view(4, 12, 16)
    torch.testing.assert_close(finer[:, 1::3], table)


def test_any_size_that_the_patch_divides(pretrained):
    model = data2vec.load(pretrained)
    images = torch.randn(2, 3, 14, 42)
    tokens = model(images)
    model.blocks = model.blocks[:0]
    embedded = model.patches(images).flatten(2).transpose(1, 2) + position_table(4, 16, (2, 6))
    assert tokens.shape == (2, 1 + 2 * 6, 16)
    torch.testing.assert_close(model(images)[:, 1:], model.norm(embedded))
    with pytest.raises(ValueError, match="whose sides 7 divides"):
        model(torch.randn(2, 3, 28, 30))


def test_the_teacher_and_inner_layers(pretrained, tuned):
    weights = final_state(pretrained).weights
    for name, tensor in data2vec.load(pretrained, teacher=True).state_dict().items():
        assert torch.equal(tensor, weights[f"teacher.{name}"])
    images = torch.randn(2, 3, 28, 28)
    outputs = []
    data2vec.load(tuned).encoder(images, tap=lambda number, output, mlp: outputs.append(output))
    for layer in (1, 2, 3):
        assert torch.equal(data2vec.load(tuned, layer=layer)(images), outputs[layer - 1])
    with pytest.raises(UserError, match="are 1 to 3"):
        data2vec.load(tuned, layer=4)
    with pytest.raises(UserError, match="has no teacher"):
        data2vec.load(tuned, teacher=True)


def test_the_teacher_of_fairseqs_own_file(case):
    student, teacher = (data2vec.load(case / "checkpoint.pt", teacher=choice) for choice in (False, True))
    assert not torch.equal(student.blocks[-1].fc1.weight, teacher.blocks[-1].fc1.weight)


@pytest.mark.parametrize(("size", "left", "top"), [((20, 60), 0, 10), ((40, 20), 20, 0)])
def test_a_crop_that_is_not_square_keeps_the_aspect(size, left, top):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    crop = augment.centre_crop(Image.fromarray(pixels), size, share=1)
    assert np.array_equal(crop, pixels[top : top + size[0], left : left + size[1]])


def test_features_and_evaluate_take_them_too(shapes, pretrained, tuned, tmp_path, capsys):
    flags = ["--checkpoint", str(pretrained), "--data", str(shapes / "val"), "--out", f"{tmp_path}/f.npz"]
    features.main([*flags, "--pool", "none", "--size", "14", "42", "--teacher", "--layer", "2"])
    saved = np.load(tmp_path / "f.npz")
    crops = [augment.centre_crop(Image.open(shapes / "val" / path), (14, 42), 1) for path in saved["paths"]]
    wanted = data2vec.load(pretrained, teacher=True, layer=2)(augment.pixels(crops))
    torch.testing.assert_close(torch.from_numpy(saved["features"]), wanted)
    with pytest.raises(UserError, match="--size 30 must be .* the patch of 7 divides"):
        features.main([*flags, "--size", "30", "--overwrite"])

    def evaluated(*more):
        capsys.readouterr()
        evaluate.main(["--checkpoint", str(tuned), "--data", str(shapes), *more])
        return json.loads(capsys.readouterr().out)

    assert evaluated("--size", "42", "28")["head"]["loss"] != evaluated()["head"]["loss"]
    assert {"knn", "linear", "head"} & evaluated("--layer", "1").keys() == {"knn", "linear"}


@traces
def test_a_program_takes_any_batch(tuned, tmp_path):
    described = run_export(tuned, tmp_path / "out", "--size", 14, 42)
    assert_reproduces(torch.export.load(tmp_path / "out" / "model.pt2").module(), data2vec.load(tuned), (14, 42))
    assert (described["input_size"], described["output"], described["classes"][0]) == ([3, 14, 42], "logits", "cross")
    with pytest.raises(UserError, match="add --overwrite"):
        run_export(tuned, tmp_path / "out")


@traces
@pytest.mark.parametrize("kind", ["features", pytest.param("logits", marks=pytest.mark.exhaustive)])
def test_onnxruntime_takes_any_batch(pretrained, tuned, tmp_path, kind):
    onnxruntime = pytest.importorskip("onnxruntime")
    checkpoint = pretrained if kind == "features" else tuned
    run_export(checkpoint, tmp_path, "--formats", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == ["batch", 3, 28, 28]

    def exported(images):
        return torch.from_numpy(session.run([kind], {"images": images.numpy()})[0])

    assert_reproduces(exported, data2vec.load(checkpoint), (28, 28))


@has_timm
@pytest.mark.parametrize(
    "keys", [None, "model.norm_eps=0.01", "model.use_fc_norm=false model.prediction_mode=CLS_TOKEN"]
)
def test_timm_reproduces_the_model(shapes, pretrained, tmp_path, keys):
    checkpoint = pretrained
    if keys:
        checkpoint = tmp_path / "tuned"
        finetune(shapes, checkpoint, pretrained, "optimization.max_update=3", *keys.split())
    run_export(checkpoint, tmp_path / "out", "--formats", "timm", "--size", 28, 42)
    moved = (tmp_path / "out").rename(tmp_path / "elsewhere")
    exported = runpy.run_path(str(moved / "timm_model.py"))["create_model"]()
    assert type(exported).__module__ == "timm.models.vision_transformer"
    assert_reproduces(exported, data2vec.load(checkpoint), (28, 42))


@traces
def test_an_export_that_differs_is_not_written(pretrained, tmp_path, monkeypatch):
    program = exports.FORMATS["torch"]
    a_little_off = program._replace(open=lambda path: lambda images: program.open(path)(images) + 0.01)
    monkeypatch.setitem(exports.FORMATS, "torch", a_little_off)
    with pytest.raises(Halt, match="the torch export differs from data2vec.load"):
        run_export(pretrained, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_missing_tool_is_named_first(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install timm"):
        run_export(tmp_path / "absent.pt", tmp_path / "out", "--formats", "timm")
    monkeypatch.setattr(exports, "torch_release", lambda: (1, 13))
    with pytest.raises(UserError, match="needs torch 2.10"):
        run_export(tmp_path / "absent.pt", tmp_path / "out")
