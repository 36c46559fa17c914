"""Crops, colour jitter, RandAugment, random erasing and mixing. Each takes its randomness from the generator given."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from data2vec.encoder import MEAN, STD
from data2vec.settings import Classifying

BICUBIC = Image.Resampling.BICUBIC
FILL = (124, 116, 104)
JITTER = 0.4
TRIES = 10
MAX_STRETCH = 16  # a longer strip is cut to its middle before it is enlarged


def _random_shape(rng: Random, area: float, shares: tuple[float, float], ratio: float) -> tuple[int, int]:
    """Sides whose product is a uniform share of `area`, and whose quotient is log-uniform up to `ratio` either way."""
    wanted, stretch = area * rng.uniform(*shares), ratio ** rng.uniform(-1, 1)
    return round(math.sqrt(wanted * stretch)), round(math.sqrt(wanted / stretch))


def random_crop(image: Image.Image, size: int, min_area: float, flip: float, rng: Random) -> Image.Image:
    for _ in range(TRIES):
        width, height = _random_shape(rng, image.width * image.height, (min_area, 1), 4 / 3)
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
            break
    else:
        width, height = min(image.width, round(image.height * 4 / 3)), min(image.height, round(image.width * 4 / 3))
        left, top = (image.width - width) // 2, (image.height - height) // 2
    image = image.crop((left, top, left + width, top + height)).resize((size, size), BICUBIC)
    return ImageOps.mirror(image) if rng.random() < flip else image


def centre_crop(image: Image.Image, size: int, share: float | None = None) -> Image.Image:
    """Validation's view. `share` is the crop's part of the short side."""
    if max(image.size) > MAX_STRETCH * min(image.size):
        image = _middle(image, *(min(side, MAX_STRETCH * min(image.size)) for side in image.size))
    short = int(size / (share or (224 / 256 if size <= 224 else 1)))
    width, height = (int(short * side / min(image.size)) for side in image.size)
    return _middle(image.resize((width, height), BICUBIC), size, size)


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def jitter(image: Image.Image, rng: Random) -> Image.Image:
    for enhancer in rng.sample([ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color], 3):
        image = enhancer(image).enhance(rng.uniform(1 - JITTER, 1 + JITTER))
    return image


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, BICUBIC, fillcolor=FILL)


def _posterize(image: Image.Image, bits: int) -> Image.Image:
    """Pillow's own refuses the 0 bits of full strength."""
    return image.point([value >> (8 - bits) << (8 - bits) for value in range(256)] * 3)


def _solarize_add(image: Image.Image, added: int) -> Image.Image:
    return image.point([value + added * (value < 128) for value in range(256)] * 3)


# Each takes a strength from -1 to 1; those without a direction use its size.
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
    for operation in rng.choices(list(OPERATIONS.values()), k=count):
        if rng.random() < 0.5:
            image = operation(image, rng.choice((-1, 1)) * min(max(rng.gauss(magnitude, 0.5), 0), 10) / 10)
    return image


def pixels(images: Sequence[Image.Image]) -> Tensor:
    """uint8 [B, 3, side, side]: a quarter of the bytes of floats. The encoder normalises them on its device."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)


def normalise(images: Tensor) -> Tensor:
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    return images.contiguous().float().div_(255).sub_(mean).div_(std)


def erase(image: Tensor, rng: Random) -> None:
    """Fills one box of a normalised image with noise."""
    side = image.shape[-1]
    for _ in range(TRIES):
        width, height = _random_shape(rng, side * side, (0.02, 1 / 3), 1 / 0.3)
        if width < side and height < side:
            left, top = rng.randint(0, side - width), rng.randint(0, side - height)
            generator = torch.Generator().manual_seed(rng.getrandbits(63))
            image[:, top : top + height, left : left + width] = torch.randn(3, height, width, generator=generator)
            return


def mix(images: Tensor, labels: Tensor, classes: int, head: Classifying, rng: Random) -> Tensor:
    """Mixes image i with image B - 1 - i in place, and returns the smoothed targets [B, classes]."""
    targets = F.one_hot(labels, classes) * (1 - head.smoothing) + head.smoothing / classes
    if not (head.mixup or head.cutmix) or rng.random() >= head.mix_prob:
        return targets
    if head.cutmix and (not head.mixup or rng.random() < head.cut_prob):
        side = images.shape[-1]
        half = int(side * math.sqrt(1 - rng.betavariate(head.cutmix, head.cutmix))) // 2
        rows, columns = (slice(max(0, at - half), at + half) for at in (rng.randrange(side), rng.randrange(side)))
        box = images[:, :, rows, columns]
        box.copy_(box.flip(0))
        kept = 1 - box[0, 0].numel() / side**2
    else:
        kept = rng.betavariate(head.mixup, head.mixup)
        images.lerp_(images.flip(0), 1 - kept)
    return targets.lerp(targets.flip(0), 1 - kept)
