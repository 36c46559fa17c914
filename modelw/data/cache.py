"""A folder of MIDI or session files as windows of ids: tokenised once, in parallel, and streamed to a cache.

A cache folder holds `ids.bin` (uint16), `windows.bin` (int64: where each window starts, and the last ends),
`files.bin` (int64: likewise each file's first window), `digests.bin` (uint64: a hash of each file's notes),
`remarks.txt` and `index.json`.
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
from common.data import held_out
from common.data.cache import DiskCache
from common.data.dropped import require_enough_kept
from common.io import files, folder_walk
from common.io.process_map import ordered_map
from common.io.text import read_json_object, read_lines
from modelw.data.encoding import FRAME, UNPITCHED, Encoding
from modelw.data.labels import Labels
from modelw.data.midi_read import SUFFIXES, read_midi
from modelw.data.session import read_session
from modelw.data.song import Song, Undecodable, Unusable

FORMAT = 2
SPLIT_SEED = 42  # of MODEL-W's split
SHOWN_WARNINGS = 30
HEADERS_AT_ONCE = 2**16
# The index counts the files that are unusable, under --min_seq_len, undecodable, macOS's `._` files, and on ports.
COUNTS = ("bad", "short", "undecodable", "not_data", "with_ports")
KINDS = {"midi": SUFFIXES, "session": (".json",)}


def find_files(folder: Path, suffixes: Collection[str], flag: str) -> list[str]:
    """The paths below `folder`, at any depth, sorted. Linked folders are followed, once each."""
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is not a folder.")
    # Hidden files count too: the list decides MODEL-W's split, which a run that began with it must keep.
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
    warnings: list[str]
    digest: int = 0  # of the notes, so that copies of a song have the same under any name
    count_as: str = ""  # a key of COUNTS


class TooShort(Unusable):
    """A song is under --min_seq_len."""


@dataclass(frozen=True)
class Tokenising:
    """The settings that decide a file's ids."""

    kind: str  # of KINDS
    encoding: Encoding
    longest: int  # max_seq_len: the most tokens in a window
    shortest: int  # min_seq_len: the fewest tokens in a song
    text_encoding: str = "utf-8"  # of sessions

    def tokenise(self, folder: Path, name: str) -> Tokenised:
        """One file's windows. An unusable file has none, and a warning that says why."""
        try:
            return self._tokenise(folder, name)
        except Unusable as reason:
            count_as = {TooShort: "short", Undecodable: "undecodable"}.get(type(reason), "bad")
            if os.path.basename(name).startswith("._"):
                count_as = "not_data"
            return Tokenised(windows=[], notes=0, warnings=[f"skipped {name}: {reason}"], count_as=count_as)

    def _read(self, folder: Path, name: str) -> tuple[list[tuple[Song, Labels]], list[str]]:
        """A file's songs with their labels, and warnings for the user."""
        if self.kind != "midi":
            return read_session(folder / name, self.encoding, self.text_encoding)
        song = read_midi(folder / name, self.encoding.as_played)
        labels = self.encoding.labels(song, name)
        return [(song, labels)], song.warnings

    def _tokenise(self, folder: Path, name: str) -> Tokenised:
        samples, warnings = self._read(folder, name)
        if not any(song.notes for song, _ in samples):
            raise Unusable("; ".join(["it has no notes", *warnings]))
        windows = []
        notes = 0
        too_short = 0
        for song, labels in samples:
            song_windows = self.encoding.windows(song, labels, self.longest)
            tokens = sum(len(window) for window in song_windows)
            if song_windows and tokens >= self.shortest:
                windows += [np.array(window, np.uint16) for window in song_windows]
                notes += len(song.notes)
            else:
                too_short += 1
        if not windows:
            raise TooShort(f"shorter than --min_seq_len, {self.shortest} tokens")
        if too_short:
            warnings.append(f"{too_short} of its {len(samples)} samples are under --min_seq_len and left out")
        digest = held_out.digest(b"".join(song.onsets() for song, _ in samples))
        count_as = "with_ports" if any(song.has_ports for song, _ in samples) else ""
        return Tokenised(windows, notes, [f"{name}: {warning}" for warning in warnings], digest, count_as)


