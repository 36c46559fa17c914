"""From an image file with up to 16 bits a channel to 8-bit RGB. Cameras and scanners often use only 10 or 12 of 16."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile

from data2vec.settings import IMAGE_BITS

NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"
WIDE_COLOUR = ("RGB;16", "RGBA;16", "RGBX;16")  # Pillow's raw modes, which end in the byte order: B, L or N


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
