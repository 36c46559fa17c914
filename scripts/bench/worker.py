"""Measures one contender, for `scripts.bench.step`."""

from __future__ import annotations

import importlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from common.cluster.hardware import GIB, inference_device, peak_flops
from common.io.files import write_json
from common.io.text import read_json_object
from quintet_kernels import Hardware
from scripts.bench.case import Stepper, cases_of

LIBRARIES = ("torch", "triton", "transformers", "torchao", "liger-kernel")
TOP_KERNELS = 20


def library_version(name: str) -> str | None:
    """Of the copy that an import finds, which is the first on the path."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def machine(device: torch.device) -> str:
    name = Hardware.of(device).name if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    if "nullgpu" in sys.modules:
        name = f"The null GPU as {name}, so no figure is a speed"
    versions = {library: library_version(library) for library in LIBRARIES} | {"torch": torch.__version__}
    return "; ".join([name, *(f"{library} {version}" for library, version in versions.items() if version)])


def timed(step: Stepper, device: torch.device) -> tuple[float, float]:
    """A step's units and seconds."""
    start = time.perf_counter()
    units = step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return units, time.perf_counter() - start


def counted(step: Stepper, costs: list[tuple[int, float]]) -> Stepper:
    """On the null GPU, also notes each step's launches and this process's CPU seconds. Loaders are left out."""

    def counting_step() -> float:
        with sys.modules["nullgpu"].measure() as used:
            begun = time.process_time()
            units = step()
            seconds = time.process_time() - begun
        costs.append((used["launches"], seconds))
        return units

    return counting_step


def host_cost(costs: list[tuple[int, float]]) -> dict[str, float]:
    launches, seconds = zip(*costs)
    return {"launches": statistics.median(launches), "ms": 1000 * statistics.median(seconds)}


def time_by_kernel(step: Stepper, device: torch.device) -> dict[str, float]:
    """Milliseconds of one more step, for the kernels (on a CPU, the ops) that took longest."""
    gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]) as profiler:
        timed(step, device)
    times = {e.key[:100]: e.self_device_time_total if gpu else e.self_cpu_time_total for e in profiler.key_averages()}
    return {key: times[key] / 1000 for key in sorted(times, key=lambda key: -times[key])[:TOP_KERNELS]}


def measure(order: dict[str, Any]) -> dict[str, Any]:
    case = cases_of(importlib.import_module(order["module"]), order["tiny"], order["cpu"])[order["case"]]
    device = inference_device(None)
    start = time.perf_counter()
    step = case.contenders[order["contender"]].prepare(device, Path(order["folder"]))
    timed(step, device)
    first = time.perf_counter() - start
    for _ in range(order["warmup"] - 1):
        timed(step, device)
    laps: list[tuple[float, float]] = []
    costs: list[tuple[int, float]] = []
    if "nullgpu" in sys.modules:
        step = counted(step, costs)
    pipe = Connection(order["pipe"])
    pipe.send("ready")
    while pipe.recv():
        laps.append(timed(step, device))
        pipe.send(laps[-1][1])
    speeds = [units / seconds for units, seconds in laps]
    fifths = statistics.quantiles(speeds, n=5, method="inclusive") if len(speeds) > 1 else speeds
    speed = statistics.median(speeds)
    peak = peak_flops(Hardware.of(device))
    return {
        "machine": machine(device),
        "speed": speed,
        "spread": [fifths[0], fifths[-1]],
        "mfu": speed * case.flops / peak if peak and case.flops else None,
        "peak_gib": torch.cuda.max_memory_allocated() / GIB if device.type == "cuda" else None,
        "first_step_seconds": first,
        "host": host_cost(costs) if costs else None,
        "kernel_ms": {} if costs else time_by_kernel(step, device),
        "kernel_choice": next((read_json_object(path) for path in Path(order["folder"]).rglob("kernels.json")), None),
    }


if __name__ == "__main__":
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # for the peers as for ours
    given = json.loads(sys.argv[1])
    try:
        write_json(Path(given["folder"], "result.json"), measure(given))
    except Exception:
        for loader in multiprocessing.active_children():  # they ignore SIGTERM, so Python's exit would wait for ever
            loader.kill()
        raise
