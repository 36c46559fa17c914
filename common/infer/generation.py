"""The generation engine of all four language models: continuous batching over a KV cache.

    engine = Engine(decoder, rows=16, sampling=Sampling(temperature=0), stop_ids=[eos])
    replies = engine.complete(Request(prompt, max_new_tokens=64) for prompt in prompts)

B rows of the batch, A rows that are active, D hidden size, V vocabulary.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from common.infer.kv_cache import KVCache, on_device
from common.infer.sampling import NOT_FINITE, Automaton, Sampler, Sampling, not_finite_error, require_finite
from common.models.fused_decoder import FusedDecoder

T = TypeVar("T")
STEPS_PER_SYNC = 16  # on a GPU. A row that stops earlier runs on until then, and its further tokens are dropped


@dataclass(frozen=True)
class Request:
    """One continuation. Its tokens depend on its seed, and not on the rest of its batch."""

    prompt: Sequence[int] | Tensor  # the whole context: ids, or embeddings [T, D]
    max_new_tokens: int  # at least 1
    seed: int = 0
    min_new_tokens: int = 0  # no stop id is chosen before so many tokens
    state: int = 0  # in which the automaton starts
    seen: Sequence[int] | None = None  # the ids that count as repeated. Default: the prompt's
    reused: int = 0  # of embeddings, how many begin as the dialogue's last prompt and reply did. Ids are compared
    # Picks each token from its logits [V] on the CPU, in place of the engine's sampling. It costs a sync a step.
    choose: Callable[[Tensor], int] | None = None


# It yields requests, is sent the new ids of each, and returns its result. The ids end with a stop id, if one came.
Dialogue = Generator[Request, list[int], T]


@dataclass
class _Row:
    request: Request | None = None  # None while the row is idle
    cached: list[int] = field(default_factory=list)  # the prompt's ids, if it has any
    prompt_length: int = 0
    new: list[int] = field(default_factory=list)
    rng: random.Random = field(default_factory=random.Random)


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second)):
        if one != other:
            return position
    return min(len(first), len(second))


class Engine:
    """Generates for up to `rows` requests at once. A row that finishes takes the next, and reuses its cached prefix.

    A model with tables of its own gives `embed` (ids [B] to [B, D]) and `head` ([A, D] to logits [A, V]).
    A GPU gets the cache for `capacity` tokens a row at once, so that a lack of memory shows before any work is done.
    """

    def __init__(
        self,
        decoder: FusedDecoder,
        rows: int,
        sampling: Sampling,
        stop_ids: Iterable[int],
        *,
        automaton: Automaton | None = None,
        capacity: int = 1,
        embed: Callable[[Tensor], Tensor] | None = None,
        head: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        device = decoder.norm.weight.device
        self.device = device
        self.embed = embed or decoder.embed
        self.head = head or decoder.logits
        self.stop_ids = set(stop_ids)
        self.rows = [_Row() for _ in range(rows)]
        self.cache = KVCache(decoder, rows, capacity if device.type == "cuda" else 1)
        automaton = automaton or Automaton.of_ids(range(decoder.config.vocab_size), decoder.config.vocab_size)
        self.sampler = Sampler(sampling, rows, self.stop_ids, automaton, device)
        # Each row's next input: the end of its prompt, or its newest token.
        self.inputs = torch.zeros(rows, decoder.config.hidden_size, device=device)

    @property
    def steps_per_sync(self) -> int:
        return STEPS_PER_SYNC if self.device.type == "cuda" else 1

    @torch.no_grad()
    def _begin(self, requests: dict[int, Request]) -> None:
        """Prefills these rows with what they lack of their prompts, but for the last token, which a step feeds."""
        missing = {}
        for number, request in requests.items():
            row = self.rows[number]
            prompt = request.prompt
            if isinstance(prompt, Tensor):
                ids = []
                reused = min(request.reused, self.cache.lengths[number], len(prompt) - 1)
                x = prompt[reused:].to(self.device).float()
            else:
                ids = list(prompt)
                held = [*row.cached, *row.new][: self.cache.lengths[number]] if row.cached else []
                reused = common_prefix_length(held, ids[:-1])
                x = self.embed(on_device(ids[reused:], self.device))
            self.cache.reserve(len(prompt) + request.max_new_tokens - 1)
            self.cache.truncate(number, reused)
            self.inputs[number] = x[-1]
            if len(x) > 1:
                missing[number] = x[:-1]
            self.sampler.begin(number, ids if request.seen is None else request.seen, request.state)
            self.rows[number] = _Row(request, ids, len(prompt), [], random.Random(request.seed))
        self.cache.prefill(missing)

    def _logits(self, numbers: list[int], index: Tensor) -> Tensor:
        """Feeds each active row its next input. Returns [A, V]."""
        hidden = self.cache.step(self.inputs, [number in numbers for number in range(len(self.rows))])
        with self.cache.weight_cache():
            return self.head(hidden[index])

    def _chosen_on_host(self, requests: dict[int, Request]) -> list[list[int]]:
        index = on_device(list(requests), self.device)
        logits = self._logits(list(requests), index).cpu()
        require_finite(logits)
        ids = []
        for request, row_logits in zip(requests.values(), logits):
            assert request.choose, "either all requests of a batch choose their tokens, or none"
            ids.append(request.choose(row_logits))
        self.inputs[index] = self.embed(on_device(ids, self.device)).float()
        return [[token] for token in ids]

    def _sampled_on_device(self, requests: dict[int, Request]) -> list[list[int]]:
        """Several steps on a GPU, with one sync at their end."""
        rows = [self.rows[number] for number in requests]
        room = min(request.max_new_tokens - len(row.new) for row, request in zip(rows, requests.values()))
        steps = min(room, self.steps_per_sync)
        index = on_device(list(requests), self.device)
        numbers = [[[row.rng.random() for _ in range(self.sampler.draws)] for _ in range(steps)] for row in rows]
        uniforms = on_device(numbers, self.device, torch.float64)  # [A, steps, draws]
        wanting = [request.min_new_tokens - len(row.new) for row, request in zip(rows, requests.values())]
        tokens_wanting = on_device(wanting, self.device)

        chosen = []
        for step in range(steps):
            logits = self._logits(list(requests), index)
            may_stop = tokens_wanting <= step if max(wanting) > step else None
            ids = self.sampler(index, logits, uniforms[:, step], may_stop)
            self.inputs[index] = self.embed(ids.clamp_min(0)).float()
            chosen.append(ids)
        return torch.stack(chosen, dim=1).tolist()

    @torch.no_grad()
    def _advance(self) -> list[int]:
        """More tokens for each active row. Returns the rows whose replies are now whole."""
        requests = {number: row.request for number, row in enumerate(self.rows) if row.request}
        on_host = any(request.choose for request in requests.values())
        tokens = self._chosen_on_host(requests) if on_host else self._sampled_on_device(requests)
        ended = []
        for (number, request), ids in zip(requests.items(), tokens):
            row = self.rows[number]
            for token in ids:
                if token == NOT_FINITE:
                    raise not_finite_error()
                row.new.append(token)
                if token in self.stop_ids or len(row.new) == request.max_new_tokens:
                    row.request = None
                    self.cache.truncate(number, row.prompt_length + len(row.new) - 1)
                    ended.append(number)
                    break
        return ended

    def run(self, dialogues: Iterable[Dialogue[T]]) -> Iterator[T]:
        """The dialogues' results, in the order in which they end. A dialogue stays in its row."""
        waiting = iter(dialogues)
        running: dict[int, Dialogue[T]] = {}
        free = list(range(len(self.rows)))
        self._abandon()
        while True:
            requests = {}
            for number in free:
                while number not in requests:
                    reply: Any = list(self.rows[number].new) if number in running else None
                    dialogue = running.pop(number, None) or next(waiting, None)
                    if dialogue is None:
                        break
                    try:
                        request = dialogue.send(reply)
                    except StopIteration as end:
                        yield end.value
                    else:
                        running[number] = dialogue
                        requests[number] = replace(request, reused=0) if reply is None else request
            if not running:
                return
            self._begin(requests)
            free = self._advance()

    def run_in_order(self, dialogues: Iterable[Dialogue[T]]) -> Iterator[T]:
        """The dialogues' results, each as soon as it and all before it have ended."""

        def numbered(place: int, dialogue: Dialogue[T]) -> Dialogue[tuple[int, T]]:
            return place, (yield from dialogue)

        ready: dict[int, T] = {}
        due = 0
        for place, result in self.run(numbered(*pair) for pair in enumerate(dialogues)):
            ready[place] = result
            while due in ready:
                yield ready.pop(due)
                due += 1

    def complete(self, requests: Iterable[Request]) -> Iterator[list[int]]:
        """The new ids of each request, in order."""

        def dialogue(request: Request) -> Dialogue[list[int]]:
            return (yield request)

        return self.run_in_order(map(dialogue, requests))

    def stream(self, request: Request) -> Iterator[int]:
        """The new ids of one request, as they come."""
        self._abandon()
        self._begin({0: request})
        row = self.rows[0]
        while row.request:
            shown = len(row.new)
            self._advance()
            yield from row.new[shown:]

    def _abandon(self) -> None:
        """Frees the rows of a caller that did not wait for its replies."""
        for row in self.rows:
            row.request = None
