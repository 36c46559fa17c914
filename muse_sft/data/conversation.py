"""Turns a row, in any of swift's dataset formats, into a conversation: a system prompt and rounds of chat."""

from __future__ import annotations

import ast
import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from muse_sft.data import columns
from muse_sft.data.columns import MESSAGES, QUERY, REPLY, SYSTEM, Fields, is_empty, plain_name
from muse_sft.data.sources import BadRow

ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "bot": "assistant",
}
TOOL_ROLES = ("tool", "tool_call", "tool_response", "function_call", "observation")
TRUTHS = {"true": True, "false": False}
NAMES_SHOWN = 8


class Message(NamedTuple):
    role: Any
    content: Any
    loss: Any = None


class Round(NamedTuple):
    """A user turn and the assistant's turn after it."""

    query: str
    reply: str | None = None  # only the last round may have none
    loss: bool | None = None  # whether to train on the reply; None leaves it to --loss_scale


class Conversation(NamedTuple):
    system: str | None
    rounds: list[Round]

    def as_messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        if self.system is not None:
            messages.append({"role": "system", "content": self.system})
        for query, reply, loss in self.rounds:
            messages.append({"role": "user", "content": query})
            if reply is not None:
                message: dict[str, Any] = {"role": "assistant", "content": reply}
                if loss is not None:
                    message["loss"] = loss
                messages.append(message)
        return messages


def _as_list(value: Any, what: str) -> list[Any]:
    """A CSV or Parquet cell may hold a list as text: as JSON, or as pandas prints it."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(value, str):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value)
    if not isinstance(value, list | tuple):
        raise BadRow(f"{what} is not a list")
    return list(value)


def _names(names: Any) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:NAMES_SHOWN])[:200]
    return f"{shown}, ..." if len(names) > NAMES_SHOWN else shown


def _truth(value: Any) -> Any:
    """`true` and `false` as text become booleans. Any other value is returned as it is."""
    return TRUTHS.get(plain_name(value), value) if isinstance(value, str) else value


def _loss(message: Fields) -> Any:
    """The message's `loss`. A weight of 0 means false; others than 0 and 1 are not implemented."""
    loss = _truth(message.take(("loss",), "loss"))
    for name in columns.WEIGHTS:
        weight = message.take((name,), "loss")
        if weight not in (None, 0, 1):
            raise BadRow(f"a message's {name} other than 0 or 1 is not implemented", repr(weight)[:40])
        if weight == 0:
            loss = False
    return loss


