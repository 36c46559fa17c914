"""Data loading: from a position in the data to a step's micro-batches on the device.

A trainer's `Feed` is its sampler and its collate function. It says what each step holds for all ranks at once, so the
data order cannot depend on the world size.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from common.cli.errors import UserError
from common.cluster.signals import ignore_signals
from common.dist import World


class Batch(NamedTuple):
    """One micro-batch."""

    inputs: dict[str, Any]  # the arguments of the model's forward
    weight: float  # how many terms the loss sums: labelled tokens, or masked patches
    items: int  # what speed is counted in: tokens or images


@dataclass(frozen=True)
class Draw:
    """What the sampler chose for one optimizer step, before any of it is loaded."""

    parts: Sequence[Any]  # a small description of each micro-batch; rank r takes parts[r::ranks]
    position: int  # where the next step starts
    epoch: int = 0  # from 0
    ends_epoch: bool = False


class Feed(Protocol):
    """A trainer's data: `draw` samples a step, and `load` reads and collates one of its micro-batches.

    Both are pure functions. `load` may run in a DataLoader worker.
    """

    def draw(self, position: int) -> Draw: ...

    def load(self, part: Any) -> Batch: ...


def seed_of(*parts: object) -> int:
    """A 63-bit rng seed that depends only on `parts`, as in `seed_of(seed, epoch, sample)`."""
    text = " ".join(map(str, parts))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def permutation(count: int, seed: int) -> torch.Tensor:
    """The shuffled order that torch's DistributedSampler gives at world size 1."""
    rng = torch.Generator().manual_seed(seed)
    return torch.randperm(count, generator=rng, device="cpu")


def chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def draws(feed: Feed, position: int) -> Iterator[Draw]:
    """Every step's draw from `position` on, without end."""
    while True:
        draw = feed.draw(position)
        yield draw
        position = draw.position


def deal(parts: Sequence[Any], world: World) -> list[tuple[Any, bool]]:
    """This rank's shard of a step's micro-batches, each with whether it counts towards the loss.

    All ranks must run the same number of passes, so one that runs short repeats the step's first part as a filler.
    """
    per_rank = math.ceil(len(parts) / world.size)
    shares = [(part, True) for part in parts[world.rank :: world.size]]
    if len(shares) < per_rank:
        shares.append((parts[0], False))
    return shares


def to_device(batch: Batch, device: torch.device) -> dict[str, Any]:
    inputs = dict(batch.inputs)
    for name, value in batch.inputs.items():
        if hasattr(value, "to"):
            inputs[name] = value.to(device, non_blocking=True)
    return inputs


@dataclass(frozen=True)
class _Loading(Dataset[Any]):
    """`Feed.load` as a Dataset whose indices are the pairs that `deal` returns."""

    load: Callable[[Any], Batch]

    def __getitem__(self, share: tuple[Any, bool]) -> Any:
        part, counts = share
        try:
            batch = self.load(part)
        except (UserError, OSError) as error:
            return error  # raised in a worker, it would come back inside a traceback
        if not counts:
            batch = Batch(batch.inputs, weight=0, items=0)
        return batch, counts


def _unchanged(item: Any) -> Any:
    return item


def loaded(
    load: Callable[[Any], Batch], shares: Iterable[tuple[Any, bool]], workers: int, pin: bool
) -> Generator[tuple[Batch, bool], None, None]:
    """Each share's batch and whether it counts, in order, prefetched by `workers` DataLoader processes."""
    loader = DataLoader(
        _Loading(load),
        batch_size=None,
        sampler=shares,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin,
        worker_init_fn=ignore_signals,
        generator=torch.Generator(),  # else the loader draws from the generator that dropout uses
        multiprocessing_context="fork" if workers else None,  # the data's index is shared, not pickled
    )
    for item in loader:
        if isinstance(item, Exception):
            raise item
        yield item


def steps(
    feed: Feed, position: int, world: World, workers: int, pin: bool
) -> Generator[tuple[Draw, list[tuple[Batch, bool]]], None, None]:
    """Each step's draw from `position` on, with this rank's micro-batches."""
    # The loader prefetches, so it reads the same draws ahead of the loop below.
    loader_draws, step_draws = itertools.tee(draws(feed, position))
    shares = (share for draw in loader_draws for share in deal(draw.parts, world))
    batches = loaded(feed.load, shares, workers, pin)
    try:
        for draw in step_draws:
            yield draw, [next(batches) for _ in deal(draw.parts, world)]
    finally:
        batches.close()
