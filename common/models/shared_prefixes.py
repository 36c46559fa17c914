"""Packed sequences in pairs that start alike, as a prompt with two replies does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quintet_kernels import Rows


def common_prefix(first: Tensor, second: Tensor) -> int:
    """The number of ids with which both start."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())


@dataclass(frozen=True)
class SharedPrefixes(Rows):
    """Under causal attention a shared prefix has the same hidden states twice, so the fused decoder computes it once.

    To the plain decoder these are ordinary sequences.
    """

    distinct: Tensor = field(default_factory=Tensor)  # [M]: the tokens to compute, as indices into all N
    sources: Tensor = field(default_factory=Tensor)  # [N]: each token's index among those

    @staticmethod
    def of_pairs(firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> SharedPrefixes:
        """For a batch that has the ids of all `firsts`, and then those of their `seconds`."""
        rows = Rows.of([len(ids) for ids in (*firsts, *seconds)])
        starts = rows.starts.tolist()
        tokens = torch.arange(starts[-1], device="cpu")
        originals = tokens.clone()
        for first, second, first_start, second_start in zip(firsts, seconds, starts, starts[len(firsts) :]):
            shared = common_prefix(first, second)
            originals[second_start : second_start + shared] = tokens[first_start : first_start + shared]
        distinct, sources = originals.unique(return_inverse=True)
        return SharedPrefixes(rows.lengths, rows.starts, rows.positions, distinct=distinct, sources=sources)

    def _map(self, move: Callable[[Tensor], Tensor]) -> SharedPrefixes:
        tensors = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def to(self, device: torch.device, non_blocking: bool = False) -> SharedPrefixes:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> SharedPrefixes:
        return self._map(Tensor.pin_memory)
