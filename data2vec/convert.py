"""Writes NAME.safetensors beside a checkpoint NAME.pt. A torch before 2.6 cannot load a .pt safely, and reads that."""

from __future__ import annotations

from collections.abc import Sequence

from common import log
from common.config import Parser
from common.errors import UserError, run_command
from common.files import user_path


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("data2vec.convert", __doc__)
    parser.usage = "%(prog)s FILE.pt ..."
    parser.add_argument("paths", nargs="+", metavar="FILE.pt", help="Checkpoints, ours or fairseq's.")
    paths = parser.read(argv).paths
    from data2vec import storage
    from data2vec.saved import Saved

    for saved in (Saved.read(user_path(path)) for path in paths):
        if (twin := storage.twin_of(saved.path)) == saved.path:
            raise UserError(f"{saved.path} is already converted.")
        storage.write_twin(twin, saved.data, saved.path)
        log.say(f"Wrote {twin}.")


if __name__ == "__main__":
    run_command(main)
