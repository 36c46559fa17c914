"""A trainer's checkpoints in a folder: listing them by number, and pruning the old ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from common.io import files


def numbered_paths(folder: Path, pattern: str) -> dict[Path, int]:
    """The entries whose whole name matches `pattern`, each with the number in its first group, lowest first.

    A user's copy under another name, such as `checkpoint-100-backup`, does not match, and so is never pruned.
    """
    numbers = {}
    for path in sorted(folder.glob("*")):
        match = re.fullmatch(pattern, path.name)
        if match:
            numbers[path] = int(match[1])
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def newest(oldest_first: Iterable[Path]) -> Path | None:
    """The last of some checkpoints, if there is any."""
    paths = list(oldest_first)
    return paths[-1] if paths else None


def prune(
    oldest_first: Iterable[Path],
    *,
    keep: int,
    spare: Iterable[Path | None],
    companions: Callable[[Path], Iterable[Path]] = lambda path: (),
) -> None:
    """Deletes all but the `keep` newest checkpoints, each with its `companions`. Below 1, `keep` means all.

    Those in `spare` stay as well: the best ones, and the one that the user resumed from.
    """
    if keep < 1:
        return
    spared = {path.resolve() for path in spare if path is not None}
    for path in list(oldest_first)[:-keep]:
        if path.resolve() in spared:
            continue
        files.remove(path)
        for companion in companions(path):
            files.remove(companion)
