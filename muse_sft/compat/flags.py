"""The flags of swift that have no effect here, and those that are refused. One message names all of those."""

from __future__ import annotations

import argparse
import copy
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.cli.errors import UserError, nearest
from common.cli.flags import build, keys_of, option
from common.cli.yaml_file import Section
from common.io.files import user_path
from common.io.text import read_json_object

TEXT_ONLY = "These models have no vision tower."
OWN_LOADER = "The loader needs no tuning."


def _idle(reason: str) -> Any:
    return option(None, reason, idle=True)


@dataclass(frozen=True)
class IdleFlags:
    """The flags that are accepted with a notice, because they change nothing that is learnt."""

    attn_impl: str | None = _idle("Attention always runs on fused kernels.")
    use_liger_kernel: bool | None = _idle("The kernels are fused already.")
    padding_free: bool | None = _idle("Rows are never padded.")
    use_logits_to_keep: bool | None = _idle("The head always runs at labelled positions only.")
    lazy_tokenize: bool | None = _idle("Data is tokenised once, into a cache on disk.")
    load_from_cache_file: bool | None = _idle("The cache is keyed on content, so it is always safe to use.")
    check_model: bool | None = _idle("Nothing is checked online.")
    use_hf: bool | None = _idle("A hub id always means Hugging Face.")
    ddp_timeout: int | None = _idle("See --peer_seconds.")
    streaming: bool | None = _idle("The whole data set is fetched, tokenised to disk and shuffled first.")
    shuffle_buffer_size: int | None = _idle("All rows are shuffled.")
    val_dataset_shuffle: bool | None = _idle("The validation loss does not depend on the order.")
    remove_unused_columns: bool | None = _idle("Columns that are not used are counted, and left out.")
    packing_num_proc: int | None = _idle("One process packs, in seconds.")
    dataloader_pin_memory: bool | None = _idle(OWN_LOADER)
    dataloader_persistent_workers: bool | None = _idle(OWN_LOADER)
    dataloader_prefetch_factor: int | None = _idle(OWN_LOADER)
    gradient_checkpointing_kwargs: str | None = _idle("Checkpointing is never reentrant.")
    use_cce: bool | None = _idle("The loss is computed in chunks already.")
    tuner_backend: str | None = _idle("LoRA is built in, and writes PEFT's files.")
    torch_compile: bool | None = _idle("The kernels are fused already.")
    tf32: bool | None = _idle("--precision decides the type of the matmuls.")
    torch_empty_cache_steps: int | None = _idle("The allocator keeps its memory.")
    ddp_backend: str | None = _idle("The device decides.")
    ddp_find_unused_parameters: bool | None = _idle("Every parameter that trains is used.")
    zero_hpz_partition_size: int | None = _idle("--engine hsdp shards within each node.")
    max_shard_size: str | None = _idle("Shards have up to 5 GB.")
    create_checkpoint_symlink: bool | None = _idle("A run folder stands for its last or best checkpoint.")
    save_on_each_node: bool | None = _idle("All nodes must see the output folder.")
    disable_tqdm: bool | None = _idle("Training prints lines, and no progress bar.")
    freeze_vit: bool | None = _idle(TEXT_ONLY)
    freeze_aligner: bool | None = _idle(TEXT_ONLY)
    vit_gradient_checkpointing: bool | None = _idle(TEXT_ONLY)
    max_pixels: int | None = _idle(TEXT_ONLY)
    swanlab_project: str | None = _idle("SwanLab is not logged to.")
    swanlab_exp_name: str | None = _idle("SwanLab is not logged to.")


class Missing(NamedTuple):
    """Flags of swift's that have no implementation here."""

    names: str  # a regular expression
    advice: str  # the nearest thing that works
    harmless: tuple[str, ...] = ()  # the values that ask for what happens anyway


