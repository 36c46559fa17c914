"""A data set in tar or Parquet shards, in the order that a folder of the same images would have."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.cli import log
from common.cli.errors import UserError
from common.io.process_map import ordered_map
from data2vec.data.folder import Folder
from data2vec.data.parquet_shard import index_parquet
from data2vec.data.shard_index import Columns, Label, Packed, Place, Shard, ShardIndex, cached
from data2vec.data.tar_shard import index_tar

SHARD_SUFFIXES = (".tar", ".parquet")
MAX_CLASSES = 2**20
MAX_WORKERS = 8
PARALLEL_BYTES = 2**30  # less is indexed sooner than processes pay off
SLOW_UNPACKING = 2**21  # bytes unpacked in vain for each image; about as slow as decoding a photograph


@dataclass(frozen=True)
class Shards(Folder):
    """An image's name is its shard's, and then its own or else its row's number."""

    shards: tuple[Shard, ...]
    homes: np.ndarray  # each image's shard
    places: np.ndarray  # [images, 6], each a Place

    def source(self, index: int) -> Packed:
        place = Place(*self.places[index].tolist())
        return Packed(self.shards[self.homes[index]], place, os.path.join(self.root, self.name(index)))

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
    class_names: list[str] = []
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
        shards=tuple(shards),
        homes=np.repeat(np.arange(len(shards)), [len(rows) for rows in places]),
        places=np.concatenate(places),
    )
    return as_stored.select(_folder_order(own_names, numbers))
