"""`muse_sft.train`, whose last rank sends itself a signal after a step: the arguments start with both numbers."""

import os
import sys

from common.cli.errors import run_command
from muse_sft.recipe import train
from muse_sft.settings import read_flags


def main():
    after, number = map(int, sys.argv[1:3])
    for step in train(read_flags(None, sys.argv[3:])):
        if step.number == after and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            os.kill(os.getpid(), number)


if __name__ == "__main__":
    run_command(main)
