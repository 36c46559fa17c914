"""The sampler: the images of each step, and their batches. A crop and its masks depend on seed, epoch and image."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from PIL import Image

from common.data.sampler import Batch, StepIndices, chunks, permutation, seed_of
from data2vec.data import augment
from data2vec.data.folder import Folder
from data2vec.data.images import Crop, Picture, Reader
from data2vec.data.masking import draw_cells
from data2vec.data.resampling import RESIZES_BYTES, as_image
from data2vec.settings import Classifying, Masking, Network, Unlabelled, Views

_epoch_order = functools.lru_cache(maxsize=2)(permutation)


class MicroBatch(NamedTuple):
    """The images of a micro-batch, by their indices in the folder."""

    indices: Sequence[int]
    epoch: int = 0


class Sample(NamedTuple):
    """A cropped image, its index in the folder, and the rng for all its further augmentation."""

    image: Picture
    number: int
    rng: Random


def micro_batches_of(folder: Folder, batch_size: int) -> list[MicroBatch]:
    return [MicroBatch(indices) for indices in chunks(range(len(folder)), batch_size)]


@dataclass(frozen=True)
class Epochs:
    """The loop's sampler. An epoch's last step is short, so that every image is seen once."""

    images: int
    batch_size: int
    micro_batches: int
    seed: int
    reshuffle: bool
    loader: Callable[[MicroBatch], Batch]

    @property
    def step_size(self) -> int:
        return self.batch_size * self.micro_batches

    @property
    def steps(self) -> int:
        """The steps in an epoch."""
        return math.ceil(self.images / self.step_size)

    def indices(self, position: int) -> StepIndices:
        epoch, start = divmod(position, self.images)
        shuffle_epoch = epoch if self.reshuffle else 0
        order = _epoch_order(self.images, seed_of(self.seed, shuffle_epoch))
        indices = order[start : start + self.step_size].tolist()
        micro_batches = [MicroBatch(chunk, epoch) for chunk in chunks(indices, self.batch_size)]
        ends_epoch = start + len(indices) == self.images
        return StepIndices(
            micro_batches=micro_batches, position=position + len(indices), epoch=epoch, ends_epoch=ends_epoch
        )

    def load(self, micro_batch: MicroBatch) -> Batch:
        return self.loader(micro_batch)


@dataclass(frozen=True)
class Batches:
    """The collate functions for one image folder: for validation, feature extraction, pretraining and fine-tuning."""

    folder: Folder
    reader: Reader
    net: Network
    views: Views
    seed: int = 0
    crop: tuple[int, int] | None = None  # the height and width of centre crops; by default the network's

    def _read(
        self,
        micro_batch: MicroBatch,
        transform: Callable[[Picture, Random], Picture],
        min_area: float | None = None,
    ) -> tuple[list[Sample], int]:
        """The readable images, transformed, and their count. If there are none, a blank one with a count of 0.

        With `min_area`, `transform` gets a random crop of at least that share of the image.
        """
        samples = []
        for index in micro_batch.indices:
            rng = Random(seed_of(self.seed, micro_batch.epoch, index))
            crop = None if min_area is None else self._random_crop(min_area, rng)
            image = self.reader.read_or_skip(self.folder.source(index), crop)
            if image is not None:
                samples.append(Sample(transform(image, rng), index, rng))
        if samples:
            return samples, len(samples)
        blank = Image.new("RGB", (self.net.size, self.net.size))
        return [Sample(blank, micro_batch.indices[0], Random(0))], 0

    def _centre(self, image: Picture, _: Random) -> Picture:
        return augment.centre_crop(as_image(image), self.crop or self.net.size, self.views.val_crop)

    @property
    def _is_fast(self) -> bool:
        return self.views.resampling != "pillow"

    def _min_area(self, default: float) -> float:
        return default if self.views.min_area is None else self.views.min_area

    def _random_crop(self, min_area: float, rng: Random) -> Crop:
        """The box is drawn once, even if the reader has to try a file again."""
        box_of = functools.cache(lambda size: augment.random_box(size, min_area, rng))
        least_side = self.net.size if self.views.resampling == "draft" else None
        return Crop(box_of, least_side, as_array=self._is_fast and RESIZES_BYTES)

    def _resize_and_flip(self, crop: Picture, rng: Random) -> Picture:
        return augment.random_flip(augment.resize(crop, self.net.size, self._is_fast), self.views.flip, rng)

    def _labels(self, samples: list[Sample]) -> torch.Tensor:
        return torch.from_numpy(self.folder.labels[[sample.number for sample in samples]])

    def centred(self, micro_batch: MicroBatch, labels: str = "targets") -> Batch:
        """Centre crops, with the labels under the name `labels`."""
        samples, count = self._read(micro_batch, self._centre)
        images = augment.pixels([sample.image for sample in samples])
        return _batch({"images": images, labels: self._labels(samples)}, count)

    def numbered(self, micro_batch: MicroBatch) -> Batch:
        """Centre crops, with each image's number in the folder."""
        samples, count = self._read(micro_batch, self._centre)
        images = augment.pixels([sample.image for sample in samples])
        return _batch({"images": images, "numbers": [sample.number for sample in samples]}, count)

    def masked(self, micro_batch: MicroBatch, masking: Masking, task: Unlabelled, training: bool = True) -> Batch:
        """A pretraining batch: crops with their masks. The loss is a sum over the masked patches."""
        min_area = self._min_area(0.08 if task.beit else 0.2)

        def jitter_and_crop(image: Picture, rng: Random) -> Picture:
            jittered = augment.jitter(image, rng)
            return self._resize_and_flip(jittered.crop(augment.random_box(jittered.size, min_area, rng)), rng)

        if not training:
            samples, count = self._read(micro_batch, self._centre)
        elif task.plain:
            samples, count = self._read(
                micro_batch, lambda image, _: augment.resize(image, self.net.size, self._is_fast)
            )
        elif task.beit and not task.teacher_jitter:
            samples, count = self._read(micro_batch, jitter_and_crop)
        else:
            samples, count = self._read(micro_batch, self._resize_and_flip, min_area)
        inputs: dict[str, Any] = {}
        if training and task.teacher_jitter:  # the student and the teacher see one crop in different colours
            for name in ("images", "teacher_images"):
                inputs[name] = augment.pixels([augment.jitter(sample.image, sample.rng) for sample in samples])
        else:
            inputs["images"] = augment.pixels([sample.image for sample in samples])

        seeds = [sample.rng.getrandbits(63) for sample in samples]
        inputs["cells"] = draw_cells(masking, self.net.side, seeds)
        inputs["seeds"] = seeds
        masked_patches = self.net.patches - masking.visible(self.net.patches)
        return _batch(inputs, count, terms_per_image=masking.clones * masked_patches)

    def mixed(self, micro_batch: MicroBatch, head: Classifying) -> Batch:
        """A fine-tuning batch: crop, RandAugment, random erasing, then mixup or CutMix, with soft targets."""

        def transform(image: Picture, rng: Random) -> Picture:
            image = self._resize_and_flip(image, rng)
            return augment.rand_augment(image, head.operations, head.magnitude, rng, self._is_fast)

        samples, count = self._read(micro_batch, transform, self._min_area(0.08))
        images = augment.normalise(augment.pixels([sample.image for sample in samples]))
        for image, sample in zip(images, samples):
            if sample.rng.random() < head.erase:
                augment.erase(image, sample.rng)
        targets = augment.mix(images, self._labels(samples), len(self.folder.classes), head, samples[0].rng)
        return _batch({"images": images, "targets": targets}, count)


def _batch(inputs: dict[str, Any], count: int, terms_per_image: int = 1) -> Batch:
    """A batch of `count` real images. Its `loss_weight` is 0 if it holds only the blank dummy image."""
    loss_weight = 1.0 if count else 0.0
    return Batch({**inputs, "loss_weight": loss_weight}, denominator=count * terms_per_image, items=count)
