"""The flags of `swift sft` and `swift rlhf`, with their defaults."""

from __future__ import annotations

import argparse
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import REQUIRED, Parser, as_data, build, convert, keys_of, option
from common.cli.options import CHOICES, LoraOptions, RunOptions, text_encoding_option
from common.cli.yaml_file import Section, read_yaml
from common.data.dropped import max_bad_share_option
from common.io.files import user_path
from common.io.text import parse_json
from common.score.inputs import ScoreFlags
from muse_sft.compat import flags as refusals
from muse_sft.compat.flags import IdleFlags
from muse_sft.data.template import AUTO, FORMATS, LOSS_SCALES, MODEL_TYPES

STRATEGIES = ("no", "steps", "epoch")
SCHEDULES = ("cosine", "cosine_with_min_lr", "linear", "constant", "constant_with_warmup")
DTYPES = ("bfloat16", "float16", "float32")
REPORTERS = ("tensorboard", "none", "all", "wandb", "swanlab", "comet_ml", "mlflow", "comet")
MAX_SEED = 2**32 - 1
LORA_LEARNING_RATE = 1e-4
SIMPO_BETA = 2.0
# Each method, with the flags that only some have.
RLHF_TYPES = {
    "dpo": ("label_smoothing", "rpo_alpha"),
    "orpo": (),
    "simpo": ("label_smoothing", "simpo_gamma", "cpo_alpha"),
}
LORA_FLAGS = (
    *("lora_rank", "lora_alpha", "lora_dropout", "use_rslora"),
    *("target_modules", "target_regex", "modules_to_save", "train_audio_tokens"),
)
FREEZING_FLAGS = (
    *("freeze_parameters", "freeze_parameters_regex", "freeze_parameters_ratio"),
    *("trainable_parameters", "trainable_parameters_regex"),
)


@dataclass(frozen=True)
class DataFlags:
    """The model, the data and the labels."""

    model: str = option(
        REQUIRED, "A Hugging Face folder, or a hub id. With --adapters it may be left out.", value="MODEL"
    )
    dataset: tuple[str, ...] = option(
        REQUIRED, "Files, folders, patterns or hub ids. NAME:SUBSET@SPLIT#N takes N rows of that split.", value="DATA"
    )
    model_type: str | None = option(None, "Selects the template. Default: from config.json.", choices=MODEL_TYPES)
    template: str | None = option(
        None, "The chat format; auto runs the model's Jinja template. Default: the model's.", choices=(AUTO, *FORMATS)
    )
    chat_template: Path | None = option(None, "A Jinja template to use, and to save, in place of the model's own.")
    use_chat_template: bool = option(True, "false trains on plain documents, as `swift pt` does.")
    system: str | None = option(
        None, "The system text of rows without one, or a .txt file that holds it.", value="TEXT"
    )
    loss_scale: str = option("default", "Which tokens have loss.", choices=LOSS_SCALES)
    add_non_thinking_prefix: bool = option(True, "Put an empty think block before each reply (template qwen3).")
    control_tokens: str = option(
        "text", "Whether <|im_end|> and its like inside a message are text or tokens.", choices=("text", "tokens")
    )
    new_special_tokens: tuple[str, ...] = option(
        (), "Tokens to add to the vocabulary, or a .txt file of them.", value="TOKEN"
    )
    max_length: int | None = option(None, "Tokens in a row. Default: the model's limit.", least=2, value="TOKENS")
    truncation_strategy: str = option(
        "delete",
        "A longer row is dropped, or cut on that side. Plain documents are by default split into several rows.",
        choices=("delete", "right", "left", "split"),
    )
    columns: str | None = option(None, 'Renames columns, as JSON: {"old": "new"}.', value="JSON")
    strict: bool = option(False, "A malformed row is an error, instead of being dropped and counted.")
    max_bad_share: float | None = max_bad_share_option()
    text_encoding: str = text_encoding_option()
    data_seed: int = option(42, "Seeds the order, the split and PATH#N.", least=0, most=MAX_SEED)
    dataset_num_proc: int = option(1, "Processes that tokenise.", least=1, value="N")
    cache_dir: Path | None = option(None, "Where tokenised data is kept. Training's default is OUTPUT_DIR/cache.")
    adapters: tuple[str, ...] = option(
        (), "A LoRA checkpoint to put on the model. Training goes on with it.", value="DIR"
    )
    model_name: tuple[str, ...] = option((), "Fills {{NAME}} in the data: one name, or a Chinese and an English one.")
    model_author: tuple[str, ...] = option((), "Fills {{AUTHOR}} likewise.", value="NAME")
    agent_template: str | None = option(None, "The format of tools. Default: hermes for ChatML.", choices=("hermes",))
    chat_layout: str = option(
        "swift", "Whose text to follow where swift and Qwen's own chat templates differ.", choices=("swift", "model")
    )
    rope_scaling: str | None = option(
        None, "Stretches RoPE for a longer context: yarn, linear, or config.json's object.", value="KIND|JSON"
    )
    max_model_len: int | None = option(None, "That longer context.", least=2, value="TOKENS")


