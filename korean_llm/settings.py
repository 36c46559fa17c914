"""The flags and YAML of `pretrain`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.cli.errors import UserError
from common.cli.flags import REQUIRED, Parser, build, find_config, keys_of, option, refuse_unknown
from common.cli.options import RunOptions
from common.cli.report_to import report_to_option
from common.cli.yaml_file import Section, read_yaml, subsection

PRESETS = Path(__file__).with_name("presets")
MAX_VOCABULARY = 2**16  # token files hold uint16
MAMBA = ("d_state", "head_dim", "expand", "conv_kernel", "n_groups", "d_ffn", "chunk_size")
HYBRID_KEYS = {"use_hybrid", "hybrid_pattern", *(f"mamba_{name}" for name in MAMBA)}
IDLE_TRAIN_KEYS = {
    "use_amp": "--precision decides",
    "compile_model": "the kernels are already fused",
    "fp8_amax_history_len": "scales come from each tensor itself",
    "fp8_amax_compute_algo": "scales come from each tensor itself",
}


@dataclass(frozen=True)
class Model:
    """The `model` section, which is also a checkpoint's config.yaml."""

    vocab_size: int = option(32000, "", least=1, most=2**24)
    d_model: int = option(768, "", least=2, most=32768)
    n_layers: int = option(12, "", least=1, most=1024)
    n_heads: int = option(12, "", least=1)
    n_kv_heads: int | None = option(None, "", least=1)
    d_ffn: int | None = option(None, "", least=1, most=131072)
    max_seq_len: int = option(2048, "", least=1, most=2**24)
    rope_theta: float = option(10000.0, "", least=1)
    dropout: float = option(0.0, "", least=0, most=0.99)
    bias: bool = option(False, "")
    use_flash_attn: bool = option(True, "")
    use_fp8: bool = option(False, "")

    @property
    def shape(self) -> dict[str, object]:
        """What must not change within a run."""
        return {key: value for key, value in vars(self).items() if key not in ("dropout", "use_flash_attn", "use_fp8")}


@dataclass(frozen=True)
class Files:
    """Files."""

    train_data: Path = option(REQUIRED, "The token file to train on.")
    config: str | None = option(
        None, "A YAML file or a preset: tiny, small, 3b_pretrain, korean_3b_fp8 (default: small)."
    )
    val_data: Path | None = option(None, "The token file to validate on.")
    checkpoint_dir: Path = option(Path("checkpoints"), "The output folder.")
    log_file: Path | None = option(None, "The log (default: train.log in the output folder).")
    resume: Path | None = option(None, "A checkpoint, or a run's folder, to start from. A rerun goes on without it.")
    use_fp8: bool = option(False, "Ask for FP8, even if the config does not.")


@dataclass(frozen=True)
class Train:
    """Training; each is also a key of the YAML's `train` section."""

    max_steps: int = option(100000, "Optimiser steps.", least=1)
    batch_size: int = option(8, "Windows in a micro-batch, on each GPU.", least=1)
    grad_accum: int = option(1, "Micro-batches a step, on each GPU.", least=1, key="grad_accum_steps")
    lr: float = option(3e-4, "The peak learning rate; it falls to a tenth.", least=0)
    warmup_steps: int = option(2000, "Steps of linear warm-up.", least=0)
    weight_decay: float = option(0.1, "Of the blocks' matrices.", least=0)
    seed: int = option(42, "Of the weights and the data order.", least=0, most=2**62)
    max_grad_norm: float = option(1.0, "The gradient's norm is clipped to this; 0 is off.", least=0)
    log_interval: int = option(10, "Steps between log lines.", least=1)
    save_interval: int = option(1000, "Steps between checkpoints.", least=1)
    eval_interval: int = option(500, "Steps between validations.", least=1)
    keep_checkpoints: int = option(5, "How many numbered checkpoints are kept.", least=1)
    fp8_format: str = option("MXFP8", "MXFP8 runs on a B200; HYBRID means a scale a row.", choices=("MXFP8", "HYBRID"))
    report_to: tuple[str, ...] | None = report_to_option("tensorboard")


@dataclass(frozen=True)
class Settings:
    files: Files
    model: Model
    train: Train
    options: RunOptions
    remarks: tuple[str, ...]  # about keys that have no effect here


def read_model(section: Section) -> Model:
    """A checked `model` section, with its derived defaults filled in."""
    refuse_unknown(section, keys_of(Model) | HYBRID_KEYS)
    if section.get("use_hybrid"):
        raise UserError(f"{section.where('use_hybrid')}: use_hybrid (Mamba layers) is not implemented.")
    model = build(Model, None, section)
    default_d_ffn = math.ceil(int(8 / 3 * model.d_model) / 256) * 256
    n_kv_heads = model.n_kv_heads or model.n_heads
    _require_divides(section, "n_heads", model.n_heads, "d_model", model.d_model)
    _require_divides(section, "n_kv_heads", n_kv_heads, "n_heads", model.n_heads)
    head_size = model.d_model // model.n_heads
    if head_size % 2:
        raise UserError(
            f"{section.where('n_heads')}: heads of {head_size} cannot be rotated; d_model / n_heads must be even."
        )
    return replace(model, n_kv_heads=n_kv_heads, d_ffn=model.d_ffn or default_d_ffn)


def _require_divides(section: Section, key: str, value: int, total_key: str, total: int) -> None:
    if total % value:
        divisors = ", ".join(str(n) for n in range(1, min(total, 128) + 1) if total % n == 0)
        raise UserError(
            f"{section.where(key)}: {key} is {value}, which does not divide {total_key} ({total}). "
            f"Use one of {divisors}."
        )


def _read_config(name: str | None) -> tuple[Model, Section, list[str]]:
    """The model, the `train` section, and remarks about keys that have no effect."""
    original_default = Path("configs/small.yaml")  # exists when run in the original's repository
    default = original_default if original_default.exists() else "small"
    top = read_yaml(find_config(name or default, PRESETS))
    sections = ("model", "train", "tokenizer")
    if not any(key in top for key in sections):  # a bare `model` section, as in a checkpoint
        return read_model(top), Section(), []

    refuse_unknown(top, sections)
    model = read_model(subsection(top, "model"))
    train = subsection(top, "train")
    tokenizer = subsection(top, "tokenizer")
    refuse_unknown(train, keys_of(Train) | IDLE_TRAIN_KEYS.keys())
    refuse_unknown(tokenizer, ("vocab_size", "type"))
    remarks = [f"train.{key} has no effect: {why}." for key, why in IDLE_TRAIN_KEYS.items() if key in train]
    if tokenizer:
        remarks.append("The tokenizer section has no effect: training reads token files.")
    if not model.use_flash_attn:
        remarks.append("model.use_flash_attn has no effect: --kernels decides.")
    return model, train, remarks


def read_settings(argv: Sequence[str] | None, description: str | None = None) -> Settings:
    flags = Parser("korean_llm.pretrain", description, Files, Train, RunOptions).read(argv)
    files = build(Files, flags)
    model, train, remarks = _read_config(files.config)
    model = replace(model, use_fp8=model.use_fp8 or files.use_fp8)
    return Settings(
        files=files,
        model=model,
        train=build(Train, flags, train),
        options=build(RunOptions, flags),
        remarks=tuple(remarks),
    )
