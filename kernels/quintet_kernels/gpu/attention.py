"""Launching the attention kernels. `chosen_tiles` are those of forward, dq and dk/dv; empty means the table's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quintet_kernels.choices import Tile
from quintet_kernels.gpu import attention_kernels as kernels
from quintet_kernels.gpu import tiles
from quintet_kernels.gpu.tiles import cdiv
from quintet_kernels.gpu.tma import aligned, blocks
from quintet_kernels.rows import Rows

SLOT = kernels.SLOT.value
KERNELS = {"forward": kernels.forward, "dq": kernels.backward_q, "dkv": kernels.backward_kv}
DROPOUT_STEPS = 2**24  # the kernels compare 24 random bits with a threshold


def _launch(
    name: str, qkv: Tensor, by_query: list[Tensor], plain: list[Tensor], layout: tuple[Any, ...],
    chosen_tiles: Sequence[Tile],
) -> None:
    """`by_query` are read by TMA in tiles of queries; `plain` are passed as pointers, and end with the statistics."""
    rows, heads, kv_heads, causal, dropout, seed = layout
    head_size = qkv.shape[1] // (heads + 2 * kv_heads)
    all_tiles = chosen_tiles or tiles.attention_tiles(head_size, qkv.device)
    tile = all_tiles[tiles.ATTENTION_LAUNCHES.index(name)]
    query_tile, key_tile, stages, warps = tile[: tiles.ATTENTION_SIZES]
    variant = {"WARP_SPECIALIZE": tiles.is_warp_specialized(tile, tiles.ATTENTION_SIZES)} if name == "forward" else {}

    # A head is read in two parts, each a power of two wide. The second may be empty.
    first = 1 << (head_size.bit_length() - 1)
    second = head_size - first
    descriptors = []
    for x, tile_rows in [(qkv, query_tile), (qkv, key_tile), *((x, query_tile) for x in by_query)]:
        descriptors.append(blocks(x, tile_rows, first))
        descriptors.append(blocks(x, tile_rows, second) if second else None)

    longest = max(rows.lengths)
    if name == "dkv":
        grid = (kv_heads, len(rows.lengths), cdiv(longest, key_tile))
    else:
        grid = (heads, cdiv(longest, query_tile), len(rows.lengths))
    slots = plain[-1].shape[1]
    scale = head_size**-0.5 * math.log2(math.e)
    threshold = min(round(dropout * DROPOUT_STEPS), DROPOUT_STEPS - 1)
    seeds = (0, seed) if isinstance(seed, Tensor) else (seed, None)
    KERNELS[name][grid](
        *descriptors, *plain, rows.starts, slots, scale, *seeds,
        H=heads, G=kv_heads, CAUSAL=causal, DROP=threshold, D1=first, D2=second, BM=query_tile, BN=key_tile,
        **variant, num_stages=stages, num_warps=warps,
    )


def attention_forward(
    qkv: Tensor, rows: Rows, heads: int, kv_heads: int, *options: Any, chosen_tiles: Sequence[Tile] = ()
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp for backward. `options` are causal, dropout and its seed."""
    head_size = qkv.shape[1] // (heads + 2 * kv_heads)
    out = qkv.new_empty(len(qkv), heads * head_size)
    slots = (len(qkv) // SLOT + len(rows.lengths)) * SLOT
    lse = qkv.new_empty(heads, slots, dtype=torch.float32)
    assert lse.numel() < 2**31  # one number a token and head: the only tensor with 32-bit offsets
    _launch("forward", aligned(qkv), [], [out, lse], (rows, heads, kv_heads, *options), chosen_tiles)
    return out, lse


def attention_backward(
    dout: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, *layout: Any, chosen_tiles: Sequence[Tile] = ()
) -> Tensor:
    qkv = aligned(qkv)
    dout = aligned(dout)
    dqkv = qkv.new_empty(qkv.shape)
    delta = torch.empty_like(lse)
    _launch("dq", qkv, [dout, out], [dqkv, lse, delta], layout, chosen_tiles)
    _launch("dkv", qkv, [dout], [dqkv, lse, delta], layout, chosen_tiles)
    return dqkv
