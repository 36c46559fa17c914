"""The list of a data set's images, with their labels."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.cli.errors import UserError, nearest
from data2vec.data.shard_index import Packed

SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
UNSUPPORTED = (".gif", ".jfif", ".jpe", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".exr", ".dcm")  # images, too
HIDDEN = (".", "__MACOSX")
SIZES_SAMPLED = 64


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_unsupported(path: str) -> bool:
    name = os.path.basename(path)
    return name.lower().endswith(UNSUPPORTED) and not name.startswith(HIDDEN)


@dataclass(frozen=True)
class Folder:
    """The images of a data set, with their labels.

    Names lie end to end in one buffer: forked loaders would each copy a list of a million strings.
    """

    root: Path
    names: bytes
    spans: np.ndarray  # [images, 2], into `names`
    labels: np.ndarray  # -1 for an image in no class
    classes: tuple[str, ...]
    others: tuple[int, str]  # how many entries are not images, and the first of them
    unsupported: tuple[str, ...]  # those of them that are images in a format that is not read

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        start, end = self.spans[index]
        return os.fsdecode(self.names[start:end])

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def source(self, index: int) -> Path | Packed:
        """The file, or the place in a shard, that a `Reader` reads the image from."""
        return self.path(index)

    def file_size(self, index: int) -> int:
        return self.path(index).stat().st_size

    def stamp(self, index: int) -> tuple[int, int, int]:
        """The file's size, and two numbers that change with its contents. All are 0 if it is gone."""
        try:
            status = self.path(index).stat()
        except OSError:
            return 0, 0, 0
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read_bytes(self, index: int, limit: int) -> bytes:
        """The start of an image's file. Raises OSError."""
        with open(self.path(index), "rb") as file:
            return file.read(min(limit, self.file_size(index)))

    def select(self, indices: np.ndarray) -> Folder:
        return replace(self, spans=self.spans[indices], labels=self.labels[indices])

    def sample(self, count: int, seed: int) -> Folder:
        """Up to `count` of the images, in a random order."""
        return self.select(np.random.default_rng(seed).permutation(len(self))[:count])

    @property
    def digest(self) -> str:
        return hashlib.blake2b(self.names + self.spans.tobytes(), digest_size=8).hexdigest()

    def fingerprint(self) -> str:
        """A hash of the names and of some files' sizes, as two data sets may number their images alike."""
        digest = hashlib.blake2b(self.digest.encode(), digest_size=8)
        for index in range(0, len(self), max(1, len(self) // SIZES_SAMPLED)):
            with suppress(OSError):  # the loader names an unreadable file
                digest.update(f"{self.file_size(index)} ".encode())
        return f"{len(self):,} images ({digest.hexdigest()})"

    def __str__(self) -> str:
        text = f"{self.root}: {len(self):,} images"
        if self.classes:
            text += f" in {len(self.classes):,} classes"
        left_out, example = self.others
        if left_out:
            text += f"; left out as hidden or not images: {left_out:,}, such as {example}"
        return text

    def no_class(self, index: int) -> str:
        """The message for an image without a label."""
        return f"{self.path(index)} is in no class folder. Labelled images go in {self.root}/CLASS/."

    def labelled(self, classes: Sequence[str] | None = None) -> Folder:
        """Checks that each image is in a class. `classes` numbers them as another folder does."""
        unlabelled = np.flatnonzero(self.labels < 0)
        if unlabelled.size:
            raise UserError(self.no_class(unlabelled[0]))
        if classes is None:
            return self
        numbers = {name: number for number, name in enumerate(classes)}
        for label in np.unique(self.labels):
            name = self.classes[label]
            if name not in numbers:
                raise UserError(f"{self.root / name} is not a class of the training images.{nearest(name, classes)}")
        labels = np.array([numbers.get(name, -1) for name in self.classes])[self.labels]
        return replace(self, labels=labels, classes=tuple(classes))
