"""A chat in the terminal. The KV cache is kept from reply to reply."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Iterator
from typing import Any

from common.cli import log
from common.cli.errors import UserError
from common.infer.generation import Engine, Request
from common.infer.sampling import Automaton, Sampling
from common.io.text import text_pieces
from common.models.fused_decoder import FusedDecoder
from muse_sft.infer.prompts import Prompter

TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    """Replies are streamed. `max_new_tokens` limits a reply, and `max_length` the whole conversation."""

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
        known = Automaton.of_ids(prompter.encoder.known, model.config.vocab_size)
        self.engine = Engine(model, 1, sampling, prompter.encoder.stop_ids, automaton=known)

    def _new_ids(self, prompt: list[int], limit: int) -> Iterator[int]:
        for token in self.engine.stream(Request(prompt, limit, seed=self.rng.getrandbits(62))):
            if token in self.engine.stop_ids:
                return
            yield token
        is_full = limit < self.max_new_tokens
        cause = f"the context of {self.max_length:,} tokens (--max_model_len)" if is_full else "--max_new_tokens"
        log.note(f"\nThe reply was cut after {limit:,} tokens, by {cause}.")

    def reply(self, query: str) -> Iterator[str]:
        """The reply's text, piece by piece."""
        messages = [*self.messages, {"role": "user", "content": query}]
        prompt = self.prompter.prompt({"system": self.system}, messages)
        limit = min(self.max_new_tokens, self.max_length - len(prompt))
        if limit < 1:
            raise UserError(
                f"the conversation has {len(prompt):,} tokens, which leaves no room in the context of "
                f"{self.max_length:,} (--max_model_len)."
            )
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
