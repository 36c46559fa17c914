"""Finding the images below a folder, as files or in shards, with their classes if they have any."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from common.cli.errors import UserError
from common.io import folder_walk
from data2vec.data.folder import HIDDEN, SUFFIXES, Folder, is_image
from data2vec.data.folder import SIZES_SAMPLED as SIZES_SAMPLED  # also public under this module's name
from data2vec.data.shard_index import Columns
from data2vec.data.shards import SHARD_SUFFIXES, is_shard, read_shards

MAX_DEPTH = folder_walk.MAX_DEPTH
VALIDATION_NAMES = ("val", "valid", "validation")
COMPRESSED_TARS = (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
USUAL_COLUMNS = Columns()


def find_subset(root: Path, name: str) -> list[Path]:
    """What `scan` takes for a subset such as `train`: that subfolder, or else the shards with that word in their paths.

    So `data/train-00000-of-00294.parquet` is of `train`, and `imagenet1k-validation-00.tar` of `val`. It may be empty.
    """
    path = root / name
    if path.is_dir() or (path.is_file() and is_shard(path.name)):
        return [path]
    if not root.is_dir():
        return []
    shards = list(folder_walk.find_files(root, is_shard, hidden=HIDDEN))
    for word in [name, *VALIDATION_NAMES] if name in VALIDATION_NAMES else [name]:
        whole_word = re.compile(rf"(?<![a-z]){re.escape(word)}(?![a-z])", re.IGNORECASE)
        found = [Path(shard) for shard in shards if whole_word.search(os.path.relpath(shard, root))]
        if found:
            return found
    return []


def require_subset(root: Path, name: str, advice: str = "") -> list[Path]:
    """`find_subset`, for one that must be there."""
    paths = find_subset(root, name)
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
    )
