"""Opening a run's images: the training and validation sets, their reader, and the sampler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.cli.errors import UserError
from common.cli.log import Log
from common.data.datasets import DatasetName
from common.data.sampler import Batch
from common.train.run import Run
from data2vec.compat.config import LOG_FILE, Config
from data2vec.data import checks
from data2vec.data.folder import Folder
from data2vec.data.images import Reader, cache_folder
from data2vec.data.sampler import Epochs, MicroBatch
from data2vec.data.shard_index import Columns
from data2vec.data.sources import VALIDATION_NAMES, Shards, find_shards, find_subset, require_subset, scan
from data2vec.infer.probes import QUERY_SHARE
from data2vec.settings import BAD_SHARE_KEY, Data, Optimization, Unlabelled

MAX_STEP_IMAGES = 2**20


@dataclass(frozen=True)
class ImageSets:
    """The images of a run."""

    listed: Folder  # the training images as they were found, with any that are held out
    train: Folder
    validation: Folder | None
    reader: Reader


def _root(config: Config) -> Path:
    root = config[Data].root
    if root is None:
        raise UserError("task.data is not set. Add task.data=FOLDER, the folder that holds train/.")
    if not Path(DatasetName.parse(str(root)).name).is_dir():  # FOLDER:SUBSET names a subset of its card
        raise UserError(f"{config.given.where('task.data')}: task.data is {root}, which is not a folder.")
    return root


def _scan(run: Run, config: Config, find_roots: Callable[[], Sequence[Path]]) -> Folder:
    """Rank 0 lists the images, and sends the list to the others."""
    data = config[Data]
    columns = Columns(data.image_column, data.label_column)
    folder = run.group.on_main(lambda: scan(*find_roots(), columns=columns, keep_index=not run.options.dry_run))
    run.log.info(str(folder))
    checks.require_supported(folder, data.max_bad_share, BAD_SHARE_KEY)
    if data.cache and isinstance(folder, Shards):
        run.log.info("task.local_cache_path is not used for shards. To read a node's copy, set task.data to it.")
    return folder


def _validation_images(run: Run, config: Config) -> Folder | None:
    if config[Data].no_validation:
        return None
    advice = "Set dataset.valid_subset, or dataset.disable_validation=true."
    return _scan(run, config, lambda: require_subset(_root(config), config[Data].valid_subset, advice))


def _training_subset(config: Config) -> list[Path]:
    """The paths of the subset to pretrain on. There are none if the data has no subsets."""
    subset = config[Data].train_subset
    task = config[Unlabelled]
    if task.roots and task.layout == "path":
        return []
    if task.roots:
        return [path for root in task.roots for path in require_subset(root, subset)]
    if task.layout == "path":
        return find_shards(_root(config), subset)
    if "dataset.train_subset" in config.given:
        return require_subset(_root(config), subset)
    return find_subset(_root(config), subset)


def _shared_with_later_validation(config: Config, train: Folder, keep: bool) -> list[int]:
    """The training images that the data's validation subset has too, if there is one that can be listed.

    The presets pretrain without validation, but fine-tuning and `evaluate` will score on that subset.
    """
    data = config[Data]
    for name in dict.fromkeys([data.valid_subset, *VALIDATION_NAMES]):
        with contextlib.suppress(UserError):
            paths = require_subset(_root(config), name)
            validation = scan(*paths, columns=Columns(data.image_column), keep_index=keep)
            shared = checks.shared_images(train, validation, keep)
            return shared if len(shared) < len(train) else []  # a second name for the training set holds nothing out
    return []


def open_unlabelled(run: Run, config: Config) -> ImageSets:
    """The images for pretraining, which need no classes."""
    data = config[Data]
    task = config[Unlabelled]
    subset = run.group.on_main(lambda: _training_subset(config))
    listed = _scan(run, config, lambda: subset or task.roots or [_root(config)])
    if task.subsample < 1:
        count = int(len(listed) * task.subsample)
        if not count:
            raise UserError(f"task.subsample {task.subsample} leaves none of the {len(listed)} images.")
        listed = listed.sample(count, data.seed)
    train = listed
    if not subset and not isinstance(listed, Shards):
        train = checks.without_held_out_folders(listed, data.valid_subset, run.log.info)
    if data.no_validation and not task.roots and not config.given.typed("dataset.disable_validation"):
        keep = not run.options.dry_run
        shared = run.group.on_main(lambda: _shared_with_later_validation(config, train, keep))
        train = train.select(checks.not_shared(train, shared, run.log.warn))
    return _checked(run, config, listed, train, _validation_images(run, config))


def open_labelled(run: Run, config: Config) -> ImageSets:
    """The images for fine-tuning. The training set's classes also number the validation set's."""
    train = _scan(run, config, lambda: require_subset(_root(config), config[Data].train_subset)).labelled()
    validation = _validation_images(run, config)
    if validation is not None:
        validation = validation.labelled(train.classes)
    return _checked(run, config, train, train, validation)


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


def _checked(run: Run, config: Config, listed: Folder, train: Folder, validation: Folder | None) -> ImageSets:
    """Leaves out what is held out, finds the bit depth, and stops if too much is unreadable. Rank 0 reads."""
    data = config[Data]
    dry_run = run.options.dry_run
    on_main = run.group.on_main
    if validation is not None:
        keys = ("dataset.train_subset", "dataset.valid_subset")
        kept = on_main(lambda: checks.not_in_validation(train, validation, keys, run.log.warn, keep=not dry_run))
        train = train.select(kept)
    folders = [train] if validation is None else [train, validation]

    bits = data.image_bits
    if not bits and run.resumed.continues:
        bits = run.resumed.settings.get("task.image_bits")
    if not bits:
        bits = on_main(lambda: checks.bit_depth(folders, run.log.info, keep=not dry_run))

    reader = Reader(bits=bits, as_fairseq=data.fairseq_images)
    for folder in folders:
        on_main(functools.partial(checks.require_readable, folder, reader, data.max_bad_share, BAD_SHARE_KEY))

    def warn(message: str) -> None:
        """Logs from any rank, as any rank's loader may meet an unreadable file."""
        Log(True, None if dry_run else run.folder / LOG_FILE).warn(message)

    cache = None if dry_run else cache_folder(data.cache)
    return ImageSets(listed, train, validation, replace(reader, cache=cache, warn=warn))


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
