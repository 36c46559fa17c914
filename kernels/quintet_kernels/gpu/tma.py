"""Matrices that the tensor memory accelerator can read: rows are contiguous, and start on 16-byte boundaries."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

ALIGNMENT = 16


def aligned_empty(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A view of a matrix whose rows are padded. The padding is never read: TMA gives zeros outside the view."""
    step = ALIGNMENT // dtype.itemsize
    padded = torch.empty(rows, math.ceil(width / step) * step, dtype=dtype, device=device)
    return padded[:, :width] if width % step else padded


def is_aligned(x: Tensor) -> bool:
    row_stride, col_stride = x.stride()
    step = ALIGNMENT // x.itemsize
    return col_stride == 1 and row_stride >= x.shape[1] and row_stride % step == 0 and x.storage_offset() % step == 0


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else aligned_empty(len(x), x.shape[1], x.dtype, x.device).copy_(x)


def blocks(x: Tensor, rows: int, width: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [rows, width])
