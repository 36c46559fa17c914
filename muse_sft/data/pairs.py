"""Preference pairs: one prompt with a chosen and a rejected reply, from swift's rows or TRL's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from common.data.records import BadRecord, plain_name
from muse_sft.data import tools
from muse_sft.data.columns import MESSAGES, PAIR, QUERY, REPLY, Fields
from muse_sft.data.conversation import ROLES, Conversation, is_message_list
from muse_sft.data.tokenizer import Encoder, Row, TextEncoder

Reading = tuple[Conversation, list[str]]  # with the remarks on its columns


class Pair(NamedTuple):
    """Both conversations, tokenised. A reply is tokenised apart from its prompt, so both have the same prompt ids."""

    chosen: Row
    rejected: Row

    @property
    def longest(self) -> int:
        return max(len(row.ids) for row in self)

    @property
    def shared(self) -> int:
        """The number of ids with which both start."""
        length = min(len(row.ids) for row in self)
        return int(np.cumprod(self.chosen.ids[:length] == self.rejected.ids[:length]).sum())

    @property
    def has_labels(self) -> bool:
        return all((row.labels >= 0).any() for row in self)

    @property
    def is_equal(self) -> bool:
        return np.array_equal(self.chosen.ids, self.rejected.ids)

    def cut(self, limit: int, strategy: str) -> Pair | None:
        """The pair within `limit` tokens a side, or None if that would cut a reply away, or all that tells them apart.

        From the left, both sides lose the same tokens of the prompt.
        """
        excess = self.longest - limit
        if excess <= 0:
            return self
        if strategy == "delete" or (strategy == "left" and excess >= min(self.shared, *map(_last_reply_start, self))):
            return None
        kept = slice(excess, None) if strategy == "left" else slice(limit)
        pair = Pair(*(Row(row.ids[kept], row.loss[kept]) for row in self))
        return pair if pair.has_labels and not pair.is_equal else None


def _last_reply_start(row: Row) -> int:
    starts = np.diff((row.labels >= 0).astype(np.int8)) == 1
    return int(np.flatnonzero(starts)[-1]) + 1


def _as_messages(value: Any) -> list[Any] | None:
    """One message or several, also as the text of a cell. None for anything else."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = tools.parsed(value)
    items = [value] if isinstance(value, dict) else value
    return items if is_message_list(items) else None


def _reply(value: Any, column: str) -> list[Any]:
    if value is None:
        raise BadRecord(f"{column} is empty")
    return _as_messages(value) or [{"role": "assistant", "content": str(value) if type(value) is int else value}]


def _without(values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if plain_name(name) not in names}


def _whole(encoder: Encoder, rest: Mapping[str, Any], messages: Any) -> Reading:
    return encoder.read(_without(rest, (*MESSAGES, *QUERY)) | {"messages": messages})


def _trl_side(encoder: Encoder, rest: Mapping[str, Any], reply: list[Any]) -> Reading:
    """The prompt is a column of text or of messages, or else the reply's own first messages."""
    row = Fields(rest)
    prompt = _as_messages(row.peek("prompt"))
    first = Fields(reply[0])
    opens_a_chat = ROLES.get(plain_name(first.peek("role") or first.peek("from"))) in ("system", "user")
    if opens_a_chat and (not prompt or reply[: len(prompt)] == prompt):
        return _whole(encoder, rest, reply)
    if prompt:
        return _whole(encoder, rest, prompt + reply)
    if any(row.peek(name) is not None for name in MESSAGES):
        return encoder.read(rest, ending=reply)
    talk, remarks = encoder.read(_without(rest, REPLY) | {"response": ""}, ending=reply)
    return talk, [
        remark.replace("'response' as the reply", "'chosen' and 'rejected' as the replies") for remark in remarks
    ]


def _trl_sides(encoder: Encoder, row: Fields, rest: dict[str, Any]) -> list[Reading]:
    chosen, rejected = row.peek("chosen"), row.peek("rejected")
    are_texts = isinstance(chosen, str) and isinstance(rejected, str)
    if are_texts and isinstance(encoder, TextEncoder) and not row.has(*QUERY, *MESSAGES):
        prompt = re.sub(r"\s\S*\Z", "", commonprefix([chosen, rejected]))  # whole texts: the words that both start with
        rest = rest | {"prompt": prompt}
        chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
    return [_trl_side(encoder, rest, _reply(chosen, "chosen")), _trl_side(encoder, rest, _reply(rejected, "rejected"))]


def _require_one_prompt(chosen: Conversation, rejected: Conversation) -> None:
    if any(talk.rounds[-1].reply is None for talk in (chosen, rejected)):
        raise BadRecord("a side of the pair does not end in a reply")
    if not chosen.rounds[0].query and len(chosen.rounds) == 1:
        raise BadRecord(
            "a pair without a prompt", "--columns can name it, and --use_chat_template false reads whole texts"
        )
    parting = next((turns for turns in zip(chosen.rounds, rejected.rounds) if turns[0][:2] != turns[1][:2]), None)
    if chosen.system != rejected.system or (parting and parting[0].query != parting[1].query):
        raise BadRecord("the chosen and the rejected side have different prompts")


def read_pair(encoder: Encoder, values: Mapping[str, Any]) -> tuple[Conversation, Conversation, list[str]]:
    """A row's chosen and rejected conversation, and remarks on its columns. Raises BadRecord."""
    row = Fields(values)
    rest = _without(values, PAIR)
    if row.peek("rejected_messages") is not None:
        sides = [encoder.read(rest), _whole(encoder, rest, row.peek("rejected_messages"))]
    elif row.peek("rejected_response") is not None:
        reply = _reply(row.peek("rejected_response"), "rejected_response")
        sides = [encoder.read(rest), encoder.read(rest, ending=reply, replaces_reply=True)]
    elif row.has("chosen") and row.has("rejected"):
        sides = _trl_sides(encoder, row, rest)
    else:
        raise BadRecord("no rejected reply", "a pair has rejected_response, or chosen and rejected; --columns renames")
    (chosen, remarks), (rejected, _) = sides
    _require_one_prompt(chosen, rejected)
    return chosen, rejected, remarks


def encode_pair(encoder: Encoder, chosen: Conversation, rejected: Conversation) -> Pair:
    """Raises BadRecord for a pair from which nothing can be learnt."""
    pair = Pair(encoder.row(chosen), encoder.row(rejected))
    if pair.is_equal:
        raise BadRecord("the chosen and the rejected reply are equal")
    if any(row.weighted for row in pair):
        raise BadRecord("a message of a pair has a weight, which is not implemented")
    if not pair.has_labels:
        raise BadRecord("a side of the pair has no labelled token")
    return pair
