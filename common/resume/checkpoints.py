"""A trainer's checkpoints in a folder: listing them, finding the newest, and pruning the old ones."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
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


def is_best(path: Path) -> bool:
    """Whether a checkpoint is named as a run's best."""
    return "best" in re.split(r"[-_.]", path.name)


def newest_of(steps: Mapping[Path, int]) -> Path | None:
    """The checkpoint of the highest step, if there is any. Of two names for it, the one that is not `best`."""
    return max(steps, key=lambda path: (steps[path], not is_best(path)), default=None)


def prune(
    oldest_first: Iterable[Path],
    *,
    keep: int,
    spare: Iterable[Path | None],
    companions: Callable[[Path], Iterable[Path]] = lambda path: (),
    tell: Callable[[str], object] = log.say,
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
        tell(f"Deleted {path}: the newest {keep} checkpoints are kept.")


@dataclass(frozen=True)
class CheckpointFolder:
    """The folder that a trainer writes its checkpoints into, and the names that it gives them."""

    path: Path
    numbered_names: str  # a pattern for the names that hold their step, as its first group
    other_names: str = ""  # a pattern for those that do not, such as that of the best checkpoint
    read_step: Callable[[Path], int | None] = lambda path: None  # for the other names; None leaves one out
    companions: Callable[[Path], Iterable[Path]] = lambda path: ()  # files that move and go with a checkpoint
    flag: str = ""  # how the user names one to resume from, as in "--resume {}"

    def numbered(self) -> dict[Path, int]:
        """The numbered checkpoints with their steps, oldest first."""
        return numbered_paths(self.path, self.numbered_names)

    def found(self) -> dict[Path, int]:
        """All checkpoints with their steps."""
        steps = self.numbered()
        for path in sorted(self.path.glob("*")):
            if path not in steps and re.fullmatch(self.other_names, path.name):
                step = self.read_step(path)
                if step is not None:
                    steps[path] = step
        return steps

    def newest(self) -> Path | None:
        """The numbered checkpoint of the highest step."""
        return newest_of(self.numbered())

    def prune(self, keep: int, spare: Iterable[Path | None] = ()) -> None:
        """Deletes all but the `keep` newest numbered checkpoints and those in `spare`."""
        prune(self.numbered(), keep=keep, spare=spare, companions=self.companions)

    def how_to_resume(self, path: Path) -> str:
        """A clause for a message's advice."""
        quoted = shlex.quote(str(path))
        return f"add `{self.flag.format(quoted)}`" if self.flag else f"name {quoted} as the checkpoint to resume from"