@dataclass(frozen=True)
class TrainFlags:
    """Training."""

    train_type: str = option(
        "full", "full or lora. A flag of LoRA implies lora.", aliases=["--tuner_type"], value="full|lora"
    )
    val_dataset: tuple[str, ...] = option((), "Validation data, named as for --dataset.", value="DATA")
    split_dataset_ratio: float = option(0.0, "Without --val_dataset: the share held out.", least=0, most=1)
    dataset_shuffle: bool = option(True, "Shuffle the rows once.")
    train_dataloader_shuffle: bool = option(True, "Shuffle the rows again in each epoch.")
    dataloader_drop_last: bool = option(False, "Leave out an epoch's last batch if it is short.")
    dataloader_num_workers: int = option(
        1, "Loader processes a rank; more than 2 are never needed.", least=0, value="N"
    )
    packing: bool = option(False, "Fill each row with whole samples. The batch size then counts such rows.")
    num_train_epochs: float = option(3.0, "Epochs.", least=0)
    max_steps: int = option(-1, "Steps, if above 0, instead of epochs.")
    per_device_train_batch_size: int = option(1, "Rows in a micro-batch.", least=1, value="ROWS")
    per_device_eval_batch_size: int = option(1, "Rows in a validation batch.", least=1, value="ROWS")
    gradient_accumulation_steps: int | None = option(None, "Micro-batches a rank. Default: 16 rows a step.", least=1)
    average_tokens_across_devices: bool = option(True, "Only true: the loss is the token mean of the whole step.")
    learning_rate: float = option(1e-5, "The peak lr. Under LoRA the default is 1e-4.", least=0, value="LR")
    lr_scheduler_type: str = option("cosine", "The lr schedule.", choices=SCHEDULES)
    lr_scheduler_kwargs: str | None = option(
        None, 'For cosine_with_min_lr: {"min_lr": X} or {"min_lr_rate": X}.', value="JSON"
    )
    warmup_ratio: float = option(0.0, "The share of steps that warm up.", least=0, most=1)
    warmup_steps: int = option(0, "Warm-up steps; above 0 it wins over the ratio.", least=0)
    optim: str = option("adamw_torch", "The optimizer.", choices=("adamw_torch", "adamw_torch_fused"))
    adam_beta1: float = option(0.9, "AdamW's first decay.", least=0, most=0.999999)
    adam_beta2: float = option(0.95, "AdamW's second decay.", least=0, most=0.999999)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", least=1e-30)
    weight_decay: float = option(0.1, "On every matrix, the embedding included.", least=0)
    max_grad_norm: float = option(1.0, "Clips the gradient's norm; 0 is off.", least=0)
    seed: int = option(42, "Seeds dropout and the rows of new tokens.", least=0, most=MAX_SEED)
    torch_dtype: str | None = option(None, "The type of saved weights. Default: config.json's.", choices=DTYPES)
    bf16: bool = option(False, "Compute in bf16, as --precision bf16.")
    fp16: bool = option(False, "Compute in fp16, as --precision fp16.")
    use_cpu: bool = option(False, "Leave the GPUs alone.")
    gradient_checkpointing: bool | None = option(
        None, "Activation checkpointing. Default: on if the run would not fit in GPU memory."
    )
    deepspeed: str | None = option(
        None, "zero0 to zero3, or a JSON file. It sets how much --engine auto shards at least.", value="STAGE"
    )
    output_dir: Path | None = option(None, "Holds the run folders. Default: output/MODEL.")
    add_version: bool = option(True, "Write into OUTPUT_DIR/vN-DATE-TIME, not OUTPUT_DIR itself.")
    save_strategy: str = option("steps", "When to save a checkpoint.", choices=STRATEGIES)
    save_steps: float = option(500, "Steps between checkpoints; below 1, a share of all steps.")
    save_total_limit: int | None = option(None, "Checkpoints to keep. The best and the last always stay.", value="N")
    save_only_model: bool = option(False, "No optimizer in checkpoints. The run can be resumed all the same.")
    eval_strategy: str | None = option(None, "When to validate. Default: as --save_strategy.", choices=STRATEGIES)
    eval_steps: float | None = option(None, "Steps between validations. Default: as --save_steps.")
    logging_steps: float = option(5, "Steps between log lines; step 1 always has one.")
    logging_dir: Path | None = option(None, "TensorBoard's folder. Default: runs/ in the run folder.")
    report_to: tuple[str, ...] = option(("tensorboard",), "Trackers; not swanlab or mlflow.", choices=REPORTERS)
    resume_from_checkpoint: Path | None = option(
        None, "A checkpoint to go on from. A plain rerun needs no flag.", value="DIR"
    )
    resume_only_model: bool = option(False, "Take that checkpoint's weights and step, with a new optimizer.")
    ignore_data_skip: bool = option(False, "With --resume_only_model: start at step 0.")
    target_regex: str | None = option(None, "The layers that get an adapter, as a pattern of their whole names.")
    modules_to_save: tuple[str, ...] = option(
        (), "Modules that train whole, such as embed_tokens lm_head all-norm.", value="MODULE"
    )
    train_audio_tokens: bool = option(False, "Train the audio tokens' rows of embedding and head beside the adapters.")
    freeze_parameters: tuple[str, ...] = option(
        (), "Without LoRA: freezes the tensors whose names start so.", value="PREFIX"
    )
    freeze_parameters_regex: str | None = option(None, "Freezes those whose names hold this pattern.")
    freeze_parameters_ratio: float = option(0.0, "Freezes this share, from the embedding on.", least=0, most=1)
    trainable_parameters: tuple[str, ...] = option(
        (), "Tensors whose names start so train all the same.", value="PREFIX"
    )
    trainable_parameters_regex: str | None = option(None, "So do those whose names hold this pattern.")
    packing_length: int | None = option(None, "Tokens in a packed row. Default: --max_length.", least=2, value="TOKENS")
    neftune_noise_alpha: float = option(0.0, "NEFTune: the size of the noise on the embeddings; 0 is off.", least=0)
    eval_on_start: bool = option(False, "Validate and score before the first step too.")
    eval_samples: int = option(
        0, "Log greedy replies to this many rows at each validation.", least=0, most=1024, value="ROWS"
    )
    max_new_tokens: int | None = option(None, "Tokens in such a reply. Default: twice the row's own.", least=1)
    early_stop_interval: int | None = option(
        None, "Stop after this many checkpoints without a better loss.", least=1, value="CHECKPOINTS"
    )
    load_best_model_at_end: bool = option(False, "The run folder stands for its best checkpoint, not its last.")
    run_name: str | None = option(None, "The run's name in W&B and Comet.")
    fsdp: str | None = option(None, "Any value means --engine fsdp. A file's settings are not read.", value="ANY")
    pretrain_data: tuple[str, ...] = option(
        (), "Documents or token files (.bin) to mix in, against forgetting. Not with rlhf.", value="DATA"
    )
    pretrain_mix_ratio: float = option(0.3, "The share of the rows that come from them.", least=0, most=0.99)
    pretrain_length: int | None = option(
        None, "Tokens in such a row. Default: as in the average row of --dataset.", least=2, value="TOKENS"
    )


