"""The flags that several trainers have."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli.flags import option

PRECISIONS = ("auto", "fp8", "bf16", "fp16", "fp32")
KERNELS = ("auto", "triton", "vendor", "torch", "plain", "compile")
MAX_SECONDS = 2_000_000  # of a timeout, whose milliseconds must fit in 32 bits
TRACKERS = ("tensorboard", "wandb", "comet")
CHOICES = (*TRACKERS, "all", "none", "comet_ml")  # the last is transformers' name for Comet


def device_option() -> Any:
    """The --device flag of a command that opens a trained model."""
    return option(None, "cpu, cuda or cuda:N. Default: a GPU if there is one.")


def precision_option() -> Any:
    """The --precision flag of such a command."""
    return option("auto", "auto is 16 bits on a GPU and fp32 on a CPU.", choices=PRECISIONS)


def text_encoding_option() -> Any:
    """The --text_encoding flag of a command that reads the user's text."""
    return option("utf-8", "The encoding of the text files, such as cp949 or utf-16.", check=" ".encode)


@dataclass(frozen=True)
class RunOptions:
    """Flags of all Quintet trainers."""

    precision: str = option(
        "auto", "auto is FP8 if the config asks and the device has it, else 16 bits; fp32 on a CPU.", choices=PRECISIONS
    )
    kernels: str = option(
        "auto",
        "auto autotunes at start-up. triton is our kernels, vendor cuBLASLt and cuDNN, and torch the reference ops. "
        "plain trains the plain PyTorch model with autograd, and compile does so under torch.compile.",
        choices=KERNELS,
    )
    engine: str = option(
        "auto",
        "ddp replicates all; zero1 shards the optimizer; fsdp shards all; hsdp does so within each node. "
        "auto is the cheapest that fits.",
        choices=("auto", "ddp", "zero1", "fsdp", "hsdp"),
    )
    recompute: bool | None = option(
        None,
        "Activation checkpointing. Default: on if the run would not fit in GPU memory.",
        aliases=["--activation_checkpointing"],
    )
    fresh: bool = option(False, "Start over; what the output folder holds moves to superseded/.")
    dry_run: bool = option(False, "Check flags, data and checkpoint, print the plan, and stop.")
    plan_for: str | None = option(None, "With --dry_run: the devices to plan for, such as 8xH100.", value="DEVICES")
    state_minutes: float = option(30.0, "Minutes between resume states, beside those of checkpoints.", least=0)
    max_bad_steps: int = option(5, "Stop after this many non-finite steps in a row.", least=1)
    join_seconds: float = option(600.0, "How long to wait for all ranks to start.", least=1, most=MAX_SECONDS)
    peer_seconds: float = option(7200.0, "How long to wait for a rank that does not answer.", least=1, most=MAX_SECONDS)
    skip_spikes: float | None = option(
        None,
        "Skip an update whose gradient norm is over this many times the recent median, such as 5.",
        least=1,
        value="FACTOR",
    )
    bind_numa: bool = option(True, "Keep each rank on its GPU's NUMA node, unless the launcher has bound it.")
    optimizer: str = option(
        "adamw", "muon orthogonalises the updates of the blocks' matrices.", choices=("adamw", "muon")
    )
    muon_momentum: float = option(0.95, "Muon's momentum.", least=0, most=0.999)
    cuda_graphs: bool | None = option(
        None, "Replay a small model's blocks as CUDA graphs. Default: under --kernels auto, if they are faster."
    )


@dataclass(frozen=True)
class Service:
    """Weights & Biases or Comet. A project or name that is None is left to the service's own environment variables."""

    tracker: str  # "wandb" or "comet"
    project: str | None = None
    run_name: str | None = None


@dataclass(frozen=True)
class Tracking:
    """Where a run's metrics go, beside metrics.jsonl."""

    tensorboard: Path | None = None
    services: tuple[Service, ...] = ()

    @staticmethod
    def of(trackers: Collection[str], tensorboard: Path, *named: Service) -> Tracking:
        """From the result of `chosen_trackers`. `named` are the services that the trainer has names for."""
        by_tracker = {service.tracker: service for service in named}
        services = tuple(by_tracker.get(name, Service(name)) for name in trackers if name != "tensorboard")
        return Tracking(tensorboard if "tensorboard" in trackers else None, services)


def report_to_option(unset: str, key: str | None = None) -> Any:
    """The field of a trainer's settings. `unset` says what the trainer logs to without it."""
    return option(None, f"The trackers to log to, beside metrics.jsonl. Default: {unset}.", choices=CHOICES, key=key)


def chosen_trackers(report_to: Sequence[str] | None, default: Collection[str] = ()) -> list[str]:
    """The names in TRACKERS that a value of --report_to means."""
    names = set(default if report_to is None else report_to)
    if "comet_ml" in names:
        names.add("comet")
    return [name for name in TRACKERS if name in names or "all" in names]


@dataclass(frozen=True)
class LoraOptions:
    """LoRA, under --train_type lora."""

    lora_rank: int = option(8, "The adapters' rank.", least=1, most=4096)
    lora_alpha: float = option(32.0, "The adapters' output is multiplied by alpha / rank.", least=1e-6, most=1e6)
    lora_dropout: float = option(0.05, "Dropout on each adapter's input.", least=0, most=0.99)
    use_rslora: bool = option(False, "Multiply by alpha / sqrt(rank) instead.")
    target_modules: tuple[str, ...] = option(("all-linear",), "The layers that get an adapter, such as q_proj v_proj.")
