"""The token files of a `prepare` that has not ended, with a journal from which the same command goes on.

They are in the hidden folder `.X.bin.unfinished` beside the training file, and take their names at the end.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from common.cli.errors import UserError
from common.data.token_file import sidecar
from common.io.files import atomic, remove_partials
from korean_llm.data.sources import Tally

MARK_SECONDS = 5.0  # between lines of the journal


@dataclass
class Progress:
    """A point between two bundles of records. The lists have an entry for training and one for validation."""

    file: int = 0  # the number of the input that is being read
    records: int = 0  # that are done in it
    documents: list[int] = field(default_factory=lambda: [0, 0])
    sizes: list[int] = field(default_factory=lambda: [0, 0])  # bytes of ids
    text_bytes: int = 0
    unknown: int = 0  # <unk> tokens
    # The documents with the lowest and the highest hash, each as that hash and the digest of its ids.
    lowest: list[int] = field(default_factory=lambda: [2**64, 0])
    highest: list[int] = field(default_factory=lambda: [-1, 0])
    earlier_files: Tally = field(default_factory=Tally)
    this_file: Tally = field(default_factory=Tally)


def input_keys(settings: object, inputs: Sequence[Path]) -> list[str]:
    """For each input, a checksum of the settings and of the names, sizes and dates of the inputs up to it."""
    digest = hashlib.sha256(repr(settings).encode())
    keys = []
    for path in inputs:
        stat = path.stat()
        digest.update(repr((path.resolve(), stat.st_size, stat.st_mtime_ns)).encode())
        keys.append(digest.hexdigest())
    return keys


def folder_for(output: Path) -> Path:
    return output.with_name(f".{output.name}.unfinished")


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _holds_other_tokens(output: Path) -> UserError:
    return UserError(f"{output} exists, and holds other tokens. Choose another name, or pass --overwrite.")


class Unfinished:
    """Opens the files at the last point that still holds: after a mended input, only that and later ones are read."""

    def __init__(self, outputs: Sequence[Path], keys: Sequence[str], start: Progress, overwrite: bool) -> None:
        folder = folder_for(outputs[0])
        self.outputs = outputs
        self.folder = folder
        self.keys = keys
        # Without --overwrite, a file may only be written again as it is.
        self.old = {path: open(path, "rb") for path in outputs if _has_content(path) and not overwrite}  # noqa: SIM115
        self.paths = [folder / "train", folder / "val"]
        self.journal = open(folder / "journal", "a+b")  # noqa: SIM115
        self.files = [open(path, "ab") for path in self.paths]  # noqa: SIM115
        self.progress = self._last_point() or start
        for file, size in zip(self.files, self.progress.sizes):
            file.truncate(size)
        self._marked_at = time.monotonic()

    def _last_point(self) -> Progress | None:
        """Also cuts the journal off after it, as what follows is about to be written anew."""
        point = None
        kept_bytes = 0
        self.journal.seek(0)
        for line in self.journal:
            if not line.endswith(b"\n"):
                break
            key, fields = json.loads(line)
            if fields["file"] >= len(self.keys) or key != self.keys[fields["file"]]:  # other settings or inputs
                break
            tallies = {name: Tally(**fields[name]) for name in ("earlier_files", "this_file")}
            progress = Progress(**{**fields, **tallies})
            if any(path.stat().st_size < size for path, size in zip(self.paths, progress.sizes)):
                break
            point = progress
            kept_bytes += len(line)
        self.journal.truncate(kept_bytes)
        return point

    def write(self, split: int, ids: bytes, is_final: bool) -> None:
        """What `is_final` is compared with an old file at once, so that a wrong name does not cost hours."""
        old = self.old.get(self.outputs[split])
        if old and is_final and os.pread(old.fileno(), len(ids), self.progress.sizes[split]) != ids:
            raise _holds_other_tokens(self.outputs[split])
        self.files[split].write(ids)
        self.progress.sizes[split] += len(ids)
        self.progress.documents[split] += 1

    def take_back(self, split: int) -> bytes:
        """Empties a split, and returns its ids. The journal no longer holds, so it is emptied too."""
        self.sync()
        ids = self.paths[split].read_bytes()
        self.journal.truncate(0)
        self.files[split].truncate(0)
        self.progress.sizes[split] = 0
        self.progress.documents[split] = 0
        return ids

    def mark_if_due(self) -> None:
        """Records `progress`, once the ids up to it are on the disk."""
        if time.monotonic() - self._marked_at < MARK_SECONDS:
            return
        self.sync()
        line = json.dumps([self.keys[self.progress.file], asdict(self.progress)])
        self.journal.write(line.encode() + b"\n")
        self.journal.flush()
        self._marked_at = time.monotonic()

    def sync(self) -> None:
        for file in self.files:
            file.flush()
            os.fsync(file.fileno())

    def publish(self) -> list[Path]:
        """Moves each split that has documents to its output, and returns those. They still need their sidecars."""
        self.sync()
        moves = {output: path for output, path in zip(self.outputs, self.paths) if path.stat().st_size}
        for output, path in moves.items():
            if output in self.old and not filecmp.cmp(path, output, shallow=False):
                raise _holds_other_tokens(output)
        for output, path in moves.items():
            remove_partials(output)
            with atomic(output) as temporary:
                shutil.move(path, temporary)
                sidecar(output).unlink(missing_ok=True)  # a kill must not leave the old one beside the new file
        return list(moves)

    def close(self) -> None:
        """The folder stays only if it holds something to go on from."""
        for file in (*self.files, self.journal, *self.old.values()):
            file.close()
        has_points = (self.folder / "journal").stat().st_size > 0
        if not (has_points and self.paths[0].exists()):
            shutil.rmtree(self.folder, ignore_errors=True)
