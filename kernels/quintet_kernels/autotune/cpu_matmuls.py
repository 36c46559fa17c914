"""Autotuning on a CPU: which of torch's two libraries runs each of a linear layer's three fp32 matmuls.

On AMD's AVX-512 cores oneDNN is two to three times as fast as the default, MKL. On others it is slower.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quintet_kernels import cpu, old_torch
from quintet_kernels.autotune.cache import cache_file
from quintet_kernels.choices import INPUT_GRAD, ONEDNN, OUTPUT, WEIGHT_GRAD
from quintet_kernels.plan import Plan
from quintet_kernels.shapes import Shapes

DEFAULT = "default"
LEAST_FLOPS = 2 * 10**8  # of a block's matmuls in one pass. Below it the library hardly matters
TRIAL_FLOPS = 6 * 10**8  # for each thread: a larger matmul is timed on fewer tokens and outputs, in about 10 ms
LEAST_TOKENS = 256
MOST_OUTPUTS = 4096
SAMPLES = 3
SECONDS = 1.5  # after which no further shape is begun
GAIN = 1.3  # that oneDNN needs. Noise reaches 1.2, and where oneDNN is the faster, it is so by far more
LIMIT = 1e-4  # of the relative difference between the two results


def is_needed(plan: Plan, shapes: Shapes) -> bool:
    block_flops = 2 * shapes.tokens * sum(linear.outputs * linear.inputs for linear in shapes.linears)
    uses_our_fp32_ops = plan.dtype == torch.float32 and not (plan.plain or plan.fp8 or plan.triton)
    return uses_our_fp32_ops and block_flops >= LEAST_FLOPS and not old_torch.IS_OLD and cpu.has_onednn()


def _device() -> str:
    name = platform.machine()
    with suppress(OSError):
        cpuinfo = Path("/proc/cpuinfo").read_text()
        name = " ".join(re.findall(r"^(?:model name|cpu family|model)\s*: (.*)", cpuinfo, re.MULTILINE)[2::-1]) or name
    return f"{name}, {torch.get_num_threads()} threads"


def cache_key(shapes: Shapes) -> str:
    described = (_device(), torch.__version__, shapes.linears, shapes.classes, shapes.backward)
    return "cpu-" + hashlib.sha256(repr(described).encode()).hexdigest()[:24]


def _seconds(multiply: Callable[[], Tensor]) -> float:
    """CPU time, to which the machine's other processes add little."""
    begun = time.process_time()
    multiply()
    return max(time.process_time() - begun, 1e-9)


def _trial(a: Tensor, b: Tensor) -> dict[str, float]:
    """The seconds of a @ b.T in each library, which take turns. A wrong result takes for ever."""
    libraries = {DEFAULT: lambda: a @ b.T, ONEDNN.name: lambda: cpu.onednn_linear(a, b)}
    expected, found = (multiply() for multiply in libraries.values())
    samples = [[_seconds(multiply) for multiply in libraries.values()] for _ in range(SAMPLES)]
    seconds = dict(zip(libraries, map(min, zip(*samples))))
    if not (found - expected).norm() <= LIMIT * expected.norm():
        seconds[ONEDNN.name] = float("inf")
    return seconds


def autotune(shapes: Shapes) -> dict[str, Any]:
    """The report, as kernels.json holds it: for each role its library, and oneDNN's speed over the default's."""
    begun = time.perf_counter()
    roles = (OUTPUT, INPUT_GRAD, WEIGHT_GRAD) if shapes.backward else (OUTPUT,)
    totals = {role: {DEFAULT: 0.0, ONEDNN.name: 0.0} for role in roles}
    weights = [(linear.outputs, linear.inputs) for linear in shapes.linears]
    weights += [(shapes.classes, shapes.hidden_size)] if shapes.classes else []
    rng = torch.Generator().manual_seed(0)
    for all_outputs, inputs in sorted(weights, key=lambda shape: -shape[0] * shape[1]):
        budget = TRIAL_FLOPS * torch.get_num_threads() // (2 * inputs)
        outputs = min(all_outputs, MOST_OUTPUTS, max(LEAST_TOKENS, budget // LEAST_TOKENS))
        tokens = min(shapes.tokens, max(LEAST_TOKENS, budget // outputs))
        sizes = ((tokens, inputs), (outputs, inputs), (tokens, outputs))
        x, weight, dy = (torch.rand(size, generator=rng, device="cpu") for size in sizes)
        operands = {OUTPUT: (x, weight), INPUT_GRAD: (dy, weight.T), WEIGHT_GRAD: (dy.T, x.T)}
        for role in roles:
            for library, seconds in _trial(*operands[role]).items():
                totals[role][library] += seconds
        if time.perf_counter() - begun > SECONDS:
            break

    ops = {}
    for role, seconds_of in totals.items():
        speedup = seconds_of[DEFAULT] / seconds_of[ONEDNN.name]
        ops[role] = {"kernel": ONEDNN.name if speedup >= GAIN else DEFAULT, "onednn_speedup": round(speedup, 2)}
    return {"key": cache_key(shapes), "device": _device(), "seconds": round(time.perf_counter() - begun, 2), "ops": ops}


def recall_or_autotune(shapes: Shapes) -> dict[str, Any]:
    """A machine keeps its first report, so that two runs with one seed have the same bits."""
    path = cache_file(cache_key(shapes))
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    report = autotune(shapes)
    own = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError, ValueError):  # a cache that cannot be written only costs another autotuning
        path.parent.mkdir(parents=True, exist_ok=True)
        own.write_text(json.dumps(report, indent=1), encoding="utf-8")
        with suppress(FileExistsError):  # of two runs that start together, the first wins
            os.link(own, path)
        own.unlink()
        return json.loads(path.read_bytes())
    return report


def apply(report: Mapping[str, Any], plan: Plan) -> Plan:
    chosen = {role: ONEDNN for role, op in report["ops"].items() if op["kernel"] == ONEDNN.name}
    return replace(plan, choices={**plan.choices, **chosen})


def summary(report: Mapping[str, Any]) -> str:
    parts = [f"{role} {op['kernel']} (oneDNN {op['onednn_speedup']}x)" for role, op in report["ops"].items()]
    return f"matmuls: {', '.join(parts)}"
