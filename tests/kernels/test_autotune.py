"""the autotuner: its choice under injected timings, and its checks against injected wrong kernels."""

import json
import math
import sys
from dataclasses import replace

import pytest

from common.cluster.hardware import KNOWN
from common.models.config import DecoderConfig
from common.models.cost import kernel_shapes
from data2vec.models.encoder import encoder_attention, encoder_shapes
from data2vec.settings import Network
from quintet_kernels import Plan, choose_plan, gpu, vendor
from quintet_kernels.attention import ATTENTION_IN_A_GRAPH, takes_bounded_rows
from quintet_kernels.autotune import cache, process, tuner
from quintet_kernels.autotune.candidates import entries
from quintet_kernels.autotune.report import ROLES, Report
from quintet_kernels.autotune.trials import Outcome, Trial, run_trial
from quintet_kernels.choices import FLASH, REFERENCE, SCALED_MM
from quintet_kernels.gpu import tiles
from tests.kernels.oracle import BF16, needs_fp8, needs_mx

KOREAN = kernel_shapes(DecoderConfig(64000, 2560, 32, 32, 8, 80, 6912), 4, 4096, varlen=False)
TINY = DecoderConfig(31, 32, 1, 2, 1, 16, 48, qk_norm=True, qkv_bias=True)
H100 = KNOWN["H100"]
NO_ANSWER = "the trial does not end in its time"


@pytest.fixture
def injected(device, monkeypatch):
    """Autotunes the 2.39B model with outcomes from `outcome(op, kernel)`. A trial takes a made-up second."""
    trials = []
    monkeypatch.setattr(tuner.time, "monotonic", lambda: float(len(trials)))
    monkeypatch.setattr(tuner, "SECONDS", 1000)

    def run(outcome, name="H100", kernels="auto", mx=False, earlier=None, shapes=KOREAN):
        def runner(trial, seconds):
            trials.append(trial)
            found = outcome(trial.entry.op, trial.kernel)
            return None if found == NO_ANSWER else found or Outcome(0.001, 1.0 if trial.timed else None)

        trials.clear()
        monkeypatch.setattr(tiles, "describe", lambda _: (KNOWN[name].arch, 132))
        plan = choose_plan(KNOWN[name], "auto", kernels, wants_fp8=True, mx=mx)
        report = tuner.autotune(plan, shapes, KNOWN[name], device, kernels == "auto", runner, earlier)
        return report, report.apply(replace(plan, notices=()))

    run.trials = trials
    return run


def names(plan, start):
    return {kernel.name for op, kernel in plan.choices.items() if op.startswith(start)}


@pytest.mark.parametrize(
    ("name", "kernels", "attention", "matmuls"),
    [
        ("H100", "auto", "triton", {"triton"}),
        ("B200", "auto", "triton", {"triton"}),
        ("L40S", "auto", "flash", {"scaled_mm"}),
        ("A100", "auto", "flash", set()),
        ("H100", "vendor", "cudnn", {"scaled_mm"}),
        ("L40S", "triton", "triton", {"triton"}),
    ],
)
def test_a_tie_goes_to_the_tables_default(injected, name, kernels, attention, matmuls):
    report, plan = injected(lambda op, kernel: None, name, kernels)
    assert plan.choices["attention"].name == attention
    assert names(plan, "output") == names(plan, "weight_grad") == matmuls
    assert not plan.notices
    if kernels != "auto":
        assert len(injected.trials) == len(report.ops), "a check of one kernel an op, and no timing"


@pytest.mark.parametrize(("ms", "winner"), [(0.98, "triton"), (0.96, "scaled_mm"), (1.5, "triton")])
def test_a_rival_must_be_clearly_faster_and_wins_only_its_own_op(injected, ms, winner):
    op = "weight_grad 3840x2560"
    report, plan = injected(lambda *trial: Outcome(0.001, ms) if trial == (op, SCALED_MM) else None)
    assert plan.choices[op].name == winner
    assert names(plan, "output") == names(plan, "weight_grad 2560") == {"triton"}
    assert ("11 triton, 1 scaled_mm" in report.summary()) == (winner == "scaled_mm")


def test_the_fastest_of_several_wins_with_its_tiles(injected):
    rival = tiles.OTHER_ATTENTION_TILES[100][1]
    times = {"flash": 0.9, "cudnn": 0.8}
    _, plan = injected(
        lambda _, kernel: Outcome(0.001, 0.7 if kernel.tiles == rival else times.get(kernel.name, 1)), "B200"
    )
    assert plan.choices["attention"].tiles == rival


