"""Finding the data files below a folder. Linked folders are followed: a corpus on a cluster is often made of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError
from common.io import files

MAX_DEPTH = 64


def _refuse(error: OSError) -> None:
    raise error


def _skip_with_note(error: OSError) -> None:
    log.note(f"skipped {error}")


def _walk_with_repeats(root: str, on_error: Callable[[OSError], None]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `files.walk`, but a folder comes once for each path that leads to it. A circle of links is an error."""
    ancestors: dict[str, tuple[str, ...]] = {root: ()}
    for folder, subfolders, names in os.walk(root, onerror=on_error, followlinks=True):
        above = ancestors.pop(folder)
        real = os.path.realpath(folder)
        if real in above or len(above) > MAX_DEPTH:
            raise UserError(f"{folder} links back to a folder above it, or lies over {MAX_DEPTH} folders deep.")
        subfolders.sort()
        yield folder, subfolders, sorted(names)
        for name in subfolders:
            ancestors[os.path.join(folder, name)] = (*above, real)


def find_files(
    root: str | Path,
    wanted: Callable[[str], bool],
    *,
    hidden: tuple[str, ...] = (".",),
    repeats: bool = False,
    skip_unreadable: bool = False,
    left_out: Callable[[str], object] = lambda path: None,
) -> Iterator[str]:
    """The paths of the files whose names are `wanted`: a folder's own files, then its subfolders', each sorted by name.

    Files and folders whose names start with one of `hidden` are not looked at. `left_out` is called with the path of
    each of those, and of each file that is not wanted. A folder that several links lead to is read once, unless
    `repeats` is set. One that cannot be listed raises OSError, or with `skip_unreadable` is named on stderr.
    """
    on_error = _skip_with_note if skip_unreadable else _refuse
    walk = _walk_with_repeats if repeats else files.walk
    for folder, subfolders, names in walk(os.fspath(root), on_error):
        hidden_folders = [name for name in subfolders if name.startswith(hidden)]
        subfolders[:] = [name for name in subfolders if not name.startswith(hidden)]
        for name in sorted(names + hidden_folders):
            path = os.path.join(folder, name)
            if name.startswith(hidden) or not wanted(name):
                left_out(path)
            else:
                yield path
