"""The flags and YAML of `pretrain`."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import REQUIRED, Parser, build, find_config, keys_of, option, refuse_unknown
from common.cli.options import RunOptions, report_to_option
from common.cli.yaml_file import Section, read_yaml, subsection
from common.data.token_file import sidecar
from common.io.outputs import check_output
from common.score.inputs import ScoreFlags, ScoreInputs
from korean_llm.data.file_lists import Source, training_sources, validation_files

PRESETS = Path(__file__).with_name("presets")
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}  # the original's, which an export passes on
FINAL_LR = 0.1  # the original's last lr, as a share of the peak
MAMBA = ("d_state", "head_dim", "expand", "conv_kernel", "n_groups", "d_ffn", "chunk_size")
HYBRID_KEYS = {"use_hybrid", "hybrid_pattern", *(f"mamba_{name}" for name in MAMBA)}
SIZES = ("vocab_size", "d_model", "n_layers", "n_heads", "n_kv_heads", "d_ffn", "bias")  # which the weights fix
OPTION_KEYS = ("optimizer", "muon_momentum", "skip_spikes")  # flags of all trainers that are part of a recipe
SCHEDULES = ("cosine", "linear", "wsd", "constant")
IDLE_TRAIN_KEYS = {
    "use_amp": "--precision decides",
    "compile_model": "the kernels are already fused",
    "fp8_amax_history_len": "scales come from each tensor itself",
    "fp8_amax_compute_algo": "scales come from each tensor itself",
}


@dataclass(frozen=True)
class Model:
    """The model; each is also a key of the YAML's `model` section, and of a checkpoint's config.yaml."""

    vocab_size: int = option(
        32000,
        "Rows of the embedding, which is also the head. Unless a flag or a YAML file of yours gives it, "
        "it is the size of the token files' tokenizer.",
        least=1,
        most=2**24,
    )
    d_model: int = option(768, "The hidden size.", least=2, most=32768, value="SIZE")
    n_layers: int = option(12, "Blocks.", least=1, most=1024)
    n_heads: int = option(12, "Query heads.", least=1)
    n_kv_heads: int | None = option(None, "Key and value heads. Default: n_heads.", least=1)
    d_ffn: int | None = option(
        None, "The intermediate size. Default: 8/3 of d_model, rounded up to 256.", least=1, most=131072, value="SIZE"
    )
    max_seq_len: int = option(2048, "The context, and so the tokens of a window.", least=1, most=2**24, value="TOKENS")
    rope_theta: float = option(10000.0, "RoPE's base.", least=1)
    dropout: float = option(0.0, "Of attention's probabilities.", least=0, most=0.99)
    bias: bool = option(False, "Give the linear layers biases.")
    use_flash_attn: bool = option(True, "--kernels decides.", idle=True)
    use_fp8: bool = False  # its flag is with the files

    @property
    def shape(self) -> dict[str, object]:
        """What must not change within a run."""
        return {key: value for key, value in vars(self).items() if key not in ("dropout", "use_flash_attn", "use_fp8")}


@dataclass(frozen=True)
class Files:
    """Files."""

    train_data: tuple[str, ...] = option(
        REQUIRED, "Token files or globs to train on, mixed by size, or each as FILE:WEIGHT.", value="FILE"
    )
    val_data: tuple[str, ...] = option((), "Token files or globs to validate on.", value="FILE")
    config: str | None = option(
        None, "A YAML file, or tiny, tiny_fast, small, 3b_pretrain, 3b_fast or korean_3b_fp8. Default: small."
    )
    checkpoint_dir: Path = option(Path("checkpoints"), "The output folder.")
    log_file: Path | None = option(None, "The log, which is appended to. Default: train.log in the output folder.")
    resume: Path | None = option(
        None, "A checkpoint, or a run's folder, to start from. A rerun goes on without it.", value="DIR"
    )
    tokenizer: Path | None = option(
        None, "The tokenizer that checkpoints carry. Default: the one that the token files were made with."
    )
    use_fp8: bool = option(False, "Ask for FP8, even if the config does not.")
    init_from: str | None = option(
        None,
        "Start from weights alone: a checkpoint, a run's folder, or a Llama, Qwen2 or Qwen3 folder or hub id.",
        value="MODEL",
    )


@dataclass(frozen=True)
class Train:
    """Training; each is also a key of the YAML's `train` section."""

    max_steps: int = option(100000, "Optimizer steps.", least=1)
    batch_size: int = option(8, "Windows in a micro-batch, on each GPU.", least=1)
    grad_accum: int = option(1, "Micro-batches a step, on each GPU.", least=1, key="grad_accum_steps", value="COUNT")
    lr: float = option(3e-4, "The peak learning rate.", least=0)
    warmup_steps: int = option(2000, "Steps of linear warm-up.", least=0)
    weight_decay: float = option(0.1, "Of the blocks' matrices.", least=0)
    seed: int = option(42, "Of the weights and the data order.", least=0, most=2**62)
    max_grad_norm: float = option(1.0, "The gradient's norm is clipped to this; 0 is off.", least=0)
    log_interval: int = option(10, "Steps between log lines.", least=1)
    save_interval: int = option(1000, "Steps between checkpoints.", least=1)
    eval_interval: int = option(500, "Steps between validations.", least=1)
    eval_on_start: bool = option(False, "Also validate and score before the first step.")
    keep_checkpoints: int = option(5, "How many numbered checkpoints are kept.", least=1)
    fp8_format: str = option("MXFP8", "MXFP8 runs on a B200; HYBRID means a scale a row.", choices=("MXFP8", "HYBRID"))
    report_to: tuple[str, ...] | None = report_to_option("tensorboard")
    max_tokens: int | None = option(None, "The run's length in tokens, such as 20e9, in place of max_steps.", least=1)
    lr_schedule: str = option(
        "cosine", "After the warm-up. wsd stays at the peak, and then falls along a line.", choices=SCHEDULES
    )
    min_lr: float | None = option(None, "The last lr. Default: a tenth of lr under cosine, else 0.", least=0)
    decay_fraction: float = option(0.1, "Under wsd, the share of all steps in which the lr falls.", least=0, most=1)
    decay_steps: int | None = option(None, "The same as a number of steps, as for an anneal.", least=0)
    milestone_interval: int | None = option(None, "Steps between checkpoints that are never pruned.", least=1)
    val_tokens: int | None = option(None, "The most tokens to validate on, from each file.", least=1)
    document_mask: bool = option(False, "Keep attention inside documents.")
    eos_id: int | None = option(None, "The id that ends a document. Default: the sidecar's, else 2.", least=0)
    embedding_lr_scale: float = option(1.0, "The embedding's learning rate, as a multiple of the others'.", least=0)
    new_rows_steps: int = option(
        0, "Under an extended tokenizer: the first steps, in which only the new pieces' rows train.", least=0
    )
    new_rows_lr: float = option(1e-3, "The learning rate of those steps.", least=0)
    init_std: float = option(0.02, "The standard deviation of new weights.", least=0)

    def with_length(self, tokens_per_step: int) -> Train:
        """These settings with `max_tokens`, if that is set, as `max_steps`."""
        train = replace(self, max_steps=math.ceil(self.max_tokens / tokens_per_step)) if self.max_tokens else self
        if train.lr_schedule == "wsd" and train.warmup_steps > train.decay_start:
            raise UserError(
                f"{train.warmup_steps:,} steps of warm-up and {train.steps_of_decay:,} of decay do not fit into "
                f"{train.max_steps:,}. Lower --warmup_steps, --decay_fraction or --decay_steps."
            )
        return train

    @property
    def lr_floor(self) -> float:
        """The last lr, as a share of the peak."""
        if self.min_lr is None or not self.lr:
            return FINAL_LR if self.lr_schedule == "cosine" else 0.0
        return self.min_lr / self.lr

    @property
    def steps_of_decay(self) -> int:
        return round(self.decay_fraction * self.max_steps) if self.decay_steps is None else self.decay_steps

    @property
    def decay_start(self) -> int:
        """Under wsd, the last step up to which the run does not depend on its length."""
        return self.max_steps - self.steps_of_decay

    def kept_checkpoints(self, validates: bool) -> int:
        """The most checkpoints that the run keeps: the newest, the milestones and the best."""
        milestones = self.max_steps // self.milestone_interval if self.milestone_interval else 0
        newest = min(self.keep_checkpoints, math.ceil(self.max_steps / self.save_interval))
        return newest + milestones + (self.lr_schedule == "wsd") + validates

    def is_milestone(self, step: int) -> bool:
        """Under wsd the step before the decay always is one: a longer run goes on from there without a jump."""
        if self.lr_schedule == "wsd" and step == self.decay_start:
            return True
        return self.milestone_interval is not None and step % self.milestone_interval == 0