def test_a_kernel_that_crashed_is_not_tried_again_and_not_remembered(injected, tmp_path, monkeypatch):
    crash = Outcome(failure="misaligned address", crashed=True, transient=True)
    report, plan = injected(lambda _, kernel: crash if kernel == SCALED_MM else None, "L40S")
    assert [trial.kernel for trial in injected.trials].count(SCALED_MM) == 1
    assert plan.fp8 == "rows" and names(plan, "output") == {"triton"}
    (notice,) = plan.notices
    assert "Dropped scaled_mm" in notice and "9 more: misaligned address" in notice

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cache.remember(replace(report, key="a"))
    cache.remember(replace(report, key="b", repeatable=True))
    assert cache.recall("a") is None and cache.recall("b").ops == report.ops


def test_a_matmul_without_any_correct_kernel_costs_the_recipe(injected):
    wrong = Outcome(0.5, failure="it differs")

    def outcome(op, kernel):
        return wrong if op == "output 2560x6912" and injected.trials[-1].plan.fp8 in broken else None

    broken = ["mx"]
    plan = injected(outcome, "B200", mx=True)[1]
    assert plan.fp8 == "rows" and "No kernel is correct for output 2560x6912 in MXFP8" in plan.notices[0]
    broken.append("rows")
    plan = injected(outcome, "B200", mx=True)[1]
    assert (plan.triton, plan.fp8, len(plan.notices)) == (True, None, 2)


@pytest.mark.parametrize(("name", "mx"), [("H100", False), ("B200", True), ("L40S", False)])
def test_without_any_time_the_default_and_each_vendors_kernel_are_still_raced(injected, monkeypatch, name, mx):
    def outcome(op, kernel):
        return Outcome(0.001, {"flash": 5.95, "cudnn": 3.54, "scaled_mm": 4.0}.get(kernel.name, 3.57))

    unhurried = injected(outcome, name, mx=mx)[1]
    monkeypatch.setattr(tuner, "SECONDS", 0)
    report, plan = injected(outcome, name, mx=mx)
    assert plan.choices == unhurried.choices and plan.choices["attention"] != FLASH
    assert injected.trials[0].kernel == injected.trials[0].entry.candidates[0], "attention's default goes first"
    assert len(injected.trials) == 3 + 2 * 12 + sum(
        result.kind not in (*ROLES, "attention") for result in report.ops.values()
    )


def test_rival_tiles_get_the_time_that_is_left(injected, monkeypatch):
    monkeypatch.setattr(tuner, "SECONDS", 40)
    report, _ = injected(lambda op, kernel: None)
    candidates = sum(len(result.candidates) for result in report.ops.values())
    assert len(injected.trials) == 40 and f"no time was left for {candidates - 40} of {candidates}" in report.summary()
    assert report.repeatable and not report.unfinished


@pytest.mark.parametrize("mishap", [NO_ANSWER, Outcome(failure="out of memory", transient=True, unfinished=True)])
def test_a_resume_runs_again_the_trials_that_did_not_finish_and_no_others(injected, monkeypatch, mishap):
    def crowded(op, kernel):
        if op == "attention":
            return Outcome(0.001, 5.95) if kernel == FLASH else mishap
        return Outcome(0.001, 0.5) if kernel == SCALED_MM else None

    monkeypatch.setattr(tuner, "SECONDS", 0)
    first, plan = injected(crowded)
    assert plan.choices["attention"] == FLASH and first.unfinished and not first.repeatable
    saved = Report.from_json(json.loads(json.dumps(replace(first, key="a").as_json())))

    monkeypatch.setattr(tuner, "SECONDS", 1000)
    assert injected(crowded, earlier=saved)[1] == plan, "the same mishap changes nothing, so the resume is exact"
    report, resumed = injected(lambda op, kernel: Outcome(0.001, 3.55), earlier=saved)
    assert [trial.kernel.name for trial in injected.trials] == ["triton", "cudnn"]
    assert resumed.choices["attention"].name == "triton" and names(resumed, "output") == {"scaled_mm"}
    assert report.key == "a" and not report.unfinished and not resumed.notices


