"""`speech_llm.train`, which sends itself SIGTERM after the step that its first argument names."""

import signal
import sys

from common.cli.errors import run_command
from speech_llm.recipe import train
from speech_llm.settings import read_settings


def main():
    for step in train(read_settings(sys.argv[2:])):
        if step.number == int(sys.argv[1]):
            signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    run_command(main)
