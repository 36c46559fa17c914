"""Pillow's bicubic resize, shears and shifts, in vector instructions. The pixels differ from Pillow's only by rounding.

Pillow's own loops take one pixel at a time, and cost a loader more than decoding does.
"""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from data2vec.data.images import Picture
from quintet_kernels.old_torch import torch_release

BICUBIC = Image.Resampling.BICUBIC
RESIZES_BYTES = torch_release() >= (2, 2)  # an older torch resizes only floats, which is no faster than Pillow
FEWEST_PIXELS = 96 * 96  # on fewer, Pillow is done before torch has started

Colour = tuple[int, int, int]


def as_image(picture: Picture) -> Image.Image:
    return Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture


def size_of(picture: Picture) -> tuple[int, int]:
    """The width and the height."""
    return (picture.shape[1], picture.shape[0]) if isinstance(picture, np.ndarray) else picture.size


def is_small(picture: Picture) -> bool:
    width, height = size_of(picture)
    return width * height < FEWEST_PIXELS


def resize(picture: Picture, side: int) -> Picture:
    """To a square."""
    if not RESIZES_BYTES or is_small(picture):
        return as_image(picture).resize((side, side), BICUBIC)
    pixels = torch.from_numpy(np.array(picture))[None].permute(0, 3, 1, 2)  # channels last, as torch's kernel wants
    resized = F.interpolate(pixels, (side, side), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def mirror(picture: Picture) -> Picture:
    if not isinstance(picture, np.ndarray):
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    mirrored = np.empty_like(picture)
    for channel in range(3):  # with all three at once, numpy's inner loop would be three bytes long
        mirrored[:, :, channel] = picture[:, ::-1, channel]
    return mirrored


def shift_rows(image: Picture, shear: float, offset: float, fill: Colour) -> Image.Image:
    """Pillow's affine transform (1, shear, offset, 0, 1, 0). All pixels of a row share four weights."""
    width, height = size_of(image)
    shifts = shear * (np.arange(height) + 0.5) + offset  # [height]; pixel x comes from x + shift
    whole = np.floor(shifts).astype(np.int64)
    t = shifts - whole
    weights = np.stack([-t * (1 - t) ** 2, 1 - 2 * t**2 + t**3, t * (1 + t - t**2), t**2 * (t - 1)], axis=1)

    # Each row's source pixels, with the edges repeated. A row is flat, so the next pixel is 3 values on.
    margin = int(np.abs(whole).max()) + 2
    padded = np.zeros((height, width + 2 * margin, 3), np.uint8)
    padded[:, margin:-margin] = np.asarray(image)
    padded[:, margin - 2 : margin] = padded[:, margin, None]
    padded[:, margin + width : margin + width + 2] = padded[:, margin + width - 1, None]
    windows = np.lib.stride_tricks.sliding_window_view(padded.reshape(height, -1), 3 * (width + 3), axis=1)
    rows = torch.from_numpy(windows[np.arange(height), 3 * (whole + margin - 1)]).float()

    sums = torch.full((height, 3 * width), 1e-3)  # Pillow rounds down, and a flat area must keep its value
    for tap, weight in enumerate(torch.from_numpy(weights).float().T):
        sums.addcmul_(rows[:, 3 * tap : 3 * (tap + width)], weight[:, None])
    shifted = Image.frombytes("RGB", (width, height), sums.clamp_(0, 255).numpy().astype(np.uint8).data)

    centres = np.arange(width) + 0.5
    outside = (centres < -shifts[:, None]) | (centres >= width - shifts[:, None])
    shifted.paste(fill, mask=Image.fromarray(outside))
    return shifted


def shift_columns(image: Picture, shear: float, offset: float, fill: Colour) -> Image.Image:
    """Pillow's affine transform (1, 0, 0, shear, 1, offset)."""
    turned = as_image(image).transpose(Image.Transpose.TRANSPOSE)
    return shift_rows(turned, shear, offset, fill).transpose(Image.Transpose.TRANSPOSE)