def _key(folder: Path, names: list[str], tokenising: Tokenising) -> str:
    """The cache's name: a hash of the settings, and of each file's name, size, modification time and mode."""
    encoding = tokenising.encoding
    reading = encoding.as_played if tokenising.kind == "midi" else tokenising.text_encoding
    settings = [FORMAT, encoding.config, reading, tokenising.longest, tokenising.shortest]
    digest = hashlib.blake2b(json.dumps(settings).encode(), digest_size=8)
    for name in names:
        try:
            stat = os.stat(os.path.join(folder, name))
            digest.update(os.fsencode(f"{name}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_mode}\0"))
        except OSError:  # tokenising names it
            digest.update(os.fsencode(f"{name}\0"))
    return f"{tokenising.kind}-{digest.hexdigest()}"


def _write(into: Path, folder: Path, names: list[str], tokenising: Tokenising, workers: int) -> None:
    counts = dict.fromkeys(("skipped", "windows", "tokens", "notes", "remarks", *COUNTS), 0)
    examples: dict[str, str] = {}  # the first warning of each kind of skipped file
    digest = hashlib.blake2b(digest_size=8)
    results = ordered_map(lambda name: tokenising.tokenise(folder, name), names, workers, chunk=4)
    with (
        open(into / "ids.bin", "wb") as ids,
        open(into / "windows.bin", "wb") as window_offsets,
        open(into / "files.bin", "wb") as file_offsets,
        open(into / "digests.bin", "wb") as file_digests,
        open(into / "remarks.txt", "w", encoding="utf-8", errors="backslashreplace") as warnings,
    ):
        window_offsets.write(np.int64(0).tobytes())
        file_offsets.write(np.int64(0).tobytes())
        for result in log.progress(results, f"Tokenising {folder}", len(names)):
            for window in result.windows:
                data = window.tobytes()
                ids.write(data)
                digest.update(data)
                counts["tokens"] += len(window)
                window_offsets.write(np.int64(counts["tokens"]).tobytes())
            if not result.windows:
                counts["skipped"] += 1
                examples.setdefault(result.count_as, log.printable(result.warnings[0]).removeprefix("skipped "))
            if result.count_as:
                counts[result.count_as] += 1
            file_digests.write(np.uint64(result.digest).tobytes())
            counts["windows"] += len(result.windows)
            counts["notes"] += result.notes
            counts["remarks"] += len(result.warnings)
            file_end = np.int64(counts["windows"]).tobytes()
            file_offsets.write(file_end)
            digest.update(file_end)
            warnings.writelines(warning + "\n" for warning in result.warnings)
    index = {"format": FORMAT, "files": len(names), **counts, "examples": examples, "digest": digest.hexdigest()}
    files.write_json(into / "index.json", index)


def _is_complete(cache: Path) -> bool:
    """Checks that a cache has all its files, at the sizes that its index implies."""
    try:
        index = read_json_object(cache / "index.json")
        sizes = {
            "ids.bin": 2 * index["tokens"],
            "windows.bin": 8 * (index["windows"] + 1),
            "files.bin": 8 * (index["files"] + 1),
            "digests.bin": 8 * index["files"],
        }
        if not (cache / "remarks.txt").exists():
            return False
        return all((cache / name).stat().st_size == size for name, size in sizes.items())
    except (UserError, OSError, KeyError):
        return False


def cached(folder: Path, tokenising: Tokenising, cache_dir: Path, workers: int, scratch: Path | None = None) -> Path:
    """The cache of `folder`, made if the files or the settings are new: in `scratch`, if that is given."""
    flag = "--data_dir" if tokenising.kind == "midi" else "--session_dir"
    names = find_files(folder, KINDS[tokenising.kind], flag)
    workers = min(workers, os.cpu_count() or 1)
    cache = DiskCache(cache_dir / "modelw", _is_complete, scratch)
    return cache.get(_key(folder, names, tokenising), lambda into: _write(into, folder, names, tokenising, workers))


