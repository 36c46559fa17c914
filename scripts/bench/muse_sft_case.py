"""Qwen3-0.6B with the music vocabulary, on one song of 15,000 tokens a step, four fifths of them labelled."""

from __future__ import annotations

import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common.models import hf
from common.models.cost import flops_per_token
from muse_sft.data.dataset import read_dataset
from muse_sft.data.music import music_tokens
from muse_sft.data.opening import open_encoder
from muse_sft.recipe import train
from muse_sft.settings import Flags, read_flags
from scripts.bench.case import Case, Contender, Stepper, also_with_kept_memory
from scripts.demos.muse_sft_data import TINY, write_songs, write_stock_model

QWEN3_MUSIC = {
    "vocab_size": 168_055,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "torch_dtype": "bfloat16",
}
# The shape of korean_llm's `tiny` preset.
QWEN3_TINY = {
    "vocab_size": 8000,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "torch_dtype": "float32",
}
SONGS = 4
SECTIONS = 10


@dataclass(frozen=True)
class Size:
    config: Mapping[str, Any]
    length: int
    codebook: int


def _flags(size: Size, device: torch.device, folder: Path, *more: str) -> Flags:
    """Writes the model and the songs, which are a little too long and are cut to the length."""
    rng = random.Random(0)
    tokens = music_tokens(size.codebook)
    share = size.length // SECTIONS
    songs = []
    for _ in range(SONGS):
        messages = []
        for _ in range(SECTIONS):
            reply = "".join(rng.choices(tokens[:-2], k=share - share // 5))
            messages += [{"role": "user", "content": "x" * (share // 5)}, {"role": "assistant", "content": reply}]
        songs.append({"messages": messages})
    write_songs(folder / "songs.jsonl", songs)
    write_stock_model(folder / "model", size.config)
    values = {
        "model": folder / "model",
        "dataset": folder / "songs.jsonl",
        "output_dir": folder / "run",
        "max_length": size.length,
        "truncation_strategy": "right",
        "gradient_accumulation_steps": 1,
        "max_steps": 10**6,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": device.type == "cpu",
    }
    words = [word for name, value in values.items() for word in (f"--{name}", str(value))]
    return read_flags(None, [*words, "--new_special_tokens", *tokens, *more])


def _ours(size: Size, more: tuple[str, ...], device: torch.device, folder: Path) -> Stepper:
    steps = train(_flags(size, device, folder, *more))
    return lambda: next(steps).items


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), labels)


def _transformers(
    size: Size, device: torch.device, folder: Path, recompute: bool = False, compiled: bool = False, liger: bool = False
) -> Stepper:
    from transformers import AutoModelForCausalLM

    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_qwen3()
    encoder, flags = open_encoder(_flags(size, device, folder).data)
    with read_dataset(encoder, flags) as dataset:
        rows = itertools.cycle([dataset[index] for index in range(len(dataset))])
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=dtype, attn_implementation="sdpa")
    model.to(device).train()
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in model.model.layers if compiled else ():
        block.compile()
    loss_of = torch.compile(_cross_entropy, dynamic=True) if compiled else _cross_entropy
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, (0.9, 0.95), weight_decay=0.1, fused=True)

    def step() -> float:
        row = next(rows)
        ids, labels = (torch.from_numpy(x).long().to(device)[None] for x in (row.ids, row.labels))
        if liger:  # its fused head and loss
            loss = model(ids, labels=labels, use_cache=False).loss
        else:  # as swift does for a batch of one row: logits at labelled positions only
            at = (labels[0, 1:] >= 0).nonzero()[:, 0]
            logits = model(ids, logits_to_keep=at, use_cache=False).logits[0]
            loss = loss_of(logits, labels[0, at + 1])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return ids.numel()

    return step


def _case(size: Size, tiny: bool) -> Case:
    peer = partial(_transformers, size)
    state = "fp32" if tiny else "bf16"
    contenders = {
        "quintet": Contender(partial(_ours, size, ())),
        "quintet, --recompute true (for 24 GB)": Contender(partial(_ours, size, ("--recompute", "true"))),
        "transformers as swift runs it": Contender(partial(peer, recompute=True), state),
        "transformers, no checkpointing": Contender(peer, state),
        "transformers + compile": Contender(partial(peer, compiled=True), state),
    }
    if not tiny:  # these need a GPU
        contenders["quintet, --cuda_graphs false"] = Contender(partial(_ours, size, ("--cuda_graphs", "false")))
        contenders["quintet, --precision fp8"] = Contender(partial(_ours, size, ("--precision", "fp8")))
        contenders["transformers + Liger"] = Contender(partial(peer, liger=True), state)
        contenders["transformers + compile + Liger"] = Contender(partial(peer, compiled=True, liger=True), state)
    flops = flops_per_token(hf.decoder_config({"model_type": "qwen3", **size.config}, "the case"), size.length)
    what = f"{'a tiny Qwen3' if tiny else 'Qwen3-0.6B'}, vocabulary {size.config['vocab_size']:,}"
    return Case(f"{what}, one row of {size.length:,} tokens", "tokens", contenders, flops)


def cases(tiny: bool) -> dict[str, Case]:
    size = Size({**TINY, "vocab_size": 1055}, 500, 64) if tiny else Size(QWEN3_MUSIC, 15_000, 16_384)
    return {"muse_sft": _case(size, tiny)}


def cpu_cases() -> dict[str, Case]:
    size = Size(QWEN3_TINY, 2048, 4096)
    case = _case(size, tiny=True)
    compiled = Contender(partial(_ours, size, ("--kernels", "compile")))
    case = replace(case, contenders={**case.contenders, "quintet, --kernels compile": compiled})
    return {"muse_sft_tiny": also_with_kept_memory(case, "transformers + compile")}
