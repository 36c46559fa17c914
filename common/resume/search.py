"""Finding what a run resumes from, and moving what came after that into `superseded/`."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.io.tensors import Damaged
from common.resume.checkpoints import CheckpointFolder, is_best
from common.resume.state import NONE_YET, State, read_record, saved_states

Record = dict[str, Any]  # the contents of a state.json


@dataclass(frozen=True)
class Resume:
    """How a trainer's runs are resumed."""

    checkpoints: CheckpointFolder
    # A checkpoint's step, position and extra state, without tensors. It raises Damaged unless the checkpoint is whole.
    read_progress: Callable[[Path], State]
    given: Path | None = None  # the user's --resume
    upgrade: Callable[[Record], None] = lambda record: None  # gives the record of an earlier release today's keys


@dataclass(frozen=True)
class Resumed:
    """Where a run stands at its start. A new run has the defaults."""

    state: Path | None = None  # the resume state that it goes on from
    checkpoint: Path | None = None  # or else the trainer's checkpoint
    step: int = 0
    position: int | None = 0  # in the data; None for an original's checkpoint, where it follows from the step
    extra_state: Mapping[str, Any] = field(default_factory=dict)
    source_folder: Path | None = None  # the output folder that it was saved in, if that is still there
    # The core's record in the state or, for a checkpoint, in the newest state of the source folder.
    record: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # it goes on with an earlier run, rather than starting a new one from its checkpoint
    given: Path | None = None  # the --resume that the run has followed. Pruning spares it, and a rerun goes past it
    damaged: tuple[tuple[Path, str], ...] = ()  # what was passed over, each with the reason
    passed_best: bool = False  # --resume names the folder's best checkpoint, and the run has gone further

    @property
    def path(self) -> Path | None:
        return self.state or self.checkpoint

    @property
    def settings(self) -> Mapping[str, Any]:
        """`Job.settings` of the run that saved it, if they are known."""
        return self.record.get("settings", {})

    @property
    def identity(self) -> Mapping[str, Any]:
        """`Job.identity` of the run that saved it, if that is known."""
        return self.record.get("identity", {})

    def saved(self, key: str, default: Any = None) -> Any:
        """A value of the record that holds only at the state's own step, and so not for a checkpoint."""
        return self.record.get(key, default) if self.state else default


def find_resumed(folder: Path, resume: Resume, fresh: bool) -> Resumed:
    """Chooses among the newest whole resume state, the user's --resume and the checkpoints. It changes no file."""
    if resume.given and not fresh and _is_overtaken_best(resume.given, folder, resume.checkpoints):
        resumed = _choose(folder, replace(resume, given=None), fresh)
        return replace(resumed, passed_best=resumed.given != resume.given.resolve())
    return _choose(folder, resume, fresh)


def _own_step(path: Path, checkpoints: CheckpointFolder) -> int | None:
    """The step of a checkpoint, if it is one of the output folder's."""
    steps = {found.resolve(): step for found, step in checkpoints.found().items()}
    return steps.get(path.resolve())


def _is_overtaken_best(given: Path, folder: Path, checkpoints: CheckpointFolder) -> bool:
    """A launcher that resumes from the last name in sorted order picks the best checkpoint, without meaning to."""
    step = _own_step(given, checkpoints) if is_best(given) else None
    return step is not None and step < max([*checkpoints.found().values(), *saved_states(folder).values()])


def _from_state(path: Path, resume: Resume) -> Resumed:
    record = read_record(path, verify=True)
    resume.upgrade(record)
    followed = record["run"]["given"]
    return Resumed(
        state=path,
        step=record["step"],
        position=record["position"],
        extra_state=record["notes"],
        source_folder=path.parent.parent,
        record=record["run"],
        continues=True,
        given=Path(followed) if followed else None,
    )


def _from_checkpoint(path: Path, folder: Path, resume: Resume, fresh: bool) -> Resumed:
    progress = resume.read_progress(path)
    source_folder = folder if _own_step(path, resume.checkpoints) is not None else _folder_of(path)
    return Resumed(
        checkpoint=path,
        step=progress.step,
        position=progress.position,
        extra_state=progress.extra_state,
        source_folder=source_folder,
        record=newest_record(source_folder, resume.upgrade).get("run", {}) if source_folder else {},
        continues=source_folder is not None and source_folder.resolve() == folder.resolve() and not fresh,
    )


