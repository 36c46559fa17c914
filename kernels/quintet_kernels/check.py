"""Compares whole layers on this GPU's kernels with the reference ops, at awkward sizes, for a bug report."""

from __future__ import annotations

import argparse
import importlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import quintet_kernels as qk
from quintet_kernels import Hardware, Plan
from quintet_kernels.autotune.candidates import FP8_LIMIT, LIMIT
from quintet_kernels.autotune.trials import context_is_broken, describe_failure

LENGTHS = (150, 1, 73)
WIDTH = 160
HIDDEN = 256
HEADS = 2
KV_HEADS = 1
TOKENS = sum(LENGTHS)
# More tiles than a GPU has processors, more steps than a pipeline has stages, and a weight gradient that is split.
MANY_TOKENS = 5000
WIDE = 1040


class Finding(NamedTuple):
    op: str
    error: float
    limit: float
    failure: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"{self.op}: {self.failure or f'error {self.error:.1e} (limit {self.limit:g})'}"


def _cases(dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Callable[..., Any], list[Tensor]]]:
    """Each op's name, a function of (plan, *inputs), and the inputs."""
    generator = torch.Generator().manual_seed(0)
    rows = qk.Rows.of(LENGTHS).to(device)

    def new(*shape: int, to: torch.dtype = torch.float32, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * std).to(device, to)

    def qkv(plan: Plan, x: Tensor, y: Tensor, gain: Tensor, weight: Tensor, gains: Tensor | None = None) -> Any:
        return qk.norm_qkv(x, y, qk.Norm(gain, 1e-6), qk.Linear(weight), rope, gains, plan)

    def tail(plan: Plan, x: Tensor, y: Tensor, gain: Tensor, out: Tensor, up: Tensor, down: Tensor) -> Any:
        return qk.block_tail(x, y, qk.Linear(out), qk.Norm(gain, 1e-6), qk.Linear(up), qk.Linear(down), plan)

    def linear(plan: Plan, x: Tensor, weight: Tensor) -> Any:
        return [qk.linear(x, weight, None, plan)]

    def layer_norm(plan: Plan, x: Tensor, y: Tensor, gain: Tensor, bias: Tensor) -> Any:
        return qk.add_layer_norm(x, y, gain, bias, 1e-6, plan)

    def head(plan: Plan, h: Tensor, weight: Tensor) -> Any:
        return [qk.head_loss(h, torch.arange(TOKENS, device=device) - 9, weight, plan).total]

    def attention(plan: Plan, x: Tensor) -> Any:
        return [qk.attention(x, rows, HEADS, KV_HEADS, plan)]

    angles = new(TOKENS, 40)
    stream = [new(TOKENS, WIDTH), new(TOKENS, WIDTH, to=dtype), new(WIDTH)]  # residual, branch and the norm's weight
    rope = qk.Rope(angles.cos(), angles.sin(), HEADS, KV_HEADS)
    to_qkv = new((HEADS + 2 * KV_HEADS) * 80, WIDTH, std=0.1)
    layers = [new(*shape, std=0.1) for shape in ((WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN))]
    yield "norm, projection and RoPE", qkv, [*stream, to_qkv]
    yield "norm, projection, q/k norm and RoPE", qkv, [*stream, to_qkv, new(2, 80)]
    yield "output projection, norm and SwiGLU", tail, [*stream, *layers]
    yield "a large projection", linear, [new(MANY_TOKENS, WIDE, to=dtype), new(WIDE, WIDE, std=0.1)]
    yield "layer norm", layer_norm, [*stream, new(WIDTH)]
    yield "head and cross-entropy", head, [stream[1], new(1001, WIDTH, std=0.1)]
    for size in (64, 80, 128):
        yield f"attention, head {size}", attention, [new(TOKENS, (HEADS + 2 * KV_HEADS) * size, to=dtype)]


def _results(op: Callable[..., Any], plan: Plan, inputs: list[Tensor]) -> list[Tensor]:
    """Outputs, then the inputs' gradients. Parameters already hold a gradient, so that adding in place is tried too."""
    leaves = [torch.nn.Parameter(x.clone()) for x in inputs]
    for leaf in leaves:
        leaf.grad = torch.zeros_like(leaf)
    with torch.enable_grad(), qk.accumulate_in_place():
        outputs = op(plan, *leaves)
        output_grads = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in outputs]
        torch.autograd.backward(outputs, output_grads)
    return [x.detach().float() for x in (*outputs, *(leaf.grad for leaf in leaves)) if x is not None]


def findings(plan: Plan, device: torch.device) -> tuple[Finding, ...]:
    """Each fused op at awkward sizes. They end with the first kernel that breaks the CUDA context."""
    found = []
    reference_plan = Plan(plan.dtype, fp8=plan.fp8)
    for name, op, inputs in _cases(plan.dtype, device):
        limit = FP8_LIMIT if plan.fp8 and "projection" in name else LIMIT
        try:
            pairs = zip(_results(op, plan, inputs), _results(op, reference_plan, inputs))
            errors = torch.stack([(ours - reference_op).norm() / reference_op.norm() for ours, reference_op in pairs])
            found.append(Finding(name, float(errors.max()), limit))
        except Exception as failure:  # a kernel that does not compile or launch is a finding too
            found.append(Finding(name, math.inf, limit, describe_failure(failure)))
            if context_is_broken(device):
                break
    return tuple(found)


def _plans(hardware: Hardware) -> list[Plan]:
    """Each recipe that the GPU has, on our kernels and on the vendor's."""
    plans = []
    for kernels in ("triton", "vendor"):
        for fp8, mx in ((False, False), (True, False), (True, True)):
            plan = replace(qk.choose_plan(hardware, "auto", kernels, fp8, mx), notices=())
            if plan not in plans:
                plans.append(plan)
    return plans


def main() -> int:
    argparse.ArgumentParser("python -m quintet_kernels.check", description=__doc__).parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware = Hardware.of(device)
    print(f"{hardware.name}, sm_{hardware.arch}, torch {torch.__version__}, CUDA {torch.version.cuda}")
    if hardware.triton_problem:
        print(f"The Triton kernels cannot be built: {hardware.triton_problem}.")
        return 1
    if not hardware.triton:
        print("The Triton kernels do not run here, so there is nothing to check: the reference ops are used.")
        return 0
    print(f"triton {importlib.import_module('triton').__version__}")

    status = 0
    for plan in _plans(hardware):
        print(f"{plan}, with the vendor's matmuls and attention" if plan.vendor else plan, flush=True)
        for finding in findings(plan, device):
            print(f"  {'ok   ' if finding.ok else 'WRONG'} {finding}", flush=True)
            if not finding.ok:
                status = 1
        if context_is_broken(device):
            print(
                "That kernel faulted, so nothing more can be checked. A trainer drops it; --kernels torch avoids all."
            )
            break
    return status


if __name__ == "__main__":
    sys.exit(main())
