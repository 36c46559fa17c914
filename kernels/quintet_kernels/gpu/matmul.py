"""The FP8 matmul: persistent, fed by TMA, with scales, bias and gradient accumulation in the epilogue.

On Hopper and Ada, long sums and weight gradients are promoted to fp32 after each step: see `promotion.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu import tiles
from quintet_kernels.gpu.tiles import cdiv
from quintet_kernels.gpu.tma import aligned, aligned_empty, blocks, is_aligned
from quintet_kernels.operand import Operand
from quintet_kernels.overlap import matmul_programs

BAND = tl.constexpr(8)
# Estimates: a tile's epilogue takes as long as this many steps of its sum, and a smaller gain than a tenth is doubtful.
EPILOGUE_STEPS = 6
WORTH_SPLITTING = 0.9


@triton.jit
def _corner(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """A tile's first row and column. Tiles go down bands of rows, so that those in flight share operands in L2."""
    in_band = BAND * tl.cdiv(N, BN)
    top = tile // in_band * BAND
    height = tl.minimum(tl.cdiv(M, BM) - top, BAND)
    return (top + tile % in_band % height) * BM, tile % in_band // height * BN


@triton.jit
def shares(M, N, K, splits, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ADD: tl.constexpr):
    """How many shares of work there are, and the steps of each. Steps past K read zeros."""
    count = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    steps = tl.cdiv(K, BK)
    if ADD:
        count = count * splits
        steps = tl.cdiv(steps, splits)
    return count, steps


@triton.jit
def share(index, steps, M, N, BM: tl.constexpr, BN: tl.constexpr, ADD: tl.constexpr):
    """A share's first row, column and step."""
    tile = index
    first = 0
    if ADD:
        count = tl.cdiv(M, BM) * tl.cdiv(N, BN)
        tile = index % count
        first = index // count * steps
    row, col = _corner(tile, M, N, BM, BN)
    return row, col, first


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


@triton.jit(do_not_specialize=["M", "N", "K", "splits"])
def _gemm(
    A, B, C, Bias, RowScales, Scale, M, N, K, splits,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PIECES: tl.constexpr, ADD: tl.constexpr,
    PROMOTE: tl.constexpr,
):
    count, steps = shares(M, N, K, splits, BM, BN, BK, ADD)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        row, col, first = share(index, steps, M, N, BM, BN, ADD)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(steps):
            k = (first + step) * BK
            a = A.load([row, k])
            b = B.load([col, k])
            if PROMOTE:
                # Both the addition and the option are needed. For Ada, Triton ignores the option in a dot that is
                # given `total`, and without the option it folds the addition back into the dot.
                total += tl.dot(a, b.T, max_num_imprecise_acc=BK)
            else:
                total = tl.dot(a, b.T, total)
        if RowScales is None:
            total *= tl.load(Scale)
        else:
            rows = row + tl.arange(0, BM)
            total *= (tl.load(RowScales + rows, rows < M, 0.0) * tl.load(Scale))[:, None]
        finish(C, Bias, row, col, N, total, PIECES, ADD)


@functools.lru_cache(1024)
def splits_for(count: int, steps: int, programs: int) -> int:
    """Into how many parts to cut the sums of `count` tiles, so that the last wave leaves few programs idle."""
    costs = {n: cdiv(count * n, programs) * (cdiv(steps, n) + EPILOGUE_STEPS) for n in range(1, 9)}
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] < WORTH_SPLITTING * costs[1] else 1


def launch(
    kernel: Any, tile: Sequence[int], a: Tensor, b: Tensor, scales: Sequence[Any],
    dtype: torch.dtype, bias: Tensor | None, into: Tensor | None, **constants: bool,
) -> Tensor:
    """Runs a matmul's kernel. An `into` that TMA cannot address is added to afterwards."""
    m, k = a.shape
    n = len(b)
    bm, bn, bk, stages, warps, pieces = tile[: tiles.MATMUL_SIZES]
    processors = tiles.processors(a.device)
    count = cdiv(m, bm) * cdiv(n, bn)
    splits = 1
    # The parts of a sum arrive in any order, which can change its last bit. Their number does not depend on
    # how many processors NCCL leaves, so that every pass makes the same parts.
    if dtype == torch.float32 and bias is None and not torch.are_deterministic_algorithms_enabled():
        splits = splits_for(count, cdiv(k, bk), processors)

    out = into if into is not None and is_aligned(into) else aligned_empty(m, n, dtype, a.device)
    if splits > 1 and out is not into:
        out.zero_()
    adds = out is into or splits > 1
    kernel[(matmul_programs(count * splits, processors),)](
        blocks(aligned(a), bm, bk), blocks(aligned(b), bn, bk), blocks(out, bm, bn // pieces), bias, *scales,
        m, n, k, splits, bm, bn, bk, pieces, adds, **constants, num_stages=stages, num_warps=warps,
    )
    if into is None:
        return out.contiguous()
    return into if out is into else into.add_(out)


def gemm(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, into: Tensor | None = None,
    tile: Sequence[int] = (),
) -> Tensor:
    device = a.data.device
    terms = a.data.shape[1]
    tile = tile or tiles.matmul_tile("gemm", dtype, device, terms)
    promote = tiles.promotes(terms, dtype, tiles.describe(device)[0])
    return launch(_gemm, tile, a.data, b.data, (a.scale, b.scale), dtype, bias, into, PROMOTE=promote)
