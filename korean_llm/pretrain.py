"""Pretrains a Korean language model on token files."""

from __future__ import annotations

from collections.abc import Sequence

from common.cli.errors import run_command
from korean_llm.settings import read_settings


def main(argv: Sequence[str] | None = None) -> None:
    settings = read_settings(argv, __doc__)
    from korean_llm.recipe import train

    for _ in train(settings):
        pass


if __name__ == "__main__":
    run_command(main)
