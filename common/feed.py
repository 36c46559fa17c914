"""From a position in the data to a step's batches on the device.

A trainer says what each step holds, for all ranks at once, so the order cannot depend on how many ranks there are.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from common.dist import World
from common.errors import UserError
from common.signals import ignore_signals


class Batch(NamedTuple):
    inputs: dict[str, Any]  # the arguments of the model's forward
    weight: float  # what the loss is a sum over: labelled tokens, hidden patches
    items: int  # what speed is counted in: tokens or images


@dataclass(frozen=True)
class Draw:
    """One step of data."""

    parts: Sequence[Any]  # a small description of each micro-batch; rank r takes parts[r::ranks]
    position: int  # where the next step starts
    epoch: int = 0  # from 0
    ends_epoch: bool = False


class Feed(Protocol):
    """Both methods are pure functions. `load` may run in a loader process."""

    def draw(self, position: int) -> Draw: ...

    def load(self, part: Any) -> Batch: ...


def seed_of(*parts: object) -> int:
    """A 63-bit seed for the randomness of one thing, such as `seed_of(seed, epoch, sample)`."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest(), "big") >> 1


def permutation(count: int, seed: int) -> torch.Tensor:
    """The order that torch's DistributedSampler gives one rank."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")


def chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def draws(feed: Feed, position: int) -> Iterator[Draw]:
    while True:
        yield (draw := feed.draw(position))
        position = draw.position


def deal(parts: Sequence[Any], world: World) -> list[tuple[Any, bool]]:
    """This rank's parts, each with whether it counts. A rank that runs short repeats the first, as a filler."""
    places = range(world.rank, -(-len(parts) // world.size) * world.size, world.size)
    return [(parts[place], True) if place < len(parts) else (parts[0], False) for place in places]


def to_device(batch: Batch, device: torch.device) -> dict[str, Any]:
    return {name: x.to(device, non_blocking=True) if hasattr(x, "to") else x for name, x in batch.inputs.items()}


@dataclass(frozen=True)
class _Loading(Dataset[Any]):
    load: Callable[[Any], Batch]

    def __getitem__(self, share: tuple[Any, bool]) -> Any:
        try:
            batch = self.load(share[0])
        except (UserError, OSError) as error:
            return error  # raised in a worker, it would come back inside a traceback
        return batch if share[1] else Batch(batch.inputs, 0, 0), share[1]


def _unchanged(item: Any) -> Any:
    return item


def loaded(
    load: Callable[[Any], Batch], shares: Iterable[tuple[Any, bool]], workers: int, pin: bool
) -> Generator[tuple[Batch, bool], None, None]:
    """Each share's batch, in order, prepared ahead by `workers` processes."""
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
    ahead, behind = itertools.tee(draws(feed, position))
    batches = loaded(feed.load, (share for draw in ahead for share in deal(draw.parts, world)), workers, pin)
    try:
        for draw in behind:
            yield draw, [next(batches) for _ in deal(draw.parts, world)]
    finally:
        batches.close()
