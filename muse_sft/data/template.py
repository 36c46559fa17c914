"""swift's chat templates: which text a conversation becomes, and which of it has loss."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from muse_sft.data.conversation import Conversation

EMPTY_THINK = "<think>\n\n</think>\n\n"
LEADING_EMPTY_THINK = re.compile(r"<think>\s*</think>\s*")
LOSS_SCALES = ("default", "all", "last_round", "ignore_empty_think", "last_round+ignore_empty_think")


class Control(str):
    """A special token of the template itself. The same characters inside a message are only text."""


class Piece(NamedTuple):
    """A stretch of the rendered conversation, and whether the loss covers it."""

    text: str
    loss: bool
    closes: bool = False  # ends an earlier reply, and has loss if the token before it has


@dataclass(frozen=True)
class Format:
    """A chat format. A turn is `opening`, the role, `colon`, the text, `closing`."""

    opening: tuple[str, ...] = (Control("<|im_start|>"),)
    colon: tuple[str, ...] = ("\n",)
    closing: tuple[str, ...] = (Control("<|im_end|>"), "\n")
    start: tuple[str, ...] = ()  # before the first turn
    system: str = ""  # the default system prompt
    thinks: bool = False  # replies start with a <think> block

    @property
    def controls(self) -> list[str]:
        parts = (*self.start, *self.opening, *self.colon, *self.closing)
        return [part for part in parts if isinstance(part, Control)]

    def header(self, role: str) -> tuple[str, ...]:
        return (*self.opening, role, *self.colon)


FORMATS = {
    "qwen3": Format(thinks=True),
    "qwen3_nothinking": Format(),
    "qwen2_5": Format(system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen": Format(system="You are a helpful assistant."),
    "chatml": Format(),
    "llama3": Format(
        opening=(Control("<|start_header_id|>"),),
        colon=(Control("<|end_header_id|>"), "\n\n"),
        closing=(Control("<|eot_id|>"),),
        start=(Control("<|begin_of_text|>"),),
    ),
}
MODEL_TYPES = {  # swift's --model_type, and the format that it implies
    "qwen3": "qwen3",
    "qwen3_nothinking": "qwen3_nothinking",
    "qwen2_5": "qwen2_5",
    "llama3": "llama3",
    "qwen2": "qwen",
}


@dataclass(frozen=True)
class Template:
    """A chat format with a run's options: the system prompt and the loss mask."""

    name: str
    system: str | None = None  # for rows without one; None leaves it to the format
    loss_scale: str = "default"
    think: bool = True  # where the format thinks, put an empty block before each reply

    @property
    def format(self) -> Format:
        return FORMATS[self.name]

    @property
    def adds_think(self) -> bool:
        return self.think and self.format.thinks

    @property
    def masks_think(self) -> bool:
        return "ignore_empty_think" in self.loss_scale

    def _system_prompt(self, conversation: Conversation) -> str:
        if conversation.system is not None:
            return conversation.system
        if self.system is not None:
            return self.system
        return self.format.system

    def _reply(self, text: str, loss: bool | None, last: bool) -> list[Piece]:
        """A reply as its masked think block, which may be "", and the rest. `loss` overrides the loss scale."""
        is_history = "last_round" in self.loss_scale and not last
        if is_history and self.format.thinks:
            text = text.rpartition("</think>")[2].strip()
        elif self.adds_think and not text.startswith("<think>"):
            text = EMPTY_THINK + text
        if loss is None:
            loss = not is_history
        empty_think = LEADING_EMPTY_THINK.match(text) if self.masks_think else None
        masked = empty_think.end() if empty_think else 0
        return [Piece(text[:masked], loss=False), Piece(text[masked:], loss=loss)]

    def pieces(self, conversation: Conversation) -> Iterator[Piece]:
        """Renders the conversation."""
        chat_format = self.format
        prompt_loss = self.loss_scale == "all"

        preamble = list(chat_format.start)
        system = self._system_prompt(conversation)
        if system:
            preamble += [*chat_format.header("system"), system, *chat_format.closing]
        for text in preamble:
            yield Piece(text, loss=prompt_loss)

        for number, (query, reply, loss) in enumerate(conversation.rounds, 1):
            for text in (*chat_format.header("user"), query, *chat_format.closing, *chat_format.header("assistant")):
                yield Piece(text, loss=prompt_loss)
            if reply is not None:
                last = number == len(conversation.rounds)
                yield from self._reply(reply, loss, last)
                for text in chat_format.closing:
                    yield Piece(text, loss=prompt_loss or last, closes=True)
