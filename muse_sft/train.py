"""Fine-tunes a model, in full or by LoRA, with the flags of `swift sft`.

It starts its own workers if NPROC_PER_NODE, NNODES or their Arnold equivalents are set. The same command, run again,
goes on with an unfinished run.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from common.cli.errors import run_command
from common.dist import find_node
from common.workers import start_workers
from muse_sft.data.dataset import find_sources
from muse_sft.settings import Flags, read_flags


def run_workers(flags: Flags, module: str, argv: Sequence[str]) -> int | None:
    """The exit status of this node's workers, or None if this process is to train itself."""
    node = find_node(os.environ)
    if not node or node.workers * node.nodes == 1:
        return None
    # So that a wrong path is reported once, and not by each worker.
    find_sources(flags.data.dataset, "--dataset", tell=lambda line: None)
    find_sources(flags.train.val_dataset, "--val_dataset", tell=lambda line: None)
    return start_workers(node, module, argv)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    flags = read_flags(__doc__, argv)
    status = run_workers(flags, "muse_sft.train", argv)
    if status is not None:
        return status

    from muse_sft.recipe import train

    for _ in train(flags):
        pass
    return 0


if __name__ == "__main__":
    run_command(main)
