"""The token files that --train_data and --val_data name, with their weights."""

from __future__ import annotations

import glob
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli.errors import UserError
from common.io.files import user_path

MAX_FILES = 4096


@dataclass(frozen=True)
class Source:
    """The files of one word of --train_data. They share its weight by their sizes."""

    paths: tuple[Path, ...]
    weight: float | None = None


def _matches(name: str, flag: str) -> tuple[Path, ...]:
    """A file, or the files of a glob without their sidecars."""
    path = user_path(name)
    if path.exists() or not glob.has_magic(name):
        return (path,)
    found = sorted(glob.glob(str(path), recursive=True))
    paths = tuple(Path(one) for one in found if not one.endswith(".json"))
    if not paths:
        raise UserError(f"{flag} {name} matches no file.")
    return paths


def _source(word: str) -> Source:
    """`FILE` or `FILE:WEIGHT`. A file that exists under the whole word has a colon in its name."""
    name, _, text = word.rpartition(":")
    try:
        weight = float(text) if name and not user_path(word).exists() else None
    except ValueError:
        weight = None
    if weight is None:
        return Source(_matches(word, "--train_data"))
    if not 0 <= weight < math.inf:
        raise UserError(f"--train_data {word}: a weight must be a number from 0 up.")
    return Source(_matches(name, "--train_data"), weight)


def _check_list(paths: Sequence[Path], flag: str) -> None:
    if len(paths) > MAX_FILES:
        raise UserError(f"{flag} names {len(paths):,} files, over the limit of {MAX_FILES:,}. Merge some of them.")
    seen = set()
    for path in paths:
        if path.resolve() in seen:
            raise UserError(f"{flag} names {path} twice.")
        seen.add(path.resolve())


def training_sources(words: Sequence[str]) -> tuple[Source, ...]:
    sources = tuple(_source(word) for word in words)
    _check_list([path for source in sources for path in source.paths], "--train_data")
    unweighted = [word for word, source in zip(words, sources) if source.weight is None]
    if 0 < len(unweighted) < len(sources):
        raise UserError(f"--train_data {unweighted[0]} has no weight, but others have. Give all one, or none.")
    if all(source.weight == 0 for source in sources):
        raise UserError("--train_data: all weights are 0.")
    return sources


def validation_files(words: Sequence[str]) -> tuple[Path, ...]:
    paths = [path for word in words for path in _matches(word, "--val_data")]
    _check_list(paths, "--val_data")
    return tuple(paths)


def short_names(paths: Sequence[Path]) -> list[str]:
    """The files' stems, with as many of their folders as tell them apart."""
    stems = [path.absolute().with_suffix("").parts for path in paths]
    for depth in range(1, max(map(len, stems), default=0)):
        names = ["/".join(parts[-depth:]) for parts in stems]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in paths]
