"""Decoding with a KV cache. B sequences, each at its own length; H query heads, G key/value heads, K head size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from common.models.fused_decoder import FusedDecoder
from quintet_kernels import cached_weights, sdpa

SPAN_STEP = 256  # a step attends to a multiple of this many positions, so that few shapes occur


def _padded_span(length: int) -> int:
    return math.ceil(length / SPAN_STEP) * SPAN_STEP


class KVCache:
    """The keys and values of `rows` sequences of up to `capacity` tokens. The decoder's weights must not change."""

    def __init__(self, decoder: FusedDecoder, rows: int, capacity: int) -> None:
        config = decoder.config
        self.decoder = decoder
        self.device = decoder.norm.weight.device
        self.capacity = capacity
        self.lengths = [0] * rows
        # One position more, for the rows that are full and only pass through a step.
        shape = (config.layers, 2, rows, config.kv_heads, _padded_span(capacity + 1), config.head_size)
        self.store = torch.zeros(shape, dtype=decoder.plan.dtype, device=self.device)
        self._rows = torch.arange(rows, device=self.device)
        self._weights: dict[Any, Any] = {}
        self._graphs: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {}

    def truncate(self, row: int, length: int = 0) -> None:
        """Forgets a row's tokens from `length` on."""
        self.lengths[row] = min(length, self.lengths[row])

    def reserve(self, capacity: int) -> None:
        """Makes room for `capacity` tokens a row, keeping what the rows hold. It grows by half at least."""
        if capacity <= self.capacity:
            return
        larger = KVCache(self.decoder, len(self.lengths), max(capacity, self.capacity * 3 // 2))
        larger.store[..., : self.store.shape[-2], :] = self.store
        self.store = larger.store
        self.capacity = larger.capacity
        self._graphs.clear()  # they read and write the old store

    def _grow(self, row: int, count: int) -> None:
        if self.lengths[row] + count > self.capacity:
            raise ValueError(f"row {row} would hold {self.lengths[row] + count} tokens; the cache has {self.capacity}")
        self.lengths[row] += count

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """[N, (H + 2G) K] to q [N, H, K], k [N, G, K] and v [N, G, K]."""
        config = self.decoder.config
        heads = qkv.unflatten(1, (-1, config.head_size))
        return heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)

    @torch.no_grad()
    def extend(self, row: int, x: Tensor) -> Tensor:
        """Prefill: appends ids [T] or embeddings [T, D] to one row. Returns their hidden states [T, D]."""
        start = self.lengths[row]
        self._grow(row, len(x))
        end = self.lengths[row]
        positions = torch.arange(start, end, device=self.device)
        mask = None  # an empty row needs only plain causal attention
        if start:
            mask = positions[:, None] >= torch.arange(end, device=self.device)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            q, k, v = (part.transpose(0, 1)[None] for part in self._split(qkv))
            keys, values = self.store[layer, :, row : row + 1, :, :end]
            keys[:, :, start:] = k
            values[:, :, start:] = v
            y = sdpa(q, keys, values, mask, causal=mask is None)
            return y[0].transpose(0, 1).flatten(1)

        with cached_weights(self._weights):
            return self.decoder.run_blocks(x.to(self.device), positions, attend)

    @torch.no_grad()
    def step(self, x: Tensor, active: Sequence[bool] | None = None) -> Tensor:
        """Appends one id [B] or embedding [B, D] to each row. Rows that are not `active` stay as they are.

        On an NVIDIA GPU the step is replayed as a CUDA graph: one token a row leaves the device waiting for launches.
        """
        positions = torch.tensor(self.lengths).to(self.device)
        longest = max(self.lengths) + 1
        for row in range(len(self.lengths)):
            if active is None or active[row]:
                self._grow(row, 1)
        x = x.to(self.device)
        with cached_weights(self._weights):
            if self.device.type != "cuda" or torch.version.hip:
                return self._step(x, positions, longest)
            span = _padded_span(longest)
            key = (span, x.dtype)
            if key not in self._graphs:
                self._graphs.clear()  # rows mostly grow, so an earlier span's memory is better freed
                self._graphs[key] = _graphed(lambda x, positions: self._step(x, positions, span), x, positions)
            return self._graphs[key](x, positions)

    def _step(self, x: Tensor, positions: Tensor, span: int) -> Tensor:
        mask = (positions[:, None] >= torch.arange(span, device=self.device))[:, None, None]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            q, k, v = self._split(qkv)
            keys, values = self.store[layer]  # each [B, G, positions, K]
            keys[self._rows, :, positions] = k
            values[self._rows, :, positions] = v
            q = q.unflatten(1, (k.shape[1], -1))  # [B, G, H / G, K]: a group's heads are the queries of its key head
            return sdpa(q, keys[:, :, :span], values[:, :, :span], mask).flatten(1)

        return self.decoder.run_blocks(x, positions, attend)

    def weight_cache(self) -> Any:
        """The weight cache, as a context: in it the caller's own ops, such as the head, also cast weights once."""
        return cached_weights(self._weights)


def _graphed(step: Callable[[Tensor, Tensor], Tensor], *example: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """`step` as a CUDA graph. It runs once first, to compile its kernels; repeating a step changes nothing."""
    static_inputs = [x.clone() for x in example]
    graph = torch.cuda.CUDAGraph()

    # Warm up on a side stream, then capture.
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        step(*static_inputs)
    torch.cuda.current_stream().wait_stream(side_stream)
    with torch.cuda.graph(graph):
        output = step(*static_inputs)

    def replay(*values: Tensor) -> Tensor:
        for static_input, value in zip(static_inputs, values):
            static_input.copy_(value)
        graph.replay()
        return output.clone()

    return replay
