"""A benchmark case whose contenders write their initial into the file $TURNS at each step."""

import os
from pathlib import Path

from scripts.bench.case import Case, Contender


def contender(name):
    def step():
        path = Path(os.environ["TURNS"])
        with path.open("a") as file:
            file.write(name[0])
        if name == "fails" and path.read_text().count("f") == 2:
            raise RuntimeError("in its second step")
        return 1

    return Contender(lambda device, folder: step)


def cpu_cases():
    return {"turns": Case("nothing", "steps", {name: contender(name) for name in ("a", "fails", "b")})}
