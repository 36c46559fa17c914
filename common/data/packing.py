"""Sequence packing: token rows of unequal length as one batch for `LanguageModel`, without padding."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from common.data.feed import Batch
from quintet_kernels import Rows


def pack(
    ids: Sequence[Tensor], labels: Sequence[Tensor], row_means: bool = False, weights: Sequence[Tensor] | None = None
) -> Batch:
    """Concatenates the rows. Labels are already shifted: each is the target of its own position, or negative for none.

    With `row_means`, the model also returns `shared_loss`, the sum over rows of each row's mean loss.
    `weights` multiply the labels' losses; the batch's weight stays the number of labels.
    """
    all_labels = torch.cat(list(labels)).long()
    labelled = (all_labels >= 0).nonzero()[:, 0]
    inputs = {
        "ids": torch.cat(list(ids)).long(),
        "rows": Rows.of([len(row) for row in ids]),
        "labels": all_labels[labelled],
        "at": labelled,
    }
    if weights is not None:
        inputs["weights"] = torch.cat(list(weights))[labelled]
    if row_means:
        labels_per_row = torch.stack([(row >= 0).sum() for row in labels])
        inputs["shares"] = (1 / labels_per_row).repeat_interleave(labels_per_row)
    return Batch(inputs, weight=len(labelled), items=len(all_labels))
