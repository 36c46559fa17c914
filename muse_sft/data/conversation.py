"""Turns a row, in any of swift's dataset formats, into a conversation: a system prompt and rounds of chat."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from common.data.records import BadRecord, plain_name
from common.io.text import LONE_SURROGATE
from muse_sft.data import columns, tools
from muse_sft.data.columns import MESSAGES, QUERY, REPLY, SYSTEM, Fields, is_empty

ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "bot": "assistant",
}
CALL_ROLES = ("tool_call", "function_call", "function-call")
RESULT_ROLES = ("tool", "tool_response", "function", "function_response", "function-response", "observation")
TOOL_ROLES = (*CALL_ROLES, *RESULT_ROLES)
MAX_WEIGHT = 1e6
TRUTHS = {"true": True, "false": False}
NAMES_SHOWN = 8


class Message(NamedTuple):
    role: Any
    content: Any
    loss: Any = None


class Round(NamedTuple):
    """A user turn and the assistant's turn after it. Calls of tools are part of a reply, and results are a query."""

    query: str
    reply: str | None = None  # none in the last round, or where a user's turn and a tool's follow each other
    loss: bool | float | None = None  # whether to train on the reply, or its weight; None leaves it to --loss_scale


@dataclass(frozen=True)
class Conversation:
    system: str | None
    rounds: list[Round]
    tools: tuple[str, ...] = ()  # a line of JSON for each tool that the model may call

    @property
    def texts(self) -> list[str]:
        return [self.system or "", *(text for turn in self.rounds for text in (turn.query, turn.reply or ""))]

    def as_messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        if self.system is not None:
            messages.append({"role": "system", "content": self.system})
        for query, reply, loss in self.rounds:
            messages.append({"role": "user", "content": query})
            if reply is not None:
                message: dict[str, Any] = {"role": "assistant", "content": reply}
                if loss is not None:
                    message["loss" if isinstance(loss, bool) else "loss_scale"] = loss
                messages.append(message)
        return messages


def _as_list(value: Any, what: str) -> list[Any]:
    value = tools.parsed(value)
    if not isinstance(value, list | tuple):
        raise BadRecord(f"{what} is not a list")
    return list(value)


def _names(names: Any) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:NAMES_SHOWN])[:200]
    return f"{shown}, ..." if len(names) > NAMES_SHOWN else shown


def _truth(value: Any) -> Any:
    """`true` and `false` as text become booleans. Any other value is returned as it is."""
    return TRUTHS.get(plain_name(value), value) if isinstance(value, str) else value


def _loss(message: Fields) -> bool | float | None:
    """The message's `loss`, or else its weight. A weight of 0 means false, and one of 1 says nothing."""
    loss = _truth(message.take(("loss",), "loss"))
    if loss not in (None, True, False):
        raise BadRecord("loss is not true or false", repr(loss)[:40])
    if loss is not None:
        loss = bool(loss)
    for name in columns.WEIGHTS:
        weight = message.take((name,), "loss")
        if weight in (None, 1):
            continue
        if not isinstance(weight, int | float) or not 0 <= weight <= MAX_WEIGHT:
            raise BadRecord(f"a message's {name} is not a number from 0 to {MAX_WEIGHT:,.0f}", repr(weight)[:40])
        loss = False if weight == 0 or loss is False else float(weight)
    return loss


