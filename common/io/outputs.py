"""The rule for every output: nothing of the user's is replaced without being asked.

An input is never an output, and a file of another kind is never replaced. One of the same kind is replaced only with
--overwrite, unless it is a plot or a report, which can be made again. A default name takes the next free number.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import option

IsKind = Callable[[Path], bool]  # whether an existing file or folder is of the kind that a command writes
MAX_REPORT_BYTES = 2**26


def overwrite_option(what: str) -> Any:
    """The --overwrite flag. `what` is the output, such as "the song"."""
    return option(False, f"Replace {what} if it exists.")


def starts_with(*signatures: bytes) -> IsKind:
    """The kind of file that opens with one of these byte strings."""

    def is_kind(path: Path) -> bool:
        if not path.is_file():
            return False
        with open(path, "rb") as file:
            return file.read(max(map(len, signatures))).startswith(signatures)

    return is_kind


def json_with(*keys: str) -> IsKind:
    """The kind of file that is a JSON object with all these keys, as a command's own report is."""

    def is_kind(path: Path) -> bool:
        if not path.is_file() or path.stat().st_size > MAX_REPORT_BYTES:
            return False
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            return False
        return isinstance(value, dict) and all(key in value for key in keys)

    return is_kind


is_png = starts_with(b"\x89PNG")


def _is_empty(path: Path) -> bool:
    return not any(path.iterdir()) if path.is_dir() else path.is_file() and path.stat().st_size == 0


def _holds(output: Path, given: Path) -> bool:
    """Whether replacing `output` would take `given` with it. Links are followed."""
    return given.exists() and any(place.samefile(output) for place in (given, *given.resolve().parents))


def check_output(
    path: Path, flag: str, is_kind: IsKind, *, overwrite: bool, inputs: Iterable[Path | str | None] = ()
) -> None:
    """Raises unless `path` may be written. Call it before the work. Plots and reports pass `overwrite=True`."""
    if not path.exists() or _is_empty(path):
        return
    for given in filter(None, inputs):
        if _holds(path, Path(given)):
            raise UserError(f"{flag}: {path} would replace {given}, which this command reads. Choose another name.")
    if not is_kind(path):
        raise UserError(f"{flag}: {path} exists, and is not of the kind that this command writes. Choose another name.")
    if not overwrite:
        raise UserError(f"{flag}: {path} exists. Choose another name, or add --overwrite to replace it.")


def next_free(path: Path, *other_suffixes: str) -> Path:
    """For a default name: `path`, or else the first of NAME-2, NAME-3, ... that is free, with `other_suffixes` too."""

    def is_free(candidate: Path) -> bool:
        return not any(map(os.path.lexists, [candidate, *map(candidate.with_suffix, other_suffixes)]))

    numbered = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in itertools.count(2))
    return next(filter(is_free, itertools.chain([path], numbered)))
