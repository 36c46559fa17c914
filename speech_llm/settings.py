"""The command lines of training, and of the commands that open a trained model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import REQUIRED, Parser, as_data, build, keys_of, option
from common.cli.options import (
    LoraOptions,
    RunOptions,
    device_option,
    precision_option,
    report_to_option,
    text_encoding_option,
)
from common.data.dropped import max_bad_share_option
from speech_llm.compat.config import Backbone, Batching, CodecChoice, Config, Hyperparameters, Train, flat, read_config

INDEX_WORKERS = min(16, os.cpu_count() or 1)
CV_SHARE = 0.02
S3_MODEL = "speech_tokenizer_v2_25hz"
SPEECH_MODULES = ("llm_embedding", "speech_embedding", "llm_decoder", "speaker_encoder", "spk_embed_affine_layer")


@dataclass(frozen=True)
class Flags:
    """Model, data and output."""

    config: str = option(REQUIRED, "A HyperPyYAML file, or a preset: config, config_hf, mimi, mimi_voices, tiny.")
    train_data: Path = option(REQUIRED, "A list of folders, recordings, .txt lists, JSON indexes or Parquet shards.")
    cv_data: Path = option(REQUIRED, "The same, for validation. Its recordings are left out of training.")
    model_dir: Path = option(REQUIRED, "The output folder. A run that it holds goes on.")
    max_bad_share: float | None = max_bad_share_option()
    text_encoding: str = text_encoding_option()
    model: str = option("llm", "What to train; only llm is implemented.")
    qwen_pretrain_path: Path | None = option(None, "The Qwen2 folder, in place of the config's.", value="DIR")
    pretrained_model: Path | None = option(None, "An llm.pt, stock or fork, whose weights a new run starts from.")
    checkpoint: Path | None = option(None, "A checkpoint to go on from, with its step and epoch.")
    num_workers: int = option(0, "Loader processes for each rank.", least=0)
    cache_dir: Path | None = option(None, "Where the data's index is kept. Default: MODEL_DIR/cache.")
    tensorboard_dir: Path | None = option(None, "Where TRAIN/ and CV/ scalars go. Default: MODEL_DIR/tensorboard.")
    keep_epochs: int = option(5, "Keep this many newest and this many best epoch_E_whole.pt; 0 keeps all.", least=0)
    batch_pieces: int = option(1, "Run each batch in this many pieces: less memory, the same update.", least=1)
    comet_disabled: bool = option(False, "Do not log to Comet, even if comet_ml is installed.")
    comet_project: str = option("speech", "Comet's project.")
    comet_experiment_name: str = option("test", "Comet's experiment.")
    dpo: bool = option(False, "Preference training is not implemented.")
    report_to: tuple[str, ...] | None = report_to_option("tensorboard and comet")
    audio_samples: int = option(0, "Validation texts that are spoken for the trackers, with Mimi.", least=0, most=64)
    train_type: str = option("full", "lora trains adapters beside frozen weights.", choices=("full", "lora"))
    modules_to_save: tuple[str, ...] = option((), "Under LoRA, these train whole.", choices=SPEECH_MODULES)


def _idle(help: str, **rules: Any) -> Any:
    return option(None, help, idle=True, **rules)


@dataclass(frozen=True)
class Idle:
    """Accepted for the original's sake, without effect."""

    train_engine: str | None = _idle("--engine chooses how ranks share the model.", choices=("torch_ddp", "deepspeed"))
    use_amp: bool | None = _idle("A GPU computes in bf16 unless --precision says otherwise.")
    prefetch: int | None = _idle("Each loader process keeps two batches ready.")
    pin_memory: bool | None = _idle("Batches for a GPU are always pinned.")
    timeout: int | None = _idle("All ranks take the same steps; --peer_seconds is the patience for one.")
    dist_backend: str | None = _idle("The device decides.", aliases=["--ddp.dist_backend"])
    ref_model: str | None = _idle("Only --dpo would use it.")
    save_states: str | None = _idle("resume/ always has the optimizer.", aliases=["--deepspeed.save_states"])
    deepspeed: bool | None = _idle("--engine fsdp shards the model.", aliases=["--deepscale"])
    deepspeed_config: str | None = _idle("DeepSpeed is not used.", aliases=["--deepscale_config"])


@dataclass(frozen=True)
class ModelFlags:
    """The model."""

    checkpoint: Path = option(REQUIRED, "A .pt file of ours or the original's, or a run's folder (its best).")
    qwen_pretrain_path: Path | None = option(None, "The Qwen2 folder, for a checkpoint of the original.", value="DIR")
    config: str | None = option(None, "The config or preset, for a checkpoint of the original.")
    device: str | None = device_option()
    precision: str = precision_option()
    codec_model: str | None = option(None, "Mimi's hub id or folder, in place of the one that the run recorded.")


@dataclass(frozen=True)
class Settings:
    flags: Flags
    config: Config
    lora: LoraOptions
    options: RunOptions
    given: frozenset[str]  # the names of the flags on the command line

    def in_force(self, hparams: Hyperparameters) -> dict[str, Any]:
        return as_data(self.flags, self.lora) | flat(hparams)

    def kept_checkpoints(self, steps: int) -> int:
        """The most checkpoints that a run leaves: init.pt, the newest and best epochs, and all of save_per_step."""
        train = self.config.hparams.train
        epochs = min(train.max_epoch, 2 * self.flags.keep_epochs or train.max_epoch)
        return 1 + epochs + (steps // train.save_per_step if train.save_per_step > 0 else 0)


def read_settings(argv: Sequence[str] | None, description: str | None = None) -> Settings:
    groups = (Flags, CodecChoice, Backbone, Train, Batching, LoraOptions, RunOptions, Idle)
    given = Parser("speech_llm.train", description, *groups).read(argv)
    flags = build(Flags, given)
    idle = build(Idle, given)
    if flags.model != "llm":
        raise UserError(
            f"--model {flags.model} is not implemented: this trains --model llm. Its tokens go through CosyVoice2's "
            "released flow.pt and hift.pt; to train those, use the original's train.py."
        )
    if flags.dpo:
        raise UserError(
            "--dpo is not implemented, and cannot run in the fork either. Fine-tune on the preferred recordings "
            "without it, or give an exported llm.pt to stock CosyVoice's train.py --dpo."
        )
    lora_flags = sorted({*keys_of(LoraOptions), "modules_to_save"} & vars(given).keys())
    if lora_flags and flags.train_type != "lora":
        raise UserError(f"--{lora_flags[0]} needs --train_type lora.")
    if flags.checkpoint and flags.train_type == "lora":
        raise UserError("--checkpoint holds no adapters to go on with. To adapt it, pass it as --pretrained_model.")
    config = read_config(flags.config, flags.qwen_pretrain_path, given)
    warnings = list(config.warnings)
    for field in fields(idle):
        if getattr(idle, field.name) is not None:
            warnings.append(f"--{field.name} has no effect. {field.metadata['help']}")
    if flags.checkpoint and not flags.checkpoint.exists():
        warnings.append(f"--checkpoint {flags.checkpoint} does not exist; as in the original, the run goes without it.")
        flags = replace(flags, checkpoint=None)
    config = replace(config, warnings=tuple(warnings))
    return Settings(flags, config, build(LoraOptions, given), build(RunOptions, given), frozenset(vars(given)))
