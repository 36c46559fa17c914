"""Trains the MIDI transformer.

Run the same command again to go on after a stop.
"""

from __future__ import annotations

from collections.abc import Sequence

from common.cli.errors import run_command
from common.cli.flags import Parser
from common.cli.options import RunOptions
from modelw.settings import GROUPS, Settings


def parser() -> Parser:
    return Parser("modelw.trainer", __doc__, *GROUPS, RunOptions)


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(parser().read(argv))  # mistakes are told before torch is imported
    from modelw.recipe import train

    for _ in train(settings):
        pass


if __name__ == "__main__":
    run_command(main)
