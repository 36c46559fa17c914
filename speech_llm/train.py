"""Trains the text-to-speech-token model."""

from __future__ import annotations

from collections.abc import Sequence

from common.cli.errors import run_command
from speech_llm.settings import read_settings


def main(argv: Sequence[str] | None = None) -> None:
    settings = read_settings(argv, __doc__)
    from speech_llm.recipe import train

    for _ in train(settings):
        pass


if __name__ == "__main__":
    run_command(main)
