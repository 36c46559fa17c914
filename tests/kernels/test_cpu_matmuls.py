"""Choosing the CPU's matmul library. The trials' clock is replaced, so that either library can win."""

import json

import numpy as np
import pytest
import torch

from common.models.config import DecoderConfig
from common.models.cost import kernel_shapes
from common.models.fused_decoder import FusedDecoder
from common.models.reference import Decoder
from korean_llm import pretrain
from quintet_kernels import Plan, cpu
from quintet_kernels.autotune import cpu_matmuls
from tests.effects import changed_weights
from tests.support import losses

pytestmark = pytest.mark.skipif(not cpu.has_onednn(), reason="this torch has no oneDNN")
CONFIG = DecoderConfig(200, 128, 1, 2, 1, 64, 384, qkv_bias=True)
SHAPES = kernel_shapes(CONFIG, 4, 256)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """oneDNN's seconds, where the default takes 1; and the number of its calls."""
    state, onednn_linear = {"seconds": 0.5, "calls": 0}, cpu.onednn_linear

    def counted(*operands):
        state["calls"] += 1
        return onednn_linear(*operands)

    def seconds(multiply):
        before = state["calls"]
        multiply()
        return state["seconds"] if state["calls"] > before else 1.0

    monkeypatch.setattr(cpu, "onednn_linear", counted)
    monkeypatch.setattr(cpu_matmuls, "_seconds", seconds)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return state


def chosen(report):
    return {op["kernel"] for op in report["ops"].values()}


def test_onednn_wins_only_if_it_is_right_and_clearly_faster(machine, monkeypatch):
    assert chosen(cpu_matmuls.recall_or_autotune(SHAPES)) == {"onednn"}
    machine["seconds"] = 0.9
    assert chosen(cpu_matmuls.autotune(SHAPES)) == {"default"}
    assert chosen(cpu_matmuls.recall_or_autotune(SHAPES)) == {"onednn"}
    monkeypatch.setattr(cpu, "onednn_linear", lambda a, b: a @ b.T * 1.001)
    times = iter([1.0, 0.1] * 99)
    monkeypatch.setattr(cpu_matmuls, "_seconds", lambda _: next(times))
    assert chosen(cpu_matmuls.autotune(SHAPES)) == {"default"}


def test_a_step_on_onednn_is_the_plain_models(machine):
    plain = Decoder(CONFIG)
    fused = FusedDecoder(CONFIG, cpu_matmuls.apply(cpu_matmuls.autotune(SHAPES), Plan()))
    fused.load_state_dict(plain.state_dict())
    ids, machine["calls"] = torch.randint(200, (2, 64)), 0
    results = []
    for model in (plain, fused):
        loss, _ = model(ids, ids.roll(-1, 1))
        (loss / 128).backward()
        results.append([loss / 128, *(param.grad for param in model.parameters())])
    torch.testing.assert_close(*results)
    assert machine["calls"] == 3 * 5  # four layers and the head


def test_a_run_keeps_its_library_when_the_machine_would_now_choose_another(machine, tmp_path, monkeypatch):
    np.random.default_rng(0).integers(200, size=9000).astype("<u2").tofile(tmp_path / "a.bin")

    def train(name, steps):
        model = ["--config=tiny", "--vocab_size=200", "--n_layers=1", "--batch_size=8", "--lr_schedule=constant"]
        files = [f"--train_data={tmp_path / 'a.bin'}", f"--checkpoint_dir={tmp_path / name}", "--report_to=none"]
        pretrain.main([*model, *files, f"--max_steps={steps}"])
        return tmp_path / name

    whole = train("whole", 3)
    train("parts", 1)
    machine["seconds"] = 2.0
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "another cache"))
    parts, other = train("parts", 3), train("other", 3)
    assert losses(parts) == losses(whole) and not changed_weights(parts, whole)
    assert [chosen(json.loads((one / "kernels.json").read_text())) for one in (parts, other)] == [
        {"onednn"},
        {"default"},
    ]
    assert losses(other) == pytest.approx(losses(whole), rel=1e-6)
