"""The FP8 product: persistent, fed by TMA, with scales, bias and gradient accumulation in the epilogue.

Hopper sums FP8 products in about 14 bits. That error is far below FP8's own rounding, so the sums are not promoted.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu import tiles
from quintet_kernels.gpu.tma import aligned, aligned_empty, blocks, is_aligned
from quintet_kernels.operand import Operand

BAND = tl.constexpr(8)


@triton.jit
def corner(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """A tile's first row and column. Tiles go down bands of rows, so that those in flight share operands in L2."""
    in_band = BAND * tl.cdiv(N, BN)
    top = tile // in_band * BAND
    height = tl.minimum(tl.cdiv(M, BM) - top, BAND)
    return (top + tile % in_band % height) * BM, tile % in_band // height * BN


@triton.jit
def _halves(x):
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _put(C, row, col, x, ADD: tl.constexpr):
    if ADD:
        C.atomic_add([row, col], x)
    else:
        C.store([row, col], x.to(C.dtype))


@triton.jit
def finish(C, Bias, row, col, N, x, PIECES: tl.constexpr, ADD: tl.constexpr):
    """Stores a tile in 1, 2 or 4 pieces: a smaller staging buffer leaves shared memory for one more pipeline stage."""
    width: tl.constexpr = x.shape[1]
    if Bias is not None:
        cols = col + tl.arange(0, width)
        x += tl.load(Bias + cols, cols < N, 0.0)[None, :]
    if PIECES == 1:
        _put(C, row, col, x, ADD)
    else:
        halves = _halves(x)
        for half in tl.static_range(2):
            if PIECES == 2:
                _put(C, row, col + half * (width // 2), halves[half], ADD)
            else:
                left, right = _halves(halves[half])
                _put(C, row, col + half * (width // 2), left, ADD)
                _put(C, row, col + half * (width // 2) + width // 4, right, ADD)


@triton.jit(do_not_specialize=["M", "N", "K"])
def _gemm(
    A, B, C, Bias, RowScales, Scale, M, N, K,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PIECES: tl.constexpr, ADD: tl.constexpr,
    PROGRAMS: tl.constexpr,
):
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), PROGRAMS, flatten=True):
        row, col = corner(tile, M, N, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(K, BK)):
            total = tl.dot(A.load([row, k * BK]), B.load([col, k * BK]).T, total)
        if RowScales is None:
            total *= tl.load(Scale)
        else:
            rows = row + tl.arange(0, BM)
            total *= (tl.load(RowScales + rows, rows < M, 0.0) * tl.load(Scale))[:, None]
        finish(C, Bias, row, col, N, total, PIECES, ADD)


def launch(
    kernel: Any, name: str, a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None, into: Tensor | None
) -> Tensor:
    """Runs a product's kernel with the tile `name`. An `into` that TMA cannot address is added to afterwards."""
    (m, k), n, device = a.data.shape, len(b.data), a.data.device
    bm, bn, bk, stages, warps, pieces = tiles.tile(name, device)
    out = into if into is not None and is_aligned(into) else aligned_empty(m, n, dtype, device)
    programs = tiles.processors(device)
    matrices = (blocks(aligned(a.data), bm, bk), blocks(aligned(b.data), bn, bk), blocks(out, bm, bn // pieces))
    kernel[(min(programs, triton.cdiv(m, bm) * triton.cdiv(n, bn)),)](
        *matrices, bias, a.scale, b.scale, m, n, k, bm, bn, bk, pieces, out is into, programs,
        num_stages=stages, num_warps=warps,
    )
    return out.contiguous() if into is None else into if out is into else into.add_(out)


def gemm(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
    return launch(_gemm, "gemm_fp32" if dtype == torch.float32 else "gemm", a, b, dtype, bias, into)
