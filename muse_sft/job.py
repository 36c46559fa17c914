"""What swift's flags mean here: the rate's curve, the precision, and the engine."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from common.cli.errors import UserError, nearest
from common.cli.flags import convert
from common.cli.options import RunOptions
from common.io.files import user_path
from common.io.text import read_json_object
from common.models.decoder import DecoderConfig, LanguageModel
from common.train.optim import Adam, Rate
from common.train.schedules import warmup_constant, warmup_cosine, warmup_linear
from muse_sft.settings import Flags, TrainFlags, json_flag

ZERO = {f"zero{stage}": (stage, False) for stage in range(4)} | {"zero2_offload": (2, True), "zero3_offload": (3, True)}
STATE_BYTES = 18  # of a weight: fp32 value, gradient and two moments, and a 16-bit copy
REPLICATED_SHARE = 0.5  # of a device that the state may fill before it is sharded


def interval(steps: float, total: int) -> int:
    """A value below 1 is a share of all steps."""
    return max(1, math.ceil(steps * total) if steps < 1 else int(steps))


def rate_floor(t: TrainFlags) -> float:
    """Where the curve ends, as a share of the peak."""
    given = json_flag("lr_scheduler_kwargs", t.lr_scheduler_kwargs)
    if t.lr_scheduler_type != "cosine_with_min_lr":
        if given:
            raise UserError(f"--lr_scheduler_kwargs is not implemented for --lr_scheduler_type {t.lr_scheduler_type}.")
        return 0.0
    if list(given) not in (["min_lr"], ["min_lr_rate"]):
        raise UserError("""cosine_with_min_lr needs --lr_scheduler_kwargs '{"min_lr": X}' or '{"min_lr_rate": X}'.""")
    ((key, value),) = given.items()
    floor = convert(value, float, f"--lr_scheduler_kwargs: {key}") / ((t.learning_rate or 1) if key == "min_lr" else 1)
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
    betas = (t.adam_beta1, t.adam_beta2)
    return Adam(schedule(t, total), lambda _, x: t.weight_decay * (x.ndim > 1), betas, t.adam_epsilon, t.max_grad_norm)


def run_options(flags: Flags, dtype: str) -> RunOptions:
    """Quintet's own flags win over swift's."""
    t, options = flags.train, flags.options
    wishes = {"bf16": t.bf16, "fp16": t.fp16 or t.torch_dtype == "float16", "fp32": dtype == "float32", "auto": True}
    return replace(
        options,
        precision=next(filter(wishes.get, wishes)) if options.precision == "auto" else options.precision,
        recompute=t.gradient_checkpointing if options.recompute is None else options.recompute,
    )


def zero_stage(name: str) -> tuple[int, bool]:
    """The stage of a --deepspeed value, and whether it offloads."""
    if name in ZERO:
        return ZERO[name]
    if not (path := user_path(name)).is_file():
        raise UserError(f"--deepspeed {name} is neither a stage nor a file.{nearest(name, ZERO)}")
    zero = read_json_object(path, 2**20).get("zero_optimization") or {}
    if not isinstance(zero, dict) or zero.get("stage", 0) not in range(4):
        raise UserError(f"{path}: zero_optimization must be an object with a stage from 0 to 3.")
    offloads = [zero.get(key) for key in ("offload_optimizer", "offload_param")]
    return zero.get("stage", 0), any(isinstance(x, dict) and x.get("device", "none") != "none" for x in offloads)


def choose_engine(flags: Flags, config: DecoderConfig, memory: int) -> tuple[str, list[str]]:
    """ZeRO changes memory and not results, so it is sharding only where replicas, which are faster, would not fit."""
    if not (name := flags.train.deepspeed):
        return flags.options.engine, []
    stage, offloads = zero_stage(name)
    with torch.device("meta"):
        state = STATE_BYTES * sum(param.numel() for param in LanguageModel(config).parameters())
    if flags.engine_given:
        engine, why = flags.options.engine, "--engine says so"
    elif offloads:
        engine, why = "fsdp", "the state is sharded, but nothing is offloaded to the host"
    elif stage and state > REPLICATED_SHARE * memory > 0:
        engine, why = "fsdp", f"a replica's state, {state / 2**30:.1f} GiB, would fill over half of a device"
    else:
        engine, why = "ddp", "the state fits; --engine fsdp shards it" if stage else "nothing is to be sharded"
    rest = "" if name in ZERO else " Only zero_optimization is read from that file."
    return engine, [f"--deepspeed {name} runs as --engine {engine}: {why}.{rest}"]
