"""Trains one Korean model in several ways, compares their validation losses, and draws loss against tokens and time.

Without --runs, the ways are FP8, bf16, and bf16 with another seed.
"""

from __future__ import annotations

import itertools
import json
import re
import shlex
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import REQUIRED, convert, option, parse
from common.cli.yaml_file import read_yaml
from common.cluster.hardware import inference_device
from common.io.files import write_json
from common.io.text import read_json_object
from common.train.metrics import read_metrics
from korean_llm import pretrain
from scripts.bench.worker import machine

RUNS = {"fp8": ("fp8", 1), "bf16": ("bf16", 1), "bf16, another seed": ("bf16", 2)}
POINTS = 40  # of a curve, each the mean of its steps


@dataclass(frozen=True)
class Settings:
    """Flags."""

    train_data: Path = option(REQUIRED, "A token file.")
    val_data: Path = option(REQUIRED, "A token file.")
    config: str = option("small", "The model; the default has 110M parameters.")
    steps: int = option(600, "Steps of each run.", least=1)
    lr: float = option(6e-4, "The peak rate.")
    output: Path = option(Path("bench_out"), "The folder for convergence.json and convergence.png.")
    runs: Path | None = option(None, "A YAML file of `name: flags of pretrain`, in place of the three flags above.")
    seeds: tuple[int, ...] = option((1, 2), "With --runs: each is trained with these. Finished runs are not repeated.")


def _train(s: Settings, flags: Sequence[str]) -> dict[str, Any]:
    """One run's last validation loss, its size, and its curve of (tokens, seconds, training loss)."""
    with tempfile.TemporaryDirectory() as folder:
        files = [f"--train_data={s.train_data}", f"--val_data={s.val_data}", f"--checkpoint_dir={folder}"]
        only_at_the_end = [f"--eval_interval={10**9}", f"--save_interval={10**9}"]
        started = time.process_time()
        pretrain.main([*files, *only_at_the_end, *flags])
        cpu_seconds = time.process_time() - started
        *steps, validation = read_metrics(Path(folder, "metrics.jsonl"))

    # A CPU may be shared, so its clock is the process's own time, spread evenly over the steps.
    on_cpu = inference_device(None).type == "cpu"
    clock = list(itertools.accumulate(cpu_seconds / len(steps) if on_cpu else row["seconds"] for row in steps))
    stride = max(1, len(steps) // POINTS)
    curve = []
    for end in range(stride, len(steps) + 1, stride):
        loss = statistics.fmean(row["loss"] for row in steps[end - stride : end])
        curve.append((steps[end - 1]["tokens"], round(clock[end - 1], 2), round(loss, 4)))
    return {"val_loss": validation["val_loss"], "tokens": steps[-1]["tokens"], "seconds": clock[-1], "curve": curve}


def _precisions(s: Settings) -> dict[str, list[dict[str, Any]]]:
    recipe = [f"--config={s.config}", f"--lr={s.lr}", f"--warmup_steps={s.steps // 10}", f"--max_steps={s.steps}"]
    results = {}
    for name, (precision, seed) in RUNS.items():
        results[name] = [_train(s, [*recipe, f"--precision={precision}", f"--seed={seed}"])]
    return results


def _listed_runs(s: Settings, path: Path) -> dict[str, list[dict[str, Any]]]:
    """Each result is kept in a file, so that a long comparison can be stopped and started again."""
    listed = read_yaml(path)
    results: dict[str, list[dict[str, Any]]] = {str(name): [] for name in listed}
    for seed in s.seeds:
        for name, text in listed.items():
            flags = [*shlex.split(convert(text, str, f"{listed.where(name)}: {name}")), f"--seed={seed}"]
            inputs = [str(s.train_data), str(s.val_data), *flags]
            kept = s.output / "runs" / (re.sub(r"[^\w.-]+", "_", f"{name} {seed}") + ".json")
            if not kept.exists() or read_json_object(kept)["inputs"] != inputs:
                write_json(kept, {"inputs": inputs, **_train(s, flags)})
            results[str(name)].append(read_json_object(kept))
    return results


def _draw(results: Mapping[str, Sequence[Mapping[str, Any]]], path: Path) -> None:
    """Lines are the training loss, one for each seed. A dot is the last validation loss."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for index, (name, runs) in enumerate(results.items()):
        for number, run in enumerate(runs):
            tokens, seconds, losses = zip(*run["curve"])
            for axes, x in ((by_tokens, tokens), (by_time, seconds)):
                axes.plot(x, losses, color=f"C{index}", lw=1, label=name if number == 0 else None)
                axes.plot(x[-1], run["val_loss"], "o", color=f"C{index}")
    best = min(run["val_loss"] for runs in results.values() for run in runs)
    on_cpu = inference_device(None).type == "cpu"
    by_tokens.set(xlabel="tokens", ylabel="training loss (dots: validation)", ylim=(0.95 * best, 1.4 * best))
    by_time.set(xlabel="CPU seconds" if on_cpu else "seconds")
    by_time.legend()
    for axes in (by_tokens, by_time):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=90)


def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, "scripts.bench.convergence", __doc__, argv)
    results = _listed_runs(s, s.runs) if s.runs else _precisions(s)
    losses = {name: statistics.fmean(run["val_loss"] for run in runs) for name, runs in results.items()}
    result: dict[str, Any] = {"machine": machine(inference_device(None)), "val_loss": losses}
    if s.runs:
        for key in ("val_loss", "tokens", "seconds"):
            result[f"{key} by seed"] = {name: [run[key] for run in runs] for name, runs in results.items()}
    else:
        result["steps"] = s.steps
        result["against bf16"] = {name: f"{loss / losses['bf16'] - 1:+.2%}" for name, loss in losses.items()}
    write_json(s.output / "convergence.json", result)
    _draw(results, s.output / "convergence.png")
    log.say(json.dumps(result))


if __name__ == "__main__":
    run_command(main)
