"""Trains one Korean model in FP8, in bf16, and in bf16 with another seed, and compares their validation losses."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import REQUIRED, option, parse
from common.cluster.hardware import inference_device
from common.io.files import write_json
from common.train.metrics import read_metrics
from korean_llm import pretrain
from scripts.bench.worker import machine

RUNS = {"fp8": ("fp8", 1), "bf16": ("bf16", 1), "bf16, another seed": ("bf16", 2)}


@dataclass(frozen=True)
class Settings:
    """Flags."""

    train_data: Path = option(REQUIRED, "A token file.")
    val_data: Path = option(REQUIRED, "A token file.")
    config: str = option("small", "The model; the default has 110M parameters.")
    steps: int = option(600, "Steps of each run.", least=1)
    lr: float = option(6e-4, "The peak rate.")
    output: Path = option(Path("bench_out"), "The folder for convergence.json.")


def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, "scripts.bench.convergence", __doc__, argv)
    losses = {}
    for name, (precision, seed) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = {"config": s.config, "train_data": s.train_data, "val_data": s.val_data, "checkpoint_dir": folder}
            flags |= {"precision": precision, "seed": seed, "lr": s.lr, "warmup_steps": s.steps // 10}
            flags |= dict.fromkeys(("max_steps", "eval_interval", "save_interval"), s.steps)
            pretrain.main([f"--{key}={value}" for key, value in flags.items()])
            losses[name] = read_metrics(Path(folder, "metrics.jsonl"))[-1]["val_loss"]
    gaps = {name: f"{loss / losses['bf16'] - 1:+.2%}" for name, loss in losses.items()}
    result = {"machine": machine(inference_device(None)), "steps": s.steps, "val_loss": losses, "against bf16": gaps}
    write_json(s.output / "convergence.json", result)
    log.say(json.dumps(result))


if __name__ == "__main__":
    run_command(main)
