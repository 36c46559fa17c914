"""A folder of preprocessed data that runs share. Entries are written under a lock, and appear whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from common.io import files

# Not a run's ".lock": were the cache in the output folder itself, letting go of one would let go of both.
LOCK_FILE = ".cache-lock"


@dataclass(frozen=True)
class DiskCache:
    """An entry's name is its key, a hash of all that it was made from. `is_whole` tells if one can be used as it is.

    With `scratch`, as in a dry run, `folder` is only read, and new entries go there instead.
    """

    folder: Path
    is_whole: Callable[[Path], bool]
    scratch: Path | None = None

    def path(self, key: str) -> Path:
        """Where the entry is, or else where it is to be written."""
        entry = self.folder / key
        if self.scratch is None or self.is_whole(entry):
            return entry
        return self.scratch / key

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for other writers, and clears what a killed one left. A read-only cache needs neither."""
        folder = self.scratch or self.folder
        if folder.exists() and not os.access(folder, os.W_OK):
            yield
            return
        with files.locked(folder, wait=True, name=LOCK_FILE):
            files.tidy(folder)
            yield

    def fill(self, key: str, write: Callable[[Path], None], *, is_folder: bool = True) -> Path:
        """The entry, made by `write` unless it is whole. The caller, or its parent process, is inside `locked`."""
        entry = self.path(key)
        if not self.is_whole(entry):
            with files.atomic(entry, folder=is_folder) as temporary:
                write(temporary)
        return entry

    def get(self, key: str, write: Callable[[Path], None]) -> Path:
        """The entry, a folder. If it is missing or damaged, `write` fills an empty folder that then takes its name."""
        entry = self.path(key)
        if self.is_whole(entry):
            return entry
        with self.locked():
            return self.fill(key, write)  # which looks again: the run that held the lock may have made it
