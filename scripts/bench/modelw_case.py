"""modelw's `base` with the original's 434 tokens: a training step, and generation at batch 8.

All trainers get the same windows, and only real tokens count. Peers pad them, without a mask, which right padding
does not need. transformers' Llama has the attention dropout but not the other two.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from common.cluster.hardware import inference_plan
from common.models.config import DecoderConfig
from common.models.cost import flops_per_token
from common.models.fused_decoder import FusedDecoder
from common.models.reference import rope_frequencies
from modelw.compat.checkpoint import decoder_config
from modelw.data.cache import SongCache, Tokenising, cached
from modelw.data.encoding import UNPITCHED
from modelw.data.encoding_original import Original
from modelw.data.labels import Labels
from modelw.infer.decoding import Composer, Request
from modelw.infer.prompts import Decoding
from modelw.recipe import train
from modelw.settings import Settings
from modelw.trainer import parser
from quintet_kernels import Hardware, choose_plan
from scripts.bench.case import Case, Contender, Stepper
from scripts.demos.modelw_data import write_songs

SONGS = 24
BARS = 1000
ROWS = 8
PROMPT = Labels(120, "piano", "happy")


class EagerBlock(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.attn_norm = nn.RMSNorm(config.hidden_size)
        self.ff_norm = nn.RMSNorm(config.hidden_size)
        self.q, self.k, self.v, self.out = (
            nn.Linear(config.hidden_size, config.hidden_size, bias=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(config.hidden_size, config.intermediate_size, bias=False) for _ in range(2))
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.attn_norm(x)
        half = self.config.head_size // 2
        q, k, v = (layer(h).unflatten(2, (self.config.heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = (y * cos + torch.cat([-y[..., half:], y[..., :half]], -1) * sin for y in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.config.attention_dropout, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.ff_norm(x)
        return x + F.dropout(self.down(F.silu(self.gate(h)) * self.up(h)), self.config.ffn_dropout)


class Eager(nn.Module):
    """The model in plain modules, with activation checkpointing."""

    frequencies: Tensor

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.norm = nn.RMSNorm(config.hidden_size)
        self.layers = nn.ModuleList(EagerBlock(config) for _ in range(config.layers))
        self.register_buffer("frequencies", rope_frequencies(config).repeat(2))
        for matrix in (param for param in self.parameters() if param.ndim == 2):
            nn.init.normal_(matrix, std=config.init_std)

    def forward(self, ids: Tensor) -> Tensor:
        x = F.dropout(self.embedding(ids), self.config.embedding_dropout)
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        for layer in self.layers:
            x = checkpoint(layer, x, cos, sin, use_reentrant=False)
        return F.linear(self.norm(x), self.embedding.weight)


def _llama(config: DecoderConfig, device: torch.device) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layers,
    }
    rest = {"rms_norm_eps": config.eps, "attention_dropout": config.attention_dropout, "tie_word_embeddings": True}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=config.vocab_size, num_attention_heads=config.heads, **sizes, **rest)
    ).to(device)


def _flags(sizes: str, scratch: Path) -> argparse.Namespace:
    never = [f"--{name}={10**6}" for name in ("max_steps", "save_every", "eval_every", "log_every")]
    places = [f"--{name}_dir={scratch / name}" for name in ("data", "cache", "checkpoint")]
    fixed = "--encoding=original --gradient_accumulation_steps=1 --wandb_project= --fresh"
    return parser().read([*sizes.split(), *fixed.split(), *never, *places])


def _train_ours(sizes: str, device: torch.device, scratch: Path) -> Stepper:
    write_songs(scratch / "data", SONGS, BARS)
    steps = train(Settings(_flags(sizes, scratch)))
    return lambda: next(steps).items


def _peer_model(kind: str, config: DecoderConfig, device: torch.device) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """A model, and its function from ids to logits."""
    if kind == "original":
        eager = Eager(config).to(device)
        return eager, eager
    if kind == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)  # of no use for 434 classes
    model = _llama(config, device).train()
    if kind == "torchao":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model)
    if kind in ("compile", "cudnn", "torchao"):
        for layer in model.model.layers:
            layer.compile()
    return model, lambda ids: model(input_ids=ids, use_cache=False).logits


def _train_peer(kind: str, sizes: str, device: torch.device, scratch: Path) -> Stepper:
    settings = Settings(_flags(sizes, scratch))
    data = settings.data
    batch = settings.train.batch_size
    tokenising = Tokenising("midi", Original(), data.max_seq_len, data.min_seq_len)
    corpus = SongCache(cached(write_songs(data.data_dir, SONGS, BARS), tokenising, data.cache_dir, data.num_workers))
    windows = itertools.cycle(corpus.windows_of(corpus.split_by_hash(data.train_split), print)[0])
    model, logits_of = _peer_model(kind, decoder_config(settings.shape, len(tokenising.encoding)), device)
    gpu = device.type == "cuda"
    fp16 = kind == "original"
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=None if fp16 else True)
    scaler = torch.amp.GradScaler(device.type, enabled=fp16 and gpu)
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def step() -> float:
        ids = torch.zeros(batch, data.max_seq_len, dtype=torch.long)
        for row, number in zip(ids, windows):
            window = corpus.window(number) & ~UNPITCHED
            row[: len(window)] = torch.from_numpy(window)
        tokens = int(ids[:, 1:].count_nonzero())
        ids = ids.to(device)
        with (
            torch.autocast(device.type, torch.float16 if fp16 else torch.bfloat16, enabled=gpu),
            sdpa_kernel(backends, set_priority=True) if kind == "cudnn" else nullcontext(),
        ):
            loss = F.cross_entropy(logits_of(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return tokens

    return step


def _generate_ours(config: DecoderConfig, length: int, device: torch.device, scratch: Path) -> Stepper:
    model = FusedDecoder(config, inference_plan(device)).to(device).eval()
    composer = Composer(model, Original(), 2048, Decoding(max_length=length, min_length=length))
    requests = [Request(PROMPT, seed) for seed in range(ROWS)]
    return lambda: sum(len(piece.ids) - piece.given for piece in composer.compose(requests))


def _generate_peer(
    cache: str | None, config: DecoderConfig, length: int, device: torch.device, scratch: Path
) -> Stepper:
    model = _llama(config, device).eval().to(choose_plan(Hardware.of(device)).dtype)
    encoding = Original()
    decoding = Decoding()
    prompt = torch.tensor([[*encoding.header(PROMPT), encoding.bar]] * ROWS, device=device)
    how = {name: getattr(decoding, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    how |= {"do_sample": True, "min_length": length, "max_length": length, "pad_token_id": 0}
    how |= {"attention_mask": torch.ones_like(prompt), "cache_implementation": cache}
    return lambda: model.generate(prompt, **how).numel() - prompt.numel()


def cases(tiny: bool) -> dict[str, Case]:
    sizes = "--model_size=cpu --max_seq_len=128 --dropout=0.1" if tiny else "--model_size=base"
    settings = Settings(_flags(sizes, Path()))
    length = 48 if tiny else 512
    config = decoder_config(settings.shape, len(Original()))
    name = "cpu" if tiny else "base"
    peers = {
        "the original's way (eager, fp16, checkpointing)": "original",
        "transformers bf16": "bf16",
        "transformers bf16, torch.compile": "compile",
        "transformers bf16, torch.compile, cuDNN attention": "cudnn",
        "transformers bf16, Liger": "liger",
        "transformers, torchao FP8": "torchao",
    }
    training = {"quintet": Contender(partial(_train_ours, sizes))}
    if not tiny:
        training["quintet, --cuda_graphs false"] = Contender(partial(_train_ours, f"{sizes} --cuda_graphs=false"))
    training |= {label: Contender(partial(_train_peer, kind, sizes)) for label, kind in peers.items()}
    generation = {
        "quintet": Contender(partial(_generate_ours, config, length)),
        "transformers, eager with a KV cache": Contender(partial(_generate_peer, None, config, length), "bf16"),
        "transformers, static cache": Contender(partial(_generate_peer, "static", config, length), "bf16"),
    }
    batch = f"{settings.train.batch_size} x {settings.data.max_seq_len}"
    return {
        "modelw": Case(
            f"{name}, batch {batch}", "tokens", training, flops_per_token(config, settings.data.max_seq_len)
        ),
        "modelw_generate": Case(f"{name}, {ROWS} songs of {length} tokens", "tokens", generation),
    }
