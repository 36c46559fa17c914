"""swift's chat templates: which text a conversation becomes, and which of it has loss."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from muse_sft.conversation import Conversation

EMPTY_THINK = "<think>\n\n</think>\n\n"
LEADING_EMPTY_THINK = re.compile(r"<think>\s*</think>\s*")
LOSS_SCALES = ("default", "all", "last_round", "ignore_empty_think", "last_round+ignore_empty_think")


class Control(str):
    """A token of the template itself. The same characters inside a message are only text."""


class Piece(NamedTuple):
    text: str
    loss: bool
    closes: bool = False  # ends an earlier reply, and has loss if the token before it has


@dataclass(frozen=True)
class Format:
    """A turn is `opening`, the role, `colon`, the text, `closing`."""

    opening: tuple[str, ...] = (Control("<|im_start|>"),)
    colon: tuple[str, ...] = ("\n",)
    closing: tuple[str, ...] = (Control("<|im_end|>"), "\n")
    start: tuple[str, ...] = ()
    system: str = ""
    thinks: bool = False

    @property
    def controls(self) -> list[str]:
        return [x for x in (*self.start, *self.opening, *self.colon, *self.closing) if isinstance(x, Control)]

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
MODEL_TYPES = {name: name for name in ("qwen3", "qwen3_nothinking", "qwen2_5", "llama3")} | {"qwen2": "qwen"}


@dataclass(frozen=True)
class Template:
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

    def _reply(self, text: str, wish: bool | None, last: bool) -> list[Piece]:
        set_aside = "last_round" in self.loss_scale and not last
        if set_aside and self.format.thinks:
            text = text.rpartition("</think>")[2].strip()
        elif self.adds_think and not text.startswith("<think>"):
            text = EMPTY_THINK + text
        block = LEADING_EMPTY_THINK.match(text) if self.masks_think else None
        cut = block.end() if block else 0
        return [Piece(text[:cut], False), Piece(text[cut:], not set_aside if wish is None else wish)]

    def pieces(self, conversation: Conversation) -> Iterator[Piece]:
        form, everything = self.format, self.loss_scale == "all"
        system = next(text for text in (conversation.system, self.system, form.system) if text is not None)
        opening = (*form.start, *((*form.header("system"), system, *form.closing) if system else ()))
        yield from (Piece(text, everything) for text in opening)
        for number, (query, reply, wish) in enumerate(conversation.rounds, 1):
            prompt = (*form.header("user"), query, *form.closing, *form.header("assistant"))
            yield from (Piece(text, everything) for text in prompt)
            if reply is not None:
                last = number == len(conversation.rounds)
                yield from self._reply(reply, wish, last)
                yield from (Piece(text, everything or last, closes=True) for text in form.closing)
