"""What stands in for a newer torch, and runs that move between torch versions. scripts/test_floor.sh runs them all."""

import os
import shutil
import subprocess

import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import data2vec
from common.cli.errors import UserError
from data2vec import train
from quintet_kernels import old_torch
from tests.data2vec.runs import finetune, pretrain, pretraining
from tests.support import losses

LAST = "checkpoint_last.pt"
NEWER_PYTHON = os.environ.get("QUINTET_NEWER_PYTHON", "")
lacks_cpu_fp16 = pytest.mark.skipif(old_torch.cpu_has_fp16(), reason="this torch has fp16 on a CPU")


@pytest.fixture
def qkv(monkeypatch):
    monkeypatch.setattr(old_torch, "SCORES_A_CHUNK", 2 * 3 * 7 * 3)  # chunks of 3, 3 and 1 queries
    return [torch.randn(2, 3, 7, 7, requires_grad=True) for _ in range(3)]


def assert_same_with_gradients(ours, wanted, inputs):
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(ours, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (ours, wanted)))


def test_attention_in_chunks_is_attention_and_keeps_no_scores(qkv):
    q, k, v = qkv
    ours = old_torch.chunked_attention(q, k, v)
    assert [x.data_ptr() for x in ours.grad_fn.saved_tensors] == [x.data_ptr() for x in qkv]
    assert_same_with_gradients(ours, (q @ k.mT / 7**0.5).softmax(-1) @ v, qkv)


def test_backward_drops_what_forward_dropped(qkv):
    q, k, v = qkv
    torch.manual_seed(1)
    kept = old_torch.chunked_attention(q, k, torch.eye(7).expand_as(v), 0.25) > 0
    assert kept.float().mean().item() == approx(0.75, abs=0.08)
    assert not torch.equal(kept[:, :, :3], kept[:, :, 3:6])
    torch.manual_seed(1)
    ours = old_torch.chunked_attention(q, k, v, 0.25)
    assert_same_with_gradients(ours, ((q @ k.mT / 7**0.5).softmax(-1) * kept / 0.75) @ v, qkv)


def test_an_outline_takes_no_memory():
    with old_torch.default_device("meta"):
        assert torch.nn.Linear(2**20, 2**20).weight.is_meta and not torch.ones(1, device="cpu").is_meta


def test_the_base_recipe_fits_16_gb_without_recomputing(shapes, tmp_path, capsys):
    places = [f"task.data={shapes}", f"checkpoint.save_dir={tmp_path}"]
    train.main(["-cn", "base_images_only_task", "--dry_run", "--plan_for", "8xDCU-16GB", *places])
    out = capsys.readouterr().out
    assert "Kernels: PyTorch reference ops, fp16\n" in out and "may not fit" not in out


class Fp16ByWayOfFp32(TorchDispatchMode):
    """An op that this torch has no fp16 kernel for on a CPU is computed in fp32 and rounded, as a GPU would."""

    missing = set()  # remembered, as torch takes long to raise

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        floats = {x.dtype for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()}
        if op not in self.missing or torch.float16 not in floats:
            try:
                return op(*args, **(kwargs or {}))
            except RuntimeError as error:
                if "not implemented for 'Half'" not in str(error):
                    raise
                self.missing.add(op)
        assert floats == {torch.float16}, f"{op} mixes {floats}, which a GPU would refuse"
        result = op(*tree_map(cast(torch.float16, torch.float32), args), **(kwargs or {}))
        if op._schema.is_mutable:
            return args[0].copy_(result)
        return tree_map(cast(torch.float32, torch.float16), result)


def cast(old, new):
    def convert(x):
        if isinstance(x, torch.Tensor) and x.dtype == old:
            return x.to(new)
        return new if x is old else x  # softmax's backward is told its input's type

    return convert


@lacks_cpu_fp16
def test_the_fp16_path_follows_fp32(shapes, pretrained, tmp_path):
    with pytest.raises(UserError, match="has no fp16 on a CPU"):
        pretrain(shapes, tmp_path, "--precision", "fp16")
    finetune(shapes, tmp_path / "tuned", pretrained)
    with Fp16ByWayOfFp32():
        one_step = ("optimization.max_update=1", "probe.images=0")
        pretrain(shapes, tmp_path / "overflow", *one_step, "--precision", "fp16", "common.fp16_init_scale=1e5")
        fp16 = ("--precision", "fp16", "common.fp16_init_scale=16")
        pretrain(shapes, tmp_path / "half", *fp16, "optimization.max_epoch=1")
        pretrain(shapes, tmp_path / "half", *fp16, "--recompute")
        finetune(shapes, tmp_path / "tuned half", pretrained, *fp16)
    assert "is skipped" in (tmp_path / "overflow" / "hydra_train.log").read_text()
    assert len(losses(tmp_path / "overflow")) == 1
    for half, exact in ((tmp_path / "half", pretrained), (tmp_path / "tuned half", tmp_path / "tuned")):
        assert losses(half) == approx(losses(exact), rel=0.002) and losses(half) != losses(exact)


NEWER = """
import sys
from data2vec import convert, train
for line in sys.stdin:
    command, *words = line.rstrip("\\n").split("\\t")
    {"train": train, "convert": convert}[command].main(words)
"""


@pytest.mark.skipif(not shutil.which(NEWER_PYTHON), reason="needs a second torch, as scripts/test_floor.sh names it")
def test_a_run_moves_to_a_newer_torch_and_back(shapes, pretrained, tmp_path):
    half = "optimization.max_epoch=1"
    pretrain(shapes, tmp_path / "state up", half)
    commands = [
        ["train", *pretraining(shapes, tmp_path / "state up")],
        [
            "train",
            *pretraining(shapes, tmp_path / "file up", f"checkpoint.restore_file={pretrained}/checkpoint_2_4.pt"),
        ],
        ["train", *pretraining(shapes, tmp_path / "state down", half)],
        ["train", *pretraining(shapes, tmp_path / "newer", half)],
        ["convert", str(tmp_path / "newer" / LAST)],
    ]
    subprocess.run([NEWER_PYTHON, "-c", NEWER], input="\n".join(map("\t".join, commands)), text=True, check=True)
    pretrain(shapes, tmp_path / "state down")
    pretrain(shapes, tmp_path / "file down", f"checkpoint.restore_file={tmp_path / 'newer' / LAST}")

    for name, done in {"state up": 0, "file up": 4, "state down": 0, "file down": 3}.items():
        assert losses(tmp_path / name) == approx(losses(pretrained)[done:], rel=1e-4), name
    images = torch.randn(2, 3, 28, 28)
    for name in ("state up", "state down", "file down"):
        wanted = data2vec.load(pretrained)(images)
        torch.testing.assert_close(data2vec.load(tmp_path / name)(images), wanted, rtol=0, atol=1e-4)