@dataclass(frozen=True)
class RlhfFlags:
    """Preference tuning."""

    rlhf_type: str = option("dpo", "The method.", choices=RLHF_TYPES)
    beta: float = option(
        0.1, "Scales the rewards; for orpo, weighs the odds ratio. For simpo the default is 2.", least=0
    )
    label_smoothing: float = option(0.0, "dpo, simpo: the chance that a pair is labelled wrongly.", least=0, most=0.5)
    rpo_alpha: float | None = option(None, "dpo: the weight of the chosen replies' cross-entropy.", least=0)
    simpo_gamma: float = option(1.0, "simpo: the margin that the rewards should have.", least=0)
    cpo_alpha: float = option(1.0, "simpo: the weight of the chosen replies' cross-entropy; the paper has 0.", least=0)
    nll_on_prompt: bool = option(False, "That cross-entropy covers the prompt too, as in TRL's ORPOTrainer.")
    ref_model: str | None = option(None, "dpo: the reference. Default: --model, without --adapters.", value="MODEL")
    ref_adapters: str | None = option(None, "dpo: a LoRA checkpoint to put on the reference.", value="DIR")
    loss_type: str | None = option(None, "Only each method's own is implemented.", choices=("sigmoid", "simpo"))

    @property
    def nll_weight(self) -> float:
        """Of the chosen replies' cross-entropy in the loss."""
        return {"dpo": self.rpo_alpha or 0.0, "orpo": 1.0, "simpo": self.cpo_alpha}[self.rlhf_type]


