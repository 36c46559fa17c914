"""Data sources: finding the images below a folder, as files or in shards, with their classes if they have any."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.cli import log
from common.cli.errors import UserError
from common.data.datasets import CARD, SPLIT_WORDS, DatasetName, choose_files
from common.io import folder_walk
from common.io.process_map import ordered_map
from data2vec.data.folder import HIDDEN, SUFFIXES, Folder, is_image, is_unsupported
from data2vec.data.parquet import index_parquet
from data2vec.data.shard_index import Columns, Label, Packed, Place, Shard, ShardIndex, cached
from data2vec.data.tar import index_tar

SHARD_SUFFIXES = (".tar", ".parquet")
MAX_CLASSES = 2**20
MAX_WORKERS = 8
PARALLEL_BYTES = 2**30  # less is indexed sooner than processes pay off
SLOW_UNPACKING = 2**21  # bytes unpacked in vain for each image; about as slow as decoding a photograph
VALIDATION_NAMES = ("val", "valid", "validation")
COMPRESSED_TARS = (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
STANDARD_WORDS = {word for words in SPLIT_WORDS.values() for word in words}
ENTRIES_SAMPLED = 16
USUAL_COLUMNS = Columns()


@dataclass(frozen=True)
class Shards(Folder):
    """A data set in tar or Parquet shards, in the order that a folder of the same images would have.

    An image's name is its shard's, and then its own or else its row's number.
    """

    shards: tuple[Shard, ...]
    checksums: tuple[int, ...]  # of their indices
    columns: Columns
    homes: np.ndarray  # each image's shard
    places: np.ndarray  # [images, 6], each a Place

    def source(self, index: int) -> Packed:
        place = Place(*self.places[index].tolist())
        home = self.homes[index]
        recheck = functools.partial(_require_same_index, self.checksums[home], self.columns)
        return Packed(self.shards[home], place, os.path.join(self.root, self.name(index)), recheck)

    def stamp(self, index: int) -> tuple[int, int, int]:
        place = Place(*self.places[index].tolist())
        return place.size, self.shards[self.homes[index]].mtime_ns, place.start

    def read_bytes(self, index: int, limit: int) -> bytes:
        return self.source(index).read(limit)

    def file_size(self, index: int) -> int:
        return Place(*self.places[index].tolist()).size

    def select(self, indices: np.ndarray) -> Shards:
        return replace(
            self,
            spans=self.spans[indices],
            labels=self.labels[indices],
            homes=self.homes[indices],
            places=self.places[indices],
        )

    def no_class(self, index: int) -> str:
        return (
            f"{self.path(index)} has no label. If it has one under another name than cls or label, "
            "set task.label_column or --label_column."
        )

    def __str__(self) -> str:
        text = (
            f"{super().__str__()}; read in place from {len(self.shards):,} shards, such as {self.shards[0].path.name}"
        )
        places = Place(*self.places.T)
        waste = np.mean(places.unpacked - places.size)
        if waste > SLOW_UNPACKING:
            text += f". Each image costs unpacking {waste / 2**20:,.0f} MiB: snappy or no compression would be faster"
        return text


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def _index(shard: Shard, columns: Columns, keep: bool) -> ShardIndex:
    is_tar = shard.path.name.lower().endswith(".tar")
    return cached(shard, columns, index_tar if is_tar else index_parquet, keep)


@functools.cache
def _require_same_index(checksum: int, columns: Columns, shard: Shard) -> None:
    """A shard that was only touched, or copied again, is read on. In any other, the images are no longer in place."""
    if _index(shard, columns, keep=True).checksum() != checksum:
        raise UserError(f"{shard.path} has changed since this command began. Restore it, and run the command again.")


def _numbered(labels: list[Label], class_names: list[str], root: Path) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each image's class, or -1, and the classes' names. Numbers stay as they are, and names are sorted."""
    if any(isinstance(label, str) for label in labels):
        classes = sorted({str(label) for label in labels if label is not None})
        by_name = {name: number for number, name in enumerate(classes)}
        return np.array([-1 if label is None else by_name[str(label)] for label in labels]), tuple(classes)

    numbers = [-1 if label is None else max(-1, int(label)) for label in labels]
    count = len(class_names) or MAX_CLASSES
    if max(numbers) >= count:
        raise UserError(f"{root} has the label {max(numbers)}, but classes are numbered from 0 to {count - 1:,}.")
    if not class_names:
        return np.array(numbers), tuple(str(number) for number in range(max(numbers) + 1))
    unique: dict[str, None] = {}
    for number, name in enumerate(class_names):  # ImageNet has two classes named crane
        unique[f"{name} ({number})" if name in unique else name] = None
    return np.array(numbers), tuple(unique)


