"""Writing MXFP8: E4M3 with a power of two for each 32 values.

Exponents are stored as the tensor cores read them, [rows / 128, width / 128, 512]: tiles of 128 rows x 4 blocks, with
the rows in the order 0, 32, 64, 96, 1, ... A row's exponents are written to the end of its last tile, because the
matmul multiplies zeros by them, and 255 means NaN.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels import operand
from quintet_kernels.gpu.tiles import cdiv
from quintet_kernels.gpu.tma import aligned_empty
from quintet_kernels.operand import Blocks, Operand

# A program is one warp, so that a column's peak needs no barrier. Of such tiles, this compiles to the least work.
TILE_ROWS = tl.constexpr(32)
TILE_COLS = tl.constexpr(64)


@triton.jit
def store_blocks(Out, Exponents, stride, x, top, left, height, width):
    """Writes the fp32 tile x, which is zero outside the matrix, at (top, left)."""
    rows = top + tl.arange(0, x.shape[0])[:, None]
    cols = left + tl.arange(0, x.shape[1])[None, :]
    blocks = left // 32 + tl.arange(0, x.shape[1] // 32)[None, :]
    across = tl.cdiv(width, 128)
    split = tl.reshape(x, (x.shape[0], x.shape[1] // 32, 32))
    # The least e with peak <= 448 x 2^e, where 448 is 1.75 x 2^8: a mantissa over 1.75 carries into the exponent.
    bits = tl.max(tl.abs(split), 2).to(tl.int32, bitcast=True)
    exponent = tl.maximum(((bits + 0x1FFFFF) >> 23) - 8, 1)
    data = tl.reshape(split * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, :, None], x.shape)
    # Up to the padded end, so that the stores stay 16 bytes wide at any width.
    tl.store(Out + rows * stride + cols, data.to(tl.float8e4nv), (rows < height) & (cols < stride))
    place = (rows // 128 * across + blocks // 4) * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + blocks % 4
    tl.store(Exponents + place, exponent.to(tl.uint8), (rows < height) & (blocks < 4 * across))


@triton.jit
def tile_corner():
    return tl.program_id(1).to(tl.int64) * TILE_ROWS, tl.program_id(0).to(tl.int64) * TILE_COLS


@triton.jit
def store_both_ways(ways, x, top, left, height, width):
    """`ways` is from `new_blocks`."""
    if ways[0] is not None:
        store_blocks(ways[0], ways[1], ways[2], x, top, left, height, width)
    if ways[3] is not None:
        store_blocks(ways[3], ways[4], ways[5], x.T, left, top, width, height)


def empty_blocks(height: int, width: int, device: torch.device) -> Operand:
    exponents = torch.empty(cdiv(height, 128), cdiv(width, 128), 512, dtype=torch.uint8, device=device)
    return Operand(aligned_empty(height, width, operand.FP8, device), exponents)


def new_blocks(height: int, width: int, to: Blocks, device: torch.device) -> tuple[Operand, tuple[Any, ...]]:
    """Room for a matrix in the form `to`, and the same as a kernel's argument."""
    plain = empty_blocks(height, width, device) if Blocks.ROWS in to else None
    turned = empty_blocks(width, height, device) if Blocks.COLUMNS in to else None
    ways = [(x.data, x.scale, x.data.stride(0)) if x else (None, None, 0) for x in (plain, turned)]
    return operand.paired(plain, turned), (*ways[0], *ways[1])


def tile_grid(height: int, width: int) -> tuple[int, int]:
    return cdiv(width, 128) * (128 // TILE_COLS.value), cdiv(height, 128) * (128 // TILE_ROWS.value)


@triton.jit
def _mx_quantize(X, ways, height, width):
    top, left = tile_corner()
    rows = top + tl.arange(0, TILE_ROWS)[:, None]
    cols = left + tl.arange(0, TILE_COLS)[None, :]
    x = tl.load(X + rows * width + cols, (rows < height) & (cols < width), 0.0).to(tl.float32)
    store_both_ways(ways, x, top, left, height, width)


def mx_quantize(x: Tensor, to: Blocks) -> Operand:
    """Reads x once, however many ways it is written."""
    x = x.contiguous()
    height, width = x.shape
    out, ways = new_blocks(height, width, to, x.device)
    _mx_quantize[tile_grid(height, width)](x, ways, height, width, num_warps=1)
    return out
