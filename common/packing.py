"""Token rows of unequal length as one batch for `LanguageModel`, without padding."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from common.feed import Batch
from quintet_kernels import Rows


def pack(ids: Sequence[Tensor], labels: Sequence[Tensor], row_means: bool = False) -> Batch:
    """Each label is the target of its own position, or negative. `row_means` makes `shared_loss` their sum."""
    flat = torch.cat(list(labels)).long()
    at = (flat >= 0).nonzero()[:, 0]
    inputs = {
        "ids": torch.cat(list(ids)).long(),
        "rows": Rows.of([len(row) for row in ids]),
        "labels": flat[at],
        "at": at,
    }
    if row_means:
        counts = torch.stack([(row >= 0).sum() for row in labels])
        inputs["shares"] = (1 / counts).repeat_interleave(counts)
    return Batch(inputs, len(at), len(flat))
