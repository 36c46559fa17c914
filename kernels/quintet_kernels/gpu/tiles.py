"""Tile sizes by architecture. Nothing is tuned at run time; `python -m scripts.bench.tune` rewrites the table.

A product's tile is (M, N, K, stages, warps, pieces of the store); attention's is (queries, keys, stages, warps).
"""

from __future__ import annotations

import functools
import json
from pathlib import Path

import torch

PATH = Path(__file__).with_name("tiles.json")
TABLE: dict[str, dict[str, list[int]]] = json.loads(PATH.read_text(encoding="utf-8"))


@functools.cache
def describe(device: torch.device) -> tuple[int, int]:
    """The device's compute capability, as in 90, and its number of multiprocessors."""
    card = torch.cuda.get_device_properties(device)
    return card.major * 10 + card.minor, card.multi_processor_count


def processors(device: torch.device) -> int:
    return describe(device)[1]


def tile(name: str, device: torch.device) -> list[int]:
    return TABLE.get(f"sm_{describe(device)[0]}", TABLE["other"])[name]
