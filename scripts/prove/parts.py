"""The parts of the proof, the most valuable first."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common.io.text import read_json_object
from common.train.metrics import read_metrics
from quintet_kernels.plan import ADA
from scripts.prove.workshop import LEAST_TOKENS, Failed, Skipped, Workshop

ROOT = Path(__file__).resolve().parents[2]
# Kernels that add with atomics make the last bits differ between runs on a GPU. Other data or state would show at once.
RESUME_LIMIT = 1e-3
CONVERGENCE_LIMIT = 0.005
ACCUMULATOR_LIMIT = 0.01
# transformers at its best, with the compiled loss and with Liger's. Which is faster depends on the GPU.
BF16_PEERS = ("transformers, compile + cuDNN", "transformers, compile + Liger + cuDNN")
FP8_PEERS = tuple(f"{peer} + torchao FP8" for peer in BF16_PEERS)
TINY_BF16_PEERS = ("transformers, eager",)
TINY_FP8_PEERS = ("transformers, compile + torchao FP8",)


class Finding(NamedTuple):
    ok: bool
    text: str  # in words that hold on any device
    measured: str = ""  # times and values, which mean nothing on the null GPU


@dataclass(frozen=True)
class Part:
    what: str
    seconds: int  # its share of the time, on a first try
    run: Callable[[Workshop], Finding]


def _skip_without_fp8(shop: Workshop) -> None:
    if shop.hardware.kind != "cpu" and shop.hardware.arch < ADA:  # a CPU emulates it
        raise Skipped(f"{shop.hardware.name} has no FP8")


def check_kernels(shop: Workshop) -> Finding:
    if shop.hardware.kind == "cpu":
        raise Skipped("a CPU runs the reference ops themselves")
    finished = shop.run("quintet_kernels.check")
    wrong = re.findall(r"^  WRONG (.*)", finished.output, re.MULTILINE)
    errors = [float(error) for error in re.findall(r"^  ok .* error (\S+)", finished.output, re.MULTILINE)]
    if wrong:
        raise Failed(f"{len(wrong)} of {len(wrong) + len(errors)} checks failed. The first: {wrong[0]}")
    if finished.status or not errors:
        raise Failed(finished.last_line)
    return Finding(True, f"{len(errors)} checks", f"largest error {max(errors):.1e}")


def measure_weight_gradients(shop: Workshop) -> Finding:
    """The accumulator's error has a limit. FP8's own rounding is the recipe's, and is only reported."""
    _skip_without_fp8(shop)
    flags: list[object] = ["--train_data", shop.tokens()[0], "--output", shop.folder]
    if shop.tiny:
        flags += ["--config", "tiny", "--layers", 1, "--batch_size", 1, "--steps", 2]
    shop.require_with_kernels("scripts.bench.gradients", *flags)
    return judge_gradients(read_json_object(shop.folder / "gradients.json")["errors"])


def judge_gradients(rows: Sequence[Mapping[str, Any]]) -> Finding:
    worst = {kernel: max(row["accumulator"][kernel] for row in rows) for kernel in rows[0]["accumulator"]}
    by_kernel = ", ".join(f"{error:.1e} in {kernel}" for kernel, error in worst.items())
    rounding = max(row["rounding"] for row in rows)
    measured = (
        f"the accumulator's error is up to {by_kernel} (limit {ACCUMULATOR_LIMIT}); FP8's rounding {rounding:.1e}"
    )
    ok = all(error <= ACCUMULATOR_LIMIT for error in worst.values())
    return Finding(ok, f"{len(rows)} gradients of {rows[0]['tokens']:,} tokens", measured)


def time_steps(shop: Workshop, case: str, *flags: object, fp8_peers: Sequence[str] = ()) -> Finding:
    """Ours beside the peers. What was measured before time ran out is in step.md."""
    laps = ["--warmup", 2, "--steps", 3, "--seconds", 1]
    finished = shop.run("scripts.bench.step", case, "--output", shop.folder, "--tiny", shop.tiny, *laps, *flags)
    if not (shop.folder / "step.json").exists():
        raise Failed(finished.last_line)
    (result,) = read_json_object(shop.folder / "step.json").values()
    return judge_steps(result, fp8_peers)


def judge_steps(result: Mapping[str, Any], fp8_peers: Sequence[str] = ()) -> Finding:
    """Quotes the ratio to the fastest peer. Given `fp8_peers`, only those count, and one of them must have run."""
    (_, ours), *others = result["contenders"].items()
    if "failure" in ours:
        raise Failed(ours["failure"])
    failures = [f"{name} failed: {other['failure']}" for name, other in others if "failure" in other]
    peers = {name: other for name, other in others if not name.startswith("quintet")}  # the rest are ours with flags
    speeds = {name: peer["speed"] for name, peer in peers.items() if "speed" in peer}
    text = [f"{len(speeds)} of {len(peers)} peers ran", *failures]
    if ours["peak_gib"]:
        text.insert(0, f"peak {ours['peak_gib']:.1f} GiB")
    measured = f"{ours['speed']:,.0f} {result['unit']}/s"

    # One peer that does not fit the card is a result, but a speed without its ratio is none.
    counted = [name for name in fp8_peers or speeds if name in speeds]
    if not counted:
        missing = "no FP8 peer ran" if fp8_peers else "no peer ran"
        if not speeds:
            raise Failed("; ".join([missing, *failures]))
        return Finding(False, "; ".join([missing, *text]), measured)
    fastest = max(counted, key=speeds.__getitem__)
    return Finding(True, "; ".join(text), f"{measured}; {ours['speed'] / speeds[fastest]:.2f}x {fastest}")


