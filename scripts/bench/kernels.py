"""Times each kernel beside torch's best, and writes kernels.json and kernels.md."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import triton

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import option, parse
from common.cluster.hardware import inference_device
from common.io.files import write_json, write_text
from quintet_kernels.gpu import tiles
from scripts.bench import workloads
from scripts.bench.report import markdown
from scripts.bench.worker import machine


@dataclass(frozen=True)
class Settings:
    """Flags."""

    tiny: bool = option(False, "Sizes for Triton's interpreter. They prove that everything runs.")
    output: Path = option(Path("bench_out"), "The folder for the results.")


def kernel_device() -> torch.device:
    device = inference_device(None)
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise UserError("this runs Triton kernels, and needs an NVIDIA GPU.")
    return device


def milliseconds(call: workloads.Call, device: torch.device) -> list[float]:
    """The median, and the 20th and 80th percentiles. On a GPU the L2 cache is flushed before each call."""
    if device.type == "cuda":
        return triton.testing.do_bench(call, warmup=20, rep=100, quantiles=[0.5, 0.2, 0.8])
    times = []
    for _ in range(2):
        start = time.perf_counter()
        _ = call()
        times.append(1000 * (time.perf_counter() - start))
    return [statistics.median(times), min(times), max(times)]


def all_workloads(tiny: bool, device: torch.device) -> Iterator[workloads.Workload]:
    arch = tiles.describe(device)[0]
    if arch >= 89:
        yield from workloads.matmuls(tiny)
    if arch // 10 == 10:
        yield from workloads.matmuls(tiny, mx=True)
        yield from workloads.row_kernels(tiny, "mx")
    yield from workloads.attentions(tiny)
    yield from workloads.row_kernels(tiny, "rows" if arch >= 89 else None)


def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, "scripts.bench.kernels", __doc__, argv)
    device = kernel_device()
    results = {}
    rows = []
    with device:
        for work in log.progress(all_workloads(s.tiny, device), "kernels"):
            times = {name: milliseconds(call, device) for name, call in work.calls.items()}
            results[work.name] = times
            ours, *peers = times
            ratios = ", ".join(f"{times[peer][0] / times[ours][0]:.2f}x {peer}" for peer in peers)
            speed = f"{work.flops / times[ours][0] / 1e9:,.0f}" if work.flops else ""
            rows.append([work.name, "{:.3f} ({:.3f} to {:.3f})".format(*times[ours]), speed, ratios])
    text = f"### Kernels\n\n{machine(device)}\n\n{markdown(['Kernel', 'ms', 'TFLOP/s', 'Our speed'], rows)}"
    write_json(s.output / "kernels.json", {"machine": machine(device), "ms": results})
    write_text(s.output / "kernels.md", text)
    log.say(text)


if __name__ == "__main__":
    run_command(main)
