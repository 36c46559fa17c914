"""The minimum versions of Python and torch. DCU sites get their torch, and often their Python, from a DTK."""

import re
import sys

PYTHON = (3, 9)
TORCH = (1, 13)


def require(name: str, version: str, oldest: "tuple[int, int]") -> None:
    """Exits if `version` is below `oldest`. It raises no UserError, as `common` needs the minimum Python to import."""
    major_minor = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if major_minor < oldest:
        advice = "On a DCU, load DTK 23.04 or later, with its torch 1.13.1 for Python 3.9."
        print(f"error: data2vec needs {name} {oldest[0]}.{oldest[1]}, not {version}. {advice}", file=sys.stderr)
        sys.exit(2)


def require_torch() -> None:
    import torch

    require("torch", torch.__version__, TORCH)
