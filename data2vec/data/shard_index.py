"""A shard's index, which says where each of its images lies, and the cache of such indices."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Union

import numpy as np

from common.cli import log
from common.io.files import atomic

FORMAT = 1
CODECS = ("none", "snappy", "zstd", "gzip", "brotli", "lz4_raw")  # by pyarrow's names
Label = Union[int, str, None]  # a class's number, its name, or no class


class Columns(NamedTuple):
    """The user's choice among a Parquet file's columns, or among the parts of a WebDataset sample."""

    image: str | None = None
    label: str | None = None


class Place(NamedTuple):
    """An image is `size` bytes from `offset`, in what the shard's `stored` bytes from `start` unpack to."""

    start: int
    stored: int
    codec: int  # into CODECS
    unpacked: int
    offset: int
    size: int

    @staticmethod
    def plain(start: int, size: int) -> Place:
        return Place(start=start, stored=size, codec=0, unpacked=size, offset=0, size=size)


class Shard(NamedTuple):
    """A file, as it was when it was indexed."""

    path: Path
    size: int
    mtime_ns: int

    @staticmethod
    def of(path: Path) -> Shard:
        status = path.stat()
        return Shard(path, status.st_size, status.st_mtime_ns)


@dataclass
class ShardIndex:
    """A shard's images, in its own order."""

    names: list[str]  # empty for an image that has none
    labels: list[Label]
    places: np.ndarray  # [images, 6], each a Place
    class_names: list[str] = field(default_factory=list)  # of numbered classes, if the shard has them
    others: list[str] = field(default_factory=list)  # entries that are no part of a sample with an image

    def checksum(self) -> int:
        return zlib.crc32(json.dumps([self.names, self.labels]).encode() + self.places.tobytes())


def unpack(stored: bytes, codec: int, size: int) -> bytes:
    """The `size` bytes that `stored` holds. Snappy data comes without its header, so it may be a part of a page."""
    name = CODECS[codec]
    if name == "none":
        return stored
    import pyarrow

    if name == "snappy":
        stored = _varint(size) + stored
    return pyarrow.decompress(stored, size, name, asbytes=True)


def _varint(number: int) -> bytes:
    """Seven bits a byte, the lowest first. The top bit says that more follow."""
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


@dataclass(frozen=True)
class Packed:
    """An image inside a shard."""

    shard: Shard
    place: Place
    name: str
    recheck: Callable[[Shard], None]  # raises unless the shard, whose time or size is new, still has its index

    def __str__(self) -> str:
        return self.name

    def read(self, limit: int | None = None) -> bytes:
        """The image's file, or its first `limit` bytes. Raises OSError."""
        place = self.place
        if not place.size:
            raise OSError("the shard holds no bytes for it")
        size = min(place.size, limit or place.size)
        with open(self.shard.path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            now = Shard(self.shard.path, status.st_size, status.st_mtime_ns)
            if now != self.shard:
                self.recheck(now)
            stored = os.pread(file.fileno(), place.stored if place.codec else size, place.start)
        return unpack(stored, place.codec, place.unpacked)[place.offset : place.offset + size]


def cache_file(kind: str, made_from: object, suffix: str) -> Path:
    """The place in the user's cache for a result that depends only on `made_from`, which is JSON."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    key = hashlib.blake2b(json.dumps(made_from).encode(), digest_size=16).hexdigest()
    return Path(caches, "quintet", kind, key + suffix)


def cached(shard: Shard, columns: Columns, make: Callable[[Path, Columns], ShardIndex], keep: bool) -> ShardIndex:
    """The shard's index from the cache, or else from `make`. With `keep`, a new one is saved."""
    made_from = [FORMAT, os.path.realpath(shard.path), shard.size, shard.mtime_ns, columns]
    path = cache_file("image-shards", made_from, ".npz")
    try:
        with np.load(path) as arrays:
            return ShardIndex(places=arrays["places"], **json.loads(arrays["lists"].tobytes()))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # absent or damaged
        pass
    index = make(shard.path, columns)
    if keep:
        lists = json.dumps({name: value for name, value in vars(index).items() if name != "places"})
        try:
            with atomic(path) as temporary:
                temporary.touch(mode=0o600)  # it holds the images' names and labels
                with open(temporary, "wb") as file:
                    np.savez(file, places=index.places, lists=np.frombuffer(lists.encode(), np.uint8))
        except OSError as error:
            log.note(f"The index of {shard.path} is not kept in {path.parent} ({error.strerror}). Set XDG_CACHE_HOME.")
    return index
