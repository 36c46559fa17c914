"""swift's chat templates: which text a conversation becomes, which of it has loss, and the same as Jinja."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from muse_sft.data import tools
from muse_sft.data.columns import EMPTY_THINK
from muse_sft.data.conversation import Conversation

LEADING_EMPTY_THINK = re.compile(r"<think>\s*</think>\s*")
LOSS_SCALES = (
    *("default", "all", "last_round"),
    *("ignore_empty_think", "default+ignore_empty_think", "last_round+ignore_empty_think"),
    *("hermes", "default+hermes", "last_round+hermes", "hermes+ignore_empty_think"),
)
HERMES_CALL_WEIGHT = 2.0


class Control(str):
    """A special token of the template itself. The same characters inside a message are only text."""


class Piece(NamedTuple):
    """A stretch of the rendered conversation, and whether the loss covers it, or with which weight."""

    text: str
    loss: bool | float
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
    always_thinks: bool = False  # no reply gets an empty block, and generation starts inside one

    @property
    def controls(self) -> list[str]:
        parts = (*self.start, *self.opening, *self.colon, *self.closing)
        return [part for part in parts if isinstance(part, Control)]

    def header(self, role: str) -> tuple[str, ...]:
        return (*self.opening, role, *self.colon)


FORMATS = {
    "qwen3": Format(thinks=True),
    "qwen3_nothinking": Format(),
    "qwen3_thinking": Format(thinks=True, always_thinks=True),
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
AUTO = "auto"  # the model folder's own Jinja template
PLAIN = "plain"  # no template at all: --use_chat_template false
NO_FORMAT = Format(opening=(), colon=(), closing=())  # of those two
MODEL_TYPES = {  # swift's --model_type, and the format that it implies
    "qwen3": "qwen3",
    "qwen3_nothinking": "qwen3_nothinking",
    "qwen3_thinking": "qwen3_thinking",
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
    layout: str = "swift"  # or "model": as Qwen's Jinja templates, where those differ from swift
    start_token: str | None = None  # the model's own, for a format that has none

    @property
    def format(self) -> Format:
        chat_format = FORMATS.get(self.name, NO_FORMAT)
        return replace(chat_format, start=(Control(self.start_token),)) if self.start_token else chat_format

    @property
    def adds_think(self) -> bool:
        return self.think and self.format.thinks and not self.format.always_thinks

    @property
    def masks_think(self) -> bool:
        return "ignore_empty_think" in self.loss_scale

    def _system_prompt(self, conversation: Conversation) -> str:
        system = conversation.system
        if system is None:
            system = self.format.system if self.system is None else self.system
        if not conversation.tools:
            return system
        gap = "\n\n" if system or self.layout == "swift" else ""
        return system + gap + tools.tools_prompt(conversation.tools)

    def _swift_reply(self, text: str, last: bool) -> str:
        if self.format.thinks and "last_round" in self.loss_scale and not last:
            return text.rpartition("</think>")[2].strip()
        if self.adds_think and not text.startswith("<think>"):
            return EMPTY_THINK + text
        return text

    def _model_reply(self, text: str, last: bool, current: bool) -> str:
        """Only `current` replies, those after the user's last words, keep their reasoning. A call starts a line."""
        block = ""
        if self.format.thinks:
            thought, mark, text = text.rpartition("</think>")
            reasoning = thought.rpartition("<think>")[2].strip("\n")
            if mark:
                text = text.lstrip("\n")
            if current and (reasoning or (last and self.think)):
                block = f"<think>\n{reasoning}\n</think>\n\n"
        words, call_start, calls = text.partition(tools.CALL_START)
        if call_start and words and not words.endswith("\n"):
            words += "\n"
        return block + words + call_start + calls

    def weighted(self, text: str, loss: bool | float | None, last: bool) -> list[Piece]:
        """A reply in pieces of one weight each, which may be "". `loss` overrides the loss scale."""
        is_history = "last_round" in self.loss_scale and not last
        if isinstance(loss, float):
            return [Piece(text, loss=False if is_history else loss)]
        if loss is None:
            loss = not is_history
        empty_think = LEADING_EMPTY_THINK.match(text) if self.masks_think else None
        masked = empty_think.end() if empty_think else 0
        pieces = [Piece(text[:masked], loss=False)]
        if not loss or "hermes" not in self.loss_scale:
            return [*pieces, Piece(text[masked:], loss=loss)]
        for part in tools.CALL.split(text[masked:]):
            pieces.append(Piece(part, loss=HERMES_CALL_WEIGHT if tools.CALL.fullmatch(part) else True))
        return pieces

    def pieces(self, conversation: Conversation) -> Iterator[Piece]:
        """Renders the conversation."""
        chat_format = self.format
        prompt_loss = self.loss_scale == "all"
        rounds = conversation.rounds
        users_rounds = [index for index, turn in enumerate(rounds) if not tools.is_result(turn.query)]
        last_users_round = max(users_rounds, default=0)

        preamble = list(chat_format.start)
        system = self._system_prompt(conversation)
        if system:
            preamble += [*chat_format.header("system"), system, *chat_format.closing]
        for text in preamble:
            yield Piece(text, loss=prompt_loss)

        for index, (query, reply, loss) in enumerate(rounds):
            last = index == len(rounds) - 1
            prompt = [*chat_format.header("user"), query, *chat_format.closing]
            if reply is not None or last:
                prompt += chat_format.header("assistant")
            for text in prompt:
                yield Piece(text, loss=prompt_loss)
            if reply is None:
                continue
            if self.layout == "model":
                reply = self._model_reply(reply, last, current=index >= last_users_round)
            else:
                reply = self._swift_reply(reply, last)
            yield from self.weighted(reply, loss, last)
            for text in chat_format.closing:
                yield Piece(text, loss=prompt_loss or last, closes=True)


