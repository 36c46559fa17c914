"""The MXFP8 matmul, for Blackwell's block-scaled tensor cores. `blocks.py` has the exponents' layout.

A tile has 128 rows because Triton silently falls back to 16-bit instructions at 64.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from quintet_kernels.gpu import tiles
from quintet_kernels.gpu.matmul import finish, launch, share, shares
from quintet_kernels.operand import Operand, tiled_exponents


@triton.jit
def _exponents(Exponents, first, k, ROWS: tl.constexpr):
    """The exponents [ROWS, 4] of step k. Triton knows this shuffle, and copies them straight into tensor memory."""
    tiled = Exponents.load([0, first // 128, k, 0, 0]).reshape(ROWS // 128, 1, 32, 4, 4)
    return tiled.trans(0, 3, 2, 1, 4).reshape(ROWS, 4)


@triton.jit(do_not_specialize=["M", "N", "K", "splits"])
def _mx_gemm(
    A, B, C, Bias, ExponentsA, ExponentsB, M, N, K, splits,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PIECES: tl.constexpr, ADD: tl.constexpr,
    WARP_SPECIALIZE: tl.constexpr,
):
    tl.static_assert(BK == 128)
    count, steps = shares(M, N, K, splits, BM, BN, BK, ADD)
    # Triton 3.6 can specialise the warps only once the two loops are flattened into one.
    for index in tl.range(
        tl.program_id(0), count, tl.num_programs(0), flatten=WARP_SPECIALIZE, warp_specialize=WARP_SPECIALIZE
    ):
        row, col, first = share(index, steps, M, N, BM, BN, ADD)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(steps):
            k = first + step
            a = A.load([row, k * BK])
            a_scales = _exponents(ExponentsA, row, k, BM)
            b = B.load([col, k * BK])
            b_scales = _exponents(ExponentsB, col, k, BN)
            total = tl.dot_scaled(a, a_scales, "e4m3", b.T, b_scales, "e4m3", total)
        finish(C, Bias, row, col, N, total, PIECES, ADD)


def _exponent_tiles(x: Operand, rows: int) -> TensorDescriptor:
    exponents = tiled_exponents(x).unflatten(2, (2, 256))[None]
    return TensorDescriptor.from_tensor(exponents, [1, rows // 128, 1, 2, 256])


def mx_gemm(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, into: Tensor | None = None,
    tile: Sequence[int] = (),
) -> Tensor:
    tile = tile or tiles.matmul_tile("mx_gemm", dtype, a.data.device, a.data.shape[1])
    scales = (_exponent_tiles(a, tile[0]), _exponent_tiles(b, tile[1]))
    specialize = tiles.is_warp_specialized(tile, tiles.MATMUL_SIZES)
    return launch(_mx_gemm, tile, a.data, b.data, scales, dtype, bias, into, WARP_SPECIALIZE=specialize)
