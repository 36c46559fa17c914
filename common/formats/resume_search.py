"""Where a run starts: its newest whole state, a checkpoint, or nothing; and setting aside what came after that."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.formats.resume_state import NONE_YET, State, read_record, saved_states
from common.io.tensors import Damaged


@dataclass(frozen=True)
class Checkpoints:
    """A trainer's own checkpoints, as far as the core has to know them."""

    found: Callable[[], Mapping[Path, int]]  # those in the output folder under names that we write, with their steps
    read: Callable[[Path], State]  # raises Damaged for a broken file
    given: Path | None = None  # the user's --resume
    companions: Callable[[Path], Iterable[Path]] = lambda _: ()  # files that move with a checkpoint


@dataclass(frozen=True)
class Origin:
    state: Path | None = None  # a resume state, with its JSON as `record`
    record: Mapping[str, Any] | None = None
    checkpoint: Path | None = None  # else a trainer's checkpoint; else the run is new
    given: str | None = None  # the --resume that the run has followed, which a rerun does not go back to
    damaged: tuple[tuple[Path, str], ...] = ()

    @property
    def given_path(self) -> Path | None:
        """The user's --resume, which pruning spares, also in a rerun that leaves the flag out."""
        return Path(self.given) if self.given else None


def find_origin(folder: Path, checkpoints: Checkpoints, fresh: bool) -> Origin:
    """Decides, and changes nothing."""
    given = str(checkpoints.given.resolve()) if checkpoints.given else None
    damaged: list[tuple[Path, str]] = []
    newest = Origin()
    for path in () if fresh else reversed(saved_states(folder)):
        try:
            record = read_record(path, verify=True)
        except Damaged as error:
            damaged.append((path, str(error)))
            continue
        newest = Origin(path, record, None, record["run"]["given"], tuple(damaged))
        break
    if newest.state and given in (None, newest.given):
        return newest
    if checkpoints.given:
        if not checkpoints.given.exists():
            raise UserError(f"the checkpoint {checkpoints.given} does not exist.")
        if (exact := _exact_state(folder, checkpoints, dict(damaged))) and not fresh:
            return Origin(exact, read_record(exact, verify=True), None, given, tuple(damaged))
        return Origin(None, None, checkpoints.given, given, tuple(damaged))
    if (folder / NONE_YET).exists() and not damaged:  # its first checkpoint alone may not be enough to go on exactly
        return Origin()
    # No state, but checkpoints: the folder of the original trainer, or one whose states are lost.
    for path, _ in [] if fresh else sorted(checkpoints.found().items(), key=lambda item: -item[1]):
        try:
            checkpoints.read(path)
            return Origin(None, None, path, None, tuple(damaged))
        except Damaged as error:
            damaged.append((path, str(error)))
    if damaged:
        causes = " ".join(cause for _, cause in damaged)
        raise UserError(f"{folder} holds nothing whole to go on from. {causes} --fresh starts over, and keeps them.")
    return Origin()


def _exact_state(folder: Path, checkpoints: Checkpoints, damaged: Mapping[Path, str]) -> Path | None:
    """The resume state that the user named, or that was saved together with the checkpoint that they named."""
    assert checkpoints.given
    if (checkpoints.given / "state.json").is_file():
        return checkpoints.given
    steps = {path.resolve(): step for path, step in checkpoints.found().items()}
    twin = folder / "resume" / f"step-{steps.get(checkpoints.given.resolve())}"
    return twin if twin.is_dir() and twin not in damaged else None


class Shelf:
    """A new folder under `superseded/`, made when the first thing is put there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path: Path | None = None

    def place(self, path: Path) -> Path:
        """Where `path` belongs on the shelf."""
        if self.path is None:
            (root := self.folder / "superseded").mkdir(exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root))
            self.path.chmod(root.stat().st_mode)
        place = self.path / (path.relative_to(self.folder) if path.is_relative_to(self.folder) else path.name)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place


def supersede(shelf: Shelf, checkpoints: Checkpoints, origin: Origin, step: int, fresh: bool) -> None:
    """Moves what is damaged or later than `step` to the shelf. --fresh from elsewhere moves all."""
    found = checkpoints.found()
    start = (origin.state or origin.checkpoint or shelf.folder).resolve()
    states = saved_states(shelf.folder)
    foreign = start not in {path.resolve() for path in [*found, *states]}
    broken = dict(origin.damaged)
    # States go last and the newest very last: a kill in between then leaves the old run able to go on.
    for path, at in [*found.items(), *states.items()]:
        replaced = origin.state is None and path in states and at == step
        if path.resolve() != start and (at > step or replaced or path in broken or (fresh and foreign)):
            for one in [path, *(checkpoints.companions(path) if path in found else ())]:
                if one.exists():
                    one.rename(shelf.place(one))
