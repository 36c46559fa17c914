"""The oldest software that this trainer runs on. DCU sites get their torch, and often their Python, from a DTK."""

import re
import sys

PYTHON, TORCH = (3, 10), (2, 1)


def require(name: str, version: str, oldest: "tuple[int, int]") -> None:
    """Exits by itself, as the core cannot be imported below the floor."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        advice = "On a DCU, load DTK 23.10 or later."
        print(f"error: data2vec needs {name} {oldest[0]}.{oldest[1]}, not {version}. {advice}", file=sys.stderr)
        sys.exit(2)


def require_torch() -> None:
    import torch

    require("torch", torch.__version__, TORCH)
