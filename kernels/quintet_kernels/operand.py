"""A matrix on its way into a matmul."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels import old_torch

FP8 = old_torch.FP8
FP8_MAX = 448.0
# A scale is a peak times this. A quotient would differ by device: on CUDA, torch multiplies by a number's reciprocal.
FP8_MAX_RECIPROCAL = 1 / FP8_MAX
MX_BLOCK = 32
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
SMALLEST_PEAK = 1e-20  # an all-zero row still gets a scale that can be divided by


class Blocks(enum.Flag):
    """Which way MXFP8's blocks run. A matmul needs them along its summed axis, so `COLUMNS` gives the transpose."""

    ROWS = 1
    COLUMNS = 2
    BOTH = 3


Form = Union[torch.dtype, Blocks]  # `FP8` stands for a scale a row
Pair = Union[Tensor, Sequence[Tensor]]  # two vectors, or a matrix of two rows


class Operand(NamedTuple):
    """`data` [rows, width] times `scale`: fp32 [rows] or [], or MXFP8's exponents. Without a scale, plain values."""

    data: Tensor
    scale: Tensor | None = None
    turned: Operand | None = None  # under `Blocks.BOTH`, the transpose

    def values(self) -> Tensor:
        """The fp32 values of a plain or row-scaled operand."""
        return self.data.float() if self.scale is None else self.data.float() * self.scale.reshape(-1, 1)


def paired(plain: Operand | None, turned: Operand | None) -> Operand:
    """One operand from a matrix, its transpose, or both."""
    either = plain._replace(turned=turned) if plain else turned
    assert either
    return either


def tiled_exponents(x: Operand) -> Tensor:
    """MXFP8's exponents in the tensor cores' order (`gpu/blocks.py`), whether a kernel or a reference wrote them."""
    assert x.scale is not None
    if x.scale.ndim == 3:
        return x.scale
    rows, blocks = x.scale.shape
    padded = F.pad(x.scale, (0, -blocks % 4, 0, -rows % 128), value=1)
    tiles = padded.reshape(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten(2).contiguous()


def plain_exponents(x: Operand) -> Tensor:
    """MXFP8's exponents as [rows, blocks], whether a kernel or a reference wrote them."""
    assert x.scale is not None
    if x.scale.ndim == 2:
        return x.scale
    down, across, _ = x.scale.shape
    padded = x.scale.view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)
    return padded[: len(x.data), : math.ceil(x.data.shape[1] / MX_BLOCK)]