@dataclass(frozen=True)
class PretrainSettings:
    """All that the flags and the config say."""

    files: Files
    model: Model
    train: Train
    options: RunOptions
    sources: tuple[Source, ...]  # the files of --train_data, with their weights
    val_paths: tuple[Path, ...]
    notices: tuple[str, ...]  # about keys that have no effect here
    scorecard: ScoreInputs
    vocab_size_is_given: bool = True  # by a flag or the user's own YAML, and not by a preset
    # The model's keys that the user has set. A model that is started from is compared with them.
    model_flags: Mapping[str, Any] = field(default_factory=dict)
    model_keys: Mapping[str, Any] = field(default_factory=dict)  # of --config

    @property
    def train_paths(self) -> list[Path]:
        return [path for source in self.sources for path in source.paths]


def read_model(section: Section, flags: Mapping[str, Any] | None = None) -> Model:
    """A checked `model` section, under the model's `flags`, with its derived defaults filled in."""
    flags = flags or {}

    def where(*keys: str) -> str:
        given = [key for key in keys if key in flags]
        return f"--{given[0]}" if given else section.where(keys[0])

    refuse_unknown(section, keys_of(Model) | HYBRID_KEYS)
    if section.get("use_hybrid"):
        raise UserError(f"{section.where('use_hybrid')}: use_hybrid (Mamba layers) is not implemented.")
    model = replace(build(Model, None, section), **flags)
    default_d_ffn = math.ceil(int(8 / 3 * model.d_model) / 256) * 256
    n_kv_heads = model.n_kv_heads or model.n_heads
    _require_divides(where("n_heads", "d_model"), "n_heads", model.n_heads, "d_model", model.d_model)
    _require_divides(where("n_kv_heads", "n_heads"), "n_kv_heads", n_kv_heads, "n_heads", model.n_heads)
    head_size = model.d_model // model.n_heads
    if head_size % 2:
        raise UserError(
            f"{where('n_heads', 'd_model')}: heads of {head_size} cannot be rotated; d_model / n_heads must be even."
        )
    return replace(model, n_kv_heads=n_kv_heads, d_ffn=model.d_ffn or default_d_ffn)


