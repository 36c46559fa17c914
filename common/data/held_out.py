"""The rule for validation data: what is held out is never trained on. Sets are compared by content, not by name."""

from __future__ import annotations

import filecmp
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from common.cli.errors import UserError


def digest(content: bytes) -> int:
    """A 64-bit hash of an item's content: of a row's tokens, say, or of a clip's samples."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big")


def file_digest(path: Path | str) -> int:
    """`digest` of a file's bytes."""
    hasher = hashlib.blake2b(digest_size=8)
    with open(path, "rb") as file:
        while block := file.read(2**24):
            hasher.update(block)
    return int.from_bytes(hasher.digest(), "big")


def split_by_hash(digests: Iterable[int], share: float) -> np.ndarray:
    """Which items are held out, as a mask: those whose digest lies in the lowest `share` of all possible ones.

    Copies of an item fall on one side, and a corpus that grows keeps its split. So that a small corpus has both sets,
    its lowest digest is always held out and its highest never is, unless `share` is 0 or 1.
    """
    values = np.fromiter(digests, np.uint64)
    held_out = values / 2.0**64 < share
    if len(values) and 0 < share < 1:
        held_out |= values == values.min()
        held_out &= values != values.max()
    return held_out


def refuse_shared_files(train: Iterable[Path], validation: Iterable[Path], train_flag: str, val_flag: str) -> None:
    """Raises if a whole file is in both sets, under any name. Only files of equal size are read."""
    by_size = defaultdict(list)
    for path in validation:
        by_size[path.stat().st_size].append(path)
    for path in train:
        for other in by_size[path.stat().st_size]:
            if path.samefile(other) or filecmp.cmp(path, other, shallow=False):
                which = f"{path} is" if path == other else f"{path} has the contents of {other}, which is"
                raise UserError(f"{train_flag}: {which} also in {val_flag}, so it would be trained on. Leave it out.")


def not_held_out(
    train_digests: Iterable[int], val_digests: Iterable[int], what: str, tell: Callable[[str], object]
) -> np.ndarray:
    """Which training items to keep, as a mask: those that are not in the validation set. `what` is their plural."""
    kept = ~np.isin(np.fromiter(train_digests, np.uint64), np.fromiter(val_digests, np.uint64))
    if len(kept) and not kept.any():
        raise UserError(
            f"all {len(kept):,} training {what} are also in the validation set, so none is left to train on."
        )
    if not kept.all():
        tell(f"{(~kept).sum():,} of {len(kept):,} training {what} are also in the validation set, and are left out.")
    return kept
