"""Several token files as one sampler, each with its share. What a position holds is computed, not drawn at random.

The sources are the leaves of a Huffman tree of their weights. Of the first n windows that reach a fork, its left
branch gets its share of n, rounded. A rounding is at most half a window, and matters less with each fork below it,
so no source is ever two windows off its share, however many there are.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from common.data.sampler import Batch, StepIndices, chunks
from korean_llm.data.windows import Windows, collate

RESOLUTION = 2**48  # shares are whole multiples of 1 / this, so that all arithmetic is exact


class _Node(NamedTuple):
    weight: int
    source: str  # of a leaf; a fork takes its left branch's, to order equal weights
    branches: tuple[_Node, ...] = ()

    def to_the_left(self, windows: int) -> int:
        return (2 * windows * self.branches[0].weight + self.weight) // (2 * self.weight)


def whole_weights(weights: Mapping[str, Fraction]) -> dict[str, int]:
    total = sum(weights.values())
    return {source: round(weight / total * RESOLUTION) for source, weight in weights.items()}


@dataclass(frozen=True)
class Phase:
    """A stretch of a run under one set of weights. A run saves its phase, and starts another if the weights change.

    Sources go by the fingerprints of their tokens, so files may be renamed or listed in another order.
    """

    weights: dict[str, int]
    position: int  # of its first window
    drawn_before: dict[str, int]  # each source's windows up to there

    @cached_property
    def _tree(self) -> _Node:
        heap = [_Node(weight, source) for source, weight in self.weights.items() if weight]
        heapq.heapify(heap)
        while len(heap) > 1:
            left = heapq.heappop(heap)
            right = heapq.heappop(heap)
            heapq.heappush(heap, _Node(left.weight + right.weight, left.source, (left, right)))
        return heap[0]

    def at(self, position: int) -> tuple[str, int]:
        """The source of the window at a position, and how many that source has given before."""
        node = self._tree
        before = position - self.position  # windows that reached this node before this one
        while node.branches:
            went_left = node.to_the_left(before)
            if node.to_the_left(before + 1) > went_left:
                node = node.branches[0]
                before = went_left
            else:
                node = node.branches[1]
                before -= went_left
        return node.source, self.drawn_before.get(node.source, 0) + before

    def drawn(self, position: int) -> dict[str, int]:
        """How many windows each source has given before a position."""
        counts = dict(self.drawn_before)
        pending = [(self._tree, position - self.position)]
        while pending:
            node, windows = pending.pop()
            if node.branches:
                went_left = node.to_the_left(windows)
                pending += [(node.branches[0], went_left), (node.branches[1], windows - went_left)]
            else:
                counts[node.source] = counts.get(node.source, 0) + windows
        return counts

    def then(self, weights: dict[str, int], position: int) -> Phase:
        """The phase from `position` on. Each source goes on where it was: no window is repeated or skipped."""
        return self if weights == self.weights else Phase(weights, position, self.drawn(position))


class Mixture:
    """The sampler. Each source is read in the order in which it would be alone, epoch after epoch."""

    def __init__(self, sources: Mapping[str, Windows], phase: Phase) -> None:
        first = next(iter(sources.values()))
        self.sources = sources
        self.phase = phase
        self.batch_size = first.batch_size
        self.per_step = first.per_step
        self.eos = first.eos
        self.count = sum(windows.count for windows in sources.values())

    def indices(self, position: int) -> StepIndices:
        end = position + self.per_step
        windows = []
        for sample in range(position, end):
            source, before = self.phase.at(sample)
            windows.append((source, self.sources[source].window_at(before)))
        return StepIndices(micro_batches=chunks(windows, self.batch_size), position=end, epoch=(end - 1) // self.count)

    def load(self, micro_batch: Sequence[tuple[str, int]]) -> Batch:
        return collate([self.sources[source].read(window) for source, window in micro_batch], self.eos)
