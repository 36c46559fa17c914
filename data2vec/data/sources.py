"""Finding the images below a folder, with their classes if it has any."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.cli.errors import UserError, nearest
from common.io import folder_walk

SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
HIDDEN = (".", "__MACOSX")
MAX_DEPTH = folder_walk.MAX_DEPTH
SIZES_SAMPLED = 64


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

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        start, end = self.spans[index]
        return os.fsdecode(self.names[start:end])

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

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
                digest.update(f"{self.path(index).stat().st_size} ".encode())
        return f"{len(self):,} images ({digest.hexdigest()})"

    def __str__(self) -> str:
        text = f"{self.root}: {len(self):,} images"
        if self.classes:
            text += f" in {len(self.classes):,} classes"
        left_out, example = self.others
        if left_out:
            text += f"; left out as hidden or not images: {left_out:,}, such as {example}"
        return text

    def labelled(self, classes: Sequence[str] | None = None) -> Folder:
        """Checks that each image is in a class. `classes` numbers them as another folder does."""
        unlabelled = np.flatnonzero(self.labels < 0)
        if unlabelled.size:
            path = self.path(unlabelled[0])
            raise UserError(f"{path} is in no class folder. Labelled images go in {self.root}/CLASS/.")
        if classes is None:
            return self
        numbers = {name: number for number, name in enumerate(classes)}
        for name in self.classes:
            if name not in numbers:
                raise UserError(f"{self.root / name} is not a class of the training images.{nearest(name, classes)}")
        labels = np.array([numbers[name] for name in self.classes])[self.labels]
        return replace(self, labels=labels, classes=tuple(classes))


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def scan(*roots: Path) -> Folder:
    """The images below some folders. The classes are the sorted subfolders that hold images."""
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder.")
    folders = [os.path.abspath(root) for root in roots]
    common_root = os.path.commonpath(folders)
    common_prefix = os.path.join(common_root, "")

    # An image's name is relative to the common root, and its class is the first folder below its own root.
    names = []
    labels = []
    others: list[str] = []
    classes: dict[str, int] = {}
    for folder in folders:
        prefix = os.path.join(folder, "")
        # Two classes may link to one folder, so it is read for each of them.
        for path in folder_walk.find_files(folder, _is_image, hidden=HIDDEN, repeats=True, left_out=others.append):
            names.append(os.fsencode(path[len(common_prefix) :]))
            subfolder, separator, _ = path[len(prefix) :].partition(os.sep)
            if separator:
                labels.append(classes.setdefault(subfolder, len(classes)))
            else:
                labels.append(-1)
    if not names:
        raise UserError(f"{', '.join(map(str, roots))} holds no images ({' '.join(SUFFIXES)}).")

    offsets = np.cumsum([0, *map(len, names)])
    return Folder(
        root=Path(common_root),
        names=b"".join(names),
        spans=np.stack([offsets[:-1], offsets[1:]], 1),
        labels=np.array(labels),
        classes=tuple(classes),
        others=(len(others), others[0] if others else ""),
    )
