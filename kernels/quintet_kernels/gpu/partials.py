"""The second half of a sum over tokens: adds up the programs' partial sums, always in the same order."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.integers import cdiv
from quintet_kernels.operand import Pair

ROWS = tl.constexpr(128)
COLUMNS = tl.constexpr(32)


@triton.jit
def _sum_part(Partial, Out, count, add, STRIDE: tl.constexpr, W: tl.constexpr):
    cols = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        totals += tl.load(Partial + rows * STRIDE + cols[None, :], (rows < count) & (cols < W)[None, :], 0.0)
    before = tl.load(Out + cols, (cols < W) & (add != 0), 0.0)
    tl.store(Out + cols, before + tl.sum(totals, 0), cols < W)


# One binary serves a new gradient, and one that lies anywhere in DDP's buckets.
@triton.jit(do_not_specialize=["count", "add"], do_not_specialize_on_alignment=["First", "Second"])
def _sum_partials(Partial, First, Second, count, add, PARTS: tl.constexpr, W: tl.constexpr):
    _sum_part(Partial, First, count, add, PARTS * W, W)
    if PARTS == 2:
        _sum_part(Partial + W, Second, count, add, PARTS * W, W)


def sum_partials(partial: Tensor, into: Pair | None) -> Pair:
    """[programs, 1 or 2, W] -> [1 or 2, W], as a new tensor or added to the vectors `into`."""
    count, parts, width = partial.shape
    sums = partial.new_empty(parts, width) if into is None else into
    add = 0 if into is None else 1
    _sum_partials[(cdiv(width, COLUMNS.value),)](partial, sums[0], sums[-1], count, add, parts, width)
    return sums
