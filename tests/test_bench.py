"""The benchmarks run at tiny sizes. No test asserts on a time."""

import json

import pytest
import torch

from scripts.bench import convergence, kernels, step, tune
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


def test_convergence_compares_three_runs(tmp_path):
    case = reference("korean_llm")
    data = [f"--{name}_data={case / 'tokens.bin'}" for name in ("train", "val")]
    convergence.main([*data, f"--config={case / 'train.yaml'}", "--steps=2", f"--output={tmp_path}"])
    assert len(set(json.loads((tmp_path / "convergence.json").read_text())["val_loss"].values())) == 3


def test_the_dry_runs_estimate_follows_the_traced_allocations():
    result = run("scripts.bench.memory", "--config", "small", "--batch_size", 16, env={"TRITON_INTERPRET": "0"})
    words = result.out.splitlines()[-1].strip(".").split()
    assert float(words[-1]) == pytest.approx(float(words[2]), rel=0.1)


def test_on_a_cpu_the_contenders_take_turns_and_one_that_fails_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNS", str(tmp_path / "turns"))
    settings = step.Settings(cpu=True, steps=3, seconds=0, warmup=1)
    results = step.measure("tests.bench_case", "turns", ["a", "fails", "b"], settings)
    assert (tmp_path / "turns").read_text() == "afb" + "afb" + "ab" + "ab" + "ab"  # warm-up, three laps, the profile
    assert results["fails"]["failure"] == "RuntimeError: in its second step"
    assert results["a"]["speed"] > 0 and results["b"]["speed"] > 0