# The engine that each name of --deepspeed asks for at least. Stage 3 is to make a model fit, as --engine auto does.
ZERO = {
    "zero0": "ddp",
    "zero1": "zero1",
    "zero2": "zero1",
    "zero3": "ddp",
    "zero2_offload": "fsdp",
    "zero3_offload": "fsdp",
}
OFF = ("false", "none")
USE_LORA = "Plain --train_type lora works."
PAIRS_ONLY = "muse_sft.rlhf has the methods that learn from pairs: dpo, orpo and simpo."
MISSING = (
    Missing("use_dora", USE_LORA, OFF),
    Missing("init_weights|init_lora_weights", "Adapters start as in plain LoRA; leave the flag out.", ("true",)),
    Missing("lora_bias", "--modules_to_save trains whole layers.", ("none",)),
    Missing("lora_dtype", "Adapters are fp32; leave the flag out.", ("float32", "none")),
    Missing("lorap_lr_ratio", "A and B share --learning_rate.", ("none",)),
    Missing(r"(lora_ga|adalora|boft|vera|reft|fourier|llamapro)_\w+|adapter_(act|length)|target_parameters", USE_LORA),
    Missing(r"use_galore|galore_\w+|lisa_\w+", "--train_type lora also saves memory.", (*OFF, "0")),
    Missing(r"(quant|bnb|hqq)_\w+", "Without it, LoRA holds the base in 16 bits; --engine fsdp shards that.", OFF),
    Missing("rlhf_type|ref_(model|adapters)|beta|(rpo|cpo)_alpha|simpo_gamma", "It is a flag of muse_sft.rlhf."),
    Missing(
        "ld_alpha|discopop_tau|loss_weights|f_divergence_type|reference_free", "Plain DPO and --rpo_alpha work.", OFF
    ),
    Missing(r"(un)?desirable_weight|reward_\w+|teacher_\w+|use_vllm|vllm_\w+|num_generations", PAIRS_ONLY, OFF),
    Missing("ref_model_(type|revision)", "Name the reference's folder by --ref_model."),
    Missing("disable_dropout|precompute_ref_log_probs", "muse_sft.rlhf always does so.", ("true",)),
    Missing("task_type", "Only causal_lm works.", ("causal_lm",)),
    Missing("sequence_parallel_size", "--gradient_checkpointing true makes long rows fit.", ("1",)),
    Missing("deepspeed_autotp_size|device_map|max_memory", "--engine fsdp spreads a model over GPUs.", ("none",)),
    Missing("cached_(val_)?dataset", "Name the data by --dataset; --cache_dir keeps it tokenised."),
    Missing("interleave_prob|stopping_strategy", "PATH#N sets each data set's share."),
    Missing("external_plugins|custom_register_path|custom_dataset_info|callbacks", "--columns maps a data set."),
    Missing("loss_type", "The loss is cross-entropy, weighted by --loss_scale.", ("loss_scale", "cross_entropy")),
    Missing("enable_(dft|eaft)_loss|eaft_alpha", "The loss is cross-entropy, weighted by --loss_scale.", OFF),
    Missing("enable_channel_loss|channels?(_list)?", "muse_sft.evaluate gives the loss of each file.", OFF),
    Missing("is_binary_loss_scale", "A message's weight always counts; leave the flag out.", OFF),
    Missing("predict_with_generate", "--eval_samples N logs replies at each validation.", OFF),
    Missing(r"eval_(use_evalscope|dataset\w*|limit|generation_config)", "Run EvalScope on a checkpoint.", OFF),
    Missing("metric_for_best_model", "The best checkpoint has the lowest eval_loss.", ("loss", "eval_loss")),
    Missing("greater_is_better", "The best checkpoint has the lowest eval_loss.", OFF),
    Missing("template_backend", "--template auto runs the model's Jinja template.", ("swift",)),
    Missing("response_prefix", "--add_non_thinking_prefix decides how replies start.", ("",)),
    Missing("disable_ignore_empty_think", "Use --loss_scale ignore_empty_think.", ("true",)),
    Missing("group_by_length", "Rows are never padded, so it would save nothing.", OFF),
    Missing("packing_strategy", "Only binpack works.", ("binpack",)),
    Missing("max_epochs", "Use --num_train_epochs."),
    Missing("label_smoothing_factor", "--neftune_noise_alpha also regularises.", ("0", "0.0")),
    Missing("freeze_llm", "That would leave nothing to train.", OFF),
    Missing("logging_first_step|safe_serialization|save_safetensors|do_train", "It is always true.", ("true",)),
    Missing("logging_strategy", "Use --logging_steps.", ("steps",)),
    Missing("acc_strategy", "Accuracy is by token.", ("token",)),
    Missing(r"push_to_hub|hub_\w+", "Upload a checkpoint with `hf upload`; HF_TOKEN is read for downloads.", OFF),
    Missing("model_revision", "Download that revision, and name its folder.", ("main", "master")),
    Missing("use_ray|ray_exp_name|device_groups", "NNODES, torchrun or srun start several nodes.", OFF),
)
# For a value that is no choice of a flag that we have.
OTHER_VALUES = {
    "template": "auto runs the model's own. For a base model, use chatml with --modules_to_save embed_tokens lm_head.",
    "optim": "--train_type lora needs less memory for Adam.",
}
STAND_INS = {"model": "any", "dataset": "any"}  # for the required flags, while another is checked


