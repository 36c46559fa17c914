"""How many images a second one core of data2vec's loader prepares, beside timm's and torchvision's. Prints JSON.

The loaders take turns at each micro-batch, by CPU time, and the median of the rounds counts. A peer that is not
installed is left out. The peers get our masks in pretraining, and timm's mixup in fine-tuning.
"""

from __future__ import annotations

import importlib.util
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.cli.errors import run_command
from common.cli.flags import option, parse
from data2vec.compat.config import Config, compose, read_config
from data2vec.data.folder import Folder
from data2vec.data.images import Reader
from data2vec.data.masking import draw_cells
from data2vec.data.sampler import Batches, MicroBatch, micro_batches_of
from data2vec.data.sources import scan
from data2vec.models.reference import MEAN, STD
from data2vec.settings import Classifying, Masking, Network, Unlabelled, Views
from scripts.bench.data2vec_case import write_photos

BATCH_SIZE = 16
Loads = dict[str, Callable[[MicroBatch], object]]  # by task


@dataclass(frozen=True)
class Settings:
    """Flags."""

    data: Path | None = option(None, "A folder of images. Default: generated JPEGs of ImageNet's usual size.")
    large: bool = option(False, "Generate JPEGs of 2048 x 1536 instead.")
    images: int = option(256, "How many to load in a round.", least=BATCH_SIZE)
    rounds: int = option(3, "Each has other crops.", least=1)


def ours(folder: Folder, config: Config, head: Classifying, resampling: str) -> Loads:
    batches = Batches(folder, Reader(), config[Network], replace(config[Views], resampling=resampling))
    loads: Loads = {
        "pretraining": partial(batches.masked, masking=config[Masking], task=config[Unlabelled]),
        "fine-tuning": partial(batches.mixed, head=head),
    }
    if resampling == "pillow":  # these two are the same for all
        loads["validation"] = batches.centred
        loads["decoding alone"] = lambda part: [batches.reader.read(folder.path(index)) for index in part.indices]
    return loads


def _peer(
    folder: Folder, config: Config, head: Classifying, read: Callable[[Path], Any], transforms: dict[str, Any]
) -> Loads:
    from timm.data import Mixup

    mixup = Mixup(head.mixup, head.cutmix, prob=head.mix_prob, label_smoothing=head.smoothing, num_classes=2)

    def load(task: str, part: MicroBatch) -> object:
        images = torch.stack([transforms[task](read(folder.path(index))) for index in part.indices])
        if task == "pretraining":
            return images, draw_cells(config[Masking], config[Network].side, part.indices)
        return mixup(images, torch.zeros(len(images), dtype=torch.long)) if task == "fine-tuning" else images

    return {task: partial(load, task) for task in transforms}


def timm_loader(folder: Folder, config: Config, head: Classifying) -> Loads:
    """The transforms of fairseq's and MAE's recipes. As ours do, two of them leave normalising to the device."""
    from timm.data import create_transform

    create = partial(create_transform, config[Network].size, interpolation="bicubic")
    transforms = {
        "pretraining": create(is_training=True, scale=(0.2, 1), color_jitter=None, normalize=False),
        "fine-tuning": create(is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel"),
        "validation": create(normalize=False),
    }
    return _peer(folder, config, head, lambda path: Image.open(path).convert("RGB"), transforms)


def torchvision_loader(folder: Folder, config: Config, head: Classifying) -> Loads:
    """Its fastest way: its own decoder, and v2 transforms on uint8 tensors.

    Its RandAugment applies every draw, so it gets one where ours applies half of two. On tensors it has no bicubic.
    """
    from torchvision.io import ImageReadMode, read_image
    from torchvision.transforms import InterpolationMode, v2

    size = config[Network].size
    bicubic = {"interpolation": InterpolationMode.BICUBIC, "antialias": True}
    fine_tuning = [
        v2.RandomResizedCrop(size, **bicubic),
        v2.RandomHorizontalFlip(),
        v2.RandAugment(num_ops=1, magnitude=27, interpolation=InterpolationMode.BILINEAR),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD, inplace=True),
        v2.RandomErasing(0.25, value="random", inplace=True),
    ]
    transforms = {
        "pretraining": v2.Compose([v2.RandomResizedCrop(size, (0.2, 1), **bicubic), v2.RandomHorizontalFlip()]),
        "fine-tuning": v2.Compose(fine_tuning),
        "validation": v2.Compose([v2.Resize(size * 256 // 224, **bicubic), v2.CenterCrop(size)]),
    }
    return _peer(folder, config, head, lambda path: read_image(str(path), ImageReadMode.RGB), transforms)


def measure(data: Path, count: int, rounds: int) -> dict[str, dict[str, float]]:
    config = compose(read_config(None, "base_images_only_task")[0])
    head = compose(read_config(None, "mae_imagenet_clean")[0])[Classifying]
    folder = scan(data).sample(count, 0)
    folder = replace(folder, labels=np.zeros_like(folder.labels), classes=("any",))
    loaders = {name: ours(folder, config, head, name) for name in ("pillow", "fast", "draft")}
    if importlib.util.find_spec("timm"):
        loaders["timm"] = timm_loader(folder, config, head)
        if importlib.util.find_spec("torchvision.transforms.v2"):
            loaders["torchvision"] = torchvision_loader(folder, config, head)

    parts = [part for part in micro_batches_of(folder, BATCH_SIZE) if len(part.indices) % 2 == 0]  # for timm's mixup
    seconds: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * rounds)
    for epoch in range(rounds):
        for part in parts:
            for name, loads in loaders.items():
                for task, load in loads.items():
                    began = time.process_time()
                    load(part._replace(epoch=epoch))
                    seconds[name, task][epoch] += time.process_time() - began
    images = sum(len(part.indices) for part in parts)
    return {
        name: {task: round(images / statistics.median(seconds[name, task]), 1) for task in loads}
        for name, loads in loaders.items()
    }


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "scripts.bench.data2vec_loader", __doc__, argv)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        data = settings.data or write_photos(Path(scratch), settings.images, settings.large)
        speeds = measure(data, settings.images, settings.rounds)
    print(json.dumps({"torch": torch.__version__, "images_per_s_a_core": speeds}, indent=2))


if __name__ == "__main__":
    run_command(main)