@dataclass(frozen=True)
class Flags:
    """A whole `swift sft` command, or with `rlhf` one of `swift rlhf`."""

    data: DataFlags
    train: TrainFlags
    lora: LoraOptions
    idle: IdleFlags
    options: RunOptions
    warnings: tuple[str, ...] = ()
    rlhf: RlhfFlags | None = None
    scores: ScoreFlags = ScoreFlags()

    @property
    def values(self) -> dict[str, Any]:
        """The trainer's own flags as JSON."""
        return as_data(self.data, self.train, self.lora, self.scores, *([self.rlhf] if self.rlhf else []))

    @property
    def output_dir(self) -> Path:
        assert self.train.output_dir
        return self.train.output_dir

    @property
    def cache_dir(self) -> Path:
        return self.data.cache_dir or self.output_dir / "cache"

    @property
    def pack_length(self) -> int | None:
        """The tokens in a packed row; None without --packing."""
        return (self.train.packing_length or self.data.max_length) if self.train.packing else None

    def run_options(self, options: RunOptions, dtype: str) -> RunOptions:
        """The `options` with the precision of swift's flags and the weights' `dtype`, unless --precision is set."""
        if options.precision != "auto":
            return options
        if self.train.bf16:
            return replace(options, precision="bf16")
        if self.train.fp16 or self.train.torch_dtype == "float16":
            return replace(options, precision="fp16")
        return replace(options, precision="fp32") if dtype == "float32" else options

    def notices(self) -> list[str]:
        """A line for each flag that was given and has no effect."""
        lines = list(self.warnings)
        for field in fields(self.idle):
            if getattr(self.idle, field.name) is not None:
                lines.append(f"--{field.name} has no effect. {field.metadata['help']}")
        for name in self.train.report_to:
            if name not in CHOICES:
                lines.append(f"--report_to {name} has no effect. Use tensorboard, wandb or comet.")
        return lines


def json_flag(name: str, text: str | None) -> dict[str, Any]:
    """The JSON object that the flag `name` holds; empty if it is unset."""
    value = parse_json(text, Path(f"--{name}")) if text else {}
    if not isinstance(value, dict):
        raise UserError(f"--{name} is {text}, but must be a JSON object.")
    return value


