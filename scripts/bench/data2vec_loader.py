"""How many images a second one core of data2vec's loader prepares, beside decoding alone. Prints JSON."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from common.cli.errors import run_command
from common.cli.flags import option, parse
from data2vec.compat.config import compose, read_config
from data2vec.data.images import Reader
from data2vec.data.masking import draw_cells
from data2vec.data.sampler import Batches, MicroBatch, micro_batches_of
from data2vec.data.sources import scan
from data2vec.settings import Classifying, Masking, Network, Unlabelled, Views
from scripts.bench.data2vec_case import write_photos


@dataclass(frozen=True)
class Settings:
    """Flags."""

    data: Path | None = option(None, "A folder of images. Default: generated JPEGs of ImageNet's usual size.")
    images: int = option(256, "How many to load.", least=1)


def measure(data: Path, count: int) -> dict[str, float]:
    config = compose(read_config(None, "base_images_only_task")[0])
    head = compose(read_config(None, "mae_imagenet_clean")[0])[Classifying]
    folder = scan(data).sample(count, 0)
    folder = replace(folder, labels=np.zeros_like(folder.labels), classes=("any",))
    batches = Batches(folder, Reader(), config[Network], config[Views])
    masking = config[Masking]
    loads: dict[str, Callable[[MicroBatch], object]] = {
        "decoding alone": lambda part: [batches.reader.read_or_skip(folder.path(index)) for index in part.indices],
        "masks alone": lambda part: draw_cells(masking, config[Network].side, part.indices),
        "pretraining": lambda part: batches.masked(part, masking, config[Unlabelled]),
        "fine-tuning": lambda part: batches.mixed(part, head),
        "validation": batches.centred,
    }
    speeds = {}
    for name, load in loads.items():
        began = time.process_time()
        for part in micro_batches_of(folder, 16):
            load(part)
        speeds[name] = round(len(folder) / (time.process_time() - began), 1)
    return speeds


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "scripts.bench.data2vec_loader", __doc__, argv)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        speeds = measure(settings.data or write_photos(Path(scratch), settings.images), settings.images)
    print(json.dumps({"images_per_s_a_core": speeds}, indent=2))


if __name__ == "__main__":
    run_command(main)