def _require_divides(where: str, key: str, value: int, total_key: str, total: int) -> None:
    if total % value:
        divisors = ", ".join(str(n) for n in range(1, min(total, 128) + 1) if total % n == 0)
        raise UserError(
            f"{where}: {key} is {value}, which does not divide {total_key} ({total}). Use one of {divisors}."
        )


def _config_path(name: str | None) -> Path:
    original_default = Path("configs/small.yaml")  # exists when run in the original's repository
    return find_config(name or (original_default if original_default.exists() else "small"), PRESETS)


def _read_config(path: Path) -> tuple[Section, Section, list[str]]:
    """The `model` and `train` sections, and notices about keys that have no effect."""
    top = read_yaml(path)
    sections = ("model", "train", "tokenizer")
    if not any(key in top for key in sections):  # a bare `model` section, as in a checkpoint
        return top, Section(), []

    refuse_unknown(top, sections)
    train = subsection(top, "train")
    tokenizer = subsection(top, "tokenizer")
    refuse_unknown(train, {*keys_of(Train), *OPTION_KEYS, *IDLE_TRAIN_KEYS})
    refuse_unknown(tokenizer, ("vocab_size", "type"))
    idle = [f"train.{key} ({why})" for key, why in IDLE_TRAIN_KEYS.items() if key in train]
    if tokenizer:
        idle.append("the tokenizer section (training reads token files)")
    notices = [f"These have no effect: {'; '.join(idle)}."] if idle else []
    return subsection(top, "model"), train, notices


