"""Opening a run's images: the training and validation sets, their reader, and the sampler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.cli.errors import UserError
from common.cli.log import Log
from common.data.sampler import Batch
from common.train.run import Run
from data2vec.compat.config import LOG_FILE, Config
from data2vec.data.folder import Folder
from data2vec.data.images import Reader, Unreadable, cache_folder, has_wide_pixels
from data2vec.data.sampler import Epochs, MicroBatch
from data2vec.data.shard_index import Columns
from data2vec.data.sources import Shards, find_subset, require_subset, scan
from data2vec.infer.probes import QUERY_SHARE
from data2vec.settings import Data, Optimization, Unlabelled

UNREADABLE_LIMIT = 1000  # in a row
DEPTHS_SAMPLED = 64
MAX_STEP_IMAGES = 2**20


@dataclass(frozen=True)
class ImageSets:
    """The images of a run."""

    train: Folder
    validation: Folder | None
    reader: Reader


def _root(config: Config) -> Path:
    root = config[Data].root
    if root is None:
        raise UserError("task.data is not set. Add task.data=FOLDER, the folder that holds train/.")
    if not root.is_dir():
        raise UserError(f"{config.given.where('task.data')}: task.data is {root}, which is not a folder.")
    return root


def _scan(run: Run, config: Config, find_roots: Callable[[], Sequence[Path]]) -> Folder:
    """Rank 0 lists the images, and sends the list to the others."""
    data = config[Data]
    columns = Columns(data.image_column, data.label_column)
    folder = run.group.on_main(lambda: scan(*find_roots(), columns=columns, keep_index=not run.options.dry_run))
    run.log.info(str(folder))
    if data.cache and isinstance(folder, Shards):
        run.log.info("task.local_cache_path is not used for shards. To read a node's copy, set task.data to it.")
    return folder


def _validation_images(run: Run, config: Config) -> Folder | None:
    if config[Data].no_validation:
        return None
    advice = "Set dataset.valid_subset, or dataset.disable_validation=true."
    return _scan(run, config, lambda: require_subset(_root(config), config[Data].valid_subset, advice))


def _pretraining_roots(config: Config) -> list[Path]:
    subset = config[Data].train_subset
    task = config[Unlabelled]
    if task.layout == "path":
        return list(task.roots or [_root(config)])
    if task.roots:
        return [path for root in task.roots for path in require_subset(root, subset)]
    if "dataset.train_subset" in config.given:
        return require_subset(_root(config), subset)
    return find_subset(_root(config), subset) or [_root(config)]


def open_unlabelled(run: Run, config: Config) -> ImageSets:
    """The images for pretraining, which need no classes."""
    train = _scan(run, config, lambda: _pretraining_roots(config))
    share = config[Unlabelled].subsample
    if share < 1:
        count = int(len(train) * share)
        if not count:
            raise UserError(f"task.subsample {share} leaves none of the {len(train)} images.")
        train = train.sample(count, config[Data].seed)
    return _checked(run, config, train, _validation_images(run, config))


def open_labelled(run: Run, config: Config) -> ImageSets:
    """The images for fine-tuning. The training set's classes also number the validation set's."""
    train = _scan(run, config, lambda: require_subset(_root(config), config[Data].train_subset)).labelled()
    validation = _validation_images(run, config)
    if validation is not None:
        validation = validation.labelled(train.classes)
    return _checked(run, config, train, validation)


def open_probe_images(run: Run, config: Config, train: Folder) -> Folder | None:
    """The labelled images of the k-NN probe, if there are enough."""
    task = config[Unlabelled]
    probe_data = task.probe_data
    if not task.probe_images:
        return None
    folder = _scan(run, config, lambda: [probe_data]).labelled() if probe_data else train
    labelled = folder.select(np.flatnonzero(folder.labels >= 0))
    folder = labelled.sample(task.probe_images, seed=0)
    if len(np.unique(folder.labels)) > 1 and len(folder) * QUERY_SHARE >= 1:
        return folder
    run.log.info("The k-NN probe is off, for lack of labelled images. probe.data=FOLDER gives it some.")
    return None


def _checked(run: Run, config: Config, train: Folder, validation: Folder | None) -> ImageSets:
    data = config[Data]
    dry_run = run.options.dry_run
    bits = data.image_bits or run.resumed.settings.get("task.image_bits")  # a resumed run keeps its value
    run.group.on_main(lambda: _find_one_readable(train, bits))
    if not data.image_bits:
        run.group.on_main(lambda: _tell_of_wide_images(train, bits, run.log))

    def warn(message: str) -> None:
        """Logs from any rank, as any rank's loader may meet an unreadable file."""
        Log(True, None if dry_run else run.folder / LOG_FILE).warn(message)

    return ImageSets(train, validation, Reader(None if dry_run else cache_folder(data.cache), warn, bits=bits))


def _find_one_readable(folder: Folder, bits: int | None) -> None:
    tried = min(len(folder), UNREADABLE_LIMIT)
    for index in range(tried):
        try:
            Reader(bits=bits).read(folder.source(index))
            return
        except Unreadable as error:
            cause = f"{folder.path(index)}: {error}"
    raise UserError(f"none of the first {tried} images can be read. The last is {cause}.")


def _tell_of_wide_images(folder: Folder, bits: int | None, log: Log) -> None:
    sample = folder.sample(DEPTHS_SAMPLED, seed=0)
    example = next(filter(has_wide_pixels, map(sample.source, range(len(sample)))), None)
    if not example:
        return
    if bits:
        how = f"This run goes on reading such files with {bits} bits in use, as it began"
    else:
        how = "Each such image is scaled by the bits that its brightest pixel needs"
    log.warn(f"{example} has 16-bit pixels. {how}. task.image_bits=12, say, sets one depth for all.")


def shuffled_epochs(run: Run, config: Config, train: Folder, load: Callable[[MicroBatch], Batch]) -> Epochs:
    """The sampler. `load` makes a batch of some of the `train` images."""
    data = config[Data]
    update_freq = config[Optimization].update_freq[0]
    if data.batch_size * update_freq > MAX_STEP_IMAGES:
        raise UserError(
            f"dataset.batch_size x optimization.update_freq is over the limit of {MAX_STEP_IMAGES:,} images a rank."
        )
    micro_batches = run.micro_batches(data.batch_size, update_freq)
    return Epochs(len(train), data.batch_size, micro_batches, data.seed, data.reshuffle, load)
