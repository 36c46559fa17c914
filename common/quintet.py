"""The `quintet` command: `quintet TRAINER COMMAND [flags]` runs `python -m TRAINER.COMMAND [flags]`."""

from __future__ import annotations

import ast
import importlib
import importlib.metadata
import sys
from pathlib import Path
from typing import NoReturn

from common.cli import log
from common.cli.errors import UserError, nearest, run_command

TRAINERS = ("korean_llm", "muse_sft", "modelw", "speech_llm", "data2vec")
CORE = "common"  # its commands also run without this word


def _summary(path: Path) -> str:
    """The first line of a module's docstring. The module is not imported, which could take seconds."""
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return docstring.partition("\n")[0]


def _folder(package: str) -> Path:
    return Path(importlib.import_module(package).__path__[0])


def commands_of(package: str) -> dict[str, Path]:
    """The package's modules that run as a program, by name."""
    paths = sorted(_folder(package).glob("*.py"))
    return {path.stem: path for path in paths if b'\nif __name__ == "__main__":' in path.read_bytes()}


def _listing(package: str) -> str:
    lines = [f"{package}: {_summary(_folder(package) / '__init__.py')}"]
    lines += [f"  {name:<12}{_summary(path)}" for name, path in commands_of(package).items()]
    return "\n".join(lines)


def _show(packages: tuple[str, ...]) -> None:
    usage = "usage: quintet TRAINER COMMAND [flags]\n\nAdd --help to a command for its flags."
    log.say("\n\n".join([usage, *map(_listing, packages)]))


def main() -> object:
    words = sys.argv[1:]
    if not words or words[0] in ("-h", "--help"):
        _show((*TRAINERS, CORE))
        return 0
    if words[0] == "--version":
        log.say(f"quintet {importlib.metadata.version('quintet')}")
        return 0
    if words[0] in commands_of(CORE):
        words.insert(0, CORE)
    package, *words = words
    if package not in (*TRAINERS, CORE):
        raise UserError(f"there is no trainer {package}.{nearest(package, [*TRAINERS, *commands_of(CORE)])}")
    if not words or words[0] in ("-h", "--help"):
        _show((package,))
        return 0
    command, *sys.argv[1:] = words
    if command not in commands_of(package):
        raise UserError(f"{package} has no command {command}.{nearest(command, commands_of(package))}")
    return importlib.import_module(f"{package}.{command}").main()


def run() -> NoReturn:
    run_command(main)
