"""Checks of a whole data set: held-out images, the share of unreadable ones, and the depth of 16-bit ones."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common.cli import log
from common.cli.errors import UserError
from common.data.datasets import SPLIT_WORDS
from common.data.dropped import require_enough_kept
from common.data.held_out import digest, not_held_out, refuse_shared_files
from common.io import files
from common.io.process_map import ordered_map
from data2vec.data.folder import Folder
from data2vec.data.images import MAX_BYTES, Reader, Unreadable, bits_needed
from data2vec.data.shard_index import cache_file
from data2vec.data.sources import MAX_WORKERS, Shards

FORMAT = 1  # of the cached results
HEAD_BYTES = 4096
FIRST_SAMPLE = 64
SAMPLE = 1024
IMAGES_PER_WORKER = 10_000  # fewer are read sooner than a process pays off
Tell = Callable[[str], object]


def _map_images(work: Callable[[int], Any], indices: Sequence[int], label: str) -> list[Any]:
    if len(indices) < IMAGES_PER_WORKER:
        return list(map(work, indices))
    workers = min(MAX_WORKERS, len(indices) // IMAGES_PER_WORKER, len(os.sched_getaffinity(0)))
    return list(log.progress(ordered_map(work, indices, workers, chunk=256), label, len(indices)))


def _stamps(folder: Folder) -> np.ndarray:
    """[images, 3], each a `Folder.stamp`."""
    return np.array(_map_images(folder.stamp, range(len(folder)), "File sizes"), np.int64)


def _cached(
    kind: str, folders: Sequence[Folder], stamps: Sequence[np.ndarray], compute: Callable[[], Any], keep: bool
) -> Any:
    """A result about the `folders`, from the cache while their `stamps` stay. With `keep`, a new one is saved."""
    sources = [(str(folder.root), folder.digest, digest(one.tobytes())) for folder, one in zip(folders, stamps)]
    path = cache_file(kind, [FORMAT, sources], ".json")
    with contextlib.suppress(OSError, ValueError):  # absent or damaged
        return json.loads(path.read_bytes())
    result = compute()
    if keep:
        with contextlib.suppress(OSError):  # the next start then computes it again
            files.write_json(path, result)
    return result


def _content_digest(folder: Folder, limit: int, index: int) -> int:
    """A hash of a file's size and first `limit` bytes. It is 0 if that cannot be read."""
    try:
        return digest(b"%d " % folder.file_size(index) + folder.read_bytes(index, limit))
    except OSError:
        return 0


def _compare(train: Folder, validation: Folder, train_sizes: np.ndarray, val_sizes: np.ndarray) -> list[int]:
    """The training images that are validation images too. Sizes rule out most, and the first bytes nearly all."""
    train_indices = np.arange(len(train))
    val_indices = np.arange(len(validation))
    train_keys = train_sizes
    val_keys = val_sizes

    def digests(folder: Folder, indices: np.ndarray, limit: int) -> np.ndarray:
        work = functools.partial(_content_digest, folder, limit)
        return np.array(_map_images(work, indices.tolist(), "Comparing with validation"), np.uint64)

    for limit in (HEAD_BYTES, MAX_BYTES):
        train_indices = train_indices[np.isin(train_keys, val_keys) & (train_keys != 0)]
        val_indices = val_indices[np.isin(val_keys, train_keys) & (val_keys != 0)]
        train_keys = digests(train, train_indices, limit)
        val_keys = digests(validation, val_indices, limit)
    return train_indices[np.isin(train_keys, val_keys) & (train_keys != 0)].tolist()


def shared_images(train: Folder, validation: Folder, keep: bool) -> list[int]:
    """The indices of the training images whose bytes a validation image has. With `keep`, the result is cached."""
    stamps = [_stamps(train), _stamps(validation)]
    compare = functools.partial(_compare, train, validation, stamps[0][:, 0], stamps[1][:, 0])
    return _cached("shared-images", [train, validation], stamps, compare, keep)


