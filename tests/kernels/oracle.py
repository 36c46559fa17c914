"""Comparing an op, outputs and gradients, with plain fp32 PyTorch under autograd."""

import pytest
import torch

from quintet_kernels import Hardware, Plan

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# Relative L2 errors. bf16 rounds to 2^-9 and E4M3 to 2^-4 of a value, several times along a fused run.
PLANS = {
    "reference": (Plan(), 1e-5),
    "reference-fp8": (Plan(fp8="rows"), 0.12),
    "reference-mx": (Plan(fp8="mx"), 0.12),
    "bf16": (Plan(BF16, True), 0.012),
    "fp16": (Plan(torch.float16, True), 0.002),
    "fp8": (Plan(BF16, True, "rows"), 0.12),
    "mx": (Plan(BF16, True, "mx"), 0.12),
}


def needs_fp8():
    if torch.cuda.is_available() and Hardware.of(torch.device("cuda")).arch < 89:
        pytest.skip("this GPU has no FP8")


def needs_mx():
    if torch.cuda.is_available() and Hardware.of(torch.device("cuda")).arch // 10 != 10:
        pytest.skip("this GPU has no MXFP8")


def plan_named(name):
    if PLANS[name][0].triton and PLANS[name][0].fp8:
        needs_fp8()
    return PLANS[name]


def error(found, expected):
    assert found.shape == expected.shape
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30))


def awkward(rows, width, dtype=torch.float32):
    """Non-contiguous values with, where there is room, an all-zero row and an outlier."""
    x = torch.randn(width, rows + 1).to(dtype).T[1:]
    if rows > 2:
        x[1], x[2, 0] = 0, 60
    return x


def assert_agrees(op, definition, inputs, limit):
    """Both are functions of `inputs` that return a list of tensors. The definition gets them in fp32."""
    results, pulls = [], None
    for function, cast in ((op, lambda x: x), (definition, lambda x: x.float())):
        leaves = [None if x is None else cast(x).detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        pulls = pulls or [torch.randn(y.shape).to(y.dtype) for y in outputs]
        torch.autograd.backward(outputs, [pull.to(y.dtype) for pull, y in zip(pulls, outputs, strict=True)])
        results.append([*(y.detach() for y in outputs), *(x.grad for x in leaves if x is not None)])
    errors = [error(found, expected) for found, expected in zip(*results, strict=True)]
    assert all(one <= limit for one in errors), errors
