"""Promotion to fp32: which FP8 matmuls may not leave their whole sum in the tensor cores' accumulator.

On Hopper and Ada that accumulator cuts every term toward zero at 13 bits. Where terms share their sign, the sum comes
out too small, and the error grows with its length. A promoted sum leaves the tensor cores after each tile of terms,
and is added up in fp32. `docs/kernels.md` has the measured errors.
"""

from __future__ import annotations

import torch

LONGEST_FAST_SUM = 2560  # up to here, the decoder's outputs and input gradients are within 0.01 of the exact sum


def needs_promotion(terms: int, dtype: torch.dtype) -> bool:
    """An fp32 result is a weight gradient. Its tokens have so much in common that 1,024 terms are already too many."""
    return dtype == torch.float32 or terms > LONGEST_FAST_SUM
