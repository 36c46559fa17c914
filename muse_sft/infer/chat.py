"""A chat in the terminal: each reply is streamed, and the KV cache is kept from one turn to the next."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from common.cli import log
from common.cli.errors import UserError
from common.infer.decoding_loop import DecodingLoop
from common.infer.kv_cache import Cache
from common.infer.sampling import Sampling
from common.infer.streaming import text_pieces
from common.models.decoder import LanguageModel
from muse_sft.infer.decoding import common_prefix_length
from muse_sft.infer.prompts import Prompter

TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    """`max_new_tokens` limits a reply, and `max_length` the whole conversation."""

    def __init__(
        self,
        model: LanguageModel,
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
        self.cache = Cache(model, rows=1, capacity=1)
        self.loop = DecodingLoop(model, self.cache, sampling)
        self.stop_ids = prompter.stop_ids
        self.allowed = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=self.cache.device)
        self.allowed[torch.tensor(prompter.encoder.known)] = True

    def _new_ids(self, prompt: list[int], most: int) -> Iterator[int]:
        self.cache.reserve(len(prompt) + most)
        self.loop.prefill(0, prompt, cached=common_prefix_length(self.cached, prompt[:-1]))
        self.cached = list(prompt)
        for _ in range(most):
            ids = self.loop.sample(torch.tensor([self.rng.random()]), self.allowed)
            token = int(ids[0])
            if token in self.stop_ids:
                return
            yield token
            self.loop.feed(ids)
            self.cached.append(token)
        log.note(f"\nThe reply was cut after {most:,} tokens, by --max_new_tokens or --max_model_len.")

    def reply(self, query: str) -> Iterator[str]:
        """The reply's text, piece by piece."""
        messages = [*self.messages, {"role": "user", "content": query}]
        prompt = self.prompter.prompt({"system": self.system}, messages)
        most = min(self.max_new_tokens, self.max_length - len(prompt))
        if most < 1:
            raise UserError(f"the conversation has {len(prompt):,} tokens, and --max_model_len is {self.max_length:,}.")
        text = self.prompter.reply_start
        yield text
        for piece in text_pieces(self.prompter.encoder.decode, [], self._new_ids(prompt, most)):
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