def lr_floor(flags: TrainFlags) -> float:
    """The minimum lr, at which the schedule ends, as a fraction of the peak lr."""
    given = json_flag("lr_scheduler_kwargs", flags.lr_scheduler_kwargs)
    if flags.lr_scheduler_type != "cosine_with_min_lr":
        if given:
            raise UserError(
                f"--lr_scheduler_kwargs is not implemented for --lr_scheduler_type {flags.lr_scheduler_type}."
            )
        return 0.0
    if list(given) not in (["min_lr"], ["min_lr_rate"]):
        raise UserError("""cosine_with_min_lr needs --lr_scheduler_kwargs '{"min_lr": X}' or '{"min_lr_rate": X}'.""")
    ((key, value),) = given.items()
    floor = convert(value, float, f"--lr_scheduler_kwargs: {key}")
    if key == "min_lr":
        floor /= flags.learning_rate or 1
    if not 0 <= floor <= 1:
        raise UserError(f"--lr_scheduler_kwargs: {key} is {value}, which is below 0 or above the peak lr.")
    return floor


def data_flags(given: argparse.Namespace, *sections: Mapping[str, Any]) -> DataFlags:
    """The data flags, as `build` gives them. An adapter names its own base, so --adapters may stand in for --model."""
    adapters = build(DataFlags, given, *sections, refusals.STAND_INS).adapters
    if len(adapters) > 1:
        raise UserError("--adapters takes one adapter. muse_sft.merge folds another into the model first.")
    defaults = {"model": adapters[0]} if adapters else {}
    if not build(DataFlags, given, *sections, refusals.STAND_INS).use_chat_template:
        defaults["truncation_strategy"] = "split"
    flags = build(DataFlags, given, *sections, defaults)
    if flags.truncation_strategy == "split" and flags.use_chat_template:
        raise UserError("--truncation_strategy split is for plain documents. It needs --use_chat_template false.")
    if flags.chat_template and flags.template not in (None, AUTO):
        raise UserError(f"--chat_template and --template {flags.template} are two formats. Choose one.")
    if flags.max_model_len and not flags.rope_scaling:
        raise UserError("--max_model_len needs --rope_scaling. To limit rows, use --max_length.")
    if len(flags.model_name) > 2 or len(flags.model_author) > 2:
        raise UserError("--model_name and --model_author take one or two values. Put a name with spaces in quotes.")
    return flags


def pair_flags(given: argparse.Namespace, rlhf_type: str, *sections: Mapping[str, Any]) -> DataFlags:
    """The data flags for preference pairs. As in swift, only ORPO has loss on the replies before the last."""
    defaults = {"loss_scale": "default" if rlhf_type == "orpo" else "last_round", "truncation_strategy": "delete"}
    flags = data_flags(given, *sections, defaults)
    if flags.loss_scale == "all" or "hermes" in flags.loss_scale:
        raise UserError(f"--loss_scale {flags.loss_scale} is not implemented for pairs. Use last_round or default.")
    if flags.truncation_strategy == "split":
        raise UserError("--truncation_strategy split is not implemented for pairs. Use delete, left or right.")
    return flags


def _read_config_file(path: Path) -> Section:
    section = read_yaml(path)
    for key, value in section.items():
        if isinstance(value, dict):
            section[key] = json.dumps(value, default=str)
        elif value is False and str(key).endswith("_strategy"):  # YAML reads a bare `no` as false
            section[key] = "no"
    return section


def _interval_problems(flags: TrainFlags, validates: bool) -> Iterator[str]:
    intervals = {"logging_steps": flags.logging_steps}
    if flags.save_strategy == "steps":
        intervals["save_steps"] = flags.save_steps
    if validates and flags.eval_strategy == "steps":
        assert flags.eval_steps is not None
        intervals["eval_steps"] = flags.eval_steps
    for name, value in intervals.items():
        if value <= 0 or (value > 1 and value % 1):
            yield f"--{name} is {value:g}, but must be a whole number of steps, or a share between 0 and 1."


