"""Launching the attention kernels."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
from torch import Tensor

from quintet_kernels.gpu import attention_kernels as kernels
from quintet_kernels.gpu import tiles
from quintet_kernels.gpu.tma import aligned, blocks
from quintet_kernels.rows import Rows

SLOT = kernels.SLOT.value


def _launch(name: str, qkv: Tensor, by_query: list[Tensor], plain: list[Tensor], layout: tuple[Any, ...]) -> None:
    """`by_query` are read by TMA in tiles of queries; `plain` are passed as pointers, and end with the statistics."""
    rows, heads, kv_heads, causal, dropout, seed = layout
    size = qkv.shape[1] // (heads + 2 * kv_heads)
    first = 1 << (size.bit_length() - 1)
    bm, bn, stages, warps = tiles.tile(f"{name}_{64 if size <= 64 else 80 if size == 80 else 128}", qkv.device)
    tiled = [(qkv, bm), (qkv, bn), *((x, bm) for x in by_query)]
    parts = [blocks(x, count, width) if width else None for x, count in tiled for width in (first, size - first)]
    count, longest = len(rows.lengths), max(rows.lengths)
    grid = (kv_heads, count, triton.cdiv(longest, bn)) if name == "dkv" else (heads, triton.cdiv(longest, bm), count)
    {"forward": kernels.forward, "dq": kernels.backward_q, "dkv": kernels.backward_kv}[name][grid](
        *(*parts, *plain, rows.starts, plain[-1].shape[1], size**-0.5 * math.log2(math.e), seed),
        *(heads, kv_heads, causal, min(round(dropout * 2**24), 2**24 - 1), first, size - first, bm, bn),
        num_stages=stages,
        num_warps=warps,
    )


def attention_forward(qkv: Tensor, rows: Rows, heads: int, kv_heads: int, *options: Any) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp for backward. `options` are causal, dropout and its seed."""
    out = qkv.new_empty(len(qkv), qkv.shape[1] // (heads + 2 * kv_heads) * heads)
    lse = qkv.new_full((heads, (len(qkv) // SLOT + len(rows.lengths)) * SLOT), math.inf, dtype=torch.float32)
    assert lse.numel() < 2**31  # one number a token and head: the only tensor with 32-bit offsets
    _launch("forward", aligned(qkv), [], [out, lse], (rows, heads, kv_heads, *options))
    return out, lse


def attention_backward(dout: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, *layout: Any) -> Tensor:
    qkv, dout, dqkv, delta = aligned(qkv), aligned(dout), qkv.new_empty(qkv.shape), torch.zeros_like(lse)
    _launch("dq", qkv, [dout, out], [dqkv, lse, delta], layout)
    _launch("dkv", qkv, [dout], [dqkv, lse, delta], layout)
    return dqkv
