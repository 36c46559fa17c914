"""MXFP8 for Blackwell's block-scaled tensor cores.

Exponents are stored as the hardware reads them: tiles of 128 rows x 4 blocks, rows in the order 0, 32, 64, 96, 1, ...
A product's tile has 128 rows because Triton silently falls back to 16-bit instructions at 64.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.matmul import corner, finish, launch
from quintet_kernels.gpu.rowwise import FP8_MAX
from quintet_kernels.gpu.tma import aligned_empty
from quintet_kernels.operand import FP8, Operand


@triton.jit
def _mx_quantize(X, Out, Exponents, height, width, row_stride, col_stride, out_stride):
    down, across = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64)
    rows, cols = (down * 128 + tl.arange(0, 128))[:, None], (across * 128 + tl.arange(0, 128))[None, :]
    x = tl.load(X + rows * row_stride + cols * col_stride, (rows < height) & (cols < width), 0.0)
    x = tl.reshape(x.to(tl.float32), (128, 4, 32))
    # Adding a full mantissa carries into the exponent unless the value is a power of two: it rounds up.
    bits = tl.div_rn(tl.max(tl.abs(x), 2), FP8_MAX).to(tl.int32, bitcast=True)
    exponent = tl.minimum(tl.maximum((bits + 0x7FFFFF) >> 23, 1), 253)
    x *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, :, None]
    data = tl.reshape(x, (128, 128)).to(tl.float8e4nv)
    tl.store(Out + rows * out_stride + cols, data, (rows < height) & (cols < out_stride))
    row = tl.arange(0, 128)[:, None]
    place = row % 32 * 16 + row // 32 * 4 + tl.arange(0, 4)[None, :]
    tl.store(Exponents + (down * tl.num_programs(0) + across) * 512 + place, exponent.to(tl.uint8))


def mx_quantize(x: Tensor) -> Operand:
    """`x` may be a transposed view. The scale is [rows / 128, width / 128, 512]."""
    height, width = x.shape
    down, across = triton.cdiv(height, 128), triton.cdiv(width, 128)
    out, exponents = aligned_empty(height, width, FP8, x.device), x.new_empty(down, across, 512, dtype=torch.uint8)
    _mx_quantize[across, down](x, out, exponents, height, width, *x.stride(), out.stride(0), num_warps=8)
    return Operand(out, exponents)


@triton.jit
def _exponents(Exponents, first, k, height, K, ROWS: tl.constexpr):
    """The exponents [ROWS, 4] of step k. Past the matrix the last tile is repeated; those results are not stored."""
    down = tl.minimum(first // 128 + tl.arange(0, ROWS // 128), tl.cdiv(height, 128) - 1)
    tiled = tl.load(Exponents + ((down * tl.cdiv(K, 128) + k) * 512)[:, None] + tl.arange(0, 512)[None, :])
    return tl.reshape(tl.permute(tl.reshape(tiled, (ROWS // 128, 32, 4, 4)), (0, 2, 1, 3)), (ROWS, 4))


@triton.jit(do_not_specialize=["M", "N", "K"])
def _mx_gemm(
    A, B, C, Bias, ExponentsA, ExponentsB, M, N, K,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PIECES: tl.constexpr, ADD: tl.constexpr,
    PROGRAMS: tl.constexpr,
):
    tl.static_assert(BK == 128)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), PROGRAMS):
        row, col = corner(tile, M, N, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(K, BK)):
            a, a_scales = A.load([row, k * BK]), _exponents(ExponentsA, row, k, M, K, BM)
            b, b_scales = B.load([col, k * BK]), _exponents(ExponentsB, col, k, N, K, BN)
            total = tl.dot_scaled(a, a_scales, "e4m3", b.T, b_scales, "e4m3", total)
        finish(C, Bias, row, col, N, total, PIECES, ADD)


def mx_gemm(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, into: Tensor | None = None
) -> Tensor:
    return launch(_mx_gemm, "mx_gemm", a, b, dtype, bias, into)
