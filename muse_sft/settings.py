"""The flags of `swift sft`, with its defaults."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from common.cli import report_to
from common.cli.errors import UserError
from common.cli.flags import REQUIRED, Parser, build, keys_of, option, refuse_unknown
from common.cli.options import RunOptions
from common.cli.yaml_file import Section, read_yaml
from common.io.files import user_path
from common.io.text import parse_json
from muse_sft.data.template import FORMATS, LOSS_SCALES, MODEL_TYPES

STRATEGIES = ("no", "steps", "epoch")
SCHEDULES = ("cosine", "cosine_with_min_lr", "linear", "constant", "constant_with_warmup")
DTYPES = ("bfloat16", "float16", "float32")
REPORTERS = ("tensorboard", "none", "all", "wandb", "swanlab", "comet_ml", "mlflow", "comet")
MAX_SEED = 2**32 - 1
# Flags and values of swift's that we know and lack. Naming them beats offering the nearest spelling.
UNIMPLEMENTED = {
    "LoRA": r"--(lora_\w+|target_modules|target_regex|modules_to_save|use_rslora|use_dora|adapters)(=.*)?",
    "Preference training": r"--rlhf_type(=.*)?",
    "Quantised training": r"--(quant_\w+|bnb_\w+)(=.*)?",
    "The template for reasoning": r"(--template=|--model_type=)?qwen3_thinking",
}


@dataclass(frozen=True)
class DataFlags:
    """The model, the data and the labels."""

    model: str = option(REQUIRED, "A Hugging Face folder, or a hub id.")
    dataset: tuple[str, ...] = option(REQUIRED, "Data files, separated by spaces or commas. PATH#N takes N rows.")
    model_type: str | None = option(None, "Selects the template. Unset: from config.json.", choices=MODEL_TYPES)
    template: str | None = option(None, "The chat format. Unset: the model's.", choices=FORMATS)
    system: str | None = option(None, "The system text of rows without one, or a .txt file that holds it.")
    loss_scale: str = option("default", "Which tokens have loss.", choices=LOSS_SCALES)
    add_non_thinking_prefix: bool = option(True, "Put an empty think block before each reply (template qwen3).")
    control_tokens: str = option(
        "text", "Whether <|im_end|> and its like inside a message are text or tokens.", choices=("text", "tokens")
    )
    new_special_tokens: tuple[str, ...] = option((), "Tokens to add to the vocabulary, or a .txt file of them.")
    max_length: int | None = option(None, "Tokens in a row. Unset: the model's limit.", least=2)
    truncation_strategy: str = option(
        "delete", "A longer row is dropped, or cut on that side.", choices=("delete", "right", "left")
    )
    columns: str | None = option(None, 'Renames columns, as JSON: {"old": "new"}.')
    strict: bool = option(False, "A malformed row is an error, instead of being dropped and counted.")
    data_seed: int = option(42, "Seeds the order, the split and PATH#N.", least=0, most=MAX_SEED)
    dataset_num_proc: int = option(1, "Processes that tokenise.", least=1)
    cache_dir: Path | None = option(None, "Where tokenised data is kept. Training's default is OUTPUT_DIR/cache.")


@dataclass(frozen=True)
class TrainFlags:
    """Training."""

    train_type: str = option("full", "Only full fine-tuning is implemented.", aliases=["--tuner_type"])
    val_dataset: tuple[str, ...] = option((), "Validation files.")
    split_dataset_ratio: float = option(0.0, "Without --val_dataset: the share held out.", least=0, most=1)
    dataset_shuffle: bool = option(True, "Shuffle the rows once.")
    train_dataloader_shuffle: bool = option(True, "Shuffle the rows again in each epoch.")
    dataloader_drop_last: bool = option(False, "Leave out an epoch's last batch if it is short.")
    dataloader_num_workers: int = option(1, "Loader processes a rank; more than 2 are never needed.", least=0)
    packing: bool = option(False, "Only false: swift's packing changes what a step holds. Rows are never padded.")
    num_train_epochs: float = option(3.0, "Epochs.", least=0)
    max_steps: int = option(-1, "Steps, if above 0, instead of epochs.")
    per_device_train_batch_size: int = option(1, "Rows in a micro-batch.", least=1)
    per_device_eval_batch_size: int = option(1, "Rows in a validation batch.", least=1)
    gradient_accumulation_steps: int | None = option(None, "Micro-batches a rank. Unset: 16 rows a step.", least=1)
    average_tokens_across_devices: bool = option(True, "Only true: the loss is the token mean of the whole step.")
    learning_rate: float = option(1e-5, "The peak rate.", least=0)
    lr_scheduler_type: str = option("cosine", "The rate's curve.", choices=SCHEDULES)
    lr_scheduler_kwargs: str | None = option(None, 'For cosine_with_min_lr: {"min_lr": X} or {"min_lr_rate": X}.')
    warmup_ratio: float = option(0.0, "The share of steps that warm up.", least=0, most=1)
    warmup_steps: int = option(0, "Warm-up steps; above 0 it wins over the ratio.", least=0)
    optim: str = option("adamw_torch", "The optimiser.", choices=("adamw_torch", "adamw_torch_fused"))
    adam_beta1: float = option(0.9, "AdamW's first decay.", least=0, most=0.999999)
    adam_beta2: float = option(0.95, "AdamW's second decay.", least=0, most=0.999999)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", least=1e-30)
    weight_decay: float = option(0.1, "On every matrix, the embedding included.", least=0)
    max_grad_norm: float = option(1.0, "Clips the gradient's norm; 0 is off.", least=0)
    seed: int = option(42, "Seeds dropout and the rows of new tokens.", least=0, most=MAX_SEED)
    torch_dtype: str | None = option(None, "The type of saved weights. Unset: config.json's.", choices=DTYPES)
    bf16: bool = option(False, "Compute in bf16, as --precision bf16.")
    fp16: bool = option(False, "Compute in fp16, as --precision fp16.")
    use_cpu: bool = option(False, "Leave the GPUs alone.")
    gradient_checkpointing: bool | None = option(None, "As --recompute. Unset: only if memory would not do.")
    deepspeed: str | None = option(None, "zero0 to zero3, or a JSON file: DDP if the state fits, else FSDP2.")
    output_dir: Path | None = option(None, "Holds the run folders. Unset: output/MODEL.")
    add_version: bool = option(True, "Write into OUTPUT_DIR/vN-DATE-TIME, not OUTPUT_DIR itself.")
    save_strategy: str = option("steps", "When to save a checkpoint.", choices=STRATEGIES)
    save_steps: float = option(500, "Steps between checkpoints; below 1, a share of all steps.")
    save_total_limit: int | None = option(None, "Checkpoints to keep. The best and the last always stay.")
    save_only_model: bool = option(False, "No optimiser in checkpoints. The run can be resumed all the same.")
    eval_strategy: str | None = option(None, "When to validate. Unset: as --save_strategy.", choices=STRATEGIES)
    eval_steps: float | None = option(None, "Steps between validations. Unset: as --save_steps.")
    logging_steps: float = option(5, "Steps between log lines; step 1 always has one.")
    logging_dir: Path | None = option(None, "TensorBoard's folder. Unset: runs/ in the run folder.")
    report_to: tuple[str, ...] = option(("tensorboard",), "Trackers; not swanlab or mlflow.", choices=REPORTERS)
    resume_from_checkpoint: Path | None = option(None, "A checkpoint to go on from. A plain rerun needs no flag.")
    resume_only_model: bool = option(False, "Take that checkpoint's weights and step, with a new optimiser.")
    ignore_data_skip: bool = option(False, "With --resume_only_model: start at step 0.")


@dataclass(frozen=True)
class IdleFlags:
    """Accepted for swift's sake; they have no effect."""

    attn_impl: str | None = option(None, "Attention always runs on fused kernels.")
    use_liger_kernel: bool | None = option(None, "The kernels are fused already.")
    padding_free: bool | None = option(None, "Rows are never padded.")
    use_logits_to_keep: bool | None = option(None, "The head always runs at labelled positions only.")
    lazy_tokenize: bool | None = option(None, "Data is tokenised once, into a cache on disk.")
    load_from_cache_file: bool | None = option(None, "The cache is keyed on content, so it is always safe to use.")
    check_model: bool | None = option(None, "Nothing is checked online.")
    use_hf: bool | None = option(None, "A hub id always means Hugging Face.")
    ddp_timeout: int | None = option(None, "See --peer_seconds.")