def _folder_of(checkpoint: Path) -> Path | None:
    """The output folder of another run's checkpoint, which lies in it or one folder below."""
    for folder in list(checkpoint.resolve().parents)[:2]:
        if saved_states(folder):
            return folder
    return None


def newest_record(folder: Path, upgrade: Callable[[Record], None]) -> Record:
    """The record of an output folder's newest readable state; empty if it has none."""
    for path in reversed(saved_states(folder)):
        try:
            record = read_record(path)
        except (Damaged, PermissionError):
            continue
        upgrade(record)
        return record
    return {}


def _choose(folder: Path, resume: Resume, fresh: bool) -> Resumed:
    given = resume.given.resolve() if resume.given else None
    damaged: dict[Path, str] = {}

    def chosen(resumed: Resumed) -> Resumed:
        return replace(resumed, given=given or resumed.given, damaged=tuple(damaged.items()))

    # The newest whole resume state, unless --resume names something that it does not descend from.
    for path in reversed({} if fresh else saved_states(folder)):
        try:
            resumed = _from_state(path, resume)
        except Damaged as error:
            damaged[path] = str(error)
            continue
        if given in (None, resumed.given):
            return chosen(resumed)
        break

    # The user's --resume.
    if resume.given:
        if not resume.given.exists():
            raise UserError(f"the checkpoint {resume.given} does not exist.")
        exact = _exact_state(resume.given, folder, resume.checkpoints)
        if exact and exact not in damaged and not fresh:
            return chosen(_from_state(exact, resume))
        return chosen(_from_checkpoint(resume.given, folder, resume, fresh))

    if (folder / NONE_YET).exists() and not damaged:  # its first checkpoint alone may not be enough to go on exactly
        return Resumed()

    # No state, but checkpoints: the folder of the original trainer, or one whose states are lost.
    steps = {} if fresh else resume.checkpoints.found()
    for path in sorted(steps, key=lambda path: steps[path], reverse=True):
        try:
            return chosen(_from_checkpoint(path, folder, resume, fresh))
        except Damaged as error:
            damaged[path] = str(error)
    if damaged:
        causes = " ".join(damaged.values())
        raise UserError(f"{folder} holds nothing whole to go on from. {causes} --fresh starts over, and keeps them.")
    return Resumed()


def _exact_state(given: Path, folder: Path, checkpoints: CheckpointFolder) -> Path | None:
    """The resume state that the user named, or that was saved together with the checkpoint that they named."""
    if (given / "state.json").is_file():
        return given
    state = folder / "resume" / f"step-{_own_step(given, checkpoints)}"
    return state if state.is_dir() else None


class Archive:
    """A new folder under `superseded/`, made when the first thing is put there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path: Path | None = None

    def place(self, path: Path) -> Path:
        """The destination of `path` in that folder."""
        if self.path is None:
            self.path = self.folder / "superseded" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        relative = path.relative_to(self.folder) if path.is_relative_to(self.folder) else path.name
        destination = self.path / relative
        destination.parent.mkdir(parents=True, exist_ok=True)
        return destination


def supersede(archive: Archive, checkpoints: CheckpointFolder, resumed: Resumed, step: int, fresh: bool) -> None:
    """Moves damaged checkpoints and resume states, and those after `step`, into `superseded/`.

    With --fresh it moves all, unless the run starts from one of them.
    """
    found = checkpoints.found()
    states = saved_states(archive.folder)
    start = (resumed.path or archive.folder).resolve()
    starts_from_one = start in {path.resolve() for path in [*found, *states]}
    move_all = fresh and not starts_from_one
    damaged = dict(resumed.damaged)

    # States go last and the newest very last: a kill in between then leaves the old run able to go on.
    for path, saved_step in [*found.items(), *states.items()]:
        if path.resolve() == start:
            continue
        # A run that does not start from a resume state would overwrite the one of its first step.
        replaced = resumed.state is None and path in states and saved_step == step
        if move_all or saved_step > step or replaced or path in damaged:
            companions = checkpoints.companions(path) if path in found else ()
            for moved in [path, *companions]:
                if moved.exists():
                    moved.rename(archive.place(moved))
