"""From a file to an RGB image, through the node's cache."""

from __future__ import annotations

import io
import os
import shutil
import stat
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from common.cli import log
from common.cli.errors import UserError
from common.io.files import atomic
from data2vec.data.bit_depth import is_wide, to_rgb
from data2vec.data.shard_index import Packed

MAX_PIXELS = 100_000_000
MAX_BYTES = 2**30
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF")  # told by content: ImageNet has PNGs named .JPEG


class Unreadable(UserError):
    """An image cannot be read. The message says why, without the file's name."""


def _checked_stat(path: Path) -> os.stat_result:
    try:
        status = path.stat()
    except OSError as error:
        raise Unreadable(error.strerror) from None
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("not a regular file")
    if status.st_size > MAX_BYTES:
        raise Unreadable(f"over the limit of {MAX_BYTES:,} bytes")
    return status


def _unpacked(image: Packed) -> BinaryIO:
    if image.place.size > MAX_BYTES:
        raise Unreadable(f"over the limit of {MAX_BYTES:,} bytes")
    try:
        return io.BytesIO(image.read())
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from None


def decode(path: Path | BinaryIO, bits: int | None = None) -> Image.Image:
    """`bits` is task.image_bits."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about EXIF and transparency, which are not used
            with Image.open(path, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                return to_rgb(image, path, bits)
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Unreadable(f"not an image in one of {', '.join(FORMATS)}") from None
    except Exception as error:  # a broken file surfaces as nearly any type
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def has_wide_pixels(path: Path | Packed) -> bool:
    """Whether an image has over 8 bits a channel. One that cannot be read is named when it is loaded."""
    try:
        if isinstance(path, Packed):
            file: Path | BinaryIO = _unpacked(path)
        else:
            _checked_stat(path)
            file = path
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(file, formats=FORMATS) as image:
                return is_wide(image)
    except Exception:  # a broken file surfaces as nearly any type
        return False


def cache_folder(setting: Path | None) -> Path | None:
    if setting != Path("slurm_tmpdir"):
        return setting
    if not os.environ.get("SLURM_TMPDIR"):
        raise UserError("task.local_cache_path is slurm_tmpdir, but SLURM_TMPDIR is not set. Give a folder, or null.")
    return Path(os.environ["SLURM_TMPDIR"])


@dataclass
class Reader:
    """Reads images, through copies on a node-local disk if there is a cache. Shards are read in place.

    A copy is renamed into place, so ranks that share a cache never see half of one.
    """

    cache: Path | None = None
    warn: Callable[[str], None] = log.note
    copying: bool = True  # until the cache turns out to be full or forbidden
    bits: int | None = None  # task.image_bits

    def read(self, path: Path | Packed) -> Image.Image:
        """Raises Unreadable. A copy that cannot be read is made again; the third try reads the original."""
        if isinstance(path, Packed):
            return decode(_unpacked(path), self.bits)
        status = _checked_stat(path)
        if self.cache:
            for refresh in (False, True):
                try:
                    return decode(self._copy(path, status, refresh), self.bits)
                except Unreadable:
                    pass
        return decode(path, self.bits)

    def read_or_skip(self, path: Path | Packed) -> Image.Image | None:
        try:
            return self.read(path)
        except Unreadable as error:
            self.warn(f"Skipping the unreadable {path}: {error}.")
            return None

    def _copy(self, path: Path, original: os.stat_result, refresh: bool) -> Path:
        """The cached file, or the original if it cannot be cached."""
        assert self.cache
        copy = self.cache / os.path.abspath(path).lstrip(os.sep)
        try:
            cached = copy.stat() if copy.exists() else None
            up_to_date = cached and cached.st_size == original.st_size and cached.st_mtime_ns == original.st_mtime_ns
            if up_to_date and not refresh:
                return copy
            same_file = cached and os.path.samestat(cached, original)
            if self.copying and os.access(path, os.R_OK) and not same_file:
                with atomic(copy) as temporary:
                    shutil.copyfile(path, temporary)
                    os.utime(temporary, ns=(original.st_atime_ns, original.st_mtime_ns))
                return copy
        except OSError as error:
            if self.copying:
                self.warn(f"The cache {self.cache} takes no more copies ({error.strerror}): the originals are read.")
            self.copying = False
        return path
