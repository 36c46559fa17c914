"""Builds the Job from swift's flags: the data, the model, the optimiser and its lr schedule, precision and engine."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.cli.errors import UserError, nearest
from common.cli.flags import as_data, convert
from common.cli.options import RunOptions
from common.cli.report_to import Service, chosen_trackers, services
from common.io.files import user_path
from common.io.text import read_json_object
from common.models import lora
from common.models.decoder import DecoderConfig, LanguageModel
from common.train.job import Job
from common.train.optim import Adam, Rate
from common.train.run import Run
from common.train.schedules import warmup_constant, warmup_cosine, warmup_linear
from muse_sft.data.feed import Songs
from muse_sft.data.tokenizer import Encoder
from muse_sft.data.training_data import DATA_KEYS, rows_were_read_again
from muse_sft.data.training_data import DEFAULT_STEP_ROWS as DEFAULT_STEP_ROWS
from muse_sft.data.training_data import make_feed as make_feed
from muse_sft.data.training_data import open_datasets as open_datasets
from muse_sft.settings import DataFlags, Flags, TrainFlags, json_flag
from muse_sft.tuning import Tuning, choose_tuning
from quintet_kernels import Plan

FEATURE_KEYS = {"LoRA's scale": "--train_type", "the length of a packed row": "--packing"}
MAX_LOADERS = 2  # a batch is a few reads from the cache, so more processes would only cost memory
# The names that --deepspeed takes: the ZeRO stage, and whether it offloads.
ZERO = {
    "zero0": (0, False),
    "zero1": (1, False),
    "zero2": (2, False),
    "zero3": (3, False),
    "zero2_offload": (2, True),
    "zero3_offload": (3, True),
}
STATE_BYTES = 18  # per parameter: fp32 value, gradient and two moments, and a 16-bit copy
REPLICATED_SHARE = 0.5  # the fraction of a device's memory that this state may fill before it is sharded


def _require_same_features(run: Run, identity: Mapping[str, Any]) -> None:
    """The core compares only the keys that both identities have, and these are there only while a feature is on."""
    before = run.earlier.get("identity")
    for key, flag in FEATURE_KEYS.items():
        if before and run.continues and (key in before) != (key in identity):
            advice = "Restore that, or start over with another output folder or --fresh."
            raise UserError(f"{run.folder} holds a run with another {flag}. {advice}")


def _banner(feed: Songs, tuning: Tuning) -> tuple[str, ...]:
    lines = list(tuning.remarks)
    if tuning.lora:
        lines.append(f"LoRA: {tuning.lora.describe()}")
    if tuning.frozen:
        lines.append(f"Frozen: {len(tuning.frozen)} tensors, from {tuning.frozen[0]} to {tuning.frozen[-1]}")
    if feed.packs is not None:
        lines.append(f"Packing: {len(feed.data):,} samples in {len(feed.packs):,} rows")
    return tuple(lines)


def make_job(
    run: Run, feed: Songs, encoder: Encoder, data: DataFlags, flags: TrainFlags, tuning: Tuning | None = None
) -> Job:
    """Everything that the shared loop needs for this run."""
    model = encoder.model
    tuning = tuning or choose_tuning(encoder, flags)
    config = tuning.config
    spec = tuning.lora
    settings = as_data(data, flags, run.options)
    steps = flags.max_steps
    if steps <= 0:
        steps = math.ceil(flags.num_train_epochs * feed.steps_an_epoch)
    optimizer = adam(flags, steps)

    # What a resumed run must match.
    identity = dict(as_data(config))
    if not flags.resume_from_checkpoint:
        identity["the checksum of --model"] = model.fingerprint()
    identity["the checksum of tokenizer and template"] = encoder.fingerprint()
    identity[DATA_KEYS] = [corpus.folder.name for corpus in feed.data.corpora]
    identity["the number of rows"] = len(feed.data.lengths)
    if rows_were_read_again(run, feed, encoder):
        run.log.warn("The run's cache is gone, and today's rules keep other rows than it had. It goes on with those.")
        del identity["the number of rows"]
    for name in ("data_seed", "dataset_shuffle", "train_dataloader_shuffle", "max_length", "truncation_strategy"):
        identity[name] = settings[name]
    identity |= tuning.identity()
    if feed.packs is not None:
        identity["the length of a packed row"] = flags.packing_length or data.max_length
    _require_same_features(run, identity)

    # Sizes for the estimates of memory and FLOPs.
    batch_size = feed.batch_size
    lengths = feed.data.lengths
    row_lengths = feed.row_lengths
    typical_length = float(np.average(lengths, weights=lengths))  # of the row that the average token is in
    samples_a_row = max(1, int(row_lengths.mean() / typical_length)) if flags.packing else 1

    def activation_bytes(plan: Plan, recompute: bool) -> int:
        most_tokens = int(np.sort(row_lengths)[-batch_size:].sum())
        ragged = batch_size > 1 or flags.packing
        if not spec:
            return config.activations(most_tokens, plan, recompute, ragged=ragged)
        frozen_head = lora.HEAD not in spec.saved
        base = config.activations(most_tokens, plan, recompute, ragged=ragged, frozen_head=frozen_head)
        return base + lora.activation_bytes(config, spec, most_tokens, recompute)

    def build(plan: Plan, recompute: bool) -> LanguageModel:
        module = tuning.build(plan, recompute)
        module.embedding_noise = flags.neftune_noise_alpha
        return module

    smaller_batch = ""
    if batch_size % 2 == 0:
        doubled = 2 * (flags.gradient_accumulation_steps or 1)
        smaller_batch = f"--per_device_train_batch_size {batch_size // 2} --gradient_accumulation_steps {doubled}"

    trackers = chosen_trackers(flags.report_to)
    tensorboard_dir = flags.logging_dir or run.folder / "runs"
    return Job(
        build=build,
        blocks=lambda module: list(module.layers),
        feed=feed,
        adam=optimizer,
        steps=steps,
        seed=flags.seed,
        identity=identity,
        settings=settings,
        batch=f"{feed.step_rows} rows, of {row_lengths.mean():,.0f} tokens on average",
        epochs=steps / feed.steps_an_epoch,
        activations=activation_bytes,
        smaller_batch=smaller_batch,
        flops=config.flops(typical_length) * (lora.FLOPS_SHARE if spec else 1),
        pretrained=tuning.first_weights,
        frozen=tuning.base_weights if spec else None,
        banner=_banner(feed, tuning),
        loader_workers=min(flags.dataloader_num_workers, MAX_LOADERS),
        board=tensorboard_dir if "tensorboard" in trackers else None,
        services=services(trackers, *(Service(name, run_name=flags.run_name) for name in trackers)),
        shapes=config.shapes(batch_size * samples_a_row, math.ceil(typical_length)),
        graphs=True,
    )


def interval(steps: float, total: int) -> int:
    """The steps between two logs, validations or saves. A value below 1 is a fraction of the `total` steps."""
    if steps < 1:
        return max(1, math.ceil(steps * total))
    return int(steps)


def rate_floor(t: TrainFlags) -> float:
    """The minimum lr, at which the schedule ends, as a fraction of the peak lr."""
    given = json_flag("lr_scheduler_kwargs", t.lr_scheduler_kwargs)
    if t.lr_scheduler_type != "cosine_with_min_lr":
        if given:
            raise UserError(f"--lr_scheduler_kwargs is not implemented for --lr_scheduler_type {t.lr_scheduler_type}.")
        return 0.0
    if list(given) not in (["min_lr"], ["min_lr_rate"]):
        raise UserError("""cosine_with_min_lr needs --lr_scheduler_kwargs '{"min_lr": X}' or '{"min_lr_rate": X}'.""")
    ((key, value),) = given.items()
    floor = convert(value, float, f"--lr_scheduler_kwargs: {key}")
    if key == "min_lr":
        floor /= t.learning_rate or 1
    if not 0 <= floor <= 1:
        raise UserError(f"--lr_scheduler_kwargs: {key} is {value}, which is below 0 or above the peak rate.")
    return floor


def schedule(t: TrainFlags, total: int) -> Rate:
    """The lr schedule that --lr_scheduler_type names, for a run of `total` steps."""
    kind = t.lr_scheduler_type
    floor = rate_floor(t)
    warmup = t.warmup_steps or math.ceil(t.warmup_ratio * total)

    def factor(done: int) -> float:
        if kind == "constant":
            return 1.0
        if kind == "constant_with_warmup":
            return warmup_constant(done, warmup)
        if kind == "linear":
            return warmup_linear(done, warmup, total)
        return warmup_cosine(done, warmup, total, floor)

    return lambda done: t.learning_rate * factor(done)


def adam(t: TrainFlags, total: int) -> Adam:
    """AdamW for a run of `total` steps. Matrices have weight decay; norms and biases have none."""

    def weight_decay(name: str, param: Tensor) -> float:
        return t.weight_decay if param.ndim > 1 else 0.0

    betas = (t.adam_beta1, t.adam_beta2)
    return Adam(rate=schedule(t, total), decay=weight_decay, betas=betas, eps=t.adam_epsilon, clip=t.max_grad_norm)


def _swift_precision(flags: TrainFlags, dtype: str) -> str:
    if flags.bf16:
        return "bf16"
    if flags.fp16 or flags.torch_dtype == "float16":
        return "fp16"
    if dtype == "float32":
        return "fp32"
    return "auto"


def run_options(flags: Flags, dtype: str) -> RunOptions:
    """Takes precision and activation checkpointing from swift's flags, unless Quintet's own flags set them."""
    options = flags.options
    if options.precision == "auto":
        options = replace(options, precision=_swift_precision(flags.train, dtype))
    if options.recompute is None:
        options = replace(options, recompute=flags.train.gradient_checkpointing)
    return options


def zero_stage(name: str) -> tuple[int, bool]:
    """The ZeRO stage of a --deepspeed value, and whether it offloads."""
    if name in ZERO:
        return ZERO[name]
    path = user_path(name)
    if not path.is_file():
        raise UserError(f"--deepspeed {name} is neither a stage nor a file.{nearest(name, ZERO)}")
    zero = read_json_object(path, 2**20).get("zero_optimization") or {}
    if not isinstance(zero, dict) or zero.get("stage", 0) not in range(4):
        raise UserError(f"{path}: zero_optimization must be an object with a stage from 0 to 3.")
    offloads = False
    for key in ("offload_optimizer", "offload_param"):
        section = zero.get(key)
        if isinstance(section, dict) and section.get("device", "none") != "none":
            offloads = True
    return zero.get("stage", 0), offloads


def choose_engine(flags: Flags, config: DecoderConfig, memory: int) -> tuple[str, list[str]]:
    """The engine for --deepspeed on a device of `memory` bytes, and the log lines that say why.

    ZeRO changes memory use and not results, so it becomes FSDP2 only where a faster engine would not fit.
    """
    name = flags.train.deepspeed
    if not name:
        return flags.options.engine, []
    stage, offloads = zero_stage(name)
    with torch.device("meta"):
        state_bytes = STATE_BYTES * sum(param.numel() for param in LanguageModel(config).parameters())
    room = REPLICATED_SHARE * memory if memory else float("inf")  # a CPU reports none
    if flags.engine_given:
        engine = flags.options.engine
        reason = "--engine says so"
    elif offloads:
        engine = "fsdp"
        reason = "the state is sharded, but nothing is offloaded to the host"
    elif not stage:
        engine = "ddp"
        reason = "nothing is to be sharded"
    elif stage < 3 and state_bytes / 2 <= room:  # half of the state is weights and gradients
        engine = "zero1"
        reason = "the optimiser's state is sharded"
    elif state_bytes > room:
        engine = "fsdp"
        reason = f"a replica's state, {state_bytes / 2**30:.1f} GiB, would fill over half of a device"
    else:
        engine = "ddp"
        reason = "the state fits; --engine fsdp shards it"
    notice = f"--deepspeed {name} runs as --engine {engine}: {reason}."
    if name not in ZERO:
        notice += " Only zero_optimization is read from that file."
    return engine, [notice]