def _text(content: Any) -> Any:
    """Content that is a list of text parts, joined. Any other value is returned as it is."""
    if not isinstance(content, list) or not content:
        return content
    texts = []
    for part in content:
        text = Fields(part).peek("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise BadRecord("content has a part that is not text")
        texts.append(text)
    return "".join(texts)


def _first_filled(fields: Fields, names: tuple[str, ...]) -> Any:
    filled = tuple(name for name in names if not is_empty(fields.peek(name)))
    return fields.take(filled, "content")


def _content(role: str, fields: Fields) -> Any:
    """A message's content. A reply's reasoning stands before it as a think block, and its calls of tools after it."""
    content = fields.take(("content", "value"), "content")
    if role in RESULT_ROLES:  # a result is paired with its call by its place
        fields.take(("tool_call_id",), "the call")
        fields.take(("name",), "the call")
    reasoning = _first_filled(fields, columns.REASONING)
    calls = _first_filled(fields, columns.CALLS)
    if reasoning is None and calls is None:
        return content
    if ROLES.get(role) != "assistant":
        raise BadRecord("reasoning or tool_calls in a message that is not the assistant's")

    text = _text(content or "")
    if not isinstance(text, str) or not isinstance(reasoning, str | None):
        raise BadRecord("content is not text", f"of the role {role}")
    if reasoning is not None:
        if "</think>" in text:
            raise BadRecord("a reply has both reasoning_content and a think block")
        text = "<think>\n" + reasoning.strip("\n") + "\n</think>\n\n" + text.lstrip("\n")
    if calls is not None:
        text += tools.calls_text(calls)
    return text


def _item_messages(item: Any, unused: dict[Any, None]) -> list[Message]:
    """An item of a `messages` column is one message with a role, or a user's text with the assistant's reply.

    The names of its other fields are added to `unused`.
    """
    if not isinstance(item, dict):
        raise BadRecord("a message is not an object")
    fields = Fields(item)
    role = fields.take(("role", "from"), "role")
    if role is not None:
        messages = [Message(role, _content(plain_name(role), fields), _loss(fields))]
    elif fields.has(*columns.USER_TURN):
        query = fields.take(columns.USER_TURN, "content")
        reply = fields.take(columns.ASSISTANT_TURN, "content")
        messages = [Message("user", query), Message("assistant", reply, _loss(fields))]
        if _first_filled(fields, (*columns.REASONING, *columns.CALLS)) is not None:
            raise BadRecord("reasoning or tool_calls in a message without a role")
    else:
        raise BadRecord("a message has no role")
    unused.update(dict.fromkeys(fields.unused()))
    return messages


def _all_messages(items: list[Any], unused: dict[Any, None]) -> list[Message]:
    return [message for item in tools.results_in_call_order(items) for message in _item_messages(item, unused)]


def _number_as_text(value: Any) -> Any:
    """Any other value is returned as it is, and so is NaN, which is how pandas writes an empty cell."""
    is_nan = isinstance(value, float) and math.isnan(value)
    if type(value) in (int, float) and not is_nan:
        return str(value)
    return value


def is_message_list(value: Any) -> bool:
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
        raise BadRecord("content is not text", "of the role user")
    return "\n".join(parts)


def _require_whole_prompt(row: Fields, query: Any) -> None:
    """Refuses a row whose reply would be learnt without the text that it answers."""
    is_plain_text = all(plain_name(name) in columns.PLAIN_TEXT for name, use in row.used.items() if use == "the reply")
    for name, value in row.unused().items():
        if not isinstance(value, str):
            continue
        advice = f"{name!r} is not used; --columns can rename it, or leave it out by the name {columns.LEFT_OUT}"
        if query is None and not is_plain_text and plain_name(name) not in columns.LABELS:
            raise BadRecord("a reply without a column of prompts", advice)
        if isinstance(query, str) and plain_name(name) in columns.PASSAGES and value not in query:
            raise BadRecord("a second column of prompts", advice)


def _question_and_answer(row: Fields, unused: dict[Any, None]) -> list[Message]:
    """The messages of a row that has columns for the query, the reply and perhaps a history."""
    if not row.has(*REPLY):
        if row.has(*columns.USER_TURN) and row.has(*columns.ASSISTANT_TURN):
            query = _number_as_text(row.take(columns.USER_TURN, "the prompt"))
            reply = _number_as_text(row.take(columns.ASSISTANT_TURN, "the reply"))
            return [Message("user", query), Message("assistant", reply)]
        if row.has("chosen") and row.has("rejected"):
            raise BadRecord("a pair of replies", "muse_sft.rlhf trains on those; --columns can make one the response")
        names = _names(row.values) or "none"
        raise BadRecord("no column of messages or replies", f"it has {names}; --columns renames them")
    query = _query(row)
    reply = row.take(REPLY, "the reply")
    if is_message_list(query) and is_message_list(reply):  # TRL's prompt and completion
        return _all_messages(query + reply, unused)
    if isinstance(reply, list) and reply and not isinstance(reply[0], dict):  # several accepted answers
        reply = reply[0]

    messages = []
    history = row.take(("history",), "the history")
    for pair in [] if is_empty(history) else _as_list(history, "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRecord("history is not a list of pairs")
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
        return _all_messages(_as_list(items, "messages"), unused)
    if row.has(*MESSAGES) and all(row.peek(name) is None for name in REPLY):  # the column is there, but null
        return []
    return _question_and_answer(row, unused)


def _checked(message: Message) -> Message:
    """The message as text, with its role as system, user, assistant, call or result. Raises BadRecord."""
    role = plain_name(message.role)
    content = message.content
    if role not in ROLES and role not in TOOL_ROLES:
        raise BadRecord("unknown role", repr(message.role)[:40])
    if content is None:
        raise BadRecord("null content", f"of the role {role}")
    if role in CALL_ROLES:
        return Message("call", tools.calls_text(content), message.loss)
    if role in RESULT_ROLES:
        return Message("result", tools.result_text(_text(content) if _is_text_parts(content) else content))
    content = _text(content)
    if not isinstance(content, str):
        raise BadRecord("content is not text", f"of the role {role}")
    return Message(ROLES[role], content, message.loss)


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _weight(loss: bool | float | None) -> float:
    return 1.0 if loss is None else float(loss)


def _with_reply(last: Round, text: str, loss: bool | float | None) -> Round:
    if last.reply is None:
        return Round(last.query, text, loss)
    if _weight(loss) != _weight(last.loss):
        raise BadRecord("two replies in a row differ in loss")
    return Round(last.query, last.reply + text, last.loss)


def _joined(messages: list[Message]) -> Conversation:
    """Neighbouring messages of one role are joined: calls and results with a newline, and others with nothing."""
    system: str | None = None
    rounds: list[Round] = []
    previous_role = None
    for role, content, loss in map(_checked, messages):
        continues = role == previous_role
        if continues and role in ("call", "result"):
            content = "\n" + content
        if role == "system":
            if rounds:
                raise BadRecord("a system message is not the first")
            system = (system or "") + content
        elif role in ("assistant", "call"):
            last = rounds.pop() if rounds else Round("")
            rounds.append(_with_reply(last, content, loss))
        elif role == "result" and not rounds:
            raise BadRecord("a tool's result is the first message")
        elif role == "result" and "Action Input:" in (rounds[-1].reply or ""):
            raise BadRecord("a call in ReAct's format is not implemented", "give it the role tool_call")
        elif continues:
            rounds[-1] = Round(rounds[-1].query + content)
        else:
            rounds.append(Round(content))
        previous_role = role
    if not rounds:
        raise BadRecord("no messages")
    return Conversation(system, rounds)


def _through_last_query(messages: list[Message]) -> list[Message]:
    queries = [at for at, message in enumerate(messages) if ROLES.get(plain_name(message.role)) == "user"]
    return messages[: max(queries, default=-1) + 1]


def read_row(
    values: Mapping[str, Any], ending: Sequence[Any] = (), replaces_reply: bool = False
) -> tuple[Conversation, list[str]]:
    """The row's conversation, and remarks on which columns became what and what was not used. Raises BadRecord.

    The messages of `ending` follow the row's own, or with `replaces_reply` those up to the user's last one.
    """
    row = Fields(values)
    signatures = tools.signatures(row.take(("tools", "functions"), "the tools"))
    if _truth(row.peek("label")) is False:
        raise BadRecord("label is false, which marks a reply as bad")
    if row.has("audio_codec"):  # muse_sft.prepare's notes on a song
        row.take(("audio_codec",), "a note")
        row.take(("recording",), "a note")
    system = row.take(SYSTEM, "the system text")
    unused_fields: dict[Any, None] = {}
    messages = _messages(row, unused_fields)
    if replaces_reply:
        messages = _through_last_query(messages)
    talk = _joined(messages + _all_messages(list(ending), unused_fields))
    if system is not None and talk.system is None:
        talk = Conversation(_checked(Message("system", system)).content, talk.rounds)
    elif system not in (None, talk.system):  # a system message wins over the column
        row.used = {name: use for name, use in row.used.items() if use != "the system text"}

    if any(LONE_SURROGATE.search(text) for text in (*talk.texts, *signatures)):  # from JSON inside a cell
        raise BadRecord("a \\u escape is half of a character")

    remarks = []
    if "the reply" in row.used.values():
        remarks.append("read with " + ", ".join(f"{name!r} as {use}" for name, use in row.used.items()))
    if row.unused():
        remarks.append(f"with columns that are not used: {_names(row.unused())}")
    if unused_fields:
        remarks.append(f"with fields of messages that are not used: {_names(unused_fields)}")
    return replace(talk, tools=signatures), remarks


def conversation(row: Mapping[str, Any]) -> Conversation:
    """Raises BadRecord for a row that cannot be used."""
    return read_row(row)[0]
