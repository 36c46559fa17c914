"""The vendor's kernels that ship with torch, on our operands: cuBLASLt, cuBLAS, FlashAttention-2 and cuDNN.

N tokens, H query heads, G key/value heads, K head size. Some calls are private to torch, because their public forms
differ between the releases that we support. The start-up check compares each with its reference.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.choices import needs_promotion
from quintet_kernels.operand import FP8, MX_BLOCK, Operand, tiled_exponents
from quintet_kernels.rows import Rows
from quintet_kernels.sdpa import sdpa_by_runs

ALIGNMENT = 16  # of an FP8 matmul's summed axis and of its result's width
SHORTEST_BUCKET = 256
BUCKETS_AN_OCTAVE = 8


def _padded(x: Tensor, rows: int, width: int) -> Tensor:
    """An FP8 matrix, contiguous, with zeros up to a multiple of `rows` and of `width`."""
    padding_rows = -x.shape[0] % rows
    padding_columns = -x.shape[1] % width
    if padding_rows or padding_columns:
        x = F.pad(x.view(torch.uint8), (0, padding_columns, 0, padding_rows)).view(FP8)
    return x.contiguous()


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scales: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_sums: bool,
) -> Tensor:
    """a @ b.T + bias of padded matrices. cuBLASLt adds a bias only in 16 bits."""
    if bias is not None:
        bias = F.pad(bias, (0, len(b) - len(bias))).to(dtype)
    if bias is not None and dtype == torch.float32:
        return _scaled_mm(a, b, scales, dtype, None, fast_sums) + bias
    return torch._scaled_mm(a, b.T, *scales, bias=bias, out_dtype=dtype, use_fast_accum=fast_sums)


def _finish(matmul: Tensor, width: int, into: Tensor | None) -> Tensor:
    """No FP8 matmul of the vendor's adds into a gradient, so that is a pass of its own."""
    matmul = matmul[:, :width]
    return matmul.contiguous() if into is None else into.add_(matmul)


def gemm(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
    """As `reference.gemm`."""
    assert b.scale is not None
    left = _padded(a.data, 1, ALIGNMENT)
    right = _padded(b.data, ALIGNMENT, ALIGNMENT)
    if a.scale is None:
        scales = (torch.ones_like(b.scale), b.scale)
    else:  # row scales on one side need them on the other too
        scales = (a.scale[:, None], b.scale.repeat(1, len(right)))
    fast_sums = not needs_promotion(a.data.shape[1], dtype)
    return _finish(_scaled_mm(left, right, scales, dtype, bias, fast_sums), len(b.data), into)


def mx_gemm(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, into: Tensor | None = None
) -> Tensor:
    """As `reference.mx_gemm`. Our kernels already write the exponents in cuBLASLt's order."""
    left = _padded(a.data, 1, MX_BLOCK)
    right = _padded(b.data, ALIGNMENT, MX_BLOCK)
    left_scales = tiled_exponents(a).view(torch.float8_e8m0fnu).flatten()
    right_scales = tiled_exponents(b).view(torch.float8_e8m0fnu).flatten()
    matmul = _scaled_mm(left, right, (left_scales, right_scales), dtype, bias, fast_sums=False)
    return _finish(matmul, len(b.data), into)


def add_matmul(a: Tensor, b: Tensor, into: Tensor | None) -> Tensor:
    """As `reference.add_matmul`, but the sum is never rounded to 16 bits, and is added in the matmul's epilogue."""
    if into is None:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.addmm(into, a, b, out_dtype=torch.float32, out=into)


def flash_attention(qkv: Tensor, rows: Rows, heads: int, kv_heads: int, causal: bool, dropout: float) -> Tensor:
    """FlashAttention-2 on all packed rows in one call: the op under torch's `varlen_attn`, which has no dropout."""
    if len(set(rows.lengths)) == 1 or not qkv.is_cuda:
        return sdpa_by_runs(qkv, rows.lengths, heads, kv_heads, causal, dropout)
    q, k, v = qkv.contiguous().unflatten(1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], 1)
    longest = max(rows.lengths)
    results = torch.ops.aten._flash_attention_forward(
        q, k, v, rows.starts, rows.starts, longest, longest, dropout, causal, False
    )
    return results[0].flatten(1)


def _cudnn(qkv: Tensor, lengths: tuple[int, ...], heads: int, kv_heads: int, causal: bool, dropout: float) -> Tensor:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    # cuDNN refuses a row of one token, and a CPU has no cuDNN.
    backend = SDPBackend.CUDNN_ATTENTION if qkv.is_cuda and min(lengths) > 1 else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(backend):
        return sdpa_by_runs(qkv.contiguous(), lengths, heads, kv_heads, causal, dropout)


def cudnn_attention(qkv: Tensor, rows: Rows, heads: int, kv_heads: int, causal: bool, dropout: float) -> Tensor:
    """For rows of a fixed length: cuDNN builds a plan for each shape."""
    return _cudnn(qkv, rows.lengths, heads, kv_heads, causal, dropout)


def bucket(length: int) -> int:
    """The length to pad to: one of 32 up to 16,384, and past 2,048 at most an eighth more."""
    octave = 2 ** (length.bit_length() - 1)
    step = max(SHORTEST_BUCKET, octave // BUCKETS_AN_OCTAVE)
    return math.ceil(length / step) * step


def padded_cudnn_attention(qkv: Tensor, rows: Rows, heads: int, kv_heads: int, causal: bool, dropout: float) -> Tensor:
    """For causal rows of any length, each padded to one of a few. No real token sees the padding that follows it."""
    assert causal
    outputs = []
    for row in qkv.split(list(rows.lengths)):
        padded = F.pad(row, (0, 0, 0, bucket(len(row)) - len(row)))
        outputs.append(_cudnn(padded, (len(padded),), heads, kv_heads, causal, dropout)[: len(row)])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
