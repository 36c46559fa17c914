"""Finding files, and writing so that a kill or a full disk at any moment leaves whole files."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError

PARTIAL = ".partial-"  # the prefix of what is being written or deleted
REPLACED = ".replaced-"  # the prefix of an old folder while a new one takes its name


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as a user types it: `~` is the home folder."""
    return Path(os.path.expanduser(text))


def walk(root: str | Path, onerror: Callable[[OSError], object]) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk`, sorted. Linked folders are followed, but each folder comes once, so links may lead in a circle."""
    seen = set()
    for folder, folders, names in os.walk(root, onerror=onerror, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        yield folder, folders, sorted(names)


def remove(path: Path) -> None:
    """Deletes a file or folder. A folder is renamed first, so that a kill leaves no half of it under its name."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(_temporary_path(path)))
    else:
        path.unlink(missing_ok=True)


def _temporary_path(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name[-50:]}")


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):  # some mounts cannot sync a folder
            error.filename = str(path)
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path, folder: bool = False) -> Iterator[Path]:
    """An atomic write. Yields a temporary path (an empty `folder`, if asked), then syncs and renames it to `path`."""
    if not folder and path.is_dir():
        raise UserError(f"{path} is a folder, but a file is to be written there.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary_path(path)
    try:
        if folder:
            temporary.mkdir()
        yield temporary

        if folder:
            for written in list(temporary.rglob("*")):
                _fsync(written)
        _fsync(temporary)
        old = path.with_name(REPLACED + path.name)
        if folder and path.exists():  # a rename cannot replace a full folder; `tidy` mends a kill in between
            remove(old)
            path.rename(old)
        temporary.replace(path)
        _fsync(path.parent)
        if folder:
            remove(old)
    except OSError as error:
        if error.errno == errno.ENOSPC or str(error.filename) == str(temporary):  # none, or one the user never saw
            error.filename = str(path)
        raise
    finally:
        if temporary.exists():
            remove(temporary)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # as on a mounted bucket
        shutil.copyfile(source, target)


def link(source: Path, target: Path, leave_out: Collection[str] = ()) -> None:
    """Gives a file, or each file of a flat folder, a second name. Nothing is ever changed in place, so both last."""
    with atomic(target, folder=source.is_dir()) as temporary:
        if not source.is_dir():
            _link_or_copy(source, temporary)
            return
        for path in source.iterdir():
            if path.name not in leave_out:
                _link_or_copy(path, temporary / path.name)


def tidy(folder: Path) -> None:
    """Clears what a killed `atomic` left in a folder that nothing else is writing to."""
    for old in folder.glob(REPLACED + "*"):
        path = old.with_name(old.name.removeprefix(REPLACED))
        if path.exists():
            remove(old)
        else:
            old.rename(path)
    for partial in list(folder.glob(PARTIAL + "*")):
        remove(partial)


def remove_partials(path: Path) -> None:
    """Deletes what killed writes of `path` left behind, in a folder where other files may be being written."""
    for partial in list(path.parent.glob(PARTIAL + "*")):
        if partial.name.split("-", 2)[-1] == path.name:
            remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


@contextmanager
def locked(folder: Path, wait: bool = False, name: str = ".lock") -> Iterator[None]:
    """Holds `folder` for this process, until it leaves or dies. Without `wait`, a second holder is refused.

    A POSIX record lock works over NFS, and loader processes that outlive a killed run do not inherit it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    mode = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    with open(folder / name, "a+", encoding="utf-8") as file:
        try:
            fcntl.lockf(file, mode)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise UserError(
                    f"{folder} is in use by a live run ({file.read().strip()}). Stop that, or choose another folder."
                ) from None
            log.note(f"{folder} cannot be locked ({error.strerror}): make sure that no other run writes there.")
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
        yield