class SongCache:
    """The windows of a cache. Its ids are memory-mapped."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache
        self.index = read_json_object(cache / "index.json")
        self.starts = np.fromfile(cache / "windows.bin", np.int64)  # each window's first token
        self.firsts = np.fromfile(cache / "files.bin", np.int64)  # each file's first window
        self.digests = np.fromfile(cache / "digests.bin", np.uint64)
        self.is_usable = np.diff(self.firsts) > 0  # of each file
        # An empty file cannot be mapped.
        self.ids = np.memmap(cache / "ids.bin", np.uint16, "r") if self.index["tokens"] else np.empty(0, np.uint16)

    def window(self, number: int) -> np.ndarray:
        return np.array(self.ids[self.starts[number] : self.starts[number + 1]], np.int64)

    def first_ids(self, windows: np.ndarray) -> set[int]:
        """The ids that these windows start with, which include all those of their headers."""
        found: set[int] = set()
        for first in range(0, len(windows), HEADERS_AT_ONCE):
            some = windows[first : first + HEADERS_AT_ONCE, None]
            places = np.minimum(self.starts[some] + np.arange(FRAME), self.starts[some + 1] - 1)
            found.update(np.unique(self.ids[places] & (UNPITCHED - 1)).tolist())
        return found

    def token_counts(self, windows: np.ndarray, vocab_size: int) -> np.ndarray:
        """How often each id stands in these windows."""
        counts = np.zeros(vocab_size, np.int64)
        for number in windows:
            counts += np.bincount(self.window(number) & (UNPITCHED - 1), minlength=vocab_size)
        return counts

    def require_enough_usable(self, folder: Path, max_bad_share: float | None, may_be_short: bool) -> None:
        """Raises if too many files are skipped. Those under --min_seq_len may be half, or with `may_be_short` all."""
        index = self.index
        examples = index["examples"]
        total = index["files"] - index["not_data"]
        what = f"files of {folder}"
        if index["undecodable"]:
            raise UserError(f"{folder}/{examples['undecodable']}.")
        require_enough_kept(index["bad"], total, what, examples.get("bad", ""), max_bad_share)
        if index["short"] and not may_be_short:
            cause = f"{examples['short']}. A lower --min_seq_len keeps such songs"
            require_enough_kept(index["bad"] + index["short"], total, what, cause, max(max_bad_share or 0, 0.5))

    def split_by_hash(self, train_share: float) -> np.ndarray:
        """The held-out files as a mask, by a hash of their notes. A folder that grows keeps its split."""
        is_held_out = np.zeros_like(self.is_usable)
        is_held_out[self.is_usable] = held_out.split_by_hash(self.digests[self.is_usable].tolist(), 1 - train_share)
        return is_held_out

    def split_by_place(self, train_share: float) -> np.ndarray:
        """MODEL-W's split as such a mask: the end of the shuffled list of files."""
        order = list(range(self.index["files"]))
        random.Random(SPLIT_SEED).shuffle(order)
        train_count = max(1, int(train_share * len(order))) if train_share else 0
        is_held_out = self.is_usable.copy()
        is_held_out[order[:train_count]] = False
        return is_held_out

    def highest_digest(self, is_held_out: np.ndarray) -> int:
        """The bound of a split by hash: no song up to it trains. It is 0 if none is held out."""
        return int(self.digests[is_held_out].max(initial=0))

    def windows_of(self, is_held_out: np.ndarray, tell: Callable[[str], object]) -> tuple[np.ndarray, np.ndarray]:
        """The training and the validation windows. A copy of a held-out song does not train."""
        trains = self.is_usable & ~is_held_out
        trains[trains] = held_out.not_held_out(
            self.digests[trains].tolist(), self.digests[is_held_out].tolist(), "songs", tell
        )
        window_counts = np.diff(self.firsts)
        return np.flatnonzero(np.repeat(trains, window_counts)), np.flatnonzero(np.repeat(is_held_out, window_counts))

    def tell_warnings(self, say: Callable[[str], None]) -> None:
        path = self.cache / "remarks.txt"
        for _, line in itertools.islice(read_lines(path), SHOWN_WARNINGS):
            say(line.rstrip("\n"))
        more = self.index["remarks"] - SHOWN_WARNINGS
        if more > 0:
            say(f"{more:,} more warnings are in {path}")
