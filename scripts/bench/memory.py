"""Counts the tensor bytes that a Korean preset's micro-batch holds at its peak, by tracing it without a device.

It leaves out the CUDA context, NCCL's buffers and the allocator's fragments. It also adds up the tensors that the row
kernels and casts are handed: about the bytes that they move, which is what a fusion saves.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.tools.tensor_descriptor import TensorDescriptor

import quintet_kernels as qk
from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import option, parse
from common.cluster.hardware import GIB, KNOWN
from common.models.cost import activation_bytes
from common.models.fused_decoder import FusedDecoder
from korean_llm.compat.names import decoder_config
from korean_llm.settings import read_settings
from quintet_kernels.gpu import tiles
from scripts.bench.compile import ARCHITECTURES


@dataclass(frozen=True)
class Settings:
    """Flags."""

    config: str = option("3b_pretrain", "A preset or a YAML file.")
    batch_size: int = option(4, "Windows in the micro-batch.", least=1)
    precision: str = option("fp8", "As on an H100; mxfp8 as on a B200.", choices=("fp8", "bf16", "mxfp8"))
    recompute: bool = option(False, "Recompute activations.")


class Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
                self.peak = max(self.peak, sum(self.live.values()))
        return result


def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, "scripts.bench.memory", __doc__, argv)
    shape = read_settings(["--train_data=none", f"--config={s.config}"]).model
    mx = s.precision == "mxfp8"
    moved = list[int]()
    config = decoder_config(shape, False)
    device = KNOWN["B200" if mx else "H100"]
    plan = qk.choose_plan(device, s.precision.removeprefix("mx"), "triton", mx=mx)

    def count(kernel: Any, *args: Any, **_: Any) -> None:
        if not any(isinstance(x, TensorDescriptor) for x in args):  # matmuls and attention read by TMA
            moved.extend(x.nbytes for x in tree_leaves(args) if isinstance(x, torch.Tensor))

    triton.JITFunction.run = count  # kernels write into tensors that their launchers allocate
    tiles.describe = lambda _: (device.arch, ARCHITECTURES[device.arch][1])  # type: ignore[assignment]
    with torch.device("meta"), Allocations() as allocations, qk.cached_weights(), qk.accumulate_in_place():
        model = FusedDecoder(config, plan, s.recompute).to("meta")
        moments = [torch.empty(2, *param.shape) for param in model.parameters()]
        ids = torch.zeros(s.batch_size, shape.max_seq_len, dtype=torch.long)
        for _ in range(2):  # the second starts with gradients and converted weights in place
            moved.clear()
            model(ids, ids)[0].backward()
    state = 2 * sum(x.nbytes for x in moments)
    activations = activation_bytes(config, ids.numel(), plan, s.recompute)
    log.say(f"Row kernels and casts move {sum(moved) / GIB:.0f} GiB.")
    log.say(
        f"Traced peak {allocations.peak / GIB:.1f} GiB; --dry_run estimates {(state * 9 / 8 + activations) / GIB:.1f}."
    )


if __name__ == "__main__":
    run_command(main)