def _folder_order(names: list[str], labels: np.ndarray) -> np.ndarray:
    """By class, and then as a folder is listed: files by name, before subfolders. Ties keep the shards' order."""

    def listing_key(image: int) -> tuple[list[str], str]:
        *folders, name = names[image].split("/")
        return folders, name

    by_class = np.argsort(labels, kind="stable")
    classes = np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1)
    return np.concatenate([sorted(images.tolist(), key=listing_key) for images in classes])


def read_shards(root: Path, paths: Sequence[str], others: list[str], columns: Columns, keep_index: bool) -> Shards:
    """The images of the shards at `paths`, below `root`. `others` are the files that were left out beside them."""
    shards = [Shard.of(Path(path)) for path in paths]
    workers = 1
    if sum(shard.size for shard in shards) > PARALLEL_BYTES:
        workers = min(MAX_WORKERS, len(shards), len(os.sched_getaffinity(0)))
    indices = ordered_map(lambda shard: _index(shard, columns, keep_index), shards, workers)

    own_names: list[str] = []
    full_names: list[bytes] = []
    labels: list[Label] = []
    places = []
    checksums = []
    class_names: list[str] = []
    unsupported = list(filter(is_unsupported, others))
    left_out = len(others)
    example = others[0] if others else ""
    for shard, index in zip(shards, log.progress(indices, "Shards indexed", len(shards))):
        if class_names and index.class_names not in (class_names, []):
            raise UserError(f"{shard.path} names its classes differently from the shards before it.")
        class_names = class_names or index.class_names
        prefix = os.path.relpath(shard.path, root)
        own_names += index.names
        full_names += [os.fsencode(f"{prefix}/{name or row}") for row, name in enumerate(index.names)]
        labels += index.labels
        places.append(index.places)
        checksums.append(index.checksum())
        unsupported += [f"{shard.path}/{name}" for name in index.others if is_unsupported(name)]
        left_out += len(index.others)
        if index.others and not example:
            example = f"{shard.path}/{index.others[0]}"
    if not own_names:
        found = f" They hold other files, such as {example}." if example else ""
        raise UserError(f"the shards in {root}, such as {shards[0].path.name}, hold no images.{found}")

    numbers, classes = _numbered(labels, class_names, root)
    if columns.label and not classes:
        raise UserError(f"no image in {root} has a label under the name {columns.label}.")
    offsets = np.cumsum([0, *map(len, full_names)])
    as_stored = Shards(
        root=root,
        names=b"".join(full_names),
        spans=np.stack([offsets[:-1], offsets[1:]], 1),
        labels=numbers,
        classes=classes,
        others=(left_out, example),
        unsupported=tuple(unsupported),
        shards=tuple(shards),
        checksums=tuple(checksums),
        columns=columns,
        homes=np.repeat(np.arange(len(shards)), [len(rows) for rows in places]),
        places=np.concatenate(places),
    )
    return as_stored.select(_folder_order(own_names, numbers))


def find_shards(root: Path, name: str) -> list[Path]:
    """The shards of a subset such as `train`. The folder means what it means to `datasets`, card and all."""
    wanted = DatasetName.parse(str(root))
    root = Path(wanted.name)
    if not root.is_dir():
        return []
    others: list[str] = []
    paths = folder_walk.find_files(root, is_shard, hidden=HIDDEN, left_out=others.append)
    shards = [os.path.relpath(path, root) for path in paths]

    # A name of the user's own, or archives beside more loose images, are matched by that word alone.
    is_data_set = len(shards) >= max(1, sum(map(is_image, others)))
    if not (is_data_set and name in STANDARD_WORDS):
        for word in [name, *VALIDATION_NAMES] if name in VALIDATION_NAMES else [name]:
            whole_word = re.compile(rf"(?<![a-z]){re.escape(word)}(?![a-z])", re.IGNORECASE)
            if found := list(filter(whole_word.search, shards)):
                return [root / shard for shard in found]
    if not is_data_set:
        return []
    chosen = set(choose_files(shards, root / CARD, replace(wanted, split=name), SHARD_SUFFIXES))
    return [root / shard for shard in shards if shard in chosen]