def test_a_kernel_that_crashed_gets_no_second_chance_in_its_run(injected):
    crash = Outcome(failure="misaligned address", crashed=True, transient=True)
    report, _ = injected(lambda _, kernel: crash if kernel == FLASH else None)
    assert not report.unfinished


def test_a_graph_gets_the_fastest_attention_that_it_can_record(injected):
    muse = kernel_shapes(DecoderConfig(1000, 1024, 1, 16, 8, 128, 3072), 1, 15359)
    times = {"flash": 11.05, "cudnn_padded": 5.75, "triton": 7.44}
    _, plan = injected(lambda _, kernel: Outcome(0.001, times.get(kernel.name, 1)), shapes=muse)
    assert plan.choices["attention"].name == "cudnn_padded" and takes_bounded_rows(plan, 128)
    assert plan.choices[ATTENTION_IN_A_GRAPH].name == "triton"

    wrong = Outcome(0.5, failure="it differs")
    _, plan = injected(lambda _, kernel: wrong if kernel.name in ("flash", "triton") else None, shapes=muse)
    assert plan.choices["attention"].name == "cudnn_padded" and not takes_bounded_rows(plan, 128)


def test_the_first_releases_record_still_loads():
    candidates = [
        {"kernel": "triton 64x64x2x4 64x64x2x4 64x64x3x4", "error": None, "ms": None, "failure": ""},
        {"kernel": "flash", "error": 0.002, "ms": 5.95, "failure": ""},
    ]
    attention = {"kind": "attention", "tokens": 16384, "limit": 0.02, "choice": "flash", "candidates": candidates}
    stored = {"device": "H100", "versions": {}, "fp8": "rows", "timed": True, "seconds": 58.0, "repeatable": False}
    report = Report.from_json({**stored, "notices": [], "ops": {"attention": attention}, "key": "0f"})
    assert report.summary() == "attention: flash; no time was left for 1 of 2 candidates"
    assert report.apply(Plan(BF16, True)).choices["attention"] == FLASH and not report.unfinished


def test_a_report_survives_json_and_its_key_follows_what_matters(injected):
    report, plan = injected(lambda op, kernel: None)
    assert Report.from_json(json.loads(json.dumps(report.as_json()))) == report
    table = choose_plan(H100, wants_fp8=True)
    keys = [
        cache.cache_key(table, KOREAN, H100, True),
        cache.cache_key(table, KOREAN, H100, False),
        cache.cache_key(table, KOREAN, KNOWN["H200"], True),
        cache.cache_key(choose_plan(H100), KOREAN, H100, True),
        cache.cache_key(table, replace(KOREAN, intermediate_size=1), H100, True),
    ]
    assert len(set(keys)) == 5 and cache.cache_key(replace(table, notices=("x",)), KOREAN, H100, True) == keys[0]


# Real trials, in this process.


@pytest.fixture
def checked(device):
    def run(plan, shapes, timed=False):
        report = tuner.autotune(plan, shapes, replace(H100, arch=89), device, timed, tuner.run_here)
        return report, report.apply(plan)

    return run


@pytest.mark.parametrize("recipe", ["rows", "mx"])
@pytest.mark.exhaustive
def test_correct_kernels_all_pass_and_are_timed(checked, recipe):
    needs_mx() if recipe == "mx" else needs_fp8()
    report, plan = checked(Plan(BF16, True, recipe), kernel_shapes(TINY, 2, 12), timed=True)
    candidates = [candidate for result in report.ops.values() for candidate in result.candidates]
    assert not plan.notices and len(candidates) > 30
    assert all(candidate.correct and candidate.ms > 0 for candidate in candidates)


def test_an_encoder_with_dropout_passes(checked):
    net = replace(Network(), hidden_size=32, heads=2)
    attentions = [encoder_attention(net, 2, 10, 0.1, True), encoder_attention(net, 1, 17, 0.0, False)]
    report, plan = checked(Plan(BF16, True), encoder_shapes(net, *attentions), timed=True)
    assert not plan.notices
    assert set(report.ops) == {"attention", "attention without gradient", "add_layer_norm", "layer_norm_backward"}