def _literal(*parts: str) -> str:
    """A Jinja string. Whatever a system prompt holds, it stays text."""
    return json.dumps("".join(parts), ensure_ascii=False)


def _system_turn(template: Template) -> list[str]:
    """The system prompt: the conversation's own or the default one, and then the tools."""
    chat = template.format
    default = chat.system if template.system is None else template.system
    gap = _literal("\n\n")
    if template.layout == "model":
        gap = f"({gap} if system else '')"
    return [
        "{%- set system = messages[0].content if messages[0].role == 'system' else " + _literal(default) + " -%}",
        "{%- if system or tools -%}",
        "{{- " + _literal(*chat.header("system")) + " + system -}}",
        "{%- if tools -%}",
        "{{- " + gap + " + " + _literal(tools.BEFORE_TOOLS) + " -}}",
        "{{- tools | map('tojson') | join(" + _literal("\n") + ") -}}",
        "{{- " + _literal(tools.AFTER_TOOLS) + " -}}",
        "{%- endif -%}",
        "{{- " + _literal(*chat.closing) + " -}}",
        "{%- endif -%}",
    ]


def _results(template: Template) -> list[str]:
    """Neighbouring results of tools share one user turn."""
    chat = template.format
    newline = _literal("\n")
    continues = "loop.previtem is defined and loop.previtem.role == 'tool'"
    is_continued = "loop.nextitem is defined and loop.nextitem.role == 'tool'"
    return [
        "{{- " + f"{newline} if {continues} else {_literal(*chat.header('user'))}" + " -}}",
        "{{- " + _literal(tools.RESULT_START) + " + message.content + " + _literal(tools.RESULT_END) + " -}}",
        "{{- " + f"'' if {is_continued} else {_literal(*chat.closing)}" + " -}}",
    ]


def _turn(template: Template) -> list[str]:
    """Any other message, with its reasoning and its calls of tools."""
    chat = template.format
    starts_line = "not loop.first or text" if template.layout == "model" else "not loop.first"
    statements = [
        "{%- set text = message.content or '' -%}",
        "{{- " + _literal(*chat.opening) + " + message.role + " + _literal(*chat.colon) + " -}}",
        "{%- if message.reasoning_content -%}",
        "{{- " + _literal("<think>\n") + " + message.reasoning_content + " + _literal("\n</think>\n\n") + " -}}",
    ]
    if template.adds_think:
        statements += [
            "{%- elif message.role == 'assistant' and not text.startswith('<think>') -%}",
            "{{- " + _literal(EMPTY_THINK) + " -}}",
        ]
    return [
        *statements,
        "{%- endif -%}",
        "{{- text -}}",
        "{%- for call in message.tool_calls or [] -%}",
        "{%- set function = call.function or call -%}",
        "{%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson -%}",
        "{{- " + _literal("\n") + f" if {starts_line} else ''" + " -}}",
        "{{- " + _literal(tools.CALL_START, '{"name": ') + " + function.name | tojson -}}",
        "{{- " + _literal(', "arguments": ') + " + arguments + " + _literal("}", tools.CALL_END) + " -}}",
        "{%- endfor -%}",
        "{{- " + _literal(*chat.closing) + " -}}",
    ]


def jinja_template(template: Template) -> str:
    """The template as Jinja text, so that a checkpoint is served in the format that it was trained in."""
    chat = template.format
    reply_start = "<think>\n" if chat.always_thinks else ""
    statements = [
        "{{- " + _literal(*chat.start) + " -}}",
        *_system_turn(template),
        "{%- for message in messages -%}",
        "{%- if message.role == 'tool' -%}",
        *_results(template),
        "{%- elif message.role != 'system' or not loop.first -%}",
        *_turn(template),
        "{%- endif -%}",
        "{%- endfor -%}",
        "{%- if add_generation_prompt -%}",
        "{{- " + _literal(*chat.header("assistant"), reply_start) + " -}}",
        "{%- endif -%}",
    ]
    return "\n".join(statements)
