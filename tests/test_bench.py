"""The benchmarks run at tiny sizes. No test asserts on a time."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from common.cli.errors import UserError
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder
from quintet_kernels import vendor
from quintet_kernels.reference import gemm
from scripts.bench import convergence, gradients, kernels, step, tune
from tests.kernels.interpreter import mend
from tests.support import reference, run


def test_every_trainer_has_a_case_at_both_sizes():
    for tiny in (True, False):
        cases = step.all_cases(tiny)
        assert {"korean_llm", "muse_sft", "modelw", "speech_llm", "data2vec"} <= cases.keys()
        assert all(len(case.contenders) > 1 for _, case in cases.values())
    assert {"korean_llm_tiny", "korean_llm_small", "muse_sft_tiny", "data2vec_base"} <= step.all_cases(
        False, True
    ).keys()


@pytest.mark.parametrize(("tiny", "cpu"), [(True, False), (False, False), (False, True)])
def test_each_case_is_found_by_its_name(tiny, cpu):
    for name, (module, case) in step.all_cases(tiny, cpu).items():
        found_module, found = step.find_case(name, tiny, cpu)
        assert (found_module, found.what) == (module, case.what)
    for typo in ("koraen_llm", "korean_llm_"):
        with pytest.raises(UserError, match="Did you mean korean_llm|Use one of korean_llm"):
            step.find_case(typo, tiny, cpu)


WITHOUT_READERS = """
import sys
sys.modules.update(mido=None, ijson=None, soundfile=None)  # importing one now fails
import scripts.prove.__main__
from scripts.bench import convergence, gradients, kernels, step, worker

step.measure = lambda module, case, contenders, s: {name: {"failure": module} for name in contenders}
step.main(["korean_llm", "data2vec", "--tiny", "--output", sys.argv[1]])
for case, reader in (("speech_llm", "soundfile"), ("muse_sft", "ijson"), ("modelw", "mido")):
    del sys.modules[reader]
    step.find_case(case, tiny=True)
    sys.modules[reader] = None
"""


def test_a_case_needs_no_other_trainers_readers(tmp_path):
    result = subprocess.run([sys.executable, "-c", WITHOUT_READERS, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert list(json.loads((tmp_path / "step.json").read_text())) == ["korean_llm", "data2vec"]


@pytest.mark.exhaustive
def test_the_step_benchmark_writes_json_a_table_and_a_chart(tmp_path):
    step.main(["korean_llm", "--tiny", "--only", "eager", "--steps=2", "--seconds=0", f"--output={tmp_path}"])
    ours, peer = json.loads((tmp_path / "step.json").read_text())["korean_llm eager"]["contenders"].values()
    assert f"| {ours['speed'] / peer['speed']:.2f}x |" in (tmp_path / "step.md").read_text()
    assert ours["kernel_ms"] and (tmp_path / "step.png").read_bytes()[1:4] == b"PNG"


def test_the_kernel_benchmark_and_the_tuner(tmp_path, capsys, monkeypatch):
    from quintet_kernels.gpu import tiles

    if not torch.cuda.is_available():
        mend()
    kernels.main(["--tiny", f"--output={tmp_path}"])
    times = json.loads((tmp_path / "kernels.json").read_text())["ms"]
    assert "flash SDPA" in capsys.readouterr().out and all(len(calls) > 1 for calls in times.values())

    monkeypatch.setattr(tiles, "TABLE", json.loads(tiles.PATH.read_text()))
    monkeypatch.setattr(tiles, "PATH", tmp_path / "tiles.json")
    monkeypatch.setattr(tune, "cost", lambda _, device: 1 if tiles.tile("dkv_64", device) == tune.BY_KEY[-1] else 2)
    tune.main(["--tiny", "--only", "dkv_64", "--write"])
    (arch,) = json.loads(capsys.readouterr().out)
    assert json.loads(tiles.PATH.read_text())[arch]["dkv_64"] == tune.BY_KEY[-1]


def test_the_gradients_error_is_split_into_the_accumulators_and_fp8s(tmp_path, monkeypatch):
    """`scaled_mm` is replaced by a sum that comes out 5% too small."""
    if not torch.cuda.is_available():
        mend()
    monkeypatch.setattr(vendor, "gemm", lambda *args, **_: gemm(*args).mul_(0.95))
    case = reference("korean_llm")
    flags = [f"--train_data={case / 'tokens.bin'}", f"--config={case / 'train.yaml'}", f"--output={tmp_path}"]
    gradients.main([*flags, "--layers=1", "--batch_size=1", "--steps=2"])
    rows = [row for row in json.loads((tmp_path / "gradients.json").read_text())["errors"] if row["recipe"] == "FP8"]
    weights = [f"layers.0.{name}" for name in ("qkv", "out", "gate_up", "down")]
    assert [(row["steps"], row["weight"]) for row in rows] == [(steps, name) for steps in (0, 2) for name in weights]
    for row in rows:
        assert row["accumulator"]["scaled_mm"] == pytest.approx(0.05, rel=1e-3)
        assert row["accumulator"]["triton"] < 0.002
        assert 0.005 < row["rounding"] < 0.07  # E4M3 rounds a value by 3% on average, and a term is rounded three times
        assert row["whole"]["triton"] == pytest.approx(row["rounding"], abs=0.002)
    assert gradients.relative_error(torch.tensor([math.nan]), torch.ones(1)) == math.inf


def test_the_recorded_operands_multiply_to_the_models_gradients():
    model = FusedDecoder(
        DecoderConfig(50, hidden_size=32, layers=2, heads=2, kv_heads=1, head_size=16, intermediate_size=48)
    )
    ids = torch.randint(50, (2, 9))
    operands = gradients.backward_with_operands(model, model(ids, ids.roll(1))[0])
    assert len(operands) == 8
    for name, (dy, x) in operands.items():
        torch.testing.assert_close(dy.T @ x, model.get_submodule(name).weight.grad)


def test_convergence_compares_three_runs(tmp_path):
    case = reference("korean_llm")
    np.fromfile(case / "tokens.bin", "<u2")[::-1].tofile(tmp_path / "val.bin")
    data = [f"--train_data={case / 'tokens.bin'}", f"--val_data={tmp_path / 'val.bin'}"]
    convergence.main([*data, f"--config={case / 'train.yaml'}", "--steps=2", f"--output={tmp_path}"])
    assert len(set(json.loads((tmp_path / "convergence.json").read_text())["val_loss"].values())) == 3


def test_the_dry_runs_estimate_follows_the_traced_allocations():
    result = run("scripts.bench.memory", "--config", "small", "--batch_size", 16, env={"TRITON_INTERPRET": "0"})
    words = result.out.splitlines()[-1].strip(".").split()
    assert float(words[-1]) == pytest.approx(float(words[2]), rel=0.1)


@pytest.mark.exhaustive
def test_on_a_cpu_the_contenders_take_turns_and_one_that_fails_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNS", str(tmp_path / "turns"))
    settings = step.Settings(cpu=True, steps=3, seconds=0, warmup=1)
    results = step.measure("tests.bench_case", "turns", ["a", "fails", "b"], settings)
    assert (tmp_path / "turns").read_text() == "afb" + "afb" + "ab" + "ab" + "ab"  # warm-up, three laps, the profile
    assert results["fails"]["failure"] == "RuntimeError: in its second step"
    assert results["a"]["speed"] > 0 and results["b"]["speed"] > 0
