"""Which images a step holds, and how they become batches. An image's crop and masks depend on seed, epoch and image."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from PIL import Image

from common.feed import Batch, Draw, chunks, permutation, seed_of
from data2vec import augment
from data2vec.folder import Folder
from data2vec.masking import draw_cells
from data2vec.reader import Reader
from data2vec.settings import Classifying, Masking, Network, Unlabelled, Views

_order = functools.lru_cache(2)(permutation)


class Part(NamedTuple):
    """A micro-batch."""

    indices: Sequence[int]
    epoch: int = 0


class Sample(NamedTuple):
    image: Image.Image
    number: int
    rng: Random


def parts_of(folder: Folder, batch_size: int) -> list[Part]:
    return [Part(indices) for indices in chunks(range(len(folder)), batch_size)]


@dataclass(frozen=True)
class Epochs:
    """The loop's feed. An epoch's last step is short, so that every image is seen once."""

    images: int
    batch_size: int
    micro_batches: int
    seed: int
    reshuffle: bool
    loader: Callable[[Part], Batch]

    @property
    def step_size(self) -> int:
        return self.batch_size * self.micro_batches

    @property
    def steps(self) -> int:
        """In an epoch."""
        return -(-self.images // self.step_size)

    def draw(self, position: int) -> Draw:
        epoch, start = divmod(position, self.images)
        order = _order(self.images, seed_of(self.seed, epoch * self.reshuffle))
        indices = order[start : start + self.step_size].tolist()
        parts = [Part(part, epoch) for part in chunks(indices, self.batch_size)]
        return Draw(parts, position + len(indices), epoch, start + len(indices) == self.images)

    def load(self, part: Part) -> Batch:
        return self.loader(part)


@dataclass(frozen=True)
class Batches:
    """The ways to load a part of one folder."""

    folder: Folder
    reader: Reader
    net: Network
    views: Views
    seed: int = 0

    def _read(self, part: Part, view: Callable[[Image.Image, Random], Image.Image]) -> tuple[list[Sample], int]:
        """The readable images, and their count. If there are none, a blank one stands in, which counts for nothing."""
        samples = []
        for index in part.indices:
            if (image := self.reader.read_or_skip(self.folder.path(index))) is not None:
                rng = Random(seed_of(self.seed, part.epoch, index))
                samples.append(Sample(view(image, rng), index, rng))
        blank = Sample(Image.new("RGB", (self.net.size, self.net.size)), part.indices[0], Random(0))
        return samples or [blank], len(samples)

    def _centre(self, image: Image.Image, _: Random) -> Image.Image:
        return augment.centre_crop(image, self.net.size, self.views.val_crop)

    def _crop(self, image: Image.Image, rng: Random, min_area: float) -> Image.Image:
        min_area = min_area if self.views.min_area is None else self.views.min_area
        return augment.random_crop(image, self.net.size, min_area, self.views.flip, rng)

    def _labels(self, samples: list[Sample]) -> torch.Tensor:
        return torch.from_numpy(self.folder.labels[[sample.number for sample in samples]])

    def centred(self, part: Part, labels: str = "targets") -> Batch:
        """Validation's view, with the labels under the name `labels`."""
        samples, count = self._read(part, self._centre)
        images = augment.pixels([sample.image for sample in samples])
        return _batch({"images": images, labels: self._labels(samples)}, count)

    def numbered(self, part: Part) -> Batch:
        """Validation's view, with each image's number in the folder."""
        samples, count = self._read(part, self._centre)
        images = augment.pixels([sample.image for sample in samples])
        return _batch({"images": images, "numbers": [sample.number for sample in samples]}, count)

    def masked(self, part: Part, masking: Masking, task: Unlabelled, training: bool = True) -> Batch:
        def view(image: Image.Image, rng: Random) -> Image.Image:
            if task.plain:
                return image.resize((self.net.size, self.net.size), augment.BICUBIC)
            if task.beit and not task.teacher_jitter:
                image = augment.jitter(image, rng)
            return self._crop(image, rng, 0.08 if task.beit else 0.2)

        samples, count = self._read(part, view if training else self._centre)
        if training and task.teacher_jitter:
            sides = ("images", "teacher_images")
            inputs = {side: augment.pixels([augment.jitter(s.image, s.rng) for s in samples]) for side in sides}
        else:
            inputs = {"images": augment.pixels([sample.image for sample in samples])}
        seeds = [sample.rng.getrandbits(63) for sample in samples]
        hidden = masking.clones * (self.net.patches - masking.visible(self.net.patches))
        return _batch({**inputs, "cells": draw_cells(masking, self.net.side, seeds), "seeds": seeds}, count, hidden)

    def mixed(self, part: Part, head: Classifying) -> Batch:
        def view(image: Image.Image, rng: Random) -> Image.Image:
            return augment.rand_augment(self._crop(image, rng, 0.08), head.operations, head.magnitude, rng)

        samples, count = self._read(part, view)
        images = augment.normalise(augment.pixels([sample.image for sample in samples]))
        for image, sample in zip(images, samples):
            if sample.rng.random() < head.erase:
                augment.erase(image, sample.rng)
        targets = augment.mix(images, self._labels(samples), len(self.folder.classes), head, samples[0].rng)
        return _batch({"images": images, "targets": targets}, count)


def _batch(inputs: dict[str, Any], count: int, weight_each: int = 1) -> Batch:
    return Batch({**inputs, "counts": float(count > 0)}, count * weight_each, count)
