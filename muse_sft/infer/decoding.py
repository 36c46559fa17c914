"""Continuous batching of multi-turn conversations. Each keeps its row of the KV cache from one reply to the next."""

from __future__ import annotations

import random
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from common.infer.decoding_loop import DecodingLoop
from common.infer.kv_cache import Cache
from common.infer.sampling import Sampling
from common.models.decoder import LanguageModel

T = TypeVar("T")


class Request(NamedTuple):
    prompt: list[int]  # the whole context
    most: int  # the maximum of new tokens, at least 1
    seed: int = 0


Dialogue = Generator[Request, list[int], T]  # is sent the new ids of each request, and returns its result


@dataclass
class _Slot(Generic[T]):
    """The state of one row of the batch."""

    dialogue: Dialogue[T] | None = None  # None while the row is idle
    cached: list[int] = field(default_factory=list)  # the ids in the KV cache
    new: list[int] = field(default_factory=list)  # the reply so far
    max_new_tokens: int = 0
    rng: random.Random = field(default_factory=random.Random)


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second)):
        if one != other:
            return position
    return min(len(first), len(second))


class Decoding(Generic[T]):
    """Decodes `rows` dialogues at once; a row whose dialogue ends takes the next. Only `allowed` ids are sampled.

    A GPU gets the cache for `longest` tokens a row at once, so that a lack of memory shows before any work is done.
    On a CPU it grows with need.
    """

    def __init__(
        self, model: LanguageModel, rows: int, longest: int, sampling: Sampling, stops: Iterable[int], allowed: Tensor
    ) -> None:
        self.model = model
        self.sampling = sampling
        self.stops = set(stops)
        self.slots = [_Slot[T]() for _ in range(rows)]
        self.cache = Cache(model, rows, capacity=longest if model.table.is_cuda else 1)
        self.loop = DecodingLoop(model, self.cache, sampling)
        self.allowed = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=self.cache.device)
        self.allowed[allowed.to(self.cache.device)] = True

    def _begin(self, row: int, request: Request) -> None:
        """Prefills the part of the prompt that is not cached. The last token always runs, for its hidden state."""
        slot = self.slots[row]
        self.cache.reserve(len(request.prompt) + request.most)
        reused = common_prefix_length(slot.cached, request.prompt[:-1])
        self.loop.prefill(row, request.prompt, cached=reused)
        slot.cached = list(request.prompt)
        slot.new = []
        slot.max_new_tokens = request.most
        slot.rng.seed(request.seed)

    def _refill(self, row: int, waiting: Iterator[Dialogue[T]]) -> Iterator[T]:
        """Sends the row's reply to its dialogue, and starts the next request. Yields the results of those that end."""
        slot = self.slots[row]
        while True:
            dialogue = slot.dialogue or next(waiting, None)
            if dialogue is None:
                break
            try:
                request = dialogue.send(slot.new) if slot.dialogue else next(dialogue)
            except StopIteration as end:
                slot.dialogue = None
                yield end.value
            else:
                slot.dialogue = dialogue
                self._begin(row, request)
                return
        self.cache.truncate(row)  # so that an idle row does not widen the others' attention
        slot.cached = []

    def _step(self) -> list[int]:
        """One more token for each row. Returns the rows whose replies end with it."""
        uniforms = torch.tensor([slot.rng.random() for slot in self.slots])
        ids = self.loop.sample(uniforms, self.allowed)
        active = [False] * len(self.slots)
        ended = []
        for row, token in enumerate(ids.tolist()):
            slot = self.slots[row]
            if not slot.dialogue:
                continue
            slot.new.append(token)
            if token in self.stops or len(slot.new) >= slot.max_new_tokens:
                ended.append(row)
            else:
                slot.cached.append(token)
                active[row] = True
        if any(active):
            self.loop.feed(ids, active)
        return ended

    def run(self, dialogues: Iterable[Dialogue[T]]) -> Iterator[T]:
        """The dialogues' results, as they end."""
        waiting = iter(dialogues)
        ended = list(range(len(self.slots)))
        while True:
            for row in ended:
                yield from self._refill(row, waiting)
            if not any(slot.dialogue for slot in self.slots):
                return
            ended = self._step()
