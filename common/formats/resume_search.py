"""Finding what a run resumes from, and moving what came after that into `superseded/`."""

from __future__ import annotations

import re
import shlex
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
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
    flag: str = ""  # how the user names one, as in "--resume {}"

    def how_to_resume(self, path: Path) -> str:
        """A clause for a message's advice."""
        quoted = shlex.quote(str(path))
        return f"add `{self.flag.format(quoted)}`" if self.flag else f"name {quoted} as the checkpoint to resume from"


@dataclass(frozen=True)
class Origin:
    """What a run resumes from."""

    state: Path | None = None  # a resume state, with its JSON as `record`
    record: Mapping[str, Any] | None = None
    checkpoint: Path | None = None  # else a trainer's checkpoint; else the run is new
    given: str | None = None  # the --resume that the run has followed, which a rerun does not go back to
    damaged: tuple[tuple[Path, str], ...] = ()  # what was passed over, each with the reason
    home: Path | None = None  # the output folder that the state or checkpoint was saved in, if it is still there
    home_record: Mapping[str, Any] | None = None  # for a checkpoint: the JSON of the newest state in that folder
    passed_best: bool = False  # --resume names the folder's best checkpoint, and the run has gone further

    @property
    def given_path(self) -> Path | None:
        """The user's --resume, which pruning spares, also in a rerun that leaves the flag out."""
        return Path(self.given) if self.given else None


def is_best(path: Path) -> bool:
    """Whether a checkpoint is named as a run's best."""
    return "best" in re.split(r"[-_.]", path.name)


def find_origin(folder: Path, checkpoints: Checkpoints, fresh: bool) -> Origin:
    """Chooses among the newest whole resume state, the user's --resume and the checkpoints. It changes no file."""
    if not fresh and _names_an_overtaken_best(folder, checkpoints):
        origin = _choose(folder, replace(checkpoints, given=None), fresh)
        assert checkpoints.given
        followed_before = origin.given_path == checkpoints.given.resolve()
        origin = replace(origin, passed_best=not followed_before)
    else:
        origin = _choose(folder, checkpoints, fresh)

    if origin.state:
        return replace(origin, home=origin.state.parent.parent)
    if origin.checkpoint:
        home = folder if _own_step(origin.checkpoint, checkpoints) is not None else _home_of(origin.checkpoint)
        return replace(origin, home=home, home_record=_newest_record(home) if home else None)
    return origin


def _own_step(path: Path, checkpoints: Checkpoints) -> int | None:
    """The step of a checkpoint, if it is one of the output folder's."""
    steps = {found.resolve(): step for found, step in checkpoints.found().items()}
    return steps.get(path.resolve())


def _names_an_overtaken_best(folder: Path, checkpoints: Checkpoints) -> bool:
    """A launcher that resumes from the last name in sorted order picks the best checkpoint, without meaning to."""
    if not checkpoints.given or not is_best(checkpoints.given):
        return False
    step = _own_step(checkpoints.given, checkpoints)
    saved_steps = [*checkpoints.found().values(), *saved_states(folder).values()]
    return step is not None and step < max(saved_steps)


def _home_of(checkpoint: Path) -> Path | None:
    """The output folder of another run's checkpoint, which lies in it or one folder below."""
    for folder in list(checkpoint.resolve().parents)[:2]:
        if saved_states(folder):
            return folder
    return None


def _newest_record(folder: Path) -> dict[str, Any] | None:
    for path in reversed(saved_states(folder)):
        try:
            return read_record(path)
        except (Damaged, PermissionError):
            continue
    return None


def _choose(folder: Path, checkpoints: Checkpoints, fresh: bool) -> Origin:
    given = str(checkpoints.given.resolve()) if checkpoints.given else None
    damaged: list[tuple[Path, str]] = []

    # The newest whole resume state, unless --resume names something that it does not descend from.
    states = {} if fresh else saved_states(folder)
    for path in reversed(states):
        try:
            record = read_record(path, verify=True)
        except Damaged as error:
            damaged.append((path, str(error)))
            continue
        followed = record["run"]["given"]
        if given is None or given == followed:
            return Origin(state=path, record=record, given=followed, damaged=tuple(damaged))
        break

    # The user's --resume.
    if checkpoints.given:
        if not checkpoints.given.exists():
            raise UserError(f"the checkpoint {checkpoints.given} does not exist.")
        exact = _exact_state(folder, checkpoints, dict(damaged))
        if exact and not fresh:
            return Origin(state=exact, record=read_record(exact, verify=True), given=given, damaged=tuple(damaged))
        return Origin(checkpoint=checkpoints.given, given=given, damaged=tuple(damaged))

    if (folder / NONE_YET).exists() and not damaged:  # its first checkpoint alone may not be enough to go on exactly
        return Origin()

    # No state, but checkpoints: the folder of the original trainer, or one whose states are lost.
    steps = {} if fresh else checkpoints.found()
    for path in sorted(steps, key=lambda path: steps[path], reverse=True):
        try:
            checkpoints.read(path)
            return Origin(checkpoint=path, damaged=tuple(damaged))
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
    step = _own_step(checkpoints.given, checkpoints)
    state = folder / "resume" / f"step-{step}"
    return state if state.is_dir() and state not in damaged else None


class Shelf:
    """A new folder under `superseded/`, made when the first thing is put there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path: Path | None = None

    def place(self, path: Path) -> Path:
        """The destination of `path` in that folder."""
        if self.path is None:
            root = self.folder / "superseded"
            root.mkdir(exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root))
            self.path.chmod(root.stat().st_mode)
        relative = path.relative_to(self.folder) if path.is_relative_to(self.folder) else path.name
        destination = self.path / relative
        destination.parent.mkdir(parents=True, exist_ok=True)
        return destination


def supersede(shelf: Shelf, checkpoints: Checkpoints, origin: Origin, step: int, fresh: bool) -> None:
    """Moves damaged checkpoints and resume states, and those after `step`, into `superseded/`.

    With --fresh it moves all, unless the run starts from one of them.
    """
    found = checkpoints.found()
    states = saved_states(shelf.folder)
    start = (origin.state or origin.checkpoint or shelf.folder).resolve()
    starts_from_one = start in {path.resolve() for path in [*found, *states]}
    move_all = fresh and not starts_from_one
    damaged = dict(origin.damaged)

    # States go last and the newest very last: a kill in between then leaves the old run able to go on.
    for path, saved_step in [*found.items(), *states.items()]:
        if path.resolve() == start:
            continue
        # A run that does not start from a resume state would overwrite the one of its first step.
        replaced = origin.state is None and path in states and saved_step == step
        if move_all or saved_step > step or replaced or path in damaged:
            companions = checkpoints.companions(path) if path in found else ()
            for moved in [path, *companions]:
                if moved.exists():
                    moved.rename(shelf.place(moved))
