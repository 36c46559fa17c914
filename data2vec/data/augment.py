"""Image augmentation: crops, colour jitter, RandAugment, random erasing, mixup and CutMix, each with its own `rng`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from data2vec.data import resampling
from data2vec.data.images import Box, Picture
from data2vec.data.resampling import as_image, size_of
from data2vec.models.reference import MEAN, STD
from data2vec.settings import Classifying

BICUBIC = Image.Resampling.BICUBIC
FILL = (124, 116, 104)
JITTER = 0.4
TRIES = 10
MAX_STRETCH = 16  # a longer strip is cut to its middle before it is enlarged


def _random_shape(rng: Random, area: float, scale: tuple[float, float], max_aspect: float) -> tuple[int, int]:
    """A width and a height. Their share of `area` is uniform within `scale`, and their aspect ratio is log-uniform."""
    target_area = area * rng.uniform(*scale)
    aspect = max_aspect ** rng.uniform(-1, 1)
    width = round(math.sqrt(target_area * aspect))
    height = round(math.sqrt(target_area / aspect))
    return width, height


def random_box(size: tuple[int, int], min_area: float, rng: Random) -> Box:
    """RandomResizedCrop's box in an image of this width and height."""
    full_width, full_height = size
    for _ in range(TRIES):
        width, height = _random_shape(rng, full_width * full_height, scale=(min_area, 1), max_aspect=4 / 3)
        if 0 < width <= full_width and 0 < height <= full_height:
            left = rng.randint(0, full_width - width)
            top = rng.randint(0, full_height - height)
            break
    else:  # no shape fitted, so take the largest centre crop of an allowed aspect ratio
        width = min(full_width, round(full_height * 4 / 3))
        height = min(full_height, round(full_width * 4 / 3))
        left = (full_width - width) // 2
        top = (full_height - height) // 2
    return (left, top, left + width, top + height)


def resize(picture: Picture, side: int, fast: bool) -> Picture:
    return resampling.resize(picture, side) if fast else as_image(picture).resize((side, side), BICUBIC)


def random_flip(picture: Picture, probability: float, rng: Random) -> Picture:
    return resampling.mirror(picture) if rng.random() < probability else picture


def default_crop_share(side: int) -> float:
    return 224 / 256 if side <= 224 else 1


def centre_crop(image: Image.Image, size: int | tuple[int, int], share: float | None = None) -> Image.Image:
    """Validation's resize and centre crop, to a side or to a height and a width.

    `share` is the crop's fraction of the side that limits it (timm's `crop_pct`).
    """
    crop_height, crop_width = (size, size) if isinstance(size, int) else size
    max_side = MAX_STRETCH * min(image.size)
    if max(image.size) > max_side:
        image = _middle(image, min(image.width, max_side), min(image.height, max_side))
    share = share or default_crop_share(min(crop_height, crop_width))
    if crop_height * image.width >= crop_width * image.height:
        height = int(crop_height / share)
        width = int(height * image.width / image.height)
    else:
        width = int(crop_width / share)
        height = int(width * image.height / image.width)
    return _middle(image.resize((width, height), BICUBIC), crop_width, crop_height)


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    left = round((image.width - width) / 2)
    top = round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def jitter(picture: Picture, rng: Random) -> Image.Image:
    """Colour jitter: brightness, contrast and saturation, in a random order."""
    image = as_image(picture)
    for enhancer in rng.sample([ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color], 3):
        image = enhancer(image).enhance(rng.uniform(1 - JITTER, 1 + JITTER))
    return image


def _affine(image: Picture, *matrix: float) -> Image.Image:
    image = as_image(image)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, BICUBIC, fillcolor=FILL)


def _enhance(enhancer: Callable[[Image.Image], Any], image: Picture, magnitude: float) -> Image.Image:
    return enhancer(as_image(image)).enhance(max(0.1, 1 + 0.9 * magnitude))


def _posterize(image: Picture, bits: int) -> np.ndarray:
    """Keeps the upper `bits` of each channel."""
    return np.asarray(image) & np.uint8(256 - 2 ** (8 - bits))


def _solarize(image: Picture, threshold: int) -> np.ndarray:
    """Inverts the values from `threshold` up."""
    values = np.asarray(image)
    return values ^ ((values >= threshold) * np.uint8(255))


def _solarize_add(image: Picture, added: int) -> np.ndarray:
    values = np.asarray(image)
    return values + (values < 128) * np.uint8(added)