def lowest_engine(deepspeed: str | None) -> str:
    """The engine that a value of --deepspeed, a stage's name or a JSON file, asks for at least."""
    if not deepspeed or deepspeed in ZERO:
        return ZERO[deepspeed or "zero0"]
    path = user_path(deepspeed)
    if not path.is_file():
        raise UserError(f"--deepspeed {deepspeed} is neither a stage nor a file.{nearest(deepspeed, ZERO)}")
    zero = read_json_object(path, 2**20).get("zero_optimization") or {}
    if not isinstance(zero, dict) or zero.get("stage", 0) not in range(4):
        raise UserError(f"{path}: zero_optimization must be an object with a stage from 0 to 3.")
    for section in (zero.get("offload_optimizer"), zero.get("offload_param")):
        if isinstance(section, dict) and section.get("device", "none") != "none":
            return "fsdp"
    return ZERO[f"zero{int(zero.get('stage', 0))}"]


def leftover_flags(words: Sequence[str]) -> dict[str, str]:
    """The words that the parser did not take, as each flag's value. A word before any flag has the name ""."""
    values: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            name = flag[2:].replace("-", "_")
            values[name] = [value] if equals else []
        else:
            values.setdefault(name, []).append(word)
    return {name: " ".join(parts) if parts else "true" for name, parts in values.items()}


def _refusal(name: str, value: object, known: Collection[str], place: str) -> str | None:
    """The refusal of a flag that we lack, or None if its value is harmless. `place` is its line, if it has one."""
    if not name:
        return f"unknown argument {value}."
    for names, advice, harmless in MISSING:
        if re.fullmatch(names, name):
            shown = f"--{name}" if name.endswith("_token") else f"--{name} {value}"  # a secret stays out of logs
            return None if str(value).lower() in harmless else f"{place}{shown} is not implemented. {advice}"
    if place:
        return f"{place}unknown key {name}.{nearest(name, known)}"
    return f"unknown flag --{name}.{nearest(f'--{name}', [f'--{flag}' for flag in known])}"


def unknown_flags(leftover: Mapping[str, str], section: Section, known: Collection[str]) -> list[str]:
    """A line for each flag and YAML key that is refused."""
    lines = [_refusal(name, value, known, "") for name, value in leftover.items()]
    for key, value in section.items():
        if key not in known:
            lines.append(_refusal(str(key), value, known, f"{section.where(key)}: "))
    return [line for line in lines if line]


def take_bad_values(classes: Sequence[Any], given: argparse.Namespace, section: Section) -> list[str]:
    """A line for each value that its flag cannot take. Those values are removed, so that the checks can go on."""
    lines = []
    for cls in classes:
        for name in [name for name in (*vars(given), *section) if name in keys_of(cls)]:
            try:
                if name in given:
                    build(cls, argparse.Namespace(**{name: getattr(given, name)}), STAND_INS)
                elif name in section:
                    alone = _only(section, name)
                    build(cls, None, alone, STAND_INS)
            except UserError as error:
                lines.append(f"{error} {OTHER_VALUES.get(name, '')}".strip())
                vars(given).pop(name, None)
                section.pop(name, None)
    return lines


def _only(section: Section, name: str) -> Section:
    """One key of a section, which still knows its line."""
    alone = copy.copy(section)
    for key in section:
        if key != name:
            del alone[key]
    return alone


def refuse(problems: Sequence[str]) -> None:
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        lines = [f"  {problem}" for problem in problems]
        raise UserError("\n".join([f"{len(problems)} things in this command cannot run:", *lines]))
