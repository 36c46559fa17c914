"""Decoding of conversations, in continuous batches or as a chat. Each keeps its KV cache from reply to reply."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from common.cli import log
from common.cli.errors import UserError
from common.infer.generation import DecodingLoop
from common.infer.kv_cache import KVCache
from common.infer.sampling import Sampling
from common.io.text import text_pieces
from common.models.fused_decoder import FusedDecoder
from muse_sft.infer.prompts import Prompter

T = TypeVar("T")
TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Request(NamedTuple):
    prompt: list[int]  # the whole context
    max_new_tokens: int  # at least 1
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
        self, model: FusedDecoder, rows: int, longest: int, sampling: Sampling, stops: Iterable[int], allowed: Tensor
    ) -> None:
        self.model = model
        self.sampling = sampling
        self.stops = set(stops)
        self.slots = [_Slot[T]() for _ in range(rows)]
        self.cache = KVCache(model, rows, capacity=longest if model.embedding.weight.is_cuda else 1)
        self.loop = DecodingLoop(model, self.cache, sampling)
        self.allowed = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=self.cache.device)
        self.allowed[allowed.to(self.cache.device)] = True

    def _begin(self, row: int, request: Request) -> None:
        """Prefills the part of the prompt that is not cached. The last token always runs, for its hidden state."""
        slot = self.slots[row]
        self.cache.reserve(len(request.prompt) + request.max_new_tokens)
        reused = common_prefix_length(slot.cached, request.prompt[:-1])
        self.loop.prefill(row, request.prompt, cached=reused)
        slot.cached = list(request.prompt)
        slot.new = []
        slot.max_new_tokens = request.max_new_tokens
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
            self.loop.append(ids, active)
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


class Chat:
    """A chat in the terminal, whose replies are streamed.

    `max_new_tokens` limits a reply, and `max_length` the whole conversation.
    """

    def __init__(
        self,
        model: FusedDecoder,
        prompter: Prompter,
        sampling: Sampling,
        *,
        system: str | None,
        max_new_tokens: int,
        max_length: int,
        seed: int,
    ) -> None:
        self.prompter = prompter
        self.system = system
        self.max_new_tokens = max_new_tokens
        self.max_length = max_length
        self.rng = random.Random(seed)
        self.messages: list[dict[str, Any]] = []
        self.cached: list[int] = []  # the ids in the KV cache
        self.cache = KVCache(model, rows=1, capacity=1)
        self.loop = DecodingLoop(model, self.cache, sampling)
        self.stop_ids = prompter.encoder.stop_ids
        self.allowed = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=self.cache.device)
        self.allowed[torch.tensor(prompter.encoder.known)] = True

    def _new_ids(self, prompt: list[int], limit: int) -> Iterator[int]:
        self.cache.reserve(len(prompt) + limit)
        self.loop.prefill(0, prompt, cached=common_prefix_length(self.cached, prompt[:-1]))
        self.cached = list(prompt)
        for _ in range(limit):
            ids = self.loop.sample(torch.tensor([self.rng.random()]), self.allowed)
            token = int(ids[0])
            if token in self.stop_ids:
                return
            yield token
            self.loop.append(ids)
            self.cached.append(token)
        log.note(f"\nThe reply was cut after {limit:,} tokens, by --max_new_tokens or --max_model_len.")

    def reply(self, query: str) -> Iterator[str]:
        """The reply's text, piece by piece."""
        messages = [*self.messages, {"role": "user", "content": query}]
        prompt = self.prompter.prompt({"system": self.system}, messages)
        limit = min(self.max_new_tokens, self.max_length - len(prompt))
        if limit < 1:
            raise UserError(f"the conversation has {len(prompt):,} tokens, and --max_model_len is {self.max_length:,}.")
        text = self.prompter.reply_start
        yield text
        for piece in text_pieces(self.prompter.encoder.decode, [], self._new_ids(prompt, limit)):
            text += piece
            yield piece
        self.messages = [*messages, {"role": "assistant", "content": text}]

    def answer(self, query: str) -> None:
        """Prints the reply as it comes. A terminal gets no control codes from the model."""
        for piece in self.reply(query):
            print(TERMINAL_CODES.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
        print(flush=True)

    def interact(self) -> None:
        """Answers each line of the standard input, until that ends."""
        log.note("Type a message. /clear starts a new conversation; /exit or Ctrl-D ends.")
        while True:
            try:
                query = input(">>> " if sys.stdin.isatty() else "").strip()
            except EOFError:
                return
            if query == "/exit":
                return
            if query == "/clear":
                self.messages = []
            elif query:
                try:
                    self.answer(query)
                except UserError as error:
                    log.note(f"error: {error}")