def _text(content: Any) -> Any:
    """Content that is a list of text parts, joined. Any other value is returned as it is."""
    if not isinstance(content, list) or not content:
        return content
    texts = []
    for part in content:
        text = Fields(part).peek("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise BadRow("content has a part that is not text")
        texts.append(text)
    return "".join(texts)


def _item_messages(item: Any, unused: dict[Any, None]) -> list[Message]:
    """An item of a `messages` column is one message with a role, or a user's text with the assistant's reply.

    The names of its other fields are added to `unused`.
    """
    if not isinstance(item, dict):
        raise BadRow("a message is not an object")
    fields = Fields(item)
    for name in columns.NOT_IMPLEMENTED:
        if not is_empty(fields.peek(name)):
            raise BadRow(f"a message's {name} is not implemented")
    role = fields.take(("role", "from"), "role")
    if role is not None:
        messages = [Message(role, fields.take(("content", "value"), "content"), _loss(fields))]
    elif fields.has(*columns.USER_TURN):
        query = fields.take(columns.USER_TURN, "content")
        reply = fields.take(columns.ASSISTANT_TURN, "content")
        messages = [Message("user", query), Message("assistant", reply, _loss(fields))]
    else:
        raise BadRow("a message has no role")
    unused.update(dict.fromkeys(fields.unused()))
    return messages


def _number_as_text(value: Any) -> Any:
    """Any other value is returned as it is, and so is NaN, which is how pandas writes an empty cell."""
    is_nan = isinstance(value, float) and math.isnan(value)
    if type(value) in (int, float) and not is_nan:
        return str(value)
    return value


def _is_message_list(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and Fields(value[0]).has("role", "from")


def _query(row: Fields) -> Any:
    if not (row.has("instruction") and row.has("input")):
        return _number_as_text(row.take(QUERY, "the prompt"))
    # Alpaca's format.
    values = [row.take((name,), "the prompt") for name in ("instruction", "input")]
    parts = [_number_as_text(value) for value in values if value not in (None, "")]
    if not all(isinstance(part, str) for part in parts):
        raise BadRow("content is not text", "of the role user")
    return "\n".join(parts)


def _require_whole_prompt(row: Fields, query: Any) -> None:
    """Refuses a row whose reply would be learnt without the text that it answers."""
    is_plain_text = all(plain_name(name) in columns.PLAIN_TEXT for name, use in row.used.items() if use == "the reply")
    for name, value in row.unused().items():
        if not isinstance(value, str):
            continue
        advice = f"{name!r} is not used; --columns can rename it, or leave it out by the name {columns.LEFT_OUT}"
        if query is None and not is_plain_text and plain_name(name) not in columns.LABELS:
            raise BadRow("a reply without a column of prompts", advice)
        if isinstance(query, str) and plain_name(name) in columns.PASSAGES and value not in query:
            raise BadRow("a second column of prompts", advice)


def _question_and_answer(row: Fields, unused: dict[Any, None]) -> list[Message]:
    """The messages of a row that has columns for the query, the reply and perhaps a history."""
    if not row.has(*REPLY):
        if row.has(*columns.USER_TURN) and row.has(*columns.ASSISTANT_TURN):
            query = _number_as_text(row.take(columns.USER_TURN, "the prompt"))
            reply = _number_as_text(row.take(columns.ASSISTANT_TURN, "the reply"))
            return [Message("user", query), Message("assistant", reply)]
        names = _names(row.values) or "none"
        raise BadRow("no column of messages or replies", f"it has {names}; --columns renames them")
    query = _query(row)
    reply = row.take(REPLY, "the reply")
    if _is_message_list(query) and _is_message_list(reply):  # TRL's prompt and completion
        return [message for item in query + reply for message in _item_messages(item, unused)]
    if isinstance(reply, list) and reply and not isinstance(reply[0], dict):  # several accepted answers
        reply = reply[0]

    messages = []
    history = row.take(("history",), "the history")
    for pair in [] if is_empty(history) else _as_list(history, "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow("history is not a list of pairs")
        messages += [Message("user", pair[0]), Message("assistant", pair[1])]
    if row.has(*QUERY):
        messages.append(Message("user", query))
    _require_whole_prompt(row, query)
    messages.append(Message("assistant", _number_as_text(reply)))
    return messages


def _messages(row: Fields, unused: dict[Any, None]) -> list[Message]:
    """The row's messages, not yet checked."""
    items = row.take(MESSAGES, "the messages")
    if items is not None:
        return [message for item in _as_list(items, "messages") for message in _item_messages(item, unused)]
    if row.has(*MESSAGES) and all(row.peek(name) is None for name in REPLY):  # the column is there, but null
        return []
    return _question_and_answer(row, unused)


def _checked(message: Message) -> Message:
    """The message with its role as system, user or assistant. Raises BadRow."""
    role = plain_name(message.role)
    if role in TOOL_ROLES:
        raise BadRow("tool messages are not implemented")
    if role not in ROLES:
        raise BadRow("unknown role", repr(message.role)[:40])
    content = _text(message.content)
    if not isinstance(content, str):
        raise BadRow("null content" if content is None else "content is not text", f"of the role {role}")
    if message.loss not in (None, True, False):
        raise BadRow("loss is not true or false", repr(message.loss)[:40])
    return Message(ROLES[role], content, None if message.loss is None else bool(message.loss))


def _joined(messages: list[Message]) -> Conversation:
    """Neighbouring messages of one role are joined."""
    system: str | None = None
    rounds: list[Round] = []
    for role, content, loss in map(_checked, messages):
        if role == "system":
            if rounds:
                raise BadRow("a system message is not the first")
            system = (system or "") + content
            continue
        if not rounds or (role == "user" and rounds[-1].reply is not None):
            rounds.append(Round(""))
        last = rounds[-1]
        if role == "user":
            rounds[-1] = Round(last.query + content)
        elif last.reply is None:
            rounds[-1] = Round(last.query, content, loss)
        elif (loss is False) != (last.loss is False):
            raise BadRow("two replies in a row differ in loss")
        else:
            rounds[-1] = Round(last.query, last.reply + content, last.loss)
    if not rounds:
        raise BadRow("no messages")
    return Conversation(system, rounds)


def read_row(values: Mapping[str, Any]) -> tuple[Conversation, list[str]]:
    """The row's conversation, and remarks on which columns became what and what was not used. Raises BadRow."""
    row = Fields(values)
    if not is_empty(row.peek("tools")):
        raise BadRow("tool messages are not implemented")
    if _truth(row.peek("label")) is False:
        raise BadRow("label is false, which marks a reply as bad")
    system = row.take(SYSTEM, "the system text")
    unused_fields: dict[Any, None] = {}
    talk = _joined(_messages(row, unused_fields))
    if system is not None and talk.system is None:
        talk = talk._replace(system=_checked(Message("system", system)).content)
    elif system not in (None, talk.system):  # a system message wins over the column
        row.used = {name: use for name, use in row.used.items() if use != "the system text"}

    remarks = []
    if "the reply" in row.used.values():
        remarks.append("read with " + ", ".join(f"{name!r} as {use}" for name, use in row.used.items()))
    if row.unused():
        remarks.append(f"with columns that are not used: {_names(row.unused())}")
    if unused_fields:
        remarks.append(f"with fields of messages that are not used: {_names(unused_fields)}")
    return talk, remarks


def conversation(row: Mapping[str, Any]) -> Conversation:
    """Raises BadRow for a row that cannot be used."""
    return read_row(row)[0]
