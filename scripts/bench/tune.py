"""Tries tiles on this GPU, and prints its architecture's part of the tile table. Check a change with `bench.step`."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from triton.runtime.errors import OutOfResources

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import option, parse
from common.io.files import write_text
from quintet_kernels.gpu import tiles
from scripts.bench.kernels import all_workloads, kernel_device, milliseconds
from scripts.bench.workloads import Workload

PRODUCT = [[128, 256, 128, 4, 8, 2], [128, 256, 128, 4, 8, 4], [128, 256, 128, 3, 8, 4], [128, 128, 128, 4, 4, 2]]
# Tiles that leave registers for the second accumulator of a promoted sum.
PROMOTED = [[128, 128, 128, 5, 8, 2], [128, 128, 256, 3, 8, 4], [128, 128, 128, 6, 8, 4], [64, 256, 128, 4, 8, 2]]
BY_QUERY = [[64, 64, 2, 4], [64, 64, 3, 4], [128, 64, 2, 4], [128, 64, 3, 8], [128, 128, 2, 8], [128, 128, 3, 8]]
BY_KEY = [[32, 64, 3, 4], [64, 64, 2, 4], [64, 64, 3, 4], [32, 128, 3, 8], [64, 128, 2, 8], [64, 128, 3, 8]]
WORTHWHILE = 0.98  # a smaller gain than this is noise


@dataclass(frozen=True)
class Settings:
    """Flags."""

    only: tuple[str, ...] = option((), "Only the entries whose names hold one of these, such as dkv_80.")
    write: bool = option(False, "Write the result into the package's tiles.json.")
    tiny: bool = option(False, "Sizes for Triton's interpreter. They prove that everything runs.")


def cost(works: Sequence[Workload], device: torch.device) -> float:
    try:
        return sum(milliseconds(work.calls["ours"], device)[0] for work in works)
    except OutOfResources:
        return math.inf


def tiles_to_try(name: str) -> list[list[int]]:
    if name == "gemm_fp32":
        return PRODUCT + PROMOTED
    if "gemm" in name:
        return PRODUCT
    return BY_KEY if "dkv" in name else BY_QUERY


def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, "scripts.bench.tune", __doc__, argv)
    device = kernel_device()
    arch = f"sm_{tiles.describe(device)[0]}"
    table = tiles.TABLE.setdefault(arch, dict(tiles.TABLE["other"]))
    with device:
        works = list(all_workloads(s.tiny, device))
        for name, before in table.items():
            users = [work for work in works if name in work.tiles]
            if not users or (s.only and not any(part in name for part in s.only)):
                continue
            costs = {}
            for tile in [before, *tiles_to_try(name)]:
                table[name] = tile
                costs[tuple(tile)] = cost(users, device) * (WORTHWHILE if tile == before else 1)
            table[name] = list(min(costs, key=costs.__getitem__))
            log.note(f"{name}: " + ", ".join(f"{list(tile)} {ms:.2f} ms" for tile, ms in costs.items()))
    log.say(json.dumps({arch: table}))
    if s.write:
        write_text(tiles.PATH, json.dumps(tiles.TABLE).replace("], ", "],\n  ").replace("}, ", "},\n ") + "\n")


if __name__ == "__main__":
    run_command(main)
