"""Kills a training run at random moments, half of them inside a save, and compares its end with an unbroken run."""

from __future__ import annotations

import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import torch

from common import workers
from common.cli import log
from common.cli.errors import Halt, run_command
from common.cli.flags import option, parse
from common.io.files import PARTIAL
from common.resume.state import PARTS, read_state, saved_states
from common.train.metrics import read_metrics
from korean_llm import pretrain
from muse_sft import train as fine_tune
from scripts.demos import muse_sft_data

PRETRAINING = """--vocab_size 256 --d_model 64 --n_layers 2 --n_heads 4 --n_kv_heads 2 --d_ffn 128 --max_seq_len 32
--dropout 0.1 --warmup_steps 5 --batch_size 4 --save_interval 4"""
LORA = """--train_type lora --lora_dropout 0.1 --learning_rate 1e-2 --gradient_accumulation_steps 2 --save_steps 4
--save_total_limit 2 --add_version false --dataloader_num_workers 0"""
STEPS_A_KILL = 5
# Importing torch takes longer than all else here, so the ranks are forked from a process that has done it.
PRELOADED = ["korean_llm.recipe", "muse_sft.recipe", "torch._dynamo", "torch.distributed.fsdp"]


@dataclass(frozen=True)
class Settings:
    """Flags."""

    kills: int = option(30, "How often the run is killed.", least=1)
    ranks: int = option(2, "CPU ranks. Under hsdp, four or more stand for two nodes.", least=1)
    seed: int = option(0, "Of the moments.")
    engine: str = option("zero1", "The trainer's.")
    optimizer: str = option("adamw", "The trainer's.")
    lora: bool = option(False, "Fine-tune with muse_sft and LoRA, in place of pretraining with korean_llm.")


def _rank(variables: dict[str, str], flags: list[str], lora: bool) -> None:
    os.environ.update(variables, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    trainer = fine_tune if lora else pretrain
    run_command(lambda: trainer.main(flags))


def launch(folder: Path, name: str, settings: Settings) -> list[BaseProcess]:
    """Starts a run that saves a state after every step, and a checkpoint after every fourth."""
    flags = [
        f"--engine={settings.engine}",
        f"--optimizer={settings.optimizer}",
        "--state_minutes=0",
        "--report_to=none",
    ]
    if settings.lora:
        flags += [*LORA.split(), f"--model={folder / 'stock'}", f"--dataset={folder / 'train.jsonl'}"]
        flags.append(f"--output_dir={folder / name}")
    else:
        flags += [*PRETRAINING.split(), f"--train_data={folder / 'train.bin'}", f"--checkpoint_dir={folder / name}"]
    flags.append(f"--max_steps={STEPS_A_KILL * (settings.kills + 2)}")
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(workers.free_port()), "WORLD_SIZE": str(settings.ranks)}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    per_node = settings.ranks // 2 if settings.engine == "hsdp" and settings.ranks >= 4 else settings.ranks
    ranks: list[BaseProcess] = []
    for rank in range(settings.ranks):
        variables = {
            **address,
            "RANK": str(rank),
            "LOCAL_RANK": str(rank % per_node),
            "LOCAL_WORLD_SIZE": str(per_node),
        }
        ranks.append(context.Process(target=_rank, args=(variables, flags, settings.lora)))
        ranks[-1].start()
    return ranks


def wait_until(condition: Callable[[], object], ranks: Sequence[BaseProcess]) -> None:
    while not condition():
        for process in ranks:
            if process.exitcode is not None:
                raise Halt(f"the run ended by itself, with status {process.exitcode}.")
        time.sleep(0.002)


def kill_once(folder: Path, settings: Settings, rng: random.Random, in_save: bool) -> bool:
    """Starts the run and kills all its processes. Returns whether that left a resume state half written."""
    out = folder / "broken"
    metrics = out / "metrics.jsonl"

    def half_written() -> bool:
        try:
            return any(any(unfinished.iterdir()) for unfinished in (out / "resume").glob(PARTIAL + "*"))
        except FileNotFoundError:  # it has just taken its name
            return False

    def saved_step() -> int:
        return max(saved_states(out).values(), default=0)

    goal = saved_step() + rng.randint(1, 2)
    ranks = launch(folder, "broken", settings)
    try:
        wait_until(lambda: metrics.exists() and saved_step() >= goal, ranks)
        if in_save:
            wait_until(half_written, ranks)
        else:
            time.sleep(rng.random() * 0.02)
    finally:
        for process in rng.sample(ranks, len(ranks)):
            process.kill()
    for process in ranks:
        process.join()
    return half_written()


def _run_to_the_end(folder: Path, name: str, settings: Settings) -> Path:
    for process in launch(folder, name, settings):
        process.join()
        if process.exitcode:
            raise Halt("a run that was left alone failed.")
    return folder / name


def _write_inputs(folder: Path, seed: int) -> None:
    """Random tokens to pretrain on; and a tiny random model with some chats, for LoRA."""
    np.random.default_rng(seed).integers(0, 256, 5000).astype("<u2").tofile(folder / "train.bin")
    muse_sft_data.write_stock_model(folder / "stock")
    chats = [{"query": f"Count to {count}.", "response": " ".join(map(str, range(count)))} for count in range(1, 20)]
    muse_sft_data.write_songs(folder / "train.jsonl", chats)


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "scripts.soak", __doc__, argv)
    rng = random.Random(settings.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_inputs(folder, settings.seed)
        kills = log.progress(range(settings.kills), "kills", settings.kills)
        torn = sum(kill_once(folder, settings, rng, in_save=kill % 2 == 0) for kill in kills)
        runs = [_run_to_the_end(folder, "broken", settings), _run_to_the_end(folder, "whole", settings)]
        broken, whole = (read_state(list(saved_states(run))[-1]) for run in runs)
        curves = [[(row["step"], row["loss"]) for row in read_metrics(run / "metrics.jsonl")] for run in runs]
        same = all(
            torch.equal(x, getattr(broken, part)[key]) for part in PARTS for key, x in getattr(whole, part).items()
        )
        if not same or curves[0] != curves[1]:
            raise Halt("the killed run differs from the unbroken one.")
    log.say(
        f"{settings.kills} kills, {torn} inside a state's save: all tensors and {whole.step} losses are as unbroken."
    )


if __name__ == "__main__":
    run_command(main)
