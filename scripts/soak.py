"""Kills a training run at random moments, a third of them during a save, and compares its end with an unbroken run."""

from __future__ import annotations

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common.cli import log
from common.cli.errors import Halt, run_command
from common.cli.flags import option, parse
from common.formats.resume_state import PARTS, read_state, saved_states
from common.io.files import PARTIAL
from common.train.metrics import read_metrics

CONFIG = "{vocab_size: 256, d_model: 64, n_layers: 2, n_heads: 4, d_ffn: 128, max_seq_len: 32, dropout: 0.1}"
STEPS_A_KILL = 12


@dataclass(frozen=True)
class Settings:
    """Flags."""

    kills: int = option(30, "How often the run is killed.", least=1)
    ranks: int = option(2, "CPU ranks.", least=1)
    seed: int = option(0, "Of the moments.")


def launch(folder: Path, name: str, s: Settings) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "common.workers", "--nproc_per_node", s.ranks, "-m", "korean_llm.pretrain"]
    command += [
        "--config",
        folder / "model.yaml",
        "--train_data",
        folder / "train.bin",
        "--checkpoint_dir",
        folder / name,
    ]
    command += [
        "--max_steps",
        STEPS_A_KILL * (s.kills + 1),
        "--warmup_steps",
        5,
        "--save_interval",
        4,
        "--batch_size",
        4,
    ]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL, start_new_session=True)


def wait_until(condition: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            raise Halt(f"the run ended by itself, with status {process.returncode}.")
        time.sleep(0.001)


def kill_once(folder: Path, s: Settings, rng: random.Random, in_save: bool) -> bool:
    """Starts the run and kills all its processes. Returns whether that left half of a save behind."""
    out = folder / "broken"

    def half_written() -> bool:
        return any(any(place.glob(PARTIAL + "*")) for place in (out, out / "resume"))

    def last_step() -> int:
        path = out / "metrics.jsonl"
        rows = read_metrics(path) if path.exists() else []
        return max((row["step"] for row in rows), default=0)

    goal = last_step() + rng.randint(1, 6)
    process = launch(folder, "broken", s)
    try:
        wait_until(lambda: last_step() >= goal, process)
        if in_save:
            wait_until(half_written, process)
        else:
            time.sleep(rng.random() * 0.02)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return half_written()


def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, "scripts.soak", __doc__, argv)
    rng = random.Random(s.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.yaml").write_text(CONFIG)
        np.random.default_rng(s.seed).integers(0, 256, 5000).astype("<u2").tofile(folder / "train.bin")
        kills = log.progress(range(s.kills), "kills", s.kills)
        torn = sum(kill_once(folder, s, rng, in_save=kill % 3 == 0) for kill in kills)
        if launch(folder, "broken", s).wait() or launch(folder, "whole", s).wait():
            raise Halt("a run that was left alone failed.")
        runs = [folder / "broken", folder / "whole"]
        broken, whole = (read_state(list(saved_states(run))[-1]) for run in runs)
        curves = [[(row["step"], row["loss"]) for row in read_metrics(run / "metrics.jsonl")] for run in runs]
        same = all(
            torch.equal(x, getattr(broken, part)[key]) for part in PARTS for key, x in getattr(whole, part).items()
        )
        if not same or curves[0] != curves[1]:
            raise Halt("the killed run differs from the unbroken one.")
    log.say(f"{s.kills} kills, {torn} during a save: weights, moments and {whole.step} losses equal an unbroken run's.")


if __name__ == "__main__":
    run_command(main)
