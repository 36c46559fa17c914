"""Data loading: from a position in the data to a step's micro-batches on the device.

A trainer's `Sampler` says what each step holds for all ranks at once, so the data order cannot depend on the world
size, and resuming needs only a position.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from common.cli.errors import UserError
from common.cluster.group import Group
from common.cluster.signals import end_with_parent, ignore_signals
from common.dist import World
from quintet_kernels import Rows


class Batch(NamedTuple):
    """One micro-batch."""

    inputs: dict[str, Any]  # the arguments of the model's forward
    denominator: float  # how many terms the loss sums: labelled tokens, or masked patches
    items: int  # the tokens or images, in which speed is counted
    dummy: bool = False  # it only keeps a rank in the collectives, and counts for nothing


@dataclass(frozen=True)
class StepIndices:
    """The samples of one optimizer step, before any of them is loaded."""

    micro_batches: Sequence[Any]  # a small description of each, such as its indices; rank r takes [r::ranks]
    position: int  # where the next step starts
    epoch: int = 0  # from 0
    ends_epoch: bool = False


class Sampler(Protocol):
    """A trainer's data: `indices` samples a step, and `load` reads and collates one of its micro-batches.

    Both are pure functions. `load` may run in a DataLoader worker.
    """

    def indices(self, position: int) -> StepIndices: ...

    def load(self, micro_batch: Any) -> Batch: ...


def seed_of(*parts: object) -> int:
    """A 63-bit rng seed that depends only on `parts`, as in `seed_of(seed, epoch, sample)`."""
    text = " ".join(map(str, parts))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def permutation(count: int, seed: int) -> Tensor:
    """The shuffled order that torch's DistributedSampler gives at world size 1."""
    rng = torch.Generator().manual_seed(seed)
    return torch.randperm(count, generator=rng, device="cpu")


def chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def pack(
    ids: Sequence[Tensor],
    labels: Sequence[Tensor],
    sequence_means: bool = False,
    loss_weights: Sequence[Tensor] | None = None,
) -> Batch:
    """Sequence packing: sequences of unequal length as one batch for the decoder, without padding.

    Labels are already shifted: each is the target of its own position, or negative for none.
    With `sequence_means`, the model also returns `mean_loss`, the sum of each sequence's mean loss.
    `loss_weights` multiply the labels' losses; the denominator stays the number of labels.
    """
    all_labels = torch.cat(list(labels)).long()
    labelled = (all_labels >= 0).nonzero()[:, 0]
    inputs = {
        "ids": torch.cat(list(ids)).long(),
        "sequences": Rows.of([len(sequence) for sequence in ids]),
        "labels": all_labels[labelled],
        "labelled": labelled,
    }
    if loss_weights is not None:
        inputs["loss_weights"] = torch.cat(list(loss_weights))[labelled]
    if sequence_means:
        counts = torch.stack([(sequence >= 0).sum() for sequence in labels])
        inputs["mean_weights"] = (1 / counts).repeat_interleave(counts)
    return Batch(inputs, denominator=len(labelled), items=len(all_labels))


def steps_from(sampler: Sampler, position: int) -> Iterator[StepIndices]:
    """Every step's indices from `position` on, without end."""
    while True:
        indices = sampler.indices(position)
        yield indices
        position = indices.position


def shard(micro_batches: Sequence[Any], world: World) -> list[tuple[Any, bool]]:
    """This rank's micro-batches, each with whether it is a dummy.

    All ranks must run the same number of passes, so one that runs short repeats the first micro-batch as a dummy.
    """
    per_rank = math.ceil(len(micro_batches) / world.size)
    own = [(micro_batch, False) for micro_batch in micro_batches[world.rank :: world.size]]
    if len(own) < per_rank:
        own.append((micro_batches[0], True))
    return own


def to_device(batch: Batch, device: torch.device) -> dict[str, Any]:
    inputs = dict(batch.inputs)
    for name, value in batch.inputs.items():
        if hasattr(value, "to"):
            inputs[name] = value.to(device, non_blocking=True)
    return inputs


@dataclass(frozen=True)
class _Loading(Dataset[Any]):
    """`Sampler.load` as a Dataset whose indices are the pairs that `shard` returns."""

    load: Callable[[Any], Batch]

    def __getitem__(self, index: tuple[Any, bool]) -> Any:
        micro_batch, is_dummy = index
        try:
            batch = self.load(micro_batch)
        except (UserError, OSError) as error:
            return error  # raised in a worker, it would come back inside a traceback
        return Batch(batch.inputs, denominator=0, items=0, dummy=True) if is_dummy else batch


def _init_worker(parent: int, _: int) -> None:
    ignore_signals()
    end_with_parent(parent)


def _unchanged(item: Any) -> Any:
    return item


def load_batches(
    load: Callable[[Any], Batch], own: Iterable[tuple[Any, bool]], workers: int, device: torch.device
) -> Generator[Batch, None, None]:
    """The batches of a `shard` in order, prefetched by `workers` DataLoader processes, and pinned for a GPU."""
    loader = DataLoader(
        _Loading(load),
        batch_size=None,
        sampler=own,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        worker_init_fn=functools.partial(_init_worker, os.getpid()),
        generator=torch.Generator(),  # else the loader draws from the generator that dropout uses
        multiprocessing_context="fork" if workers else None,  # the data's index is shared, not pickled
    )
    for item in loader:
        if isinstance(item, Exception):
            raise item
        yield item


def load_steps(
    sampler: Sampler, position: int, group: Group, workers: int
) -> Generator[tuple[StepIndices, list[Batch]], None, None]:
    """Each step's indices from `position` on, with this rank's micro-batches."""
    # The loader prefetches, so it reads the same indices ahead of the loop below.
    ahead, steps = itertools.tee(steps_from(sampler, position))
    own = (pair for indices in ahead for pair in shard(indices.micro_batches, group.world))
    batches = load_batches(sampler.load, own, workers, group.device)
    try:
        for indices in steps:
            yield indices, [next(batches) for _ in shard(indices.micro_batches, group.world)]
    finally:
        batches.close()