def not_shared(train: Folder, shared: Sequence[int], tell: Tell) -> np.ndarray:
    """The indices of the other training images."""
    return np.flatnonzero(not_held_out(range(len(train)), shared, "images", tell))  # an index stands for its content


def not_in_validation(train: Folder, validation: Folder, flags: tuple[str, str], tell: Tell, keep: bool) -> np.ndarray:
    """The indices of the training images to keep. A shard in both sets is refused, by the two sets' `flags`."""
    if isinstance(train, Shards) and isinstance(validation, Shards):
        train_paths = [shard.path for shard in train.shards]
        refuse_shared_files(train_paths, [shard.path for shard in validation.shards], *flags)
    return not_shared(train, shared_images(train, validation, keep), tell)


def without_held_out_folders(folder: Folder, valid_subset: str, tell: Tell) -> Folder:
    """A whole data folder less its subfolders such as val/, test/ or val2017/.

    Beside one that is named for training, any with such a word is held out, as val_images/ is beside train_images/.
    """
    held_out_words = SPLIT_WORDS["validation"] | SPLIT_WORDS["test"]
    words = {name: set(re.findall(r"[^\W\d_]+", name.lower())) for name in folder.classes}
    has_train_folder = any(found & SPLIT_WORDS["train"] for found in words.values())
    held_out = []
    for name, found in words.items():
        if name == valid_subset or (found & held_out_words and (has_train_folder or len(found) == 1)):
            held_out.append(name)
    is_held_out = np.isin(folder.labels, [folder.classes.index(name) for name in held_out])
    if not is_held_out.any():
        return folder
    names = ", ".join(f"{name}/" for name in held_out)
    if is_held_out.all():
        raise UserError(
            f"{folder.root} has only held-out images, in {names}. Set dataset.train_subset to train on one."
        )
    tell(f"The {is_held_out.sum():,} images in {names} are held out, and are not trained on.")
    return folder.select(np.flatnonzero(~is_held_out))


def _bits_needed(folder: Folder) -> int:
    return max(_map_images(lambda index: bits_needed(folder.source(index)), range(len(folder)), "Bit depths"))


def bit_depth(folders: Sequence[Folder], tell: Tell, keep: bool) -> int | None:
    """One depth for all 16-bit images: the fewest bits that hold their brightest pixel. None if a sample has none.

    Cameras and scanners often use only 10 or 12 of the 16.
    """
    samples = [folder.sample(SAMPLE, seed=0) for folder in folders]
    if not any(bits_needed(sample.source(index)) for sample in samples for index in range(len(sample))):
        return None
    stamps = [_stamps(folder) for folder in folders]
    bits = _cached("image-bits", folders, stamps, lambda: max(map(_bits_needed, folders)), keep)
    tell(f"The 16-bit images use {bits} bits, and all are scaled by that.")
    return bits


def require_supported(folder: Folder, max_share: float | None, flag: str) -> None:
    """Raises if too many of the images are left out for their format."""
    count = len(folder.unsupported)
    if count:
        cause = f"{folder.unsupported[0]} has a suffix that is not read"
        require_enough_kept(count, count + len(folder), f"images in {folder.root}", cause, max_share, flag)


def require_readable(folder: Folder, reader: Reader, max_share: float | None, flag: str) -> None:
    """Raises if too many of a sample of the images are unreadable. One bad image in a small sample widens it."""
    for size in (FIRST_SAMPLE, SAMPLE):
        sample = folder.sample(size, seed=0)
        causes = []
        for index in range(len(sample)):
            try:
                reader.read(sample.source(index))
            except Unreadable as error:
                causes.append(f"{sample.path(index)}: {error}")
        if not causes:
            return
    what = f"{'sampled ' if len(sample) < len(folder) else ''}images in {folder.root}"
    if len(causes) == len(sample):
        raise UserError(f"none of the {len(sample):,} {what} can be read. {causes[0]}.")
    require_enough_kept(len(causes), len(sample), what, causes[0], max_share, flag)