def find_subset(root: Path, name: str) -> list[Path]:
    """The paths to `scan` for a subset such as `train`: that subfolder, or else its shards. There may be none.

    So `data/train-00000-of-00294.parquet` is of `train`, and `imagenet1k-validation-00.tar` of `val`.
    """
    path = root / name
    if path.is_file() and is_shard(path.name):
        return [path]
    if not path.is_dir():
        return find_shards(root, name)
    holds_shards = any(is_shard(entry.name) for entry in itertools.islice(path.iterdir(), ENTRIES_SAMPLED))
    return (find_shards(root, name) if holds_shards and name in STANDARD_WORDS else []) or [path]


def require_subset(root: Path, name: str, advice: str = "") -> list[Path]:
    """`find_subset`, for one that must be there."""
    try:
        paths = find_subset(root, name)
    except UserError as error:
        raise UserError(f"{error} {advice}".strip()) from None
    if not paths:
        raise UserError(f"{root / name} is not a folder, and no shard in {root} is named after it. {advice}".strip())
    return paths


def _no_images(roots: tuple[Path, ...], others: list[str]) -> UserError:
    message = (
        f"{', '.join(map(str, roots))} holds no images ({' '.join(SUFFIXES)}) or shards ({' '.join(SHARD_SUFFIXES)})."
    )
    for path in others:
        if path.lower().endswith(COMPRESSED_TARS):
            return UserError(f"{message} {path} cannot be read in place: decompress it to a .tar file.")
    return UserError(message)


def _not_converted(others: list[str], prefix: str, names: list[bytes]) -> tuple[str, ...]:
    """The images in a format that is not read, less those that have a readable copy beside them."""
    unsupported = list(filter(is_unsupported, others))
    stems = {prefix + os.path.splitext(os.fsdecode(name))[0] for name in names} if unsupported else set()
    return tuple(path for path in unsupported if os.path.splitext(path)[0] not in stems)


def scan(*roots: Path, columns: Columns = USUAL_COLUMNS, keep_index: bool = True) -> Folder:
    """The images below some folders, or in some shards. A folder's classes are its sorted subfolders with images.

    `columns` chooses among what a shard holds, and without `keep_index` nothing is written to the cache of indices.
    """
    for root in roots:
        if not (root.is_dir() or (root.is_file() and is_shard(root.name))):
            raise UserError(f"{root} is not a folder or a shard.")
    folders = [os.path.abspath(root) for root in roots if root.is_dir()]
    given_shards = [os.path.abspath(root) for root in roots if not root.is_dir()]
    common_root = os.path.commonpath([*folders, *map(os.path.dirname, given_shards)])
    common_prefix = os.path.join(common_root, "")

    # An image's name is relative to the common root, and its class is the first folder below its own root.
    names: list[bytes] = []
    labels = []
    others: list[str] = []
    shards = list(given_shards)
    classes: dict[str, int] = {}
    for folder in folders:
        prefix = os.path.join(folder, "")
        images_before = len(names)
        left_out: list[str] = []
        # Two classes may link to one folder, so it is read for each of them.
        for path in folder_walk.find_files(folder, is_image, hidden=HIDDEN, repeats=True, left_out=left_out.append):
            names.append(os.fsencode(path[len(common_prefix) :]))
            subfolder, separator, _ = path[len(prefix) :].partition(os.sep)
            if separator:
                labels.append(classes.setdefault(subfolder, len(classes)))
            else:
                labels.append(-1)
        # Among more images than there are of them, archives are taken for what those were unpacked from.
        archives = [path for path in left_out if is_shard(path) and not os.path.basename(path).startswith(HIDDEN)]
        if len(archives) >= len(names) - images_before:
            shards += archives
        others += left_out

    if shards and names:
        raise UserError(
            f"{common_root} holds both shards and loose images, such as {shards[0]} and {os.fsdecode(names[0])}. "
            "Move one kind away."
        )
    if shards:
        taken = set(shards)
        others = [path for path in others if path not in taken]
        return read_shards(Path(common_root), shards, others, columns, keep_index)
    if not names:
        raise _no_images(roots, others)

    offsets = np.cumsum([0, *map(len, names)])
    return Folder(
        root=Path(common_root),
        names=b"".join(names),
        spans=np.stack([offsets[:-1], offsets[1:]], 1),
        labels=np.array(labels),
        classes=tuple(classes),
        others=(len(others), others[0] if others else ""),
        unsupported=_not_converted(others, common_prefix, names),
    )
