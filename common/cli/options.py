"""The flags that every trainer has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from common.cli.flags import option

PRECISIONS = ("auto", "fp8", "bf16", "fp16", "fp32")
KERNELS = ("auto", "triton", "vendor", "torch", "compile")
MAX_SECONDS = 2_000_000  # of a timeout, whose milliseconds must fit in 32 bits


def device_option() -> Any:
    """The --device flag of a command that opens a trained model."""
    return option(None, "cpu, cuda or cuda:N. Unset: a GPU if there is one.")


def precision_option() -> Any:
    """The --precision flag of such a command."""
    return option("auto", "auto is 16 bits on a GPU and fp32 on a CPU.", choices=PRECISIONS)


@dataclass(frozen=True)
class RunOptions:
    """Flags of all Quintet trainers."""

    precision: str = option(
        "auto", "auto is FP8 if the config asks and the device has it, else 16 bits; fp32 on a CPU.", choices=PRECISIONS
    )
    kernels: str = option(
        "auto",
        "auto races the kernels at start-up. The others take ours, the vendor's products and attention, the twins, "
        "or the twins with torch.compile.",
        choices=KERNELS,
    )
    engine: str = option(
        "auto",
        "ddp replicates all; zero1 shards the optimiser; fsdp shards all; hsdp does so within each node. "
        "auto is the cheapest that fits.",
        choices=("auto", "ddp", "zero1", "fsdp", "hsdp"),
    )
    recompute: bool | None = option(None, "Recompute activations in backward. Unset: only if memory would not do.")
    fresh: bool = option(False, "Start over; what the output folder holds moves to superseded/.")
    dry_run: bool = option(False, "Check flags, data and checkpoint, print the plan, and stop.")
    plan_for: str | None = option(None, "With --dry_run: the devices to plan for, such as 8xH100.")
    state_minutes: float = option(30.0, "Minutes between resume states, beside those of checkpoints.", least=0)
    max_bad_steps: int = option(5, "Stop after this many non-finite steps in a row.", least=1)
    join_seconds: float = option(600.0, "How long to wait for all ranks to start.", least=1, most=MAX_SECONDS)
    peer_seconds: float = option(7200.0, "How long to wait for a rank that does not answer.", least=1, most=MAX_SECONDS)
    skip_spikes: float | None = option(
        None, "Skip an update whose gradient norm is over this many times the recent median, such as 5.", least=1
    )
    bind_numa: bool = option(True, "Keep each rank on its GPU's NUMA node, unless the launcher has bound it.")
    optimizer: str = option(
        "adamw", "muon orthogonalises the updates of the blocks' matrices.", choices=("adamw", "muon")
    )
    muon_momentum: float = option(0.95, "Muon's momentum.", least=0, most=0.999)
    cuda_graphs: bool | None = option(
        None, "Replay a small model's blocks as CUDA graphs. Unset: if they win the race of --kernels auto."
    )
