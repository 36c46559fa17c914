"""Relative errors between a kernel's results and what they should be: of a whole result, and of its worst row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

SMALLEST_NORM = 1e-30


def _whole_error(difference: Tensor, expected: Tensor) -> Tensor:
    return vector_norm(difference) / vector_norm(expected).clamp_min(SMALLEST_NORM)


def _row_error(difference: Tensor, expected: Tensor) -> Tensor:
    """A row that is smaller than the average is measured against the average, since it may be small by cancellation."""
    if expected.ndim == 1:  # a vector has one value for each row, or for each column, of the op's input
        difference = difference[:, None]
        expected = expected[:, None]
    errors = []
    for axis in (0, 1):
        norms = vector_norm(expected, dim=axis)
        sizes = torch.maximum(norms, norms.mean()).clamp_min(SMALLEST_NORM)
        errors.append((vector_norm(difference, dim=axis) / sizes).max())
    return torch.maximum(*errors)


def _worst(measure: Callable[[Tensor, Tensor], Tensor], found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = []
    for ours, wanted in zip(found, expected, strict=True):
        if ours.shape != wanted.shape:
            raise ValueError(f"its result is {list(ours.shape)}, and the reference's {list(wanted.shape)}")
        wanted = wanted.float()
        errors.append(measure(ours - wanted, wanted))
    return float(torch.stack(errors).max())  # NaN if any is


def whole_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The relative L2 error of the worst result."""
    return _worst(_whole_error, found, expected)


def row_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The relative L2 error of the worst row or column. One lost row of 16,384 moves the whole error by only 0.008."""
    return _worst(_row_error, found, expected)
