"""The kernels that can run an op, and the names under which a plan records its choice for each op."""

from __future__ import annotations

from typing import NamedTuple

import torch

Tile = tuple[int, ...]
LONGEST_FAST_SUM = 2560  # up to here, the decoder's outputs and input gradients are within 0.01 of the exact sum


class Kernel(NamedTuple):
    """One way to run an op. Ours may carry tiles, one for each of its launches; without them it takes the table's."""

    name: str
    tiles: tuple[Tile, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.name, *("x".join(map(str, tile)) for tile in self.tiles)])

    @staticmethod
    def parse(text: str) -> Kernel:
        """The inverse of `str`."""
        name, *tiles = text.split()
        return Kernel(name, tuple(tuple(map(int, tile.split("x"))) for tile in tiles))


TRITON = Kernel("triton")
REFERENCE = Kernel("twin")  # as kernels.json spells it
SCALED_MM = Kernel("scaled_mm")  # torch's FP8 matmul: cuBLASLt, except for row scales on a B200
ADDMM = Kernel("addmm")  # cuBLAS, adding a 16-bit matmul into fp32
ONEDNN = Kernel("onednn")  # on a CPU, in place of torch's default library
FLASH = Kernel("flash")
CUDNN = Kernel("cudnn")
CUDNN_PADDED = Kernel("cudnn_padded")

# A row kernel's op has the name of its function in `reference`. The others are these.
ATTENTION = "attention"
ATTENTION_WITHOUT_GRAD = "attention without gradient"
ADD_MATMUL = "add_product"
# A linear layer's three matmuls. Alone, each names the choice for weights that have none of their own.
OUTPUT = "output"
INPUT_GRAD = "input_grad"
WEIGHT_GRAD = "weight_grad"


def matmul_op(role: str, outputs: int, inputs: int) -> str:
    """The name of one matmul of the layers whose weight is [outputs, inputs]."""
    return f"{role} {outputs}x{inputs}"


def needs_promotion(terms: int, dtype: torch.dtype) -> bool:
    """Whether an FP8 matmul's sum must be promoted: added up in fp32 after each tile of terms.

    On Hopper and Ada the tensor cores' accumulator cuts every term toward zero at 13 bits. Where terms share their
    sign, the sum comes out too small, and the error grows with its length. An fp32 result is a weight gradient, whose
    tokens have so much in common that 1,024 terms are already too many. `docs/benchmarks.md` has the errors.
    """
    return dtype == torch.float32 or terms > LONGEST_FAST_SUM
