"""Writes NAME.safetensors beside a checkpoint NAME.pt.

A torch before 2.6 cannot load a .pt file safely, and reads that copy.
"""

from __future__ import annotations

from collections.abc import Sequence

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser
from common.io.files import user_path


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("data2vec.convert", __doc__)
    parser.usage = "%(prog)s FILE.pt ..."
    parser.add_argument("paths", nargs="+", metavar="FILE.pt", help="Checkpoints, ours or fairseq's.")
    paths = parser.read(argv).paths
    from data2vec.compat import pt_file
    from data2vec.compat.checkpoint_read import CheckpointFile

    for path in paths:
        saved = CheckpointFile.read(user_path(path))
        copy = pt_file.copy_of(saved.path)
        if copy == saved.path:
            raise UserError(f"{saved.path} is already converted.")
        pt_file.write_copy(copy, saved.data, original=saved.path)
        log.say(f"Wrote {copy}.")


if __name__ == "__main__":
    run_command(main)