def test_a_wrong_kernel_costs_its_own_op_and_is_never_timed(checked, monkeypatch):
    needs_fp8()
    sound_gemm = gpu.gemm
    sound_swiglu = gpu.swiglu

    def forgets_to_add(a, b, dtype, bias=None, into=None, tile=()):
        return sound_gemm(a, b, dtype, bias, None, tile)

    monkeypatch.setattr(gpu, "gemm", forgets_to_add)
    monkeypatch.setattr(gpu, "swiglu", lambda gate_up, to: sound_swiglu(gate_up * 1.1, to))
    monkeypatch.setattr(gpu, "rotate", lambda qkv, *_: qkv * math.nan)
    monkeypatch.setattr(gpu, "norm_backward", lambda *_: 1 / 0)
    report, plan = checked(Plan(BF16, True, "rows"), kernel_shapes(TINY, 1, 8))
    assert plan.fp8 == "rows" and names(plan, "weight_grad") == {"scaled_mm"} and names(plan, "output") == {"triton"}
    assert {op for op, kernel in plan.choices.items() if kernel == REFERENCE} == {"swiglu", "rotate", "norm_backward"}
    assert plan.ops.add_norm is gpu.add_norm and plan.ops.swiglu is not gpu.swiglu
    for cause in ("differs from its reference", "not finite", "ZeroDivisionError", "--kernels torch"):
        assert cause in " ".join(plan.notices)
    json.dumps(report.as_json(), allow_nan=False)


def trial_of(op, plan, shapes, device, kernel=None):
    (entry,) = [entry for entry in entries(plan, shapes, 89, device) if entry.op == op]
    return Trial(plan, shapes, entry, kernel or entry.candidates[0], device, timed=True)


def test_a_vendor_matmul_that_loses_the_bias_is_dropped(device, monkeypatch):
    needs_fp8()
    correct = vendor.gemm
    monkeypatch.setattr(vendor, "gemm", lambda a, b, dtype, bias: correct(a, b, dtype))
    outcome = run_trial(
        trial_of("output 64x32", Plan(BF16, True, "rows"), kernel_shapes(TINY, 1, 8), device, SCALED_MM)
    )
    assert "differs" in outcome.failure and outcome.milliseconds is None


@pytest.mark.parametrize("fault", ["no dropout", "another mask in backward"])
def test_wrong_dropout_is_found(device, monkeypatch, fault):
    forward = gpu.attention_forward
    backward = gpu.attention_backward
    if fault == "no dropout":
        monkeypatch.setattr(gpu, "attention_forward", lambda *x, **tiles: forward(*x[:-2], 0.0, 0, **tiles))
        monkeypatch.setattr(gpu, "attention_backward", lambda *x, **tiles: backward(*x[:-2], 0.0, 0, **tiles))
    else:
        monkeypatch.setattr(gpu, "attention_backward", lambda *x, **tiles: backward(*x[:-1], x[-1] + 1, **tiles))
    shapes = kernel_shapes(replace(TINY, attention_dropout=0.1), 2, 12)
    assert "differs" in run_trial(trial_of("attention", Plan(BF16, True), shapes, device)).failure


# The trials' own process.

MISBEHAVING = """
import os, sys, time
from quintet_kernels.autotune import process
plain = process.run_trial
def run_trial(trial):
    if trial.entry.limit == 1:
        os.abort()
    if trial.entry.limit == 2:
        time.sleep(1000)
    return plain(trial)
process.run_trial = run_trial
process.serve(*sys.argv[1:])
"""


def test_a_trial_that_kills_or_hangs_its_process_costs_only_itself(device, monkeypatch):
    monkeypatch.setattr(process, "COMMAND", [sys.executable, "-c", MISBEHAVING])
    correct = trial_of("attention", Plan(BF16, vendor=True), kernel_shapes(TINY, 1, 8), device)
    aborts, hangs = (replace(correct, entry=replace(correct.entry, limit=limit)) for limit in (1, 2))
    trials = process.TrialProcess()
    try:
        died = trials.run(aborts, 200)
        assert died.crashed and "SIGABRT" in died.failure
        assert 0 < trials.run(correct, 200).error < 0.01
        assert trials.run(hangs, 0.1) is None
    finally:
        trials.close()


def test_without_a_second_process_the_trials_run_in_this_one(device, monkeypatch):
    monkeypatch.setattr(process, "COMMAND", [sys.executable, "-c", "raise RuntimeError('all devices are busy')"])
    report = tuner.autotune(Plan(BF16, vendor=True), kernel_shapes(TINY, 1, 8), H100, device, timed=False)
    assert report.ops["attention"].choice == "flash" and "all devices are busy" in report.notices[0]