@dataclass(frozen=True)
class Flags:
    data: DataFlags
    train: TrainFlags
    idle: IdleFlags
    options: RunOptions
    engine_given: bool

    def notices(self) -> list[str]:
        """A line for each flag that was given and has no effect."""
        lines = []
        for field in fields(self.idle):
            if getattr(self.idle, field.name) is not None:
                lines.append(f"--{field.name} has no effect. {field.metadata['help']}")
        for name in self.train.report_to:
            if name not in report_to.CHOICES:
                lines.append(f"--report_to {name} has no effect. Use tensorboard, wandb or comet.")
        return lines


def json_flag(name: str, text: str | None) -> dict[str, Any]:
    """The JSON object that the flag `name` holds; empty if it is unset."""
    value = parse_json(text, Path(f"--{name}")) if text else {}
    if not isinstance(value, dict):
        raise UserError(f"--{name} is {text}, but must be a JSON object.")
    return value


def _read_config_file(path: Path, known: set[str]) -> Section:
    section = read_yaml(path)
    refuse_unknown(section, known)
    for key, value in section.items():
        if isinstance(value, dict):
            section[key] = json.dumps(value, default=str)
        elif value is False and key.endswith("_strategy"):  # YAML reads a bare `no` as false
            section[key] = "no"
    return section


