"""`--template auto`: conversations as the model folder's own Jinja template writes them, with the replies found.

A row is the very prompt that the model is served before its last reply, and then that reply as the template writes it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.cli.errors import UserError
from common.data.records import BadRecord
from common.models.chat_template import ESCAPED, ChatTemplate, TemplateFailed, template_sources
from common.models.hf_folder import ModelFolder
from muse_sft.data import tools
from muse_sft.data.conversation import Conversation
from muse_sft.data.template import FORMATS, Piece
from muse_sft.data.tokenizer import Encoder, encode_in_turn, end_token_id

Message = dict[str, Any]
# Words that a template is given, to see where it puts them.
QUERY = {"role": "user", "content": "quintet-query"}
SYSTEM = {"role": "system", "content": "quintet-system"}
REPLY = {"role": "assistant", "content": "quintet-reply"}
THINKING_REPLY = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n" + REPLY["content"]}


class Chat(NamedTuple):
    """A conversation in the form that Jinja templates read."""

    messages: list[Message]
    tools: list[Any]
    losses: dict[int, bool | float | None]  # of each reply, by its index among the messages


class Frame(NamedTuple):
    """What a template writes around the words of a last reply."""

    lead: str  # between the generation prompt and the words, such as a space
    closing: str  # after them, up to the special token that ends the turn, with the whitespace after that
    trailer: str  # the rest, which only ends the whole text


def _squeezed(text: str) -> str:
    return "".join(text.split())


class AutoEncoder(Encoder):
    """Its pieces are escaped text, in which only the template's special tokens are spelled out."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.jinja = ChatTemplate(self.model, self.tokenizer)
        self._source = "".join(template_sources(self.model).values())
        self._unbreakable = re.compile(f"{self.jinja.special_pattern.pattern}|{ESCAPED.pattern}")

    @property
    def template_source(self) -> Any:
        return [template_sources(self.model), self.jinja.variables, self.end_id, self.agent_template]

    # What the template does, learnt from a sample.

    def _sample(self, *messages: Message, prompt: bool = False) -> str:
        return self.jinja.render(messages, add_generation_prompt=prompt)

    @cached_property
    def _frame(self) -> Frame:
        prompt = self._sample(QUERY, prompt=True)
        before, _, after = self._sample(QUERY, REPLY).partition(REPLY["content"])
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        end_token = self.jinja.special_pattern.search(after)
        trailer = after[end_token.end() :].lstrip() if end_token else ""
        return Frame(lead, closing=after.removesuffix(trailer), trailer=trailer)

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return SYSTEM["content"] in self._sample(SYSTEM, QUERY, prompt=True)
        except TemplateFailed:
            return False

    @cached_property
    def end_id(self) -> int:
        """The special token after a reply. Where the template writes none, rows get the tokenizer's end token."""
        written = self.jinja.special_pattern.search(self._frame.closing)
        return self.jinja.special_ids[written[0]] if written else end_token_id(self.model, self.tokenizer)

    @cached_property
    def reply_start(self) -> str:
        opened = re.search(r"<think>\s*\Z", self._sample(QUERY, prompt=True))
        return opened[0] if opened else ""

    def require_replies(self) -> None:
        """Raises unless a conversation is its prompt, and then its reply."""
        prompt = self._sample(QUERY, prompt=True)
        texts = [self._sample(QUERY, reply) for reply in (REPLY, THINKING_REPLY)]
        if QUERY["content"] not in prompt:
            cause = "it does not write the user's message as it is"
        elif texts[0].count(REPLY["content"]) != 1:
            cause = "it does not write a reply once and as it is"
        elif not any(text.startswith(prompt) for text in texts):
            cause = "a conversation does not start with the prompt that the model is served"
        else:
            return
        raise UserError(
            f"--template auto: the replies cannot be found in the chat template of {self.model.path}, as {cause}. "
            f"Give another by --chat_template FILE, or one of ours by --template: {', '.join(FORMATS)}."
        )

    # From a conversation to messages.

    def _chat(self, talk: Conversation) -> Chat:
        """Tools, calls and results become messages and fields again, unless --agent_template keeps them as text."""
        as_text = self.agent_template == "hermes"
        if talk.tools and not as_text and "tools" not in self._source:
            raise BadRecord("the chat template has no place for tools", "--agent_template hermes uses Qwen's format")
        system = self.template.system if talk.system is None else talk.system
        if talk.tools and as_text:
            system = "\n\n".join(filter(None, [system, tools.tools_prompt(talk.tools)]))
        if system and not self._has_system_role:
            raise BadRecord("the chat template has no place for a system text")

        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        losses = {}
        call_ids: list[str] = []  # of the calls that await their results
        for query, reply, loss in talk.rounds:
            if tools.is_result(query) and not as_text and re.search("""['"]tool['"]""", self._source):
                for result in tools.split_results(query):
                    call_id = call_ids.pop(0) if call_ids else "0" * 9
                    messages.append({"role": "tool", "content": result, "tool_call_id": call_id})
            else:
                messages.append({"role": "user", "content": query})
            if reply is None:
                continue
            words, calls = tools.split_calls(reply) if not as_text and "tool_calls" in self._source else (reply, [])
            losses[len(messages)] = loss
            call_ids = [f"{len(messages):05}{number:04}" for number in range(len(calls))]  # Mistral wants 9 characters
            fields = [{"id": id_, "type": "function", "function": call} for id_, call in zip(call_ids, calls)]
            messages.append({"role": "assistant", "content": words, **({"tool_calls": fields} if calls else {})})
        signatures = [] if as_text else [json.loads(tool) for tool in talk.tools]
        return Chat(self.jinja.escape(messages), self.jinja.escape(signatures), losses)

    # Finding the replies.

    def _render(self, chat: Chat, messages: Sequence[Message]) -> str:
        """A prompt, or else a conversation up to the end of its last reply."""
        is_prompt = messages[-1]["role"] != "assistant"
        try:
            text = self.jinja.render(messages, chat.tools, add_generation_prompt=is_prompt)
        except TemplateFailed as failure:
            raise BadRecord("the chat template refuses it", failure.cause) from None
        return text if is_prompt else text.removesuffix(self._frame.trailer)

    def _by_difference(self, chat: Chat, messages: Sequence[Message], index: int, text: str) -> tuple[int, int]:
        """The span of a reply in `text`, which is `messages` rendered: what changes if the reply has other words."""
        other = self._render(chat, [*messages[:index], REPLY, *messages[index + 1 :]])
        if other.count(REPLY["content"]) != 1:
            raise BadRecord("a reply cannot be found in the chat template's text")
        before, after = other.split(REPLY["content"])
        start = len(commonprefix([text, before]))
        end = max(start, len(text) - len(commonprefix([text[::-1], after[::-1]])))
        for token in self._unbreakable.finditer(text):
            start = token.start() if token.start() < start < token.end() else start
            end = token.end() if token.start() < end < token.end() else end

        lead, closing, _ = self._frame
        if text.endswith(lead, 0, start):
            start -= len(lead)
        return start, end + next(len(part) for part in (closing, closing.rstrip(), "") if text.startswith(part, end))

    def _earlier_reply(self, chat: Chat, messages: Sequence[Message], index: int, prompt: str) -> tuple[int, int]:
        """The span of a reply in a later prompt. Some templates write it otherwise there, as without its reasoning."""
        own_prompt = self._render(chat, messages[:index])
        through_reply = self._render(chat, messages[: index + 1])
        if through_reply.startswith(own_prompt) and prompt.startswith(through_reply):
            return len(own_prompt), len(through_reply)
        return self._by_difference(chat, messages, index, prompt)

    def _last_reply(self, chat: Chat, prompt: str) -> str:
        """What follows the `prompt`, with the token that ends it."""
        messages = chat.messages
        text = self._render(chat, messages)
        if text.startswith(prompt):
            reply = text.removeprefix(prompt)
        elif self.reply_start:
            raise BadRecord("a reply does not start with the think block that the chat template opens")
        else:  # Mistral's writes the system text only into a prompt
            reply = text[self._by_difference(chat, messages, len(messages) - 1, text)[0] :]

        names = [call["function"]["name"] for call in messages[-1].get("tool_calls", ())]
        parts = [*re.split("</?think>", messages[-1]["content"]), *names]
        if not all(_squeezed(part) in _squeezed(reply) for part in parts):
            raise BadRecord("the chat template leaves out a part of the last reply")
        if self.jinja.special_pattern.search(self._frame.closing):
            return reply
        return reply + self.end_token

    def pieces(self, talk: Conversation) -> Iterable[Piece]:
        chat = self._chat(talk)
        last = len(chat.messages) - 1
        history = chat.messages[:-1] if last in chat.losses else chat.messages
        prompt = self._render(chat, history)
        prompt_loss = self.template.loss_scale == "all"

        pieces = []
        done = 0
        for index, loss in chat.losses.items():
            has_loss = any(piece.loss for piece in self.template.weighted("", loss, last=False))
            if index == last or not (has_loss or prompt_loss):
                continue
            start, end = self._earlier_reply(chat, history, index, prompt)
            if start < done:
                raise BadRecord("a reply cannot be found in the chat template's text")
            pieces.append(Piece(prompt[done:start], prompt_loss))
            pieces += self.template.weighted(prompt[start:end], loss, last=False)
            done = end
        pieces.append(Piece(prompt[done:], prompt_loss))
        if last in chat.losses:
            pieces += self.template.weighted(self._last_reply(chat, prompt), chat.losses[last], last=True)
            pieces.append(Piece(self._frame.trailer, prompt_loss))
        return pieces

    def tokenize(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        texts = texts if self.escapes else [self.jinja.unescape(text) for text in texts]
        return encode_in_turn(self.jinja.encode, texts, barrier=self.end_token)

    def prompt_ids(self, talk: Conversation, as_trained: bool) -> list[int]:
        chat = self._chat(talk)
        return self.tokenize([self._render(chat, chat.messages)])[0].tolist()

    def trained_model(self) -> ModelFolder:
        return self.model.with_stop_id(self.end_id)
