"""From the columns of a row, in any of swift's shapes, to a system text and rounds."""

from __future__ import annotations

import ast
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from muse_sft.records import BadRow

MESSAGES = ("messages", "conversation", "conversations")
SYSTEM = ("system", "system_prompt")
QUERY = ("query", "prompt", "input", "instruction", "question", "problem")
REPLY = (
    *("response", "answer", "output", "targets", "target", "answer_key"),
    *("answers", "solution", "text", "completion", "content"),
)
ROLES = {"system": "system", "user": "user", "human": "user"} | dict.fromkeys(("assistant", "gpt", "bot"), "assistant")
TOOL_ROLES = ("tool", "tool_call", "tool_response", "function_call", "observation")


class Message(NamedTuple):
    role: Any
    content: Any
    loss: Any = None


class Round(NamedTuple):
    query: str
    reply: str | None = None  # only the last round may have none
    loss: bool | None = None  # the reply's own wish


class Conversation(NamedTuple):
    system: str | None
    rounds: list[Round]

    def as_messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [] if self.system is None else [{"role": "system", "content": self.system}]
        for query, reply, loss in self.rounds:
            messages.append({"role": "user", "content": query})
            if reply is not None:
                messages.append({"role": "assistant", "content": reply} | ({} if loss is None else {"loss": loss}))
        return messages


def _first(row: Mapping[str, Any], names: Iterable[str]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def _listed(value: Any, what: str) -> list[Any]:
    """A table's cell holds a list as text: as JSON, or as pandas prints it."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(value) if isinstance(value, str) else value
    if not isinstance(value, list | tuple):
        raise BadRow(f"{what} is not a list")
    return list(value)


def _item(item: Any) -> list[Message]:
    if not isinstance(item, dict):
        raise BadRow("a message is not an object")
    if (role := _first(item, ("role", "from"))) is not None:
        return [Message(role, _first(item, ("content", "value")), item.get("loss"))]
    if not item.keys() & {"user", "human"}:
        raise BadRow("a message has no role")
    reply = _first(item, ("assistant", "gpt", "bot"))
    return [Message("user", _first(item, ("user", "human"))), Message("assistant", reply, item.get("loss"))]


def _cell(value: Any) -> Any:
    return str(value) if type(value) in (int, float) and value == value else value


def _question_and_answer(row: Mapping[str, Any]) -> list[Message]:
    if not row.keys() & set(REPLY):
        names = ", ".join(map(repr, list(row)[:8]))[:200]
        raise BadRow("no column of messages or replies", f"it has {names or 'none'}; --columns renames them")
    query, reply = _cell(_first(row, QUERY)), _first(row, REPLY)
    if "instruction" in row and "input" in row:
        parts = [_cell(row[name]) for name in ("instruction", "input") if row[name] not in (None, "")]
        query = "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts
    messages = []
    for pair in _listed(row.get("history") or [], "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow("history is not a list of pairs")
        messages += [Message("user", pair[0]), Message("assistant", pair[1])]
    if row.keys() & set(QUERY):
        messages.append(Message("user", query))
    return [*messages, Message("assistant", _cell(reply[0] if isinstance(reply, list) and reply else reply))]


def _checked(message: Message) -> Message:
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
    """Raises BadRow. Neighbouring messages of one role are joined."""
    row = {name.lower(): value for name, value in row.items()} | dict(row)
    if row.get("tools"):
        raise BadRow("tool messages are not implemented")
    if (items := _first(row, MESSAGES)) is not None:
        messages = [message for item in _listed(items, "messages") for message in _item(item)]
    else:
        messages = [] if row.keys() & set(MESSAGES) and _first(row, REPLY) is None else _question_and_answer(row)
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
        query, reply, wish = rounds[-1]
        if role == "user":
            rounds[-1] = Round(query + content)
        else:
            rounds[-1] = Round(query, (reply or "") + content, loss if reply is None else wish)
    if not rounds:
        raise BadRow("no messages")
    if system is None and (column := _first(row, SYSTEM)) is not None:
        system = _checked(Message("system", column)).content
    return Conversation(system, rounds)
