"""Decoding with a KV cache. B sequences, each at its own length; H query heads, G key/value heads, K head size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.infer import cpu_step
from common.models.fused_decoder import Attend, FusedDecoder
from quintet_kernels import cached_weights, sdpa

SPAN_STEP = 256  # a step attends to a multiple of this many positions, so that few shapes occur
PREFILL_TOKENS = 4096  # short prompts are packed into one pass, up to this many tokens


def on_device(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """The values as a tensor on the device. From pinned memory, the copy does not make the host wait."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)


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
    def _extend_rows(self, inputs: Mapping[int, Tensor]) -> Tensor:
        """One pass over the rows' new tokens, packed end to end."""
        spans = {}
        for row, x in inputs.items():
            spans[row] = range(self.lengths[row], self.lengths[row] + len(x))
            self._grow(row, len(x))
        positions = on_device([position for span in spans.values() for position in span], self.device)
        masks = {}  # an empty row needs only plain causal attention
        for row, span in spans.items():
            if span.start:
                known = torch.arange(span.stop, device=self.device)
                masks[row] = known[span.start :, None] >= known

        def attend(layer: int, qkv: Tensor) -> Tensor:
            outputs = []
            for (row, span), row_qkv in zip(spans.items(), qkv.split([len(span) for span in spans.values()])):
                q, k, v = (part.transpose(0, 1)[None] for part in self._split(row_qkv))
                keys, values = self.store[layer, :, row : row + 1, :, : span.stop]
                keys[:, :, span.start :] = k
                values[:, :, span.start :] = v
                y = sdpa(q, keys, values, masks.get(row), causal=row not in masks)
                outputs.append(y[0].transpose(0, 1).flatten(1))
            return torch.cat(outputs)

        with self.weight_cache():
            return self.decoder.run_blocks(torch.cat(list(inputs.values())).to(self.device), positions, attend)

    def extend(self, row: int, x: Tensor) -> Tensor:
        """Appends ids [T] or embeddings [T, D] to one row. Returns their hidden states [T, D]."""
        return self._extend_rows({row: x})

    def prefill(self, inputs: Mapping[int, Tensor]) -> None:
        """`extend` for several rows."""
        packed: dict[int, Tensor] = {}
        for row, x in inputs.items():
            if packed and sum(map(len, packed.values())) + len(x) > PREFILL_TOKENS:
                self._extend_rows(packed)
                packed = {}
            packed[row] = x
        if packed:
            self._extend_rows(packed)

    @torch.no_grad()
    def step(self, x: Tensor, active: Sequence[bool] | None = None) -> Tensor:
        """Appends one id [B] or embedding [B, D] to each row. Rows that are not `active` stay as they are.

        On an NVIDIA GPU the step is replayed as a CUDA graph: one token a row leaves the device waiting for launches.
        """
        rows = [row for row in range(len(self.lengths)) if active is None or active[row]]
        positions = on_device(self.lengths, self.device)
        for row in rows:
            self._grow(row, 1)
        longest = max(self.lengths[row] for row in rows)
        x = x.to(self.device)
        with self.weight_cache():
            if self.device.type == "cpu" and len(rows) < len(x):
                return self._step_of_some(x, positions, longest, rows)
            if self.device.type != "cuda" or torch.version.hip:
                return self._step(x, positions, longest)
            span = _padded_span(longest)
            key = (span, x.dtype)
            if key not in self._graphs:
                self._graphs.clear()  # rows mostly grow, so an earlier span's memory is better freed
                self._graphs[key] = _graphed(lambda x, positions: self._step(x, positions, span), x, positions)
            return self._graphs[key](x, positions)

    @functools.cached_property
    def run_step(self) -> Callable[[Tensor, Tensor, Attend], Tensor]:
        return cpu_step.CpuStep(self.decoder) if cpu_step.can_run(self.decoder) else self.decoder.run_blocks

    def _attention(self, positions: Tensor, span: int) -> Attend:
        """Stores each row's new key and value, and attends to the row's tokens among the first `span`."""
        is_later = positions[:, None, None, None] < torch.arange(span, device=self.device)
        mask = self.store.new_zeros(is_later.shape).masked_fill_(is_later, -torch.inf)
        config = self.decoder.config
        query_width = config.heads * config.head_size
        batch = len(positions)
        attention = F.scaled_dot_product_attention if self.device.type == "cpu" else sdpa
        stores = self.store.unbind()  # each [2, B, G, positions, K]
        keys, values = (part.unbind() for part in self.store[..., :span, :].unbind(1))

        def attend(layer: int, qkv: Tensor) -> Tensor:
            q, kv = qkv.tensor_split([query_width], dim=1)
            stores[layer][:, self._rows, :, positions] = kv.view(batch, 2, config.kv_heads, -1)
            q = q.view(batch, config.kv_heads, -1, config.head_size)  # a group's heads are the queries of its key head
            return attention(q, keys[layer], values[layer], mask).reshape(batch, -1)

        return attend

    def _step(self, x: Tensor, positions: Tensor, span: int) -> Tensor:
        return self.run_step(x, positions, self._attention(positions, span))

    def _step_of_some(self, x: Tensor, positions: Tensor, span: int, rows: list[int]) -> Tensor:
        """On a CPU each row costs time, so only the active ones go through the matmuls."""
        index = torch.tensor(rows)
        attend_all = self._attention(positions, span)

        def to_all_rows(values: Tensor) -> Tensor:
            return values.new_zeros(len(x), values.shape[1]).index_copy_(0, index, values)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            return attend_all(layer, to_all_rows(qkv))[index]

        return to_all_rows(self.run_step(x[index], positions[index], attend))

    def weight_cache(self) -> Any:
        """The weight cache, as a context: in it the caller's own ops, such as the head, also cast weights once."""
        return cached_weights(self._weights, decoding=True)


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
