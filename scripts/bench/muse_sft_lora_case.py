"""LoRA with swift's defaults beside transformers with PEFT: Qwen2-7B's sizes on one row of 2,048 tokens a step.

Run as a command, it compares the two on a real model instead: on one CPU thread, step by step in turn, by CPU time.
"""

from __future__ import annotations

import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import option, parse
from muse_sft.data.dataset import read_dataset
from muse_sft.data.opening import open_encoder
from muse_sft.recipe import train
from muse_sft.settings import Flags, read_flags
from scripts.bench.case import Case, Contender, Stepper
from scripts.demos.muse_sft_data import TINY, write_songs, write_stock_model

QWEN2_7B = {
    "model_type": "qwen2",
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
WORDS = ("rain", "falls", "on", "the", "quiet", "river", "and", "we", "sing", "until", "morning")


@dataclass(frozen=True)
class Settings:
    """Flags."""

    model: str = option("HuggingFaceTB/SmolLM2-135M", "A Hugging Face folder, or a hub id.")
    length: int = option(512, "Tokens in the row of a step.", least=64)
    steps: int = option(5, "Timed steps of each contender, after one that is not timed.", least=1)
    lora_dropout: float = option(0.05, "Of both.", least=0, most=0.9)


def _flags(settings: Settings, device: torch.device, folder: Path) -> Flags:
    """Writes the rows: a short question, and a reply that is cut at the length."""
    rng = random.Random(0)
    rows = []
    for _ in range(4):
        question = " ".join(rng.choices(WORDS, k=settings.length // 32))
        rows.append({"query": question, "response": " ".join(rng.choices(WORDS, k=settings.length))})
    write_songs(folder / "rows.jsonl", rows)
    values = {
        "model": settings.model,
        "dataset": folder / "rows.jsonl",
        "output_dir": folder / "run",
        "train_type": "lora",
        "lora_dropout": settings.lora_dropout,
        "max_length": settings.length,
        "truncation_strategy": "right",
        "gradient_accumulation_steps": 1,
        "dataloader_num_workers": 0,
        "max_steps": 10**6,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": device.type == "cpu",
    }
    return read_flags(None, [f"--{name}={value}" for name, value in values.items()])


def _ours(settings: Settings, device: torch.device, folder: Path) -> Stepper:
    steps = train(_flags(settings, device, folder))
    return lambda: next(steps).items


def _peft(settings: Settings, device: torch.device, folder: Path, recompute: bool = False) -> Stepper:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    encoder, flags = open_encoder(_flags(settings, device, folder).data)
    with read_dataset(encoder, flags) as dataset:
        rows = itertools.cycle([dataset[index] for index in range(len(dataset))])
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    base = AutoModelForCausalLM.from_pretrained(encoder.model.path, dtype=dtype, attn_implementation="sdpa")
    if recompute:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(r=8, lora_alpha=32, lora_dropout=settings.lora_dropout, target_modules="all-linear")
    model = get_peft_model(base, config).to(device).train()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, 1e-4, (0.9, 0.95), weight_decay=0.1, fused=True)

    def step() -> float:
        row = next(rows)
        ids, labels = (torch.from_numpy(x).long().to(device)[None] for x in (row.ids, row.labels))
        at = (labels[0, 1:] >= 0).nonzero()[:, 0]  # as swift does for one row: logits at labelled positions only
        logits = model(ids, logits_to_keep=at, use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits.float(), labels[0, at + 1]).backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return ids.numel()

    return step


CONTENDERS: dict[str, Callable[..., Stepper]] = {
    "quintet": _ours,
    "PEFT, no checkpointing": _peft,
    "PEFT as swift runs it": partial(_peft, recompute=True),
}


def _on_random_weights(
    name: str, config: Mapping[str, Any], length: int, device: torch.device, folder: Path
) -> Stepper:
    write_stock_model(folder / "model", config)
    return CONTENDERS[name](Settings(model=str(folder / "model"), length=length), device, folder)


def cases(tiny: bool) -> dict[str, Case]:
    config = TINY if tiny else QWEN2_7B
    length = 256 if tiny else 2048
    contenders = {name: Contender(partial(_on_random_weights, name, config, length)) for name in CONTENDERS}
    what = f"LoRA of rank 8 on {'a tiny Qwen3' if tiny else 'Qwen2-7B'}, one row of {length:,} tokens"
    return {"muse_sft_lora": Case(what, "tokens", contenders)}


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "scripts.bench.muse_sft_lora_case", __doc__, argv)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        steppers = {name: make(settings, torch.device("cpu"), Path(folder)) for name, make in CONTENDERS.items()}
        speeds: dict[str, list[float]] = {name: [] for name in steppers}
        for _ in range(settings.steps + 1):
            for name, step in steppers.items():
                started = time.process_time()
                tokens = step()
                speeds[name].append(tokens / (time.process_time() - started))
        del steppers, step  # ends our run while its folder is there
    ours = statistics.median(speeds["quintet"][1:])
    for name, values in speeds.items():
        speed = statistics.median(values[1:])
        log.say(f"{name}: {speed:.0f} tokens a CPU second; quintet is {ours / speed:.2f}x that")


if __name__ == "__main__":
    run_command(main)
