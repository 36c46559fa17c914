"""Tile sizes by architecture. `python -m scripts.bench.tune` rewrites the table, and the autotuner tries a few more.

A matmul's tile is (M, N, K, stages, warps, pieces of the store); attention's is (queries, keys, stages, warps).
A further 1 asks for warp specialisation, in which loads, matmuls and the rest each get warps of their own. The MXFP8
matmul and attention's forward pass have it, on a B200.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from quintet_kernels.choices import Tile, needs_promotion

PATH = Path(__file__).with_name("tiles.json")
TABLE: dict[str, dict[str, list[int]]] = json.loads(PATH.read_text(encoding="utf-8"))
MATMUL_SIZES = 6
ATTENTION_SIZES = 4
BLACKWELL = 100  # the first architecture whose FP8 accumulator needs no promotion
ATTENTION_LAUNCHES = ("forward", "dq", "dkv")
# Each fits its architecture. There are few, because each costs the autotuner a compile.
OTHER_MATMUL_TILES: dict[int, dict[str, list[Tile]]] = {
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
OTHER_ATTENTION_TILES: dict[int, list[tuple[Tile, ...]]] = {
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


def matmul_key(matmul: str, dtype: torch.dtype) -> str:
    """The name of `gemm` or `mx_gemm` in the tables. An fp32 result needs more room for its store."""
    return f"{matmul}_fp32" if dtype == torch.float32 else matmul


def promotes(terms: int, dtype: torch.dtype, arch: int) -> bool:
    """Whether `gemm` promotes a sum of so many terms to fp32."""
    return arch < BLACKWELL and needs_promotion(terms, dtype)


def key_for_sum(matmul: str, dtype: torch.dtype, terms: int, arch: int) -> str:
    """A promoted sum takes the tiles of an fp32 result, which leave registers for a second accumulator."""
    return matmul_key(matmul, torch.float32 if promotes(terms, dtype, arch) else dtype)


def matmul_tile(matmul: str, dtype: torch.dtype, device: torch.device, terms: int) -> Tile:
    return tuple(tile(key_for_sum(matmul, dtype, terms, describe(device)[0]), device))


def other_matmul_tiles(matmul: str, dtype: torch.dtype, arch: int, terms: int) -> list[Tile]:
    """An fp32 result has tiles of its own where some of the others have no room for it."""
    others = OTHER_MATMUL_TILES.get(arch, {})
    shared = others.get(matmul, [])
    return others.get(key_for_sum(matmul, dtype, terms, arch), shared)


def attention_tiles(head_size: int, device: torch.device) -> tuple[Tile, ...]:
    """The table's tile for each of attention's launches."""
    size = next(listed for listed in (64, 80, 128) if head_size <= listed)
    return tuple(tuple(tile(f"{launch}_{size}", device)) for launch in ATTENTION_LAUNCHES)


def other_attention_tiles(head_size: int, arch: int, device: torch.device) -> list[tuple[Tile, ...]]:
    """The warp-specialised forward pass comes with the table's backward pass, so that it is timed on its own merit."""
    others = OTHER_ATTENTION_TILES.get(arch, [])
    if arch not in SPECIALIZED_FORWARD:
        return others
    _, dq, dkv = attention_tiles(head_size, device)
    return [(SPECIALIZED_FORWARD[arch], dq, dkv), *others]




def cdiv(size: int, step: int) -> int:
    """size / step, rounded up."""
    return (size + step - 1) // step


def next_power_of_2(size: int) -> int:
    """The least that is not smaller than `size`."""
    return 1 << (size - 1).bit_length()
