"""Image augmentation: crops, colour jitter, RandAugment, random erasing, mixup and CutMix, each with its own `rng`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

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


def random_crop(image: Image.Image, size: int, min_area: float, flip: float, rng: Random) -> Image.Image:
    """RandomResizedCrop, then a horizontal flip with the probability `flip`."""
    for _ in range(TRIES):
        width, height = _random_shape(rng, image.width * image.height, scale=(min_area, 1), max_aspect=4 / 3)
        if 0 < width <= image.width and 0 < height <= image.height:
            left = rng.randint(0, image.width - width)
            top = rng.randint(0, image.height - height)
            break
    else:  # no shape fitted, so take the largest centre crop of an allowed aspect ratio
        width = min(image.width, round(image.height * 4 / 3))
        height = min(image.height, round(image.width * 4 / 3))
        left = (image.width - width) // 2
        top = (image.height - height) // 2
    image = image.crop((left, top, left + width, top + height)).resize((size, size), BICUBIC)
    if rng.random() < flip:
        image = ImageOps.mirror(image)
    return image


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


def jitter(image: Image.Image, rng: Random) -> Image.Image:
    """Colour jitter: brightness, contrast and saturation, in a random order."""
    for enhancer in rng.sample([ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color], 3):
        image = enhancer(image).enhance(rng.uniform(1 - JITTER, 1 + JITTER))
    return image


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, BICUBIC, fillcolor=FILL)


def _posterize(image: Image.Image, bits: int) -> Image.Image:
    """Keeps the upper `bits` of each channel. `ImageOps.posterize` refuses 0 bits, which full strength asks for."""
    dropped = 8 - bits
    table = [(value >> dropped) << dropped for value in range(256)]
    return image.point(table * 3)


def _solarize_add(image: Image.Image, added: int) -> Image.Image:
    table = [value + added if value < 128 else value for value in range(256)]
    return image.point(table * 3)


# RandAugment's operations. Each takes a signed magnitude m from -1 to 1; those without a direction use its size.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "AutoContrast": lambda image, m: ImageOps.autocontrast(image),
    "Equalize": lambda image, m: ImageOps.equalize(image),
    "Invert": lambda image, m: ImageOps.invert(image),
    "Rotate": lambda image, m: image.rotate(30 * m, BICUBIC, fillcolor=FILL),
    "Posterize": lambda image, m: _posterize(image, 4 - int(4 * abs(m))),
    "Solarize": lambda image, m: ImageOps.solarize(image, 256 - int(256 * abs(m))),
    "SolarizeAdd": lambda image, m: _solarize_add(image, int(110 * abs(m))),
    "Color": lambda image, m: ImageEnhance.Color(image).enhance(max(0.1, 1 + 0.9 * m)),
    "Contrast": lambda image, m: ImageEnhance.Contrast(image).enhance(max(0.1, 1 + 0.9 * m)),
    "Brightness": lambda image, m: ImageEnhance.Brightness(image).enhance(max(0.1, 1 + 0.9 * m)),
    "Sharpness": lambda image, m: ImageEnhance.Sharpness(image).enhance(max(0.1, 1 + 0.9 * m)),
    "ShearX": lambda image, m: _affine(image, 1, 0.3 * m, 0, 0, 1, 0),
    "ShearY": lambda image, m: _affine(image, 1, 0, 0, 0.3 * m, 1, 0),
    "TranslateX": lambda image, m: _affine(image, 1, 0, 0.45 * m * image.width, 0, 1, 0),
    "TranslateY": lambda image, m: _affine(image, 1, 0, 0, 0, 1, 0.45 * m * image.height),
}


def rand_augment(image: Image.Image, count: int, magnitude: float, rng: Random) -> Image.Image:
    """Draws `count` operations, and applies each with probability 0.5, at about `magnitude` on a scale up to 10."""
    for operation in rng.choices(list(OPERATIONS.values()), k=count):
        if rng.random() < 0.5:
            sign = rng.choice((-1, 1))
            level = min(max(rng.gauss(magnitude, 0.5), 0), 10)
            image = operation(image, sign * level / 10)
    return image


def pixels(images: Sequence[Image.Image]) -> Tensor:
    """uint8 [B, 3, side, side]: a quarter of the bytes of floats. The encoder normalises them on its device."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)


def normalise(images: Tensor) -> Tensor:
    mean = torch.tensor(MEAN).view(3, 1, 1)
    std = torch.tensor(STD).view(3, 1, 1)
    return images.contiguous().float().div_(255).sub_(mean).div_(std)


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


def _cutmix(images: Tensor, alpha: float, rng: Random) -> float:
    """Swaps one square between partners. Returns the share of each image that is still its own."""
    side = images.shape[-1]
    half = int(side * math.sqrt(1 - rng.betavariate(alpha, alpha))) // 2
    centre_y = rng.randrange(side)
    centre_x = rng.randrange(side)
    rows = slice(max(0, centre_y - half), centre_y + half)
    columns = slice(max(0, centre_x - half), centre_x + half)
    box = images[:, :, rows, columns]
    box.copy_(box.flip(0))
    box_area = box.shape[2] * box.shape[3]  # the image's edge may have clipped it
    return 1 - box_area / side**2


def _mixup(images: Tensor, alpha: float, rng: Random) -> float:
    """Blends partners. Returns the share of each image that is still its own."""
    kept = rng.betavariate(alpha, alpha)
    images.lerp_(images.flip(0), 1 - kept)
    return kept


def mix(images: Tensor, labels: Tensor, classes: int, head: Classifying, rng: Random) -> Tensor:
    """Mixup or CutMix, in place: image i's partner is image B - 1 - i. Returns label-smoothed targets [B, classes]."""
    targets = F.one_hot(labels, classes) * (1 - head.smoothing) + head.smoothing / classes
    if not (head.mixup or head.cutmix) or rng.random() >= head.mix_prob:
        return targets
    use_cutmix = head.cutmix and (not head.mixup or rng.random() < head.cut_prob)
    kept = _cutmix(images, head.cutmix, rng) if use_cutmix else _mixup(images, head.mixup, rng)
    return targets.lerp(targets.flip(0), 1 - kept)