def _problems(data: DataFlags, flags: TrainFlags, scores: ScoreFlags) -> Iterator[str]:
    """Values that are not implemented, and flags that contradict each other."""
    if flags.train_type not in ("full", "lora"):
        yield f"--train_type {flags.train_type} is not implemented. Use --train_type lora or full."
    if not flags.average_tokens_across_devices:
        yield "--average_tokens_across_devices false is not implemented. Leave it out: the loss is the step's mean."
    if flags.bf16 and flags.fp16:
        yield "--bf16 and --fp16 are both true. Choose one."
    if not flags.num_train_epochs and flags.max_steps <= 0:
        yield "--num_train_epochs is 0, so nothing would be trained."
    if flags.resume_only_model and not flags.resume_from_checkpoint:
        yield "--resume_only_model needs --resume_from_checkpoint."
    if flags.ignore_data_skip and not flags.resume_only_model:
        yield "--ignore_data_skip is implemented only with --resume_only_model."
    if flags.eval_samples and data.loss_scale == "all":
        yield "--eval_samples finds a prompt's end by its labels, so it cannot run with --loss_scale all."
    if data.rope_scaling and flags.train_type == "lora":
        yield "--rope_scaling would be lost, as an adapter has no config.json. Put it into that of a copy of the model."

    has_val_data = bool(flags.val_dataset or flags.split_dataset_ratio)
    has_scores = bool(scores.text or scores.tasks or scores.prompts)
    yield from _interval_problems(flags, has_val_data or has_scores)
    if flags.eval_on_start and not (has_val_data or has_scores):
        yield "--eval_on_start needs --val_dataset or --split_dataset_ratio, or else --text, --tasks or --prompts."
    if has_scores and flags.eval_strategy == "no" and not flags.eval_on_start:
        yield "--text, --tasks and --prompts are scored at each validation, and there is none. Set --eval_strategy."
    for name in ("eval_samples", "early_stop_interval", "load_best_model_at_end"):
        if getattr(flags, name) and not has_val_data:
            yield f"--{name} needs --val_dataset or --split_dataset_ratio."
    for name in ("early_stop_interval", "load_best_model_at_end"):
        if getattr(flags, name) and not _validates_each_checkpoint(flags):
            yield (
                f"--{name} compares checkpoints, so each must be validated. "
                "Give --eval_strategy and --save_strategy one value, and make --save_steps a multiple of --eval_steps."
            )


def _rlhf_problems(flags: RlhfFlags, train: TrainFlags) -> Iterator[str]:
    method = flags.rlhf_type
    if method != "dpo" and (flags.ref_model or flags.ref_adapters):
        yield f"--rlhf_type {method} has no reference. Leave out --ref_model and --ref_adapters."
    if flags.loss_type not in (None, {"dpo": "sigmoid", "simpo": "simpo"}.get(method)):
        yield f"--loss_type {flags.loss_type} is not implemented for --rlhf_type {method}. Leave it out."
    if not flags.beta and not flags.nll_weight:
        yield "--beta is 0, so nothing would be learnt."
    if train.pretrain_data:
        yield "--pretrain_data is implemented only for muse_sft.train."


def _rlhf_warnings(flags: RlhfFlags, data: DataFlags, named: Collection[str]) -> Iterator[str]:
    for name in dict.fromkeys(name for names in RLHF_TYPES.values() for name in names):
        if name in named and name not in RLHF_TYPES[flags.rlhf_type]:
            yield f"--{name} has no effect with --rlhf_type {flags.rlhf_type}."
    if flags.nll_on_prompt and not flags.nll_weight:
        yield "--nll_on_prompt has no effect, as the loss has no cross-entropy."
    if "lora_dropout" in named:
        yield "--lora_dropout has no effect: as in swift, preference tuning runs without dropout."
    if flags.rlhf_type == "dpo" and data.adapters and not (flags.ref_model or flags.ref_adapters):
        yield f"As in swift, the reference has no adapter. --ref_adapters {data.adapters[0]} would give it this one."


def _validates_each_checkpoint(flags: TrainFlags) -> bool:
    if flags.save_strategy != flags.eval_strategy or flags.save_strategy == "no":
        return False
    if flags.save_strategy == "epoch" or flags.save_steps == flags.eval_steps:
        return True
    eval_steps = flags.eval_steps or 0
    return eval_steps >= 1 and flags.save_steps % eval_steps == 0


