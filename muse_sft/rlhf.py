"""Tunes a chat model on pairs of a chosen and a rejected reply, by DPO, ORPO or SimPO, with the flags of `swift rlhf`.

It starts its own workers, and goes on with an unfinished run, as `muse_sft.train` does.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from common.cli.errors import run_command
from muse_sft.settings import read_flags
from muse_sft.train import run_workers


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    flags = read_flags(__doc__, argv, "rlhf")
    status = run_workers(flags, "muse_sft.rlhf", argv)
    if status is not None:
        return status

    from muse_sft.recipe_preferences import train

    for _ in train(flags):
        pass
    return 0


if __name__ == "__main__":
    run_command(main)
