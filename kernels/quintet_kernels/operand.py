"""A matrix on its way into a product."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MX_BLOCK = 32
SMALLEST_PEAK = 1e-20  # an all-zero row still gets a scale that can be divided by


class Operand(NamedTuple):
    """`data` [rows, width] times `scale`: fp32 [rows] or [], or MXFP8's exponents. Without a scale, plain values."""

    data: Tensor
    scale: Tensor | None = None

    def values(self) -> Tensor:
        """The fp32 values of a plain or row-scaled operand."""
        return self.data.float() if self.scale is None else self.data.float() * self.scale.reshape(-1, 1)
