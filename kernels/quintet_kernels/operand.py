"""A matrix on its way into a product."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MX_BLOCK = 32
SMALLEST_PEAK = 1e-20  # an all-zero row still gets a scale that can be divided by


class Blocks(enum.Flag):
    """Which way MXFP8's blocks run. A product needs them along its summed axis, so `COLUMNS` gives the transpose."""

    ROWS = 1
    COLUMNS = 2
    BOTH = 3


Form = torch.dtype | Blocks  # `FP8` stands for a scale a row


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
