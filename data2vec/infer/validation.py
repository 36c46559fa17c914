"""Scoring a model during training: the validation loss and accuracy, and the k-NN probe. All ranks must call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from common.cli.errors import UserError
from common.data.dropped import require_enough_kept
from common.data.sampler import Batch
from common.train.loop import Trainer
from common.train.validation import forward_passes
from data2vec.compat.report import Report
from data2vec.data.folder import Folder
from data2vec.data.sampler import Batches, MicroBatch, micro_batches_of
from data2vec.infer import probes
from data2vec.settings import BAD_SHARE_KEY, Data


def validate(report: Report, epoch: int, folder: Folder, load: Callable[[MicroBatch], Batch]) -> dict[str, float]:
    """Logs and returns the mean loss on the validation images, and a classifier's accuracy."""
    data = report.config[Data]
    sums = report.trainer.evaluate(micro_batches_of(folder, data.valid_batch_size or data.batch_size), load)
    denominator = sums.pop("denominator")
    images = sums.pop("items")
    if not images:
        raise UserError(f"none of the images in {folder.root} can be read.")
    unreadable = len(folder) - int(images)
    what = f"images in {folder.root}"
    require_enough_kept(unreadable, len(folder), what, "The log names each of them", data.max_bad_share, BAD_SHARE_KEY)
    correct = sums.pop("correct", None)
    scores = {name: total / denominator for name, total in sums.items()}
    if correct is not None:
        scores["accuracy"] = 100 * correct / images
    report.log_validation(epoch, scores, images, unreadable)
    return scores


def _features(trainer: Trainer, batches: Batches, batch_size: int) -> probes.Labelled | None:
    """The pooled features and labels of some images, from all ranks. None if none can be read."""
    load = functools.partial(batches.centred, labels="labels")
    micro_batches = micro_batches_of(batches.folder, batch_size)
    local_pairs = []
    for batch, output in forward_passes(trainer.engine, micro_batches, load, trainer.job.loader_workers):
        if batch.items:
            local_pairs.append([tensor.cpu().numpy() for tensor in output])

    pairs = [pair for rank_pairs in trainer.run.group.gather(local_pairs) for pair in rank_pairs]
    if not pairs:
        return None
    features, labels = zip(*pairs)
    return probes.Labelled(torch.from_numpy(np.concatenate(features)), torch.from_numpy(np.concatenate(labels)))


def knn_probe(report: Report, epoch: int, folder: Folder, batches: Batches) -> dict[str, float]:
    """Logs and returns the k-NN accuracy of a fifth of the `folder`'s images against the rest."""
    trainer = report.trainer
    data = report.config[Data]
    batch_size = data.valid_batch_size or data.batch_size
    query_indices, bank_indices = np.split(np.arange(len(folder)), [int(len(folder) * probes.QUERY_SHARE)])
    with trainer.logger.off_the_clock():
        queries = _features(trainer, replace(batches, folder=folder.select(query_indices)), batch_size)
        bank = _features(trainer, replace(batches, folder=folder.select(bank_indices)), batch_size)
        if queries is None or bank is None:
            return {}
        classes = len(folder.classes)
        neighbours = min(probes.NEIGHBOURS, max(1, len(bank.labels) // classes))  # more would be of other classes
        votes = probes.knn_votes(bank, queries.features, classes, neighbours)
        accuracy = probes.accuracy(votes, queries.labels)
    report.log_probe(epoch, accuracy)
    return {"knn_accuracy": accuracy}
