"""Image decoding: from a file of up to 16 bits a channel to 8-bit RGB, through the node's cache."""

from __future__ import annotations

import io
import os
import shutil
import stat
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile

from common.cli import log
from common.cli.errors import UserError
from common.io.files import atomic
from data2vec.data.shard_index import Packed
from data2vec.settings import IMAGE_BITS

MAX_PIXELS = 100_000_000
MAX_BYTES = 2**30
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF")  # told by content: ImageNet has PNGs named .JPEG
NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"
WIDE_COLOUR = ("RGB;16", "RGBA;16", "RGBX;16")  # Pillow's raw modes, which end in the byte order: B, L or N


class Unreadable(UserError):
    """An image cannot be read. The message says why, without the file's name."""


def _raw_mode(tile: tuple) -> str:
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _is_wide_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_wide(image: ImageFile.ImageFile) -> bool:
    """Whether a file that is open, and not yet loaded, has over 8 bits a channel."""
    return _is_wide_grey(image) or any(_raw_mode(tile).startswith(WIDE_COLOUR) for tile in image.tile)


def _low_bytes(path: Path | BinaryIO, file_format: str) -> np.ndarray:
    """Pillow keeps only the high bytes of 16-bit colour. Decoding in the other byte order gives the low ones."""
    with Image.open(path, formats=[file_format]) as image:
        tiles = []
        for tile in image.tile:
            raw_mode = _raw_mode(tile)
            order = raw_mode[-1].replace("N", NATIVE_ORDER)
            swapped = raw_mode[:-1] + ("L" if order == "B" else "B")
            arguments = (swapped, *tile[3][1:]) if isinstance(tile[3], tuple) else swapped
            tiles.append(ImageFile._Tile(tile[0], tile[1], tile[2], arguments))
        image.tile = tiles
        return np.asarray(image.convert("RGB"))


def to_rgb(image: ImageFile.ImageFile, path: Path | BinaryIO, bits: int | None) -> Image.Image:
    """`bits` says how many of a wide image's are in use. Unset, it is the fewest that hold the brightest pixel."""
    if not is_wide(image):
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")

    if _is_wide_grey(image):  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are floats or over 16 bits, so their range is unknown")
    else:
        values = np.asarray(image.convert("RGB")).astype(np.uint16) << 8
        if bits != 16 and values.max() < 2 ** IMAGE_BITS[-2]:
            values |= _low_bytes(path, str(image.format))

    brightest = int(values.max())
    if bits is None:
        bits = min(choice for choice in IMAGE_BITS if brightest < 2**choice)
    elif brightest >= 2**bits:
        raise ValueError(f"it has values over the {bits} bits of task.image_bits")
    return Image.fromarray((values >> (bits - 8)).astype(np.uint8)).convert("RGB")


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
