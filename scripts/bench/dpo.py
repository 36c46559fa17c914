"""One epoch of DPO beside TRL's DPOTrainer on one CPU thread: CPU time and peak memory.

Each contender is a process, timed from after its imports to its saved checkpoint, so loading, tokenising and the
reference are included. They take turns of two seconds, so that a busy machine slows all alike.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import Halt, run_command
from common.cli.flags import option, parse
from common.io.files import write_json
from common.io.text import read_json_object
from common.models.hf_folder import locate

WORDS = ("rain", "falls", "on", "the", "quiet", "river", "and", "we", "sing", "until", "morning")
LENGTH_SPREAD = 0.5  # of the logarithm of a text's length
TURN_SECONDS = 2.0
LR = 1e-6
# Whether each has activation checkpointing, and whether it computes the reference beforehand.
CONTENDERS = {
    "quintet": (False, True),
    "quintet_checkpointing": (True, True),
    "trl_defaults": (True, False),
    "trl_precomputed": (False, True),
    "trl_precomputed_checkpointing": (True, True),
}
Epoch = Callable[[], list[float]]  # trains, and returns the steps' losses


@dataclass(frozen=True)
class Settings:
    """Flags."""

    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "A Hugging Face folder, or a hub id.")
    contenders: tuple[str, ...] = option(
        ("quintet", "trl_defaults", "trl_precomputed"), "The ratios are against the first.", choices=CONTENDERS
    )
    pairs: int = option(12, "Pairs in the epoch.", least=1)
    batch_size: int = option(4, "Pairs in a step.", least=1)
    prompt_words: int = option(16, "The median of a user's message. The template adds its own tokens.", least=1)
    reply_words: int = option(64, "The median of a reply.", least=1)
    lora: bool = option(False, "Train LoRA of rank 8 on all linear layers.")


def write_pairs(settings: Settings, path: Path) -> None:
    rng = random.Random(0)

    def message(role: str, words: int) -> list[dict[str, str]]:
        count = max(1, round(words * rng.lognormvariate(0, LENGTH_SPREAD)))
        return [{"role": role, "content": " ".join(rng.choices(WORDS, k=count))}]

    with open(path, "w", encoding="utf-8") as file:
        for _ in range(settings.pairs):
            replies = {side: message("assistant", settings.reply_words) for side in ("chosen", "rejected")}
            print(json.dumps({"prompt": message("user", settings.prompt_words), **replies}), file=file)


def _ours(settings: Settings, data: Path, folder: Path, checkpointing: bool, precomputes: bool) -> Epoch:
    from muse_sft.recipe_preferences import train
    from muse_sft.settings import read_flags

    values = {
        "model": locate(settings.model),
        "dataset": data,
        "output_dir": folder,
        "train_type": "lora" if settings.lora else "full",
        "learning_rate": LR,
        "per_device_train_batch_size": settings.batch_size,
        "gradient_accumulation_steps": 1,
        "gradient_checkpointing": checkpointing,
        "num_train_epochs": 1,
        "dataset_shuffle": False,
        "train_dataloader_shuffle": False,
        "dataloader_num_workers": 0,
        "torch_dtype": "float32",
        "report_to": "none",
        "use_cpu": True,
    }
    flags = read_flags(None, [f"--{name}={value}" for name, value in values.items()], "rlhf")
    return lambda: [step.loss for step in train(flags)]


def _trl(settings: Settings, data: Path, folder: Path, checkpointing: bool, precomputes: bool) -> Epoch:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import LlamaForCausalLM  # noqa: F401  (imported lazily, which would be timed)
    from trl import DPOConfig, DPOTrainer

    from common.cluster.host import keep_freed_memory

    def epoch() -> list[float]:
        config = DPOConfig(
            output_dir=str(folder),
            model_init_kwargs={"dtype": torch.float32},
            learning_rate=LR,
            lr_scheduler_type="cosine",
            optim="adamw_torch_fused",
            adam_beta2=0.95,
            weight_decay=0.1,
            per_device_train_batch_size=settings.batch_size,
            gradient_checkpointing=checkpointing,
            precompute_ref_log_probs=precomputes,
            num_train_epochs=1,
            max_length=None,
            logging_steps=1,
            bf16=False,
            use_cpu=True,
            report_to="none",
        )
        rows = Dataset.from_json(str(data), cache_dir=str(folder / "cache"))
        lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear") if settings.lora else None
        trainer: Any = DPOTrainer(str(locate(settings.model)), args=config, train_dataset=rows, peft_config=lora)
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
        keep_freed_memory()  # as our trainers do on a CPU, and at the same point
        trainer.train()
        return [row["loss"] for row in trainer.state.log_history if "loss" in row]

    return epoch


def _measure(settings: Settings, name: str, data: Path, folder: Path) -> None:
    with open(folder / "log.txt", "wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import torch
    import torch._dynamo  # both optimizers import it at their first use

    torch.set_num_threads(1)
    epoch = (_ours if name.startswith("quintet") else _trl)(settings, data, folder / "run", *CONTENDERS[name])
    started = time.process_time()
    losses = epoch()
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    write_json(folder / "result.json", {"seconds": time.process_time() - started, "gib": peak_gib, "losses": losses})


def _send(process: BaseProcess, number: int) -> None:
    assert process.pid
    os.kill(process.pid, number)


def take_turns(works: Sequence[Callable[[], None]]) -> None:
    processes = [multiprocessing.get_context("spawn").Process(target=work) for work in works]
    try:
        for process in processes:
            process.start()
            _send(process, signal.SIGSTOP)
        while running := [process for process in processes if process.is_alive()]:
            for process in running:
                _send(process, signal.SIGCONT)
                process.join(TURN_SECONDS)
                if process.is_alive():
                    _send(process, signal.SIGSTOP)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "scripts.bench.dpo", __doc__, argv)
    locate(settings.model)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "pairs.jsonl")
        write_pairs(settings, data)
        folders = {name: Path(scratch, name) for name in settings.contenders}
        for folder in folders.values():
            folder.mkdir()
        take_turns([partial(_measure, settings, name, data, folder) for name, folder in folders.items()])

        results = {}
        for name, folder in folders.items():
            if not (folder / "result.json").exists():
                raise Halt(f"{name} failed:\n{(folder / 'log.txt').read_text(errors='replace')[-2000:]}")
            results[name] = read_json_object(folder / "result.json")
    first = settings.contenders[0]
    for name, result in results.items():
        speed = result["seconds"] / results[first]["seconds"]
        memory = results[first]["gib"] / result["gib"]
        losses = " ".join(f"{loss:.4f}" for loss in result["losses"])
        log.say(
            f"{name}: {result['seconds']:.1f} CPU s, {result['gib']:.2f} GiB; losses {losses}; "
            f"{first} is {speed:.2f}x as fast, in {memory:.0%} of the memory"
        )


if __name__ == "__main__":
    run_command(main)
