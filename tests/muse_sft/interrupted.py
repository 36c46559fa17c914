"""`muse_sft.train`, whose last rank sends itself a signal after a step: the arguments start with both numbers.

With --rlhf_type it is `muse_sft.rlhf`.
"""

import os
import sys

from common.cli.errors import run_command
from muse_sft import recipe, recipe_preferences
from muse_sft.settings import read_flags


def main():
    after, number = map(int, sys.argv[1:3])
    flags = read_flags(None, sys.argv[3:], "rlhf" if "--rlhf_type" in sys.argv else "train")
    for step in (recipe_preferences if flags.rlhf else recipe).train(flags):
        if step.number == after and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            os.kill(os.getpid(), number)


if __name__ == "__main__":
    run_command(main)