def _read_train(flags: argparse.Namespace, section: Section, notices: list[str]) -> Train:
    train = build(Train, flags, section)
    # Of two ways to give one length, a flag wins over the YAML, and the later flag over a launch script's.
    for usual, other in (("max_steps", "max_tokens"), ("decay_fraction", "decay_steps")):
        given = [key for key in vars(flags) if key in (usual, other)]
        if not given and usual in section and other in section:
            raise UserError(f"{section.where(other)}: {usual} and {other} are both set. Keep one.")
        if len(given) == 2:
            notices.append(f"--{given[1]} replaces --{given[0]}.")
        if given and given[-1] == usual:
            train = replace(train, **{other: None})  # type: ignore[arg-type]
    if train.min_lr is not None and train.min_lr > train.lr:
        raise UserError(f"min_lr is {train.min_lr:g}, which is above lr ({train.lr:g}).")

    conditions = {
        "decay_fraction": (train.lr_schedule == "wsd", "lr_schedule wsd"),
        "decay_steps": (train.lr_schedule == "wsd", "lr_schedule wsd"),
        "min_lr": (train.lr_schedule != "constant", "a schedule that falls"),
        "eos_id": (train.document_mask or "val_data" in flags, "document_mask or --val_data"),
    }
    for key, (is_met, condition) in conditions.items():
        if not is_met and (key in flags or key in section):
            notices.append(f"{key} has no effect without {condition}.")
    return train


def _is_log(path: Path) -> bool:
    """A launcher may have written its own lines first, so the name counts too."""
    with open(path, "rb") as file:
        return path.suffix in (".log", ".out") or b"] [INFO] " in file.read(2**16)


def _check_log_file(settings: PretrainSettings) -> None:
    log_file = settings.files.log_file
    if log_file and log_file.is_file():  # it may also be a device, such as /dev/null
        token_files = [*settings.train_paths, *settings.val_paths]
        inputs = [*token_files, *map(sidecar, token_files), settings.files.config]
        check_output(log_file, "--log_file", _is_log, overwrite=True, inputs=inputs)


def read_settings(argv: Sequence[str] | None, description: str | None = None) -> PretrainSettings:
    flags = Parser("korean_llm.pretrain", description, Files, Model, Train, ScoreFlags, RunOptions).read(argv)
    files = build(Files, flags)
    config_path = _config_path(files.config)
    is_preset = config_path.parent == PRESETS
    model_section, train_section, notices = _read_config(config_path)
    flagged = vars(build(Model, flags))
    model_flags = {key: value for key, value in flagged.items() if key in flags and key != "use_fp8"}
    stated = vars(build(Model, None, model_section)) if files.config else {}
    # With --init_from, the sizes come from there, and flags need not fit the config's.
    applied = {key: value for key, value in model_flags.items() if not (files.init_from and key in SIZES)}
    model = read_model(model_section, applied)
    if not model.use_flash_attn:
        notices.append("model.use_flash_attn has no effect: --kernels decides.")
    train = _read_train(flags, train_section, notices)
    settings = PretrainSettings(
        files=files,
        model=replace(model, use_fp8=model.use_fp8 or files.use_fp8),
        train=train,
        options=build(RunOptions, flags, train_section),
        sources=training_sources(files.train_data),
        val_paths=validation_files(files.val_data),
        notices=tuple(notices),
        scorecard=ScoreInputs.read(build(ScoreFlags, flags)),
        vocab_size_is_given="vocab_size" in flags or ("vocab_size" in model_section and not is_preset),
        model_flags=model_flags,
        model_keys={key: value for key, value in stated.items() if key in model_section},
    )
    _check_log_file(settings)
    return settings
