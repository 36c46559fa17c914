"""Tile sizes by architecture. `python -m scripts.bench.tune` rewrites the table; at start-up it races its rivals.

A product's tile is (M, N, K, stages, warps, pieces of the store); attention's is (queries, keys, stages, warps).
A further 1 asks for warp specialisation, in which loads, matmuls and the rest each get warps of their own. The MXFP8
product and attention's forward pass have it, on a B200.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from quintet_kernels.choices import Tile
from quintet_kernels.promotion import needs_promotion

PATH = Path(__file__).with_name("tiles.json")
TABLE: dict[str, dict[str, list[int]]] = json.loads(PATH.read_text(encoding="utf-8"))
PRODUCT_SIZES = 6
ATTENTION_SIZES = 4
BLACKWELL = 100  # the first architecture whose FP8 accumulator needs no promotion
ATTENTION_LAUNCHES = ("forward", "dq", "dkv")
# Each fits its architecture. There are few, because each costs the race a compile.
PRODUCT_RIVALS: dict[int, dict[str, list[Tile]]] = {
    90: {
        "gemm": [(128, 128, 128, 5, 8, 2), (256, 128, 128, 4, 8, 4)],
        "gemm_fp32": [(128, 128, 256, 3, 8, 4)],
    },
    100: {
        "gemm": [(128, 256, 128, 4, 8, 4), (128, 128, 128, 5, 4, 2)],
        "gemm_fp32": [(128, 128, 128, 5, 4, 2)],
        "mx_gemm": [(128, 128, 128, 5, 4, 2, 1), (128, 128, 128, 5, 4, 2), (128, 256, 128, 3, 4, 4)],
        "mx_gemm_fp32": [(128, 128, 128, 5, 4, 2, 1), (128, 128, 128, 5, 4, 2)],
    },
}
ATTENTION_RIVALS: dict[int, list[tuple[Tile, ...]]] = {
    90: [((128, 64, 3, 8), (128, 64, 3, 8), (32, 128, 3, 8)), ((128, 128, 2, 8), (64, 64, 3, 4), (64, 128, 2, 8))],
    100: [((128, 128, 2, 4), (128, 64, 3, 8), (32, 128, 3, 8)), ((64, 64, 3, 4), (64, 64, 2, 4), (64, 64, 2, 4))],
}
SPECIALIZED_FORWARD: dict[int, Tile] = {100: (128, 64, 2, 8, 1)}  # with 4 warps it spills


@functools.cache
def describe(device: torch.device) -> tuple[int, int]:
    """The device's compute capability, as in 90, and its number of multiprocessors."""
    card = torch.cuda.get_device_properties(device)
    return card.major * 10 + card.minor, card.multi_processor_count


def processors(device: torch.device) -> int:
    return describe(device)[1]


def tile(name: str, device: torch.device) -> list[int]:
    return TABLE.get(f"sm_{describe(device)[0]}", TABLE["other"])[name]


def is_warp_specialized(tile: Sequence[int], sizes: int) -> bool:
    """Whether a 1 follows the tile's `sizes` numbers."""
    return any(tile[sizes:])


def product_key(product: str, dtype: torch.dtype) -> str:
    """The name of `gemm` or `mx_gemm` in the tables. An fp32 result needs more room for its store."""
    return f"{product}_fp32" if dtype == torch.float32 else product


def promotes(terms: int, dtype: torch.dtype, arch: int) -> bool:
    """Whether `gemm` promotes a sum of so many terms to fp32."""
    return arch < BLACKWELL and needs_promotion(terms, dtype)


def _key_for_sum(product: str, dtype: torch.dtype, terms: int, arch: int) -> str:
    """A promoted sum takes the tiles of an fp32 result, which leave registers for a second accumulator."""
    return product_key(product, torch.float32 if promotes(terms, dtype, arch) else dtype)


def product_tile(product: str, dtype: torch.dtype, device: torch.device, terms: int) -> Tile:
    return tuple(tile(_key_for_sum(product, dtype, terms, describe(device)[0]), device))


def product_rivals(product: str, dtype: torch.dtype, arch: int, terms: int) -> list[Tile]:
    """An fp32 result has rivals of its own where some of the others have no room for it."""
    rivals = PRODUCT_RIVALS.get(arch, {})
    shared = rivals.get(product, [])
    return rivals.get(_key_for_sum(product, dtype, terms, arch), shared)


def attention_tiles(head_size: int, device: torch.device) -> tuple[Tile, ...]:
    """The table's tile for each of attention's launches."""
    size = next(listed for listed in (64, 80, 128) if head_size <= listed)
    return tuple(tuple(tile(f"{launch}_{size}", device)) for launch in ATTENTION_LAUNCHES)


def attention_rivals(head_size: int, arch: int, device: torch.device) -> list[tuple[Tile, ...]]:
    """The warp-specialised forward pass comes with the table's backward pass, so that it is timed on its own merit."""
    rivals = ATTENTION_RIVALS.get(arch, [])
    if arch not in SPECIALIZED_FORWARD:
        return rivals
    _, dq, dkv = attention_tiles(head_size, device)
    return [(SPECIALIZED_FORWARD[arch], dq, dkv), *rivals]
