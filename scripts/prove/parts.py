"""The parts of the proof, the most valuable first."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from common.io.text import read_json_object
from common.train.metrics import read_metrics
from scripts.prove.workshop import Failed, Workshop

ROOT = Path(__file__).resolve().parents[2]
# Kernels that add with atomics make the last bits differ between runs on a GPU. Other data or state would show at once.
RESUME_LIMIT = 1e-3
CONVERGENCE_LIMIT = 0.005


class Finding(NamedTuple):
    ok: bool
    text: str  # in words that hold on any device
    measured: str = ""  # times and values, which mean nothing on the null GPU


@dataclass(frozen=True)
class Part:
    what: str
    seconds: int  # its share of the time, on a first try
    run: Callable[[Workshop], Finding]


def check_kernels(shop: Workshop) -> Finding:
    finished = shop.run("quintet_kernels.check")
    wrong = re.findall(r"^  WRONG (.*)", finished.output, re.MULTILINE)
    errors = [float(error) for error in re.findall(r"^  ok .* error (\S+)", finished.output, re.MULTILINE)]
    if wrong:
        raise Failed(f"{len(wrong)} of {len(wrong) + len(errors)} checks failed. The first: {wrong[0]}")
    if finished.status or not errors:
        raise Failed(finished.last_line)
    return Finding(True, f"{len(errors)} checks", f"largest error {max(errors):.1e}")


def _best_peers() -> list[str]:
    """transformers at its best in FP8 and in bf16, with Liger if that is installed."""
    best = "transformers, compile + Liger + cuDNN"
    if importlib.util.find_spec("liger_kernel") is None:
        best = "transformers, compile + cuDNN"
    return [f"{best} + torchao FP8", best]


def time_steps(shop: Workshop, case: str, *flags: object) -> Finding:
    """Ours beside the peers. What was measured before time ran out is in step.md."""
    folder = shop.output / case
    shutil.rmtree(folder, ignore_errors=True)
    laps = ["--warmup", 2, "--steps", 3, "--seconds", 1]
    finished = shop.run("scripts.bench.step", case, "--output", folder, "--tiny", shop.tiny, *laps, *flags)
    if not (folder / "step.json").exists():
        raise Failed(finished.last_line)
    (result,) = read_json_object(folder / "step.json").values()
    (_, ours), *peers = result["contenders"].items()
    if "failure" in ours:
        raise Failed(ours["failure"])
    failures = [f"{name} failed: {peer['failure']}" for name, peer in peers if "failure" in peer]
    ratios = [f"{ours['speed'] / peer['speed']:.2f}x {name}" for name, peer in peers if "speed" in peer]
    if not ratios:  # one peer that does not fit the card is a result, but a speed without any ratio is none
        raise Failed("; ".join(failures))
    text = [f"{len(ratios)} of {len(peers)} others ran", *failures]
    if ours["peak_gib"]:
        text.insert(0, f"peak {ours['peak_gib']:.1f} GiB")
    return Finding(True, "; ".join(text), "; ".join([f"{ours['speed']:,.0f} {result['unit']}/s", *ratios]))


def time_the_main_job(shop: Workshop) -> Finding:
    peers = ["transformers, eager"] if shop.tiny else _best_peers()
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
    shop.require("scripts.bench.kernels", "--output", shop.output / "kernels", "--tiny", shop.tiny)
    times = read_json_object(shop.output / "kernels" / "kernels.json")["ms"]
    return Finding(True, f"{len(times)} kernels beside torch's, in kernels/kernels.md")


def compare_loss_curves(shop: Workshop) -> Finding:
    train, val = shop.tokens()
    sizes = ["--config", "tiny", "--steps", 10] if shop.tiny else []
    shop.require("scripts.bench.convergence", "--train_data", train, "--val_data", val, "--output", shop.output, *sizes)
    result = read_json_object(shop.output / "convergence.json")
    losses = result["val_loss"]
    ok = losses["fp8"] <= losses["bf16"] * (1 + CONVERGENCE_LIMIT)
    measured = f"bf16 reaches {losses['bf16']:.4f}; against that, {json.dumps(result['against bf16'])}"
    return Finding(ok, f"three runs of {result['steps']} steps", measured)


def _other_trainer(name: str) -> Part:
    return Part(f"A step of {name} beside its peers", 420, functools.partial(time_steps, case=name))


PARTS = {
    "check": Part("Each op against its twin", 75, check_kernels),
    "step": Part("The 2.39B step beside the best FP8 and bf16 peers", 300, time_the_main_job),
    "resume": Part("A kill and a resume in FP8, at 110M", 120, kill_and_resume),
    "tests": Part("The kernels' tests", 180, run_kernel_tests),
    "kernels": Part("Each kernel beside the vendor's", 120, time_kernels),
    **{name: _other_trainer(name) for name in ("muse_sft", "modelw", "speech_llm", "data2vec")},
    "convergence": Part("FP8's loss curve beside bf16's, at 110M", 420, compare_loss_curves),
}
