"""Several conversations at once. Each has a row of the KV cache, which it keeps from one reply to the next."""

from __future__ import annotations

import random
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from common.cache import Cache
from common.decoder import LanguageModel
from common.sampling import Sampling, sample

T = TypeVar("T")


class Request(NamedTuple):
    prompt: list[int]  # the whole context
    most: int  # new tokens, at least 1
    seed: int = 0


Dialogue = Generator[Request, list[int], T]  # is sent the new ids of each request, and returns its result


@dataclass
class _Slot(Generic[T]):
    dialogue: Dialogue[T] | None = None
    cached: list[int] = field(default_factory=list)
    new: list[int] = field(default_factory=list)
    most: int = 0
    dice: random.Random = field(default_factory=random.Random)


def _shared_start(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


class Decoding(Generic[T]):
    """A row that ends its dialogue takes the next one at once. `allowed` are the ids that have a token.

    A GPU gets the cache for `longest` tokens a row at once, so that a lack of memory shows before any work is done.
    On a CPU it grows with need.
    """

    def __init__(
        self, model: LanguageModel, rows: int, longest: int, sampling: Sampling, stops: Iterable[int], allowed: Tensor
    ) -> None:
        self.model, self.sampling, self.stops = model, sampling, set(stops)
        self.cache, self.slots = (
            Cache(model, rows, longest if model.table.is_cuda else 1),
            [_Slot[T]() for _ in range(rows)],
        )
        device, config = self.cache.device, model.config
        self.hidden = torch.zeros(rows, config.width, dtype=model.plan.dtype, device=device)
        self.seen = torch.zeros(rows, config.vocab_size, dtype=torch.bool, device=device)
        self.barred = torch.full((config.vocab_size,), -torch.inf, device=device).index_fill_(0, allowed.to(device), 0)

    def _make_room(self, length: int) -> None:
        if length > (old := self.cache).capacity:
            self.cache = Cache(self.model, len(self.slots), max(length, old.capacity * 3 // 2))
            self.cache.store[..., : old.store.shape[-2], :], self.cache.lengths = old.store, old.lengths

    def _begin(self, row: int, request: Request) -> None:
        """Only what the row does not hold yet goes through the model; the last token always does, for its state."""
        slot, prompt = self.slots[row], torch.tensor(request.prompt, device=self.cache.device)
        self._make_room(len(prompt) + request.most)
        self.cache.truncate(row, kept := _shared_start(slot.cached, request.prompt[:-1]))
        self.hidden[row] = self.cache.extend(row, prompt[kept:])[-1]
        self.seen[row].zero_().index_fill_(0, prompt, True)
        slot.cached, slot.new, slot.most = list(request.prompt), [], request.most
        slot.dice.seed(request.seed)

    def _refill(self, row: int, waiting: Iterator[Dialogue[T]]) -> Iterator[T]:
        """Hands the row's reply in, and starts its next request. Yields the results of dialogues that end."""
        slot = self.slots[row]
        while dialogue := slot.dialogue or next(waiting, None):
            try:
                request = dialogue.send(slot.new) if slot.dialogue else next(dialogue)
            except StopIteration as end:
                slot.dialogue = None
                yield end.value
            else:
                slot.dialogue = dialogue
                return self._begin(row, request)
        self.cache.truncate(row)  # so that an idle row does not widen the others' attention
        slot.cached = []

    @torch.no_grad()
    def _step(self) -> list[int]:
        """One more token for each row. Returns the rows whose replies end with it."""
        with self.cache.still_weights():
            logits = self.model.logits(self.hidden) + self.barred
        ids = sample(logits, self.sampling, torch.tensor([slot.dice.random() for slot in self.slots]), self.seen)
        self.seen.scatter_(1, ids[:, None], True)
        goes_on = []
        for slot, token in zip(self.slots, ids.tolist()):
            if slot.dialogue:
                slot.new.append(token)
            goes_on.append(bool(slot.dialogue) and token not in self.stops and len(slot.new) < slot.most)
            if goes_on[-1]:
                slot.cached.append(token)
        if any(goes_on):
            self.hidden = self.cache.step(ids, goes_on)
        return [row for row, slot in enumerate(self.slots) if slot.dialogue and not goes_on[row]]

    def run(self, dialogues: Iterable[Dialogue[T]]) -> Iterator[T]:
        """The dialogues' results, as they end."""
        waiting, ended = iter(dialogues), list(range(len(self.slots)))
        while True:
            for row in ended:
                yield from self._refill(row, waiting)
            if not any(slot.dialogue for slot in self.slots):
                return
            ended = self._step()
