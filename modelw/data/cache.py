"""A folder of MIDI or session files as windows of ids: tokenised once, in parallel, and streamed to a cache.

A cache folder holds `ids.bin` (uint16), `windows.bin` (int64: where each window starts, and the last ends),
`files.bin` (int64: likewise each file's first window), `remarks.txt` and `index.json`.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.cli import log
from common.cli.errors import UserError
from common.data.disk_cache import DiskCache
from common.io import files, folder_walk
from common.io.process_map import ordered_map
from common.io.text import read_json_object, read_lines
from modelw.data.encoding import Encoding
from modelw.data.midi_read import SUFFIXES, read_midi
from modelw.data.session import read_session
from modelw.data.song import Unusable

FORMAT = 1
SPLIT_SEED = 42
SHOWN_REMARKS = 30
KINDS = {"midi": SUFFIXES, "session": (".json",)}


def find_files(folder: Path, suffixes: Collection[str], flag: str) -> list[str]:
    """The paths below `folder`, at any depth, sorted. Linked folders are followed, once each."""
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is not a folder.")
    # Hidden files count too: the list decides the split into training and validation, which a resumed run must keep.
    paths = folder_walk.find_files(
        folder, lambda name: name.lower().endswith(tuple(suffixes)), hidden=(), skip_unreadable=True
    )
    names = [os.path.relpath(path, folder) for path in paths]
    if not names:
        raise UserError(f"{flag} {folder} holds no {' or '.join(suffixes)} files.")
    return sorted(names, key=lambda name: name.replace("/", "\0"))  # folder by folder, as paths compare


class Tokenised(NamedTuple):
    windows: list[np.ndarray]
    notes: int
    remarks: list[str]


@dataclass(frozen=True)
class Recipe:
    """All that decides a file's ids."""

    kind: str  # of KINDS
    encoding: Encoding
    longest: int  # window
    shortest: int  # song

    def tokenise(self, folder: Path, name: str) -> Tokenised:
        windows, notes = [], 0
        try:
            if self.kind == "midi":
                song = read_midi(folder / name)
                samples, remarks = [(song, self.encoding.labels(song, name))], song.remarks
            else:
                samples, remarks = read_session(folder / name, self.encoding)
            if not any(song.notes for song, _ in samples):
                raise Unusable("; ".join(["it has no notes", *remarks]))
            short = 0
            for song, labels in samples:
                cut = self.encoding.windows(song, labels, self.longest)
                if cut and sum(map(len, cut)) >= self.shortest:
                    windows += [np.array(window, np.uint16) for window in cut]
                    notes += len(song.notes)
                else:
                    short += 1
            if not windows:
                raise Unusable(f"shorter than --min_seq_len, {self.shortest} tokens")
            if short:
                remarks.append(f"{short} of its {len(samples)} samples are under --min_seq_len and left out")
        except Unusable as reason:
            return Tokenised([], 0, [f"skipped {name}: {reason}"])
        return Tokenised(windows, notes, [f"{name}: {remark}" for remark in remarks])


def _key(folder: Path, names: list[str], recipe: Recipe) -> str:
    settings = [FORMAT, recipe.encoding.config, recipe.longest, recipe.shortest]
    digest = hashlib.blake2b(json.dumps(settings).encode(), digest_size=8)
    for name in names:
        try:
            stat = os.stat(os.path.join(folder, name))
            digest.update(os.fsencode(f"{name}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_mode}\0"))
        except OSError:  # tokenising names it
            digest.update(os.fsencode(f"{name}\0"))
    return f"{recipe.kind}-{digest.hexdigest()}"


def _write(into: Path, folder: Path, names: list[str], recipe: Recipe, workers: int) -> None:
    counts = dict.fromkeys(("skipped", "windows", "tokens", "notes", "remarks"), 0)
    digest = hashlib.blake2b(digest_size=8)
    results = ordered_map(lambda name: recipe.tokenise(folder, name), names, workers, chunk=4)
    with (
        open(into / "ids.bin", "wb") as ids,
        open(into / "windows.bin", "wb") as windows,
        open(into / "files.bin", "wb") as firsts,
        open(into / "remarks.txt", "w", encoding="utf-8", errors="backslashreplace") as remarks,
    ):
        for offsets in (windows, firsts):
            offsets.write(np.int64(0).tobytes())
        for result in log.progress(results, f"Tokenising {folder}", len(names)):
            for window in result.windows:
                ids.write(data := window.tobytes())
                digest.update(data)
                counts["tokens"] += len(window)
                windows.write(np.int64(counts["tokens"]).tobytes())
            counts["windows"] += len(result.windows)
            counts["skipped"] += not result.windows
            counts["notes"] += result.notes
            counts["remarks"] += len(result.remarks)
            firsts.write(end := np.int64(counts["windows"]).tobytes())
            digest.update(end)
            remarks.writelines(remark + "\n" for remark in result.remarks)
    files.write_json(
        into / "index.json", {"format": FORMAT, "files": len(names), **counts, "digest": digest.hexdigest()}
    )


def _whole(cache: Path) -> bool:
    try:
        index = read_json_object(cache / "index.json")
        sizes = {"ids": 2 * index["tokens"], "windows": 8 * index["windows"] + 8, "files": 8 * index["files"] + 8}
        return (cache / "remarks.txt").exists() and all(
            (cache / f"{name}.bin").stat().st_size == size for name, size in sizes.items()
        )
    except (UserError, OSError, KeyError):
        return False


def cached(folder: Path, recipe: Recipe, cache_dir: Path, workers: int, scratch: Path | None = None) -> Path:
    """The cache of `folder`, made if the files or the recipe are new: in `scratch`, if that is given."""
    names = find_files(folder, KINDS[recipe.kind], "--data_dir" if recipe.kind == "midi" else "--session_dir")
    workers = min(workers, os.cpu_count() or 1)
    cache = DiskCache(cache_dir / "modelw", _whole, scratch)
    return cache.get(_key(folder, names, recipe), lambda into: _write(into, folder, names, recipe, workers))


class Corpus:
    """A cache, mapped rather than read."""

    def __init__(self, cache: Path) -> None:
        self.cache, self.index = cache, read_json_object(cache / "index.json")
        self.starts, self.firsts = (np.fromfile(cache / name, np.int64) for name in ("windows.bin", "files.bin"))
        self.ids = np.memmap(cache / "ids.bin", np.uint16, "r") if self.index["tokens"] else np.empty(0, np.uint16)

    def window(self, number: int) -> np.ndarray:
        return np.array(self.ids[self.starts[number] : self.starts[number + 1]], np.int64)

    def split(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The windows of the training files and of the others. No song is on both sides."""
        order = list(range(self.index["files"]))
        random.Random(SPLIT_SEED).shuffle(order)
        trains = np.zeros(len(order), bool)
        trains[order[: max(1, int(share * len(order))) if share else 0]] = True
        each = np.repeat(trains, np.diff(self.firsts))
        return np.flatnonzero(each), np.flatnonzero(~each)

    def tell_remarks(self, say: Callable[[str], None]) -> None:
        path = self.cache / "remarks.txt"
        for _, line in itertools.islice(read_lines(path), SHOWN_REMARKS):
            say(line.rstrip("\n"))
        if (more := self.index["remarks"] - SHOWN_REMARKS) > 0:
            say(f"{more:,} more remarks are in {path}")
