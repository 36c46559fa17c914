"""Image decoding: from a file of up to 16 bits a channel to 8-bit RGB, through the node's cache."""

from __future__ import annotations

import io
import os
import shutil
import stat
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
BACKGROUND = (124, 116, 104)  # ImageNet's mean colour, on which both black and white shapes show
ORIENTATION_TAG = 274
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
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


def _wide_values(image: ImageFile.ImageFile, path: Path | BinaryIO) -> np.ndarray:
    """The 16-bit pixels of a wide image. Pillow's own conversion would clip grey ones at 255."""
    if _is_wide_grey(image):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are floats or over 16 bits, so their range is unknown")
        return values
    values = np.asarray(image.convert("RGB")).astype(np.uint16) << 8
    return values | _low_bytes(path, str(image.format))


def _narrowed(image: ImageFile.ImageFile, path: Path | BinaryIO, bits: int) -> Image.Image:
    """A wide image with `bits` in use as an 8-bit one. Its transparency becomes an alpha channel."""
    values = _wide_values(image, path)
    if values.max() >= 2**bits:
        raise ValueError(f"it has values over the {bits} bits of task.image_bits or --image_bits")
    narrow = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if image.mode == "RGBA":
        narrow.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:  # one value stands for a clear pixel
        opaque = np.atleast_3d(values != image.info["transparency"]).any(2)
        narrow.putalpha(Image.fromarray(opaque.astype(np.uint8) * 255))
    return narrow


def _on_background(image: Image.Image) -> Image.Image:
    if not ("transparency" in image.info or image.mode in ("RGBA", "LA", "PA")):
        return image
    background = Image.new("RGBA", image.size, BACKGROUND)
    return Image.alpha_composite(background, image.convert("RGBA"))


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """The turn that puts a loaded image upright. `ImageOps.exif_transpose` would fail on other tags' faults."""
    try:
        return UPRIGHT.get(image.getexif().get(ORIENTATION_TAG, 1))
    except Exception:  # broken EXIF surfaces as nearly any type, and leaves the pixels whole
        return None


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


@contextmanager
def _opened(path: Path | BinaryIO) -> Iterator[ImageFile.ImageFile]:
    """The image, not yet loaded. Any failure inside is raised as Unreadable."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about faults in metadata
            with Image.open(path, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Unreadable(f"not an image in one of {', '.join(FORMATS)}") from None
    except Exception as error:  # a broken file surfaces as nearly any type
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def decode(path: Path | BinaryIO, bits: int | None = None, as_fairseq: bool = False) -> Image.Image:
    """The upright RGB image. `bits` are those in use in a 16-bit file, by default all.

    `as_fairseq` ignores EXIF rotation and transparency.
    """
    with _opened(path) as original:
        image = _narrowed(original, path, bits or 16) if is_wide(original) else original
        image.load()
        if not as_fairseq:
            transpose = _exif_transpose(original)
            image = _on_background(image)
            if transpose is not None:
                image = image.transpose(transpose)
        return image if image.mode == "RGB" else image.convert("RGB")


def bits_needed(source: Path | Packed) -> int:
    """The fewest of IMAGE_BITS that hold a wide image's brightest pixel. It is 0 for any other or unreadable image."""
    try:
        if isinstance(source, Packed):
            file: Path | BinaryIO = _unpacked(source)
        else:
            _checked_stat(source)
            file = source
        with _opened(file) as image:
            if not is_wide(image):
                return 0
            brightest = _wide_values(image, file).max()
    except Unreadable:
        return 0
    return min(bits for bits in IMAGE_BITS if brightest < 2**bits)


def cache_folder(setting: Path | None) -> Path | None:
    if setting != Path("slurm_tmpdir"):
        return setting
    if not os.environ.get("SLURM_TMPDIR"):
        raise UserError("task.local_cache_path is slurm_tmpdir, but SLURM_TMPDIR is not set. Give a folder, or null.")
    return Path(os.environ["SLURM_TMPDIR"])


@dataclass
class Reader:
    """Reads images, through copies on a node-local disk if there is a cache. Shards are read in place.

    A copy is renamed into place, so ranks that share a cache never see half of one. Only its owner can read it,
    as the folders above the original may be what keeps that private.
    """

    cache: Path | None = None
    warn: Callable[[str], None] = log.note
    copying: bool = True  # until the cache turns out to be full or forbidden
    bits: int | None = None  # task.image_bits
    as_fairseq: bool = False  # task.fairseq_images

    def read(self, path: Path | Packed) -> Image.Image:
        """Raises Unreadable. A copy that cannot be read is made again; the third try reads the original."""
        if isinstance(path, Packed):
            return decode(_unpacked(path), self.bits, self.as_fairseq)
        status = _checked_stat(path)
        if self.cache:
            for refresh in (False, True):
                try:
                    return decode(self._copy(path, status, refresh), self.bits, self.as_fairseq)
                except Unreadable:
                    pass
        return decode(path, self.bits, self.as_fairseq)

    def read_or_skip(self, path: Path | Packed) -> Image.Image | None:
        try:
            return self.read(path)
        except Unreadable as error:
            self.warn(f"Skipping the unreadable {path}: {error}.")
            return None

    def _make_private_folders(self, folder: Path) -> None:
        """Those inside the cache hide the files' names from other users."""
        if folder == self.cache:
            folder.mkdir(parents=True, exist_ok=True)
        elif not folder.is_dir():
            self._make_private_folders(folder.parent)
            folder.mkdir(mode=0o700, exist_ok=True)

    def _copy(self, path: Path, original: os.stat_result, refresh: bool) -> Path:
        """The cached file, or the original if it cannot be cached."""
        assert self.cache
        copy = self.cache / os.path.abspath(path).lstrip(os.sep)
        try:
            cached = copy.stat() if copy.exists() else None
            up_to_date = cached and cached.st_size == original.st_size and cached.st_mtime_ns == original.st_mtime_ns
            is_private = cached and not cached.st_mode & 0o077
            if up_to_date and is_private and not refresh:
                return copy
            same_file = cached and os.path.samestat(cached, original)
            if self.copying and os.access(path, os.R_OK) and not same_file:
                self._make_private_folders(copy.parent)
                with atomic(copy) as temporary:
                    temporary.touch(mode=0o600)
                    shutil.copyfile(path, temporary)
                    os.utime(temporary, ns=(original.st_atime_ns, original.st_mtime_ns))
                return copy
        except OSError as error:
            if self.copying:
                self.warn(f"The cache {self.cache} takes no more copies ({error.strerror}): the originals are read.")
            self.copying = False
        return path
