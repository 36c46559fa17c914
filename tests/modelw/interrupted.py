"""The trainer, with a SIGTERM that comes in its fifth step."""

import os
import signal

from common.cli.errors import run_command
from modelw.recipe import train
from modelw.settings import Settings
from modelw.trainer import parser


def main():
    for step in train(Settings(parser().read())):
        if step.number == 4:
            os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    run_command(main)
