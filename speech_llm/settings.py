"""The command lines of training, and of the commands that open a trained model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from common.cli.errors import UserError
from common.cli.flags import REQUIRED, Parser, build, option
from common.cli.options import RunOptions, device_option, precision_option
from common.cli.report_to import report_to_option
from speech_llm.formats.choices import Backbone, CodecChoice
from speech_llm.formats.config import Batching, Config, Train, read_config

INDEX_WORKERS = min(16, os.cpu_count() or 1)
SPEECH_MODULES = ("llm_embedding", "speech_embedding", "llm_decoder", "speaker_encoder", "spk_embed_affine_layer")
LORA_FLAGS = ("lora_rank", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "modules_to_save")


@dataclass(frozen=True)
class Flags:
    """Model, data and output."""

    config: str = option(REQUIRED, "A HyperPyYAML file, or a preset: config, config_hf, mimi, tiny.")
    train_data: Path = option(REQUIRED, "A list of folders, recordings, .txt lists, JSON indexes or Parquet shards.")
    cv_data: Path = option(REQUIRED, "The same, for validation.")
    model_dir: Path = option(REQUIRED, "The output folder. A run that it holds goes on.")
    model: str = option("llm", "What to train; only llm is implemented.")
    qwen_pretrain_path: Path | None = option(None, "The Qwen2 folder, in place of the config's.")
    pretrained_model: Path | None = option(None, "An llm.pt, stock or fork, whose weights a new run starts from.")
    checkpoint: Path | None = option(None, "A checkpoint to go on from, with its step and epoch.")
    num_workers: int = option(0, "Loader processes for each rank.", least=0)
    cache_dir: Path | None = option(None, "Where the data's index is kept. Unset: MODEL_DIR/cache.")
    tensorboard_dir: Path | None = option(None, "Where TRAIN/ and CV/ scalars go. Unset: MODEL_DIR/tensorboard.")
    keep_epochs: int = option(5, "Keep this many newest and this many best epoch_E_whole.pt; 0 keeps all.", least=0)
    batch_pieces: int = option(1, "Run each batch in this many pieces: less memory, the same update.", least=1)
    comet_disabled: bool = option(False, "Do not log to Comet, even if comet_ml is installed.")
    comet_project: str = option("speech", "Comet's project.")
    comet_experiment_name: str = option("test", "Comet's experiment.")
    dpo: bool = option(False, "Preference training is not implemented.")
    report_to: tuple[str, ...] | None = report_to_option("tensorboard and comet")
    audio_samples: int = option(0, "Validation texts that are spoken for the trackers, with Mimi.", least=0, most=64)
    train_type: str = option("full", "lora trains adapters beside frozen weights.", choices=("full", "lora"))
    lora_rank: int = option(8, "The adapters' rank.", least=1, most=4096)
    lora_alpha: float = option(32.0, "Their output is multiplied by alpha / rank.", least=1e-6, most=1e6)
    lora_dropout: float = option(0.05, "Dropout on their inputs.", least=0, most=0.99)
    use_rslora: bool = option(False, "Multiply by alpha / sqrt(rank) instead.")
    target_modules: tuple[str, ...] = option(("all-linear",), "Qwen2's layers that get one, such as q_proj v_proj.")
    modules_to_save: tuple[str, ...] = option((), "Under LoRA, these train whole.", choices=SPEECH_MODULES)


@dataclass(frozen=True)
class Idle:
    """Accepted for the original's sake, without effect."""

    train_engine: str | None = option(
        None, "--engine chooses how ranks share the model.", choices=("torch_ddp", "deepspeed")
    )
    use_amp: bool | None = option(None, "A GPU computes in bf16 unless --precision says otherwise.")
    prefetch: int | None = option(None, "Each loader process keeps two batches ready.")
    pin_memory: bool | None = option(None, "Batches for a GPU are always pinned.")
    timeout: int | None = option(None, "All ranks take the same steps; --peer_seconds is the patience for one.")
    dist_backend: str | None = option(None, "The device decides.", aliases=["--ddp.dist_backend"])
    ref_model: str | None = option(None, "Only --dpo would use it.")
    save_states: str | None = option(None, "resume/ always has the optimiser.", aliases=["--deepspeed.save_states"])
    deepspeed: bool | None = option(None, "--engine fsdp shards the model.", aliases=["--deepscale"])
    deepspeed_config: str | None = option(None, "DeepSpeed is not used.", aliases=["--deepscale_config"])


@dataclass(frozen=True)
class ModelFlags:
    """The model."""

    checkpoint: Path = option(REQUIRED, "A .pt file of ours or the original's, or a run's folder (its best).")
    qwen_pretrain_path: Path | None = option(None, "The Qwen2 folder, for a checkpoint of the original.")
    config: str | None = option(None, "The config or preset, for a checkpoint of the original.")
    device: str | None = device_option()
    precision: str = precision_option()
    codec_model: str | None = option(None, "Mimi's hub id or folder, in place of the one that the run recorded.")


@dataclass(frozen=True)
class Settings:
    flags: Flags
    config: Config
    options: RunOptions


def read_settings(argv: Sequence[str] | None, description: str | None = None) -> Settings:
    groups = (Flags, CodecChoice, Backbone, Train, Batching, RunOptions, Idle)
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
    lora_flags = [name for name in LORA_FLAGS if name in given]
    if lora_flags and flags.train_type != "lora":
        raise UserError(f"--{lora_flags[0]} needs --train_type lora.")
    if flags.checkpoint and flags.train_type == "lora":
        raise UserError("--checkpoint holds no adapters to go on with. To adapt it, pass it as --pretrained_model.")
    config = read_config(flags.config, flags.qwen_pretrain_path, given)
    remarks = list(config.remarks)
    for field in fields(idle):
        if getattr(idle, field.name) is not None:
            remarks.append(f"--{field.name} has no effect. {field.metadata['help']}")
    if flags.checkpoint and not flags.checkpoint.exists():
        remarks.append(f"--checkpoint {flags.checkpoint} does not exist; as in the original, the run goes without it.")
        flags = replace(flags, checkpoint=None)
    return Settings(flags=flags, config=replace(config, remarks=tuple(remarks)), options=build(RunOptions, given))