def _check_interval(name: str, value: float) -> None:
    if value <= 0 or (value > 1 and value % 1):
        raise UserError(f"--{name} is {value:g}, but must be a whole number of steps, or a share between 0 and 1.")


def _check_train_flags(flags: TrainFlags) -> None:
    """Refuses what is not implemented, and flags that contradict each other."""
    if flags.train_type != "full":
        raise UserError(f"--train_type {flags.train_type} is not implemented. Use --train_type full.")
    if flags.packing:
        raise UserError(
            "--packing true changes what a step holds, and is not implemented. Rows run without padding anyway: "
            "raise --per_device_train_batch_size to fill the device."
        )
    if not flags.average_tokens_across_devices:
        raise UserError("--average_tokens_across_devices false is not implemented.")
    if flags.bf16 and flags.fp16:
        raise UserError("--bf16 and --fp16 are both true. Choose one.")
    if not flags.num_train_epochs and flags.max_steps <= 0:
        raise UserError("--num_train_epochs is 0, so nothing would be trained.")
    if flags.resume_only_model and not flags.resume_from_checkpoint:
        raise UserError("--resume_only_model needs --resume_from_checkpoint.")
    if flags.ignore_data_skip and not flags.resume_only_model:
        raise UserError("--ignore_data_skip is implemented only with --resume_only_model.")

    _check_interval("logging_steps", flags.logging_steps)
    if flags.save_strategy == "steps":
        _check_interval("save_steps", flags.save_steps)
    has_val_data = flags.val_dataset or flags.split_dataset_ratio
    if has_val_data and flags.eval_strategy == "steps":
        assert flags.eval_steps is not None
        _check_interval("eval_steps", flags.eval_steps)


def _refuse_unimplemented(words: Sequence[str]) -> None:
    for word in words:
        for feature, pattern in UNIMPLEMENTED.items():
            if re.fullmatch(pattern, word):
                raise UserError(f"{word}: {feature} is not implemented.")


def read_flags(description: str | None, argv: Sequence[str] | None) -> Flags:
    classes = (DataFlags, TrainFlags, IdleFlags, RunOptions)
    parser = Parser("muse_sft.train", description, *classes)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these flags. The command line wins.")
    _refuse_unimplemented(sys.argv[1:] if argv is None else argv)
    given = parser.read(argv)
    section = Section()
    if given.config:
        section = _read_config_file(user_path(given.config), keys_of(*classes))
    data = build(DataFlags, given, section)
    train = build(TrainFlags, given, section)
    # Fill in the defaults that depend on other flags.
    train = replace(
        train,
        output_dir=train.output_dir or Path("output", user_path(data.model).absolute().name),
        eval_strategy=train.eval_strategy or train.save_strategy,
        eval_steps=train.save_steps if train.eval_steps is None else train.eval_steps,
        split_dataset_ratio=0.0 if train.val_dataset else train.split_dataset_ratio,
    )
    _check_train_flags(train)
    return Flags(
        data=data,
        train=train,
        idle=build(IdleFlags, given, section),
        options=build(RunOptions, given, section),
        engine_given="engine" in given or "engine" in section,
    )
