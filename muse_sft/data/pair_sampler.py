"""Batches of preference pairs, and the way from the labels' log-probabilities to those of whole replies.

P pairs. A batch has the P chosen sequences, and then the P rejected ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.data.sampler import Batch, StepIndices, pack
from common.models.shared_prefixes import SharedPrefixes
from muse_sft.data.dataset import Dataset, Numbers
from muse_sft.data.sampler import RowSampler


class Replies(NamedTuple):
    """What a preference loss is computed from. Each tensor of [2, P] has the chosen replies first."""

    log_probs: Tensor  # [2, P], summed over a reply's tokens
    lengths: Tensor  # [2, P]
    reference: Tensor  # [2, P], the reference model's `log_probs`
    nll: Tensor  # the chosen replies' cross-entropy, scaled so that a step's sum over its pairs is the mean by token


PairLoss = Callable[[Replies], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class PairObjective:
    """A batch's objective for the decoder: it sums the log-probabilities by reply, and gives them to the `loss`."""

    loss: PairLoss
    counts: list[int]  # the labels of each sequence
    nll_scale: float
    in_reply: Tensor  # for each label, 0 if it is a prompt's, which only `nll` covers
    lengths: Tensor
    reference: Tensor

    def __call__(self, log_probs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        by_reply = torch.stack([reply.sum() for reply in (log_probs * self.in_reply).split(self.counts)])
        chosen_labels = sum(self.counts[: len(self.counts) // 2])
        nll = -log_probs[:chosen_labels].sum() * self.nll_scale
        return self.loss(Replies(by_reply.view(2, -1), self.lengths, self.reference, nll))

    def _map(self, move: Callable[[Tensor], Tensor]) -> PairObjective:
        return replace(self, in_reply=move(self.in_reply), lengths=move(self.lengths), reference=move(self.reference))

    def to(self, device: torch.device, non_blocking: bool = False) -> PairObjective:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> PairObjective:
        return self._map(Tensor.pin_memory)


@dataclass
class Pairs:
    """A set of pairs with the loss that they are trained under."""

    rows: Dataset
    loss: PairLoss
    nll_on_prompt: bool = False
    reference: NDArray[np.float32] | None = None  # [2, rows], once it has been computed

    def nll_scale(self, indices: Sequence[int]) -> float:
        """Pairs per label of the chosen side. Scaled by it, cross-entropy does not depend on the split into batches."""
        sizes = self.rows.pairs[list(indices)]
        labels = sizes["chosen"] - 1 if self.nll_on_prompt else sizes["labels"]
        return len(indices) / int(labels.sum())

    def load(self, indices: Sequence[int], nll_scale: float = 0.0) -> Batch:
        """The loss sums over the batch's pairs. Its speed counts a shared prompt once."""
        chosen, rejected = zip(*map(self.rows.pair, indices))
        ids = []
        labels = []
        in_reply = []
        for number, row in enumerate([*chosen, *rejected]):
            is_reply = row.labels[1:] >= 0
            has_label = is_reply | (self.nll_on_prompt and number < len(chosen))
            ids.append(torch.from_numpy(row.ids))
            labels.append(torch.from_numpy(np.append(np.where(has_label, row.ids[1:], -1), -1)))
            in_reply.append(torch.from_numpy(is_reply[has_label]).float())

        reference = np.zeros((2, len(indices)), np.float32) if self.reference is None else self.reference[:, indices]
        objective = PairObjective(
            self.loss,
            counts=[len(mask) for mask in in_reply],
            nll_scale=nll_scale,
            in_reply=torch.cat(in_reply),
            lengths=torch.stack([mask.sum() for mask in in_reply]).view(2, -1),
            reference=torch.from_numpy(reference).contiguous(),
        )
        sequences = SharedPrefixes.of_pairs(ids[: len(chosen)], ids[len(chosen) :])
        inputs = pack(ids, labels).inputs | {"sequences": sequences, "objective": objective}
        return Batch(inputs, denominator=len(indices), items=len(sequences.distinct))


@dataclass(frozen=True)
class PairIndices:
    """A micro-batch's rows, with what it must know of the whole step."""

    rows: Sequence[int]
    nll_scale: float

    def __len__(self) -> int:
        return len(self.rows)


@dataclass
class PairSampler(RowSampler):
    """As for chats, but a sample is a pair."""

    pairs: Pairs = field(kw_only=True)

    @property
    def both_sides(self) -> Numbers:
        """Each row's tokens, with the prompts counted twice."""
        lengths = self.data.lengths + self.data.pairs["shared"]
        return lengths if self.packs is None else np.array([lengths[samples].sum() for samples in self.packs])

    def indices(self, position: int) -> StepIndices:
        step = super().indices(position)
        nll_scale = self.pairs.nll_scale([sample for rows in step.micro_batches for sample in self.samples(rows)])
        return replace(step, micro_batches=[PairIndices(rows, nll_scale) for rows in step.micro_batches])

    def load(self, micro_batch: PairIndices) -> Batch:  # type: ignore[override]
        return self.pairs.load(self.samples(micro_batch.rows), micro_batch.nll_scale)
