"""Where tokens stand: sequences packed end to end, and their rotary angles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """Sequences packed without padding. `lengths` stays on the host, so that no op has to ask the device."""

    lengths: tuple[int, ...]
    starts: Tensor  # int32 [rows + 1]
    positions: Tensor  # int32 [tokens], from 0 in each row
    is_bounded: bool = False  # see `bounded`

    @staticmethod
    def of(lengths: Sequence[int]) -> Rows:
        if not lengths or min(lengths) < 1:
            raise ValueError(f"rows need at least one token each, not {list(lengths)}")
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
        positions = torch.cat([torch.arange(n, dtype=torch.int32, device="cpu") for n in lengths])
        return Rows(tuple(lengths), starts, positions)

    @staticmethod
    def uniform(count: int, length: int, device: torch.device) -> Rows:
        starts = torch.arange(0, count * length + 1, length, dtype=torch.int32, device=device)
        return Rows((length,) * count, starts, torch.arange(length, dtype=torch.int32, device=device).repeat(count))

    @staticmethod
    def bounded(starts: Tensor, positions: Tensor, longest: int) -> Rows:
        """For a CUDA graph, which must serve rows of any lengths. Its `lengths` give only their count and a bound."""
        return Rows((longest, *[0] * (len(starts) - 2)), starts, positions, is_bounded=True)

    def to(self, device: torch.device, non_blocking: bool = False) -> Rows:
        starts, positions = (x.to(device, non_blocking=non_blocking) for x in (self.starts, self.positions))
        return Rows(self.lengths, starts, positions, self.is_bounded)

    def pin_memory(self) -> Rows:
        return Rows(self.lengths, self.starts.pin_memory(), self.positions.pin_memory(), self.is_bounded)


class Rope(NamedTuple):
    """Each token's rotation, fp32 [tokens, head size / 2], and the head counts of the packed q, k, v."""

    cos: Tensor
    sin: Tensor
    heads: int
    kv_heads: int
