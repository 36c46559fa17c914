"""The Korean model at the launcher's batch, beside transformers' Llama of the same shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from common.data.sampler import steps_from, to_device
from common.data.token_file import TOKEN, open_tokens
from common.models.cost import flops_per_token
from korean_llm.compat.names import decoder_config
from korean_llm.data.windows import Windows
from korean_llm.export import llama_config
from korean_llm.recipe import train
from korean_llm.settings import PretrainSettings, read_settings
from scripts.bench.case import Case, Contender, Stepper, also_with_kept_memory


@dataclass(frozen=True)
class Size:
    preset: str
    batch: int
    accumulation: int

    def settings(self, folder: Path, *more: str) -> PretrainSettings:
        flags = {"config": self.preset, "batch_size": self.batch, "grad_accum": self.accumulation, "max_steps": 10**6}
        flags |= {"train_data": folder / "train.bin", "checkpoint_dir": folder / "run", "save_interval": 10**6}
        return read_settings([*(f"--{name}={value}" for name, value in flags.items()), *more])

    def prepared(self, folder: Path, *more: str) -> PretrainSettings:
        s = self.settings(folder, *more)
        if not s.train_paths[0].exists():  # else --tokens has put real text there
            np.random.default_rng(0).integers(0, s.model.vocab_size, 2**22).astype(TOKEN).tofile(s.train_paths[0])
        return s


def _ours(size: Size, more: tuple[str, ...], device: torch.device, folder: Path) -> Stepper:
    steps = train(size.prepared(folder, *more))
    return lambda: next(steps).items


def _transformers(size: Size, parts: str, device: torch.device, folder: Path) -> Stepper:
    """`parts` names what is switched on. On a GPU, eager mode and fp32 weights halve the micro-batch, to fit 80 GB."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    s = size.prepared(folder)
    gpu = device.type == "cuda"
    wide = "autocast" in parts
    if "Liger" in parts:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        fuses = "compile" not in parts  # under compile only its loss is kept: Inductor fuses the rest itself
        apply_liger_kernel_to_llama(rope=fuses, rms_norm=fuses, swiglu=fuses)
    config = LlamaConfig(**llama_config(decoder_config(s.model, False), s.model.max_seq_len, "float32"))
    with device:
        dtype = torch.bfloat16 if gpu and not wide else torch.float32
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").train()
    if "torchao" in parts:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        recipe = (
            Float8LinearConfig.from_recipe_name("rowwise")
            if "rowwise" in parts
            else Float8LinearConfig(emulate=not gpu)
        )
        convert_to_float8_training(model.model.layers, config=recipe)
    if "whole" in parts:
        model.compile()
    elif "compile" in parts:
        for block in model.model.layers:
            block.compile()
        if "Liger" not in parts:
            model.loss_function = torch.compile(model.loss_function)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    batch = max(1, size.batch // 2) if gpu and (wide or parts == "eager") else size.batch
    data = Windows(open_tokens(s.train_paths[0]), s.model.max_seq_len, batch, size.batch * size.accumulation // batch)
    order = steps_from(data, 0)
    first = SDPBackend.CUDNN_ATTENTION if "cuDNN" in parts else SDPBackend.FLASH_ATTENTION
    pins_attention = gpu and size.preset != "tiny"  # so that a timed peer never falls to a slow backend unseen

    def step() -> float:
        batches = [data.load(part) for part in next(order).micro_batches]
        for one in batches:
            ids = to_device(one, device)["ids"]
            with (
                sdpa_kernel(first) if pins_attention else nullcontext(),
                torch.autocast(device.type, torch.bfloat16, wide),
            ):
                loss = model(ids, labels=ids, use_cache=False).loss
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return sum(one.items for one in batches)

    return step


def _case(size: Size, tiny: bool) -> Case:
    ours = {"quintet": (), "quintet, bf16": ("--precision=bf16",)}
    if not tiny:
        ours |= {f"quintet, --kernels {name}": (f"--kernels={name}",) for name in ("triton", "vendor")}
    peers = ["eager", "compile", "compile + torchao FP8"]
    if not tiny:  # Liger and cuDNN need a GPU
        best = "compile + Liger + cuDNN"
        peers = ["eager", "Liger + cuDNN", "compile + cuDNN", best, f"{best} + autocast"]
        peers += [f"{best} + torchao FP8", f"{best} + torchao FP8 rowwise", f"{best} + torchao FP8 + autocast"]
        peers += ["compile + cuDNN + torchao FP8"]
    return _contest(size, ours, peers, on_cpu=tiny)


def _contest(size: Size, ours: Mapping[str, tuple[str, ...]], peers: Sequence[str], on_cpu: bool) -> Case:
    model = size.settings(Path()).model
    contenders = {name: Contender(partial(_ours, size, flags)) for name, flags in ours.items()}
    for parts in peers:
        state = "fp32" if on_cpu or "autocast" in parts else "bf16"
        contenders[f"transformers, {parts}"] = Contender(partial(_transformers, size, parts), state)
    what = f"The {size.preset} preset, batch {size.batch} x {model.max_seq_len}, accumulation {size.accumulation}"
    return Case(what, "tokens", contenders, flops_per_token(decoder_config(model, False), model.max_seq_len))


def cases(tiny: bool) -> dict[str, Case]:
    if tiny:
        return {"korean_llm": _case(Size("tiny", 2, 2), tiny)}
    return {
        "korean_llm": _case(Size("3b_pretrain", 4, 8), tiny),
        "korean_llm_3.02b": _case(Size("korean_3b_fp8", 2, 16), tiny),
    }


def _cpu_case(size: Size, flags: tuple[str, ...], peers: Sequence[str]) -> Case:
    ours = {"quintet": flags, "quintet, --kernels compile": (*flags, "--kernels=compile")}
    case = _contest(size, ours, peers, on_cpu=True)
    return also_with_kept_memory(case, *(f"transformers, {parts}" for parts in peers if "compile" in parts))


def cpu_cases() -> dict[str, Case]:
    """`compile` takes each block and the loss, and `compile whole` the model as one graph."""
    tiny = Size("tiny", 16, 1)
    return {
        "korean_llm_tiny": _cpu_case(tiny, (), ["eager", "compile", "compile whole"]),
        "korean_llm_tiny_bf16": _cpu_case(tiny, ("--precision=bf16",), ["compile whole + autocast"]),
        "korean_llm_small": _cpu_case(Size("small", 1, 1), (), ["compile"]),
    }
