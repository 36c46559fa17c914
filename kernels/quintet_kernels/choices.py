"""The kernels that can run an op, and the names under which a plan records its choice for each op."""

from __future__ import annotations

from typing import NamedTuple

Tile = tuple[int, ...]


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
TWIN = Kernel("twin")
SCALED_MM = Kernel("scaled_mm")  # torch's FP8 product: cuBLASLt, except for row scales on a B200
ADDMM = Kernel("addmm")  # cuBLAS, adding a 16-bit product into fp32
FLASH = Kernel("flash")
CUDNN = Kernel("cudnn")
CUDNN_PADDED = Kernel("cudnn_padded")

# A row kernel's op has the name of its function in `twins`. The others are these.
ATTENTION = "attention"
ATTENTION_WITHOUT_GRAD = "attention without gradient"
ADD_PRODUCT = "add_product"
# A linear layer's three FP8 products. Alone, each names the choice for weights that have none of their own.
OUTPUT = "output"
INPUT_GRAD = "input_grad"
WEIGHT_GRAD = "weight_grad"


def product_op(role: str, outputs: int, inputs: int) -> str:
    """The name of one product of the layers whose weight is [outputs, inputs]."""
    return f"{role} {outputs}x{inputs}"
