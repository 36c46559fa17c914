"""Each kernel at the trainers' shapes, beside the best that torch offers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from quintet_kernels import Plan, Rope, Rows, attention, gpu, vendor
from quintet_kernels.attention import attention_reference
from quintet_kernels.gpu.tiles import describe, key_for_sum, matmul_key
from quintet_kernels.operand import FP8, Blocks, Operand

BF16 = torch.bfloat16
Call = Callable[[], Any]


@dataclass(frozen=True)
class Workload:
    name: str
    calls: dict[str, Call]  # the first is ours
    flops: float = 0.0
    tiles: tuple[str, ...] = ()  # the entries of the tile table that ours uses


def _matmul(name: str, m: int, n: int, k: int, add: bool, mx: bool) -> Workload:
    """With `add` it is a weight gradient: ours adds into fp32 in its epilogue, and the vendor's is added after."""
    a = torch.randn(m, k, dtype=BF16)
    b = torch.randn(n, k, dtype=BF16)
    into = torch.zeros(m, n) if add else None
    dtype = torch.float32 if add else BF16
    one = torch.ones(())
    by_tensor = (Operand(a.to(FP8)), Operand(b.to(FP8), one))

    if mx:
        operands = (gpu.quantize(a, Blocks.ROWS), gpu.quantize(b, Blocks.ROWS))
    elif add:
        operands = by_tensor
    else:
        operands = (gpu.quantize(a, FP8), by_tensor[1])
    matmul = "mx_gemm" if mx else "gemm"
    calls: dict[str, Call] = {
        "ours": partial(getattr(gpu, matmul), *operands, dtype, None, into),
        "scaled_mm": partial(getattr(vendor, matmul), *operands, dtype, None, into),
    }
    if operands is not by_tensor:  # with row scales, scaled_mm is not cuBLASLt on a B200
        calls["cuBLASLt FP8 with one scale"] = partial(vendor.gemm, *by_tensor, dtype, None, into)
    calls["cuBLAS bf16"] = lambda: a @ b.T if into is None else into.add_(a @ b.T)
    tile = key_for_sum(matmul, dtype, k, describe(a.device)[0]) if a.is_cuda else matmul_key(matmul, dtype)
    return Workload(f"{'MXFP8' if mx else 'FP8'} {name}", calls, 2 * m * n * k, (tile,))


def matmuls(tiny: bool, mx: bool = False) -> Iterator[Workload]:
    """A layer's twelve matmuls in the 2.39B model."""
    tokens = 16384
    layers = {"qkv": (3840, 2560), "out": (2560, 2560), "up": (13824, 2560), "down": (2560, 6912)}
    if tiny:
        tokens = 32
        layers = {"qkv": (48, 16)}
    for name, (n, k) in layers.items():
        yield _matmul(f"{name}, output", tokens, n, k, False, mx)
        yield _matmul(f"{name}, input gradient", tokens, k, n, False, mx)
        yield _matmul(f"{name}, weight gradient", n, k, tokens, True, mx)


def _attention(count: int, length: int, heads: int, kv_heads: int, size: int) -> Workload:
    qkv = torch.randn(count * length, (heads + 2 * kv_heads) * size, dtype=BF16, requires_grad=True)
    rows = Rows.uniform(count, length, qkv.device)
    pull = torch.randn(count * length, heads * size, dtype=BF16)

    def torchs(backend: SDPBackend) -> Any:
        with sdpa_kernel(backend):
            return torch.autograd.grad(attention_reference(qkv, rows, heads, kv_heads, True, 0.0), qkv, pull)

    calls: dict[str, Call] = {
        "ours": lambda: torch.autograd.grad(attention(qkv, rows, heads, kv_heads, Plan(BF16, True)), qkv, pull),
        "flash SDPA": partial(torchs, SDPBackend.FLASH_ATTENTION),
    }
    if qkv.is_cuda:
        calls["cuDNN"] = partial(torchs, SDPBackend.CUDNN_ATTENTION)
    name = f"attention both ways, {count} x {length}, heads {heads}/{kv_heads} of {size}"
    tiles = tuple(f"{kernel}_{size}" for kernel in ("forward", "dq", "dkv"))
    return Workload(name, calls, 7 * count * heads * length**2 * size, tiles)


def attentions(tiny: bool) -> Iterator[Workload]:
    for shape in (
        [(1, 16, 1, 1, 64)] if tiny else [(4, 4096, 32, 8, 80), (1, 15360, 16, 8, 128), (32, 2048, 12, 12, 64)]
    ):
        yield _attention(*shape)


def row_kernels(tiny: bool, fp8: str | None) -> Iterator[Workload]:
    """Each beside a plain copy that moves as many bytes, so the ratio is the share of a copy's bandwidth."""
    n, d, f, classes = (4, 160, 48, 64) if tiny else (16384, 2560, 6912, 64000)
    x = torch.randn(n, d)
    dx = torch.randn(n, d)
    weight = torch.ones(d)
    angles = torch.randn(n, 40)
    y, act, gate_up = (torch.randn(n, width, dtype=BF16) for width in (d, f, 2 * f))
    rope = Rope(angles.cos(), angles.sin(), d // 80, max(1, d // 320))
    turned = d + 80 * rope.kv_heads
    to = Plan(BF16, True, fp8).forms
    mx = fp8 == "mx"
    w = 1 if fp8 else 2
    g = 1 if fp8 == "rows" else 2  # bytes of an input's value, and of a gradient's
    qkv = torch.randn(n, turned + 80 * rope.kv_heads, dtype=BF16)
    logits = torch.randn(n // 2, classes, dtype=BF16)
    targets = torch.zeros(n // 2, dtype=torch.long)
    kernels: dict[str, tuple[Call, int]] = {  # each with the bytes that a token must read and write
        "residual + norm": (lambda: gpu.add_norm(x, y, weight, 1e-6, to.input), (10 + w) * d),
        "norm backward": (lambda: gpu.norm_backward(y, dx, x, weight, 1e-6, to.again, to.grad), (14 + w + g) * d),
        "SwiGLU": (lambda: gpu.swiglu(gate_up, to.input), (4 + w) * f),
        "SwiGLU backward": (lambda: gpu.swiglu_backward(act, gate_up, to.grad, to.again), (6 + w + 2 * g) * f),
        "RoPE": (lambda: gpu.rotate(qkv, rope, None, 1e-6), 4 * turned),
        "RoPE backward": (lambda: gpu.rotate_backward(qkv, None, rope, None, 1e-6, to.grad), (2 + g) * qkv.shape[1]),
        "cross-entropy": (lambda: gpu.cross_entropy_(logits, targets, classes, 0.0, True), 2 * classes),
    }
    if fp8:
        kernels["quantize"] = (lambda: gpu.quantize(y, to.grad), (2 + g) * d)
    if fp8 == "rows":
        pair = (gpu.quantize(y, FP8), gpu.quantize(act, FP8))
        kernels["transposes"] = (partial(gpu.transpose_pair, *pair), 2 * (d + f))
    for name, (call, size) in kernels.items():
        source, target = torch.empty(2, n * size // 8)
        yield Workload(f"MXFP8 {name}" if mx else name, {"ours": call, "a copy": partial(target.copy_, source)})
