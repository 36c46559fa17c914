"""Image decoding: from a file of up to 16 bits a channel to 8-bit RGB, through the node's cache."""

from __future__ import annotations

import io
import os
import shutil
import stat
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar, Union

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
SIDEWAYS = [UPRIGHT[orientation] for orientation in (5, 6, 7, 8)]
JPEG_START = b"\xff\xd8\xff"
START_OF_SCAN = b"\xff\xda"
# Frame headers, tables, the restart interval, comments, and every application segment but APP1.
PLAIN_SEGMENTS = {bytes([0xFF, kind]) for kind in (0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xFE, 0xE0, *range(0xE2, 0xF0))}
JPEG_FORMATS = ("JPEG", "MPO")  # MPO is a JPEG with further pictures, as many cameras write it
NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"
WIDE_COLOUR = ("RGB;16", "RGBA;16", "RGBX;16")  # Pillow's raw modes, which end in the byte order: B, L or N


T = TypeVar("T")
Picture = Union[Image.Image, np.ndarray]  # RGB; an array is uint8 [height, width, 3]
Box = tuple[int, int, int, int]  # left, top, right, bottom


class Crop(NamedTuple):
    """The part of an image that is wanted."""

    box_of: Callable[[tuple[int, int]], Box]  # from the upright image's width and height
    least_side: int | None = None  # lets a JPEG be decoded at 1/2, 1/4 or 1/8 of its size, if the box keeps this side
    as_array: bool = False  # lets a JPEG be decoded straight to an array, which spares Pillow's copies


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
    """The turn that puts a JPEG, or a loaded image, upright. `ImageOps.exif_transpose` fails on other tags' faults."""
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


def _upright(original: ImageFile.ImageFile, path: Path | BinaryIO, bits: int | None, as_fairseq: bool) -> Image.Image:
    image = _narrowed(original, path, bits or 16) if is_wide(original) else original
    image.load()
    if not as_fairseq:
        transpose = _exif_transpose(original)
        image = _on_background(image)
        if transpose is not None:
            image = image.transpose(transpose)
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(path: Path | BinaryIO, bits: int | None = None, as_fairseq: bool = False) -> Image.Image:
    """The upright RGB image. `bits` are those in use in a 16-bit file, by default all.

    `as_fairseq` ignores EXIF rotation and transparency.
    """
    with _opened(path) as original:
        return _upright(original, path, bits, as_fairseq)


def _reduction(box: Box, least_side: int | None) -> int:
    left, top, right, bottom = box
    shorter = min(right - left, bottom - top)
    return next((scale for scale in (8, 4, 2) if least_side and shorter >= scale * least_side), 1)


def _may_have_orientation(jpeg: bytes) -> bool:
    """False if the segments lead straight to the pixels, with none for EXIF or XMP."""
    offset = 2
    while (marker := jpeg[offset : offset + 2]) in PLAIN_SEGMENTS:
        offset += 2 + int.from_bytes(jpeg[offset + 2 : offset + 4], "big")
    return marker != START_OF_SCAN


def _crop_as_array(data: bytes, crop: Crop) -> np.ndarray | None:
    """Of an upright colour JPEG at its full size. None leaves the file to Pillow, which also judges a damaged one."""
    import simplejpeg  # only a torch that resizes bytes asks for arrays, so an older DTK does without it

    with suppress(ValueError, Unreadable):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours != "YCbCr" or height * width > MAX_PIXELS:
            return None
        if _may_have_orientation(data):  # Pillow's parse of a header costs a tenth of the decoding
            with _opened(io.BytesIO(data)) as image:
                if _exif_transpose(image) is not None:
                    return None
        left, top, right, bottom = box = crop.box_of((width, height))
        if _reduction(box, crop.least_side) == 1:
            return simplejpeg.decode_jpeg(data)[top:bottom, left:right]
    return None


def _jpeg_bytes(path: Path | BinaryIO) -> bytes | None:
    with suppress(OSError), open(path, "rb") if isinstance(path, Path) else nullcontext(path) as file:
        if file.read(len(JPEG_START)) == JPEG_START:
            file.seek(0)
            return file.read()
    return None


def decode_crop(path: Path | BinaryIO, crop: Crop, bits: int | None = None, as_fairseq: bool = False) -> Picture:
    """A part of what `decode` gives."""
    data = _jpeg_bytes(path) if crop.as_array else None
    array = _crop_as_array(data, crop) if data else None
    if array is not None:
        return array

    with _opened(io.BytesIO(data) if data else path) as original:
        if original.format not in JPEG_FORMATS:
            image = _upright(original, path, bits, as_fairseq)
            return image.crop(crop.box_of(image.size))
        is_sideways = not as_fairseq and _exif_transpose(original) in SIDEWAYS
        box = crop.box_of((original.height, original.width) if is_sideways else original.size)
        scale = _reduction(box, crop.least_side)
        original.draft(None, (original.width // scale, original.height // scale))
        left, top, right, bottom = (round(edge / scale) for edge in box)
        return _upright(original, path, bits, as_fairseq).crop((left, top, right, bottom))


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

    def _decoded(self, path: Path | Packed, decoder: Callable[[Path | BinaryIO], T]) -> T:
        """A copy that cannot be read is made again; the third try reads the original."""
        if isinstance(path, Packed):
            return decoder(_unpacked(path))
        status = _checked_stat(path)
        if self.cache:
            for refresh in (False, True):
                with suppress(Unreadable):
                    return decoder(self._copy(path, status, refresh))
        return decoder(path)

    def read(self, path: Path | Packed) -> Image.Image:
        """Raises Unreadable."""
        return self._decoded(path, lambda file: decode(file, self.bits, self.as_fairseq))

    def read_or_skip(self, path: Path | Packed, crop: Crop | None = None) -> Picture | None:
        try:
            if crop:
                return self._decoded(path, lambda file: decode_crop(file, crop, self.bits, self.as_fairseq))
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