def _with_defaults(train: TrainFlags, data: DataFlags, named: Collection[str]) -> TrainFlags:
    """Fills in the defaults that depend on other flags. `named` are the flags that were given."""
    if "train_type" not in named and any(name in named for name in (*LORA_FLAGS, "adapters")):
        train = replace(train, train_type="lora")
    if "learning_rate" not in named and train.train_type == "lora":
        train = replace(train, learning_rate=LORA_LEARNING_RATE)
    return replace(
        train,
        output_dir=train.output_dir or Path("output", user_path(data.model).absolute().name),
        eval_strategy=train.eval_strategy or train.save_strategy,
        eval_steps=train.save_steps if train.eval_steps is None else train.eval_steps,
        split_dataset_ratio=0.0 if train.val_dataset else train.split_dataset_ratio,
    )


def _warnings(train: TrainFlags, named: Collection[str]) -> Iterator[str]:
    if "train_type" not in named and train.train_type == "full":
        yield "--train_type is not given, so every weight trains. swift's default is lora."
    for name in FREEZING_FLAGS if train.train_type == "lora" else LORA_FLAGS:
        if name in named:
            yield f"--{name} has no effect with --train_type {train.train_type}."
    if "packing_length" in named and not train.packing:
        yield "--packing_length has no effect without --packing true."
    if train.deepspeed:
        engine = refusals.lowest_engine(train.deepspeed)
        read = "" if train.deepspeed in refusals.ZERO else " Only zero_optimization is read from that file."
        runs_as = f"the fastest engine that fits, from {engine} up"
        yield f"--deepspeed {train.deepspeed} runs as {runs_as}. Nothing is offloaded.{read}"
    if train.fsdp:
        yield f"--fsdp {train.fsdp} runs as --engine fsdp, unless --engine is given. Nothing is offloaded to the host."


def read_flags(description: str | None, argv: Sequence[str] | None, command: str = "train") -> Flags:
    """The flags of the command `train` or `rlhf`."""
    own = (RlhfFlags,) if command == "rlhf" else ()
    classes = (*own, DataFlags, TrainFlags, LoraOptions, ScoreFlags, RunOptions, IdleFlags)
    parser = Parser(f"muse_sft.{command}", description, *classes)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these flags. The command line wins.")
    given, leftover = parser.parse_known_args(argv)
    section = _read_config_file(user_path(given.config)) if given.config else Section()
    if "tuner_type" in section and "train_type" not in section:  # its name since swift 4
        section["train_type"] = section.pop("tuner_type")

    # Gather all that is wrong before anything is refused.
    problems = refusals.unknown_flags(refusals.leftover_flags(leftover), section, keys_of(*classes))
    problems += refusals.take_bad_values(classes, given, section)
    named = {*vars(given), *section}
    rlhf = build(RlhfFlags, given, section) if own else None
    if rlhf and rlhf.rlhf_type == "simpo" and "beta" not in named:
        rlhf = replace(rlhf, beta=SIMPO_BETA)
    try:
        data = pair_flags(given, rlhf.rlhf_type, section) if rlhf else data_flags(given, section)
    except UserError as error:
        refusals.refuse([*problems, str(error)])
        raise
    train = _with_defaults(build(TrainFlags, given, section), data, named)
    scores = build(ScoreFlags, given, section)
    for name in ("pretrain_mix_ratio", "pretrain_length"):
        if name in named and getattr(train, name) and not train.pretrain_data:
            problems.append(f"--{name} needs --pretrain_data.")
    refusals.refuse([*problems, *_problems(data, train, scores), *(_rlhf_problems(rlhf, train) if rlhf else ())])

    lr_floor(train)

    options = build(RunOptions, given, section)
    if options.recompute is None:
        options = replace(options, recompute=train.gradient_checkpointing)
    if train.fsdp and "engine" not in named:
        options = replace(options, engine="fsdp")
    lora = build(LoraOptions, given, section)
    return Flags(
        data=data,
        train=train,
        lora=replace(lora, lora_dropout=0.0) if rlhf else lora,
        idle=build(IdleFlags, given, section),
        options=options,
        warnings=(*_warnings(train, named), *(_rlhf_warnings(rlhf, data, named) if rlhf else ())),
        rlhf=rlhf,
        scores=scores,
    )