# RandAugment's operations. Each takes a signed magnitude m from -1 to 1; those without a direction use its size.
OPERATIONS: dict[str, Callable[[Picture, float], Picture]] = {
    "AutoContrast": lambda image, m: ImageOps.autocontrast(as_image(image)),
    "Equalize": lambda image, m: ImageOps.equalize(as_image(image)),
    "Invert": lambda image, m: ~np.asarray(image),
    "Rotate": lambda image, m: as_image(image).rotate(30 * m, BICUBIC, fillcolor=FILL),
    "Posterize": lambda image, m: _posterize(image, 4 - int(4 * abs(m))),
    "Solarize": lambda image, m: _solarize(image, 256 - int(256 * abs(m))),
    "SolarizeAdd": lambda image, m: _solarize_add(image, int(110 * abs(m))),
    "Color": lambda image, m: _enhance(ImageEnhance.Color, image, m),
    "Contrast": lambda image, m: _enhance(ImageEnhance.Contrast, image, m),
    "Brightness": lambda image, m: _enhance(ImageEnhance.Brightness, image, m),
    "Sharpness": lambda image, m: _enhance(ImageEnhance.Sharpness, image, m),
    "ShearX": lambda image, m: _affine(image, 1, 0.3 * m, 0, 0, 1, 0),
    "ShearY": lambda image, m: _affine(image, 1, 0, 0, 0.3 * m, 1, 0),
    "TranslateX": lambda image, m: _affine(image, 1, 0, 0.45 * m * size_of(image)[0], 0, 1, 0),
    "TranslateY": lambda image, m: _affine(image, 1, 0, 0, 0, 1, 0.45 * m * size_of(image)[1]),
}
FAST_OPERATIONS: dict[str, Callable[[Picture, float], Picture]] = {
    **OPERATIONS,
    "ShearX": lambda image, m: resampling.shift_rows(image, 0.3 * m, 0, FILL),
    "ShearY": lambda image, m: resampling.shift_columns(image, 0.3 * m, 0, FILL),
    "TranslateX": lambda image, m: resampling.shift_rows(image, 0, 0.45 * m * size_of(image)[0], FILL),
    "TranslateY": lambda image, m: resampling.shift_columns(image, 0, 0.45 * m * size_of(image)[1], FILL),
}


def rand_augment(image: Picture, count: int, magnitude: float, rng: Random, fast: bool = False) -> Picture:
    """Draws `count` operations, and applies each with probability 0.5, at about `magnitude` on a scale up to 10."""
    operations = FAST_OPERATIONS if fast and not resampling.is_small(image) else OPERATIONS
    for operation in rng.choices(list(operations.values()), k=count):
        if rng.random() < 0.5:
            sign = rng.choice((-1, 1))
            level = min(max(rng.gauss(magnitude, 0.5), 0), 10)
            image = operation(image, sign * level / 10)
    return image


def pixels(images: Sequence[Picture]) -> Tensor:
    """uint8 [B, 3, side, side]: a quarter of the bytes of floats. The encoder normalises them on its device."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)


def normalise(images: Tensor) -> Tensor:
    """Floats from `pixels`, with the channels last in memory as they are there.

    It goes by flat rows, which vectorise, and by single images, which stay in the CPU's cache through all four passes.
    """
    count, _, height, width = images.shape
    mean = torch.tensor(MEAN).repeat(width)
    std = torch.tensor(STD).repeat(width)
    normalised = torch.empty(count, height, 3 * width)
    for result, image in zip(normalised, images.permute(0, 2, 3, 1).flatten(2)):
        result.copy_(image).div_(255).sub_(mean).div_(std)
    return normalised.view(count, height, width, 3).permute(0, 3, 1, 2)


def erase(image: Tensor, rng: Random) -> None:
    """Random erasing: fills one box of a normalised image with Gaussian noise, in place."""
    side = image.shape[-1]
    for _ in range(TRIES):
        width, height = _random_shape(rng, side * side, scale=(0.02, 1 / 3), max_aspect=1 / 0.3)
        if width < side and height < side:
            left = rng.randint(0, side - width)
            top = rng.randint(0, side - height)
            noise_rng = torch.Generator().manual_seed(rng.getrandbits(63))
            image[:, top : top + height, left : left + width] = torch.randn(3, height, width, generator=noise_rng)
            return


def _blend_partners(images: Tensor, share: float) -> None:
    """Each image takes this share from its partner, in place. Going by pairs spares a copy of the whole batch."""
    for index in range(len(images) // 2):
        first = images[index]
        second = images[-1 - index]
        original = first.clone()
        first.lerp_(second, share)
        second.lerp_(original, share)


def _cutmix(images: Tensor, alpha: float, rng: Random) -> float:
    """Swaps one square between partners. Returns the share of each image that is still its own."""
    side = images.shape[-1]
    half = int(side * math.sqrt(1 - rng.betavariate(alpha, alpha))) // 2
    centre_y = rng.randrange(side)
    centre_x = rng.randrange(side)
    rows = slice(max(0, centre_y - half), centre_y + half)
    columns = slice(max(0, centre_x - half), centre_x + half)
    box = images[:, :, rows, columns]
    _blend_partners(box, 1)
    box_area = box.shape[2] * box.shape[3]  # the image's edge may have clipped it
    return 1 - box_area / side**2


def _mixup(images: Tensor, alpha: float, rng: Random) -> float:
    """Blends partners. Returns the share of each image that is still its own."""
    kept = rng.betavariate(alpha, alpha)
    _blend_partners(images, 1 - kept)
    return kept


def mix(images: Tensor, labels: Tensor, classes: int, head: Classifying, rng: Random) -> Tensor:
    """Mixup or CutMix, in place: image i's partner is image B - 1 - i. Returns label-smoothed targets [B, classes]."""
    targets = F.one_hot(labels, classes) * (1 - head.smoothing) + head.smoothing / classes
    if not (head.mixup or head.cutmix) or rng.random() >= head.mix_prob:
        return targets
    use_cutmix = head.cutmix and (not head.mixup or rng.random() < head.cut_prob)
    kept = _cutmix(images, head.cutmix, rng) if use_cutmix else _mixup(images, head.mixup, rng)
    return targets.lerp(targets.flip(0), 1 - kept)
