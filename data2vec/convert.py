"""Writes NAME.safetensors beside a checkpoint NAME.pt.

A torch before 2.6 cannot load a .pt file safely, and reads that copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser, build
from common.io.files import user_path
from common.io.outputs import check_output, overwrite_option


@dataclass(frozen=True)
class ConvertSettings:
    """Flags."""

    overwrite: bool = overwrite_option("the copy")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("data2vec.convert", __doc__, ConvertSettings)
    parser.usage = "%(prog)s [--overwrite] FILE.pt ..."
    parser.add_argument("paths", nargs="+", metavar="FILE.pt", help="Checkpoints, ours or fairseq's.")
    flags = parser.read(argv)
    settings = build(ConvertSettings, flags)
    from data2vec.compat import pt_file
    from data2vec.compat.checkpoint_read import CheckpointFile

    for path in flags.paths:
        saved = CheckpointFile.read(user_path(path))
        copy = pt_file.copy_of(saved.path)
        if copy == saved.path:
            raise UserError(f"{saved.path} is already converted.")
        check_output(copy, saved.path.name, pt_file.is_copy, overwrite=settings.overwrite, inputs=[saved.path])
        pt_file.write_copy(copy, saved.data, original=saved.path)
        log.say(f"Wrote {copy}.")


if __name__ == "__main__":
    run_command(main)
