"""Turns a row, in any of swift's dataset formats, into a conversation: a system prompt and rounds of chat."""

from __future__ import annotations

import ast
import contextlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from muse_sft.data.sources import BadRow

MESSAGES = ("messages", "conversation", "conversations")
SYSTEM = ("system", "system_prompt")
QUERY = ("query", "prompt", "input", "instruction", "question", "problem")
REPLY = (
    "response",
    "answer",
    "output",
    "targets",
    "target",
    "answer_key",
    "answers",
    "solution",
    "text",
    "completion",
    "content",
)
ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "bot": "assistant",
}
TOOL_ROLES = ("tool", "tool_call", "tool_response", "function_call", "observation")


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


def _first(row: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The value of the first of these columns that is not null."""
    for name in names:
        if row.get(name) is not None:
            return row[name]
    return None


def _as_list(value: Any, what: str) -> list[Any]:
    """A CSV or Parquet cell may hold a list as text: as JSON, or as pandas prints it."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(value, str):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value)
    if not isinstance(value, list | tuple):
        raise BadRow(f"{what} is not a list")
    return list(value)


def _item_messages(item: Any) -> list[Message]:
    """An item of a `messages` column is one message with a role, or a user's text with the assistant's reply."""
    if not isinstance(item, dict):
        raise BadRow("a message is not an object")
    role = _first(item, ("role", "from"))
    if role is not None:
        return [Message(role, _first(item, ("content", "value")), item.get("loss"))]
    if not item.keys() & {"user", "human"}:
        raise BadRow("a message has no role")
    query = _first(item, ("user", "human"))
    reply = _first(item, ("assistant", "gpt", "bot"))
    return [Message("user", query), Message("assistant", reply, item.get("loss"))]


def _number_as_text(value: Any) -> Any:
    """Any other value is returned as it is, and so is NaN, which is how pandas writes an empty cell."""
    is_nan = isinstance(value, float) and math.isnan(value)
    if type(value) in (int, float) and not is_nan:
        return str(value)
    return value


def _question_and_answer(row: Mapping[str, Any]) -> list[Message]:
    """The messages of a row that has columns for the query, the reply and perhaps a history."""
    if not row.keys() & set(REPLY):
        names = ", ".join(map(repr, list(row)[:8]))[:200]
        raise BadRow("no column of messages or replies", f"it has {names or 'none'}; --columns renames them")
    query = _number_as_text(_first(row, QUERY))
    if "instruction" in row and "input" in row:  # Alpaca's format
        parts = [_number_as_text(row[name]) for name in ("instruction", "input") if row[name] not in (None, "")]
        query = "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts
    reply = _first(row, REPLY)
    if isinstance(reply, list) and reply:  # several accepted answers
        reply = reply[0]

    messages = []
    for pair in _as_list(row.get("history") or [], "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow("history is not a list of pairs")
        messages += [Message("user", pair[0]), Message("assistant", pair[1])]
    if row.keys() & set(QUERY):
        messages.append(Message("user", query))
    messages.append(Message("assistant", _number_as_text(reply)))
    return messages


def _messages(row: Mapping[str, Any]) -> list[Message]:
    """The row's messages, not yet checked."""
    items = _first(row, MESSAGES)
    if items is not None:
        messages = []
        for item in _as_list(items, "messages"):
            messages += _item_messages(item)
        return messages
    if row.keys() & set(MESSAGES) and _first(row, REPLY) is None:  # the column is there, but null
        return []
    return _question_and_answer(row)


def _checked(message: Message) -> Message:
    """The message with its role as system, user or assistant. Raises BadRow."""
    role, content, loss = message
    if role in TOOL_ROLES:
        raise BadRow("tool messages are not implemented")
    if not isinstance(role, str) or role not in ROLES:
        raise BadRow("unknown role", repr(role)[:40])
    if not isinstance(content, str):
        raise BadRow("null content" if content is None else "content is not text", f"of the role {role}")
    if loss not in (None, True, False):
        raise BadRow("loss is not true or false", repr(loss)[:40])
    return Message(ROLES[role], content, None if loss is None else bool(loss))


def conversation(row: Mapping[str, Any]) -> Conversation:
    """Raises BadRow for a row that cannot be used. Neighbouring messages of one role are joined."""
    lower_case = {name.lower(): value for name, value in row.items()}
    row = {**lower_case, **row}  # a column that is already in lower case wins
    if row.get("tools"):
        raise BadRow("tool messages are not implemented")

    system: str | None = None
    rounds: list[Round] = []
    for message in _messages(row):
        role, content, loss = _checked(message)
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
        else:
            rounds[-1] = Round(last.query, last.reply + content, last.loss)
    if not rounds:
        raise BadRow("no messages")

    system_column = _first(row, SYSTEM)
    if system is None and system_column is not None:
        system = _checked(Message("system", system_column)).content
    return Conversation(system, rounds)
