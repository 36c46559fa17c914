"""The toy trainer, which prints a draw from dropout's generator at each training pass."""

import os

import torch

from common.cli.errors import run_command
from common.models.fused_decoder import FusedDecoder
from tests.common import toy


def print_draw(module, _):
    if isinstance(module, FusedDecoder) and module.training:
        os.write(1, f"draw {torch.randint(2**62, ()).item()}\n".encode())  # in one piece, as the ranks share stdout


if __name__ == "__main__":
    torch.nn.modules.module.register_module_forward_pre_hook(print_draw)
    run_command(toy.main)