def time_beside_fp8(shop: Workshop) -> Finding:
    _skip_without_fp8(shop)
    fp8_peers = TINY_FP8_PEERS if shop.tiny else FP8_PEERS
    peers = (*TINY_BF16_PEERS, *fp8_peers) if shop.tiny else fp8_peers  # --tiny times a peer even without torchao
    return time_steps(shop, "korean_llm", "--tokens", shop.tokens()[0], "--peers", *peers, fp8_peers=fp8_peers)


def time_beside_bf16(shop: Workshop) -> Finding:
    peers = TINY_BF16_PEERS if shop.tiny else BF16_PEERS
    return time_steps(shop, "korean_llm", "--tokens", shop.tokens()[0], "--peers", *peers)


def kill_and_resume(shop: Workshop) -> Finding:
    """The steps that a killed run made after its last state are made again, and must give the same losses."""
    folder = shop.scratch / "killed"
    shutil.rmtree(folder, ignore_errors=True)
    saved_at = 8
    flags: list[object] = ["--config", "tiny" if shop.tiny else "small", "--use_fp8", "--warmup_steps", 4]
    flags += ["--train_data", shop.tokens()[0], "--checkpoint_dir", folder]
    flags += ["--max_steps", 2 * saved_at, "--save_interval", saved_at]

    def losses() -> dict[int, float]:
        return {row["step"]: row["loss"] for row in read_metrics(folder / "metrics.jsonl")}

    def is_past_the_state() -> bool:
        return (folder / "resume" / f"step-{saved_at}").exists() and max(losses()) >= saved_at + 3

    killed = shop.run("korean_llm.pretrain", *flags, kill_when=is_past_the_state)
    if killed.status >= 0:
        raise Failed(f"the run ended before it could be killed: {killed.last_line}")
    before = losses()
    shutil.rmtree(folder / "resume" / f"step-{2 * saved_at}", ignore_errors=True)  # a quick disk may have won
    resumed = shop.require("korean_llm.pretrain", *flags)
    after = losses()
    if f"after step {saved_at}." not in resumed.output or len(after) != 2 * saved_at or None in after.values():
        raise Failed(f"the run did not go on from step {saved_at} with finite losses.")
    if "Kernel choice" in killed.output and "as saved with the run" not in resumed.output:
        raise Failed("the resumed run chose its kernels anew.")
    gap = max(abs(after[step] / before[step] - 1) for step in before if step > saved_at)
    measured = f"loss {after[1]:.3f} to {after[len(after)]:.3f}; the repeated steps differ by {gap:.1e}"
    return Finding(gap <= RESUME_LIMIT, f"killed after step {max(before)}, resumed from {saved_at}", measured)


def run_kernel_tests(shop: Workshop) -> Finding:
    tests = ROOT / "tests" / "kernels"
    flags: list[object] = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    flags += [tests / "test_attention.py", "-k", "one_token"] if shop.tiny else [tests]
    flags += ["--ignore", tests / "test_compile.py"]  # it needs no GPU
    if importlib.util.find_spec("xdist") and not shop.tiny:  # most of their time is spent compiling
        flags += ["-n", min(8, os.cpu_count() or 1)]
    finished = shop.run("pytest", *flags)
    count = sum(int(number) for number in re.findall(r"(\d+) (?:passed|failed)", finished.last_line))
    if finished.status not in (0, 1) or not count:
        raise Failed(finished.last_line)
    return Finding(finished.status == 0, f"{count} tests", finished.last_line)


def time_kernels(shop: Workshop) -> Finding:
    shop.require_with_kernels("scripts.bench.kernels", "--output", shop.folder, "--tiny", shop.tiny)
    times = read_json_object(shop.folder / "kernels.json")["ms"]
    return Finding(True, f"{len(times)} kernels beside torch's")


def compare_loss_curves(shop: Workshop) -> Finding:
    _skip_without_fp8(shop)
    if shop.repeats_text():
        raise Skipped(f"a loss curve needs real text: give --text of more than {LEAST_TOKENS:,} tokens")
    train, val = shop.tokens()
    sizes = ["--config", "tiny", "--steps", 10] if shop.tiny else []
    shop.require("scripts.bench.convergence", "--train_data", train, "--val_data", val, "--output", shop.folder, *sizes)
    result = read_json_object(shop.folder / "convergence.json")
    losses = result["val_loss"]
    ok = losses["fp8"] <= losses["bf16"] * (1 + CONVERGENCE_LIMIT)
    measured = f"bf16 reaches {losses['bf16']:.4f}; against that, {json.dumps(result['against bf16'])}"
    return Finding(ok, f"three runs of {result['steps']} steps", measured)


def _other_trainer(name: str) -> Part:
    return Part(f"A step of {name} beside its peers", 420, functools.partial(time_steps, case=name))


PARTS = {
    "check": Part("Each op against its reference", 75, check_kernels),
    "step": Part("The 2.39B step beside the best FP8 peer", 360, time_beside_fp8),
    "gradients": Part("Real FP8 weight gradients against fp32", 90, measure_weight_gradients),
    "resume": Part("A kill and a resume in FP8, at 110M", 120, kill_and_resume),
    "tests": Part("The kernels' tests", 180, run_kernel_tests),
    "step_bf16": Part("The 2.39B step beside the best bf16 peer", 360, time_beside_bf16),
    "kernels": Part("Each kernel beside the vendor's", 120, time_kernels),
    **{name: _other_trainer(name) for name in ("muse_sft", "modelw", "speech_llm", "data2vec")},
    "convergence": Part("FP8's loss curve beside bf16's, at 110M", 420, compare_loss_curves),
}
