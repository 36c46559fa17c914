"""Writes labelled images as FOLDER/{train,val}/CLASS/N.png: drawn shapes, or the arrays of two .npz files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from common.cli.errors import run_command
from common.cli.flags import REQUIRED, option, parse

SIDE = 56
SHAPES = ("cross", "disc", "ring", "stripes", "triangle")


@dataclass(frozen=True)
class Settings:
    """Flags."""

    out: Path = option(REQUIRED, "The folder to write.")
    count: int = option(200, "Drawn training images of each shape; val gets a quarter as many.", least=1)
    arrays: Path | None = option(
        None, "A folder with train.npz and val.npz (images, labels, class_names) to write out."
    )


def draw(shape: str, rng: Random) -> Image.Image:
    paper, ink = (tuple(rng.randrange(low, low + 80) for _ in range(3)) for low in (0, 170))
    image = Image.new("RGB", (SIDE, SIDE), paper)
    pen = ImageDraw.Draw(image)
    radius = rng.randint(15, 22)
    x, y = (rng.randint(radius, SIDE - radius) for _ in range(2))
    left = x - radius
    top = y - radius
    right = x + radius
    bottom = y + radius
    if shape == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], ink)
    elif shape in ("disc", "ring"):
        pen.ellipse((left, top, right, bottom), ink if shape == "disc" else None, ink, 5)
    elif shape == "cross":
        pen.line((left, y, right, y), ink, 7)
        pen.line((x, top, x, bottom), ink, 7)
    else:
        for row in range(top, bottom, 10):
            pen.line((left, row, right, row), ink, 4)
    return image


def labelled(settings: Settings, split: str) -> Iterator[tuple[str, Image.Image]]:
    if settings.arrays:
        arrays = dict(np.load(settings.arrays / f"{split}.npz"))
        for pixels, label in zip(arrays["images"], arrays["labels"]):
            yield str(arrays["class_names"][label]), Image.fromarray(pixels)
        return
    rng = Random(split)
    for shape in SHAPES * (settings.count if split == "train" else max(1, settings.count // 4)):
        yield shape, draw(shape, rng)


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "scripts.demos.data2vec_data", __doc__, argv)
    for split in ("train", "val"):
        for number, (name, image) in enumerate(labelled(settings, split)):
            folder = settings.out / split / name
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{number:05}.png")


if __name__ == "__main__":
    run_command(main)
