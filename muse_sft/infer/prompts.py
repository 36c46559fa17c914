"""Songs to generate: their files, and the context that each section is generated from."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import convert
from common.data.records import BadRecord, json_records
from common.io.text import parse_json, read_lines
from common.models.hf_folder import ModelFolder
from common.models.model_folder import recorded_args
from muse_sft.data.columns import KNOWN
from muse_sft.data.conversation import RESULT_ROLES, ROLES, conversation
from muse_sft.data.opening import default_template, new_encoder
from muse_sft.data.serving import start_token
from muse_sft.data.template import PLAIN, Template
from muse_sft.data.tokenizer import Encoder

UPSTREAM_FAILURE = "__VLLM_FAIL__"
Song = dict[str, Any]


def is_slot(message: dict[str, Any]) -> bool:
    """Whether this is an assistant message, which generation fills."""
    return ROLES.get(message["role"]) == "assistant"


def blank(song: Song) -> Song:
    """The song with empty slots. A last user message gets a slot too."""
    messages = [message | {"content": ""} if is_slot(message) else message for message in song["messages"]]
    if not is_slot(messages[-1]):
        messages.append({"role": "assistant", "content": ""})
    return song | {"messages": messages}


def _checked(song: Any) -> Song:
    messages = song.get("messages") if isinstance(song, dict) else None
    if not isinstance(messages, list) or not messages:
        raise BadRecord("no list of messages")
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages):
        raise BadRecord("a message has no role")
    conversation(blank(song))  # raises if the roles or contents are malformed
    return song


def read_songs(path: Path, encoding: str) -> Iterator[tuple[int, Song]]:
    """Each song with its line number. The mark that Muse's script puts before a failed song is skipped."""
    for record in json_records(path, encoding, KNOWN):
        try:
            text = record.content
            if isinstance(text, str) and text.startswith(UPSTREAM_FAILURE):
                record = record._replace(content=text.removeprefix(UPSTREAM_FAILURE))
            yield record.line, _checked(record.columns())
        except BadRecord as bad:
            raise UserError(f"{path}:{record.line}: {bad}.") from None


def finished_songs(path: Path, wanted: Sequence[Song], was_begun: bool) -> dict[int, Song]:
    """The songs that an earlier start wrote to `path`, by their index in `wanted`.

    Only in a file that `was_begun` by this command may the last line be one that a kill cut short.
    """
    if not path.exists():
        return {}
    indices: dict[str, deque[int]] = defaultdict(deque)  # the same request may be there several times
    for index, song in enumerate(wanted):
        indices[json.dumps(song, sort_keys=True)].append(index)
    done = {}
    for number, line in read_lines(path):
        try:
            song = _checked(parse_json(line, path, number))
        except (UserError, BadRecord):
            was_cut_short = line.startswith("{") and not line.endswith("\n") and was_begun
            if line.strip() and not was_cut_short and not line.startswith(UPSTREAM_FAILURE):
                raise UserError(f"{path}:{number}: this is not a song. Choose another --output_dir.") from None
            if line.strip():
                log.note(f"{path}:{number}: this song failed or was cut short, and is generated again.")
            continue
        free = indices[json.dumps(blank(song), sort_keys=True)]
        if not free:
            raise UserError(f"{path}:{number}: this song is not in --input_path. Choose another --output_dir.")
        done[free.popleft()] = song
    return done


@dataclass(frozen=True)
class Prompter:
    """Builds prompts: laid out as in training if `trained`, or else as by the model's Jinja template."""

    encoder: Encoder
    trained: bool

    @staticmethod
    def of(model: ModelFolder, history: str = "auto") -> Prompter:
        args = recorded_args(model)

        def recorded(key: str, kind: Any, default: Any) -> Any:
            return convert(args.get(key, default), kind, f"{(model.adapter or model.path) / 'args.json'}: {key}")

        only_continues = not recorded("use_chat_template", bool, True) and not model.chat_template
        name = PLAIN if only_continues else default_template(model)
        start = start_token(model, name)
        trained = history == "trained" or (history == "auto" and "add_non_thinking_prefix" in args)
        if not trained:
            return Prompter(
                new_encoder(model, Template(name, think=False, layout="model", start_token=start)), trained=False
            )
        system = recorded("system", str | None, None)
        think = recorded("add_non_thinking_prefix", bool, True)
        loss_scale = recorded("loss_scale", str, "default")
        template = Template(name, system, loss_scale, think, recorded("chat_layout", str, "swift"), start)
        control_tokens = recorded("control_tokens", str, "text")
        return Prompter(new_encoder(model, template, control_tokens), trained=True)

    @property
    def reply_start(self) -> str:
        """The text with which each reply begins, and which the prompt already holds."""
        return self.encoder.reply_start

    def prompt(self, song: Song, messages: Sequence[dict[str, Any]]) -> list[int]:
        """The ids before the reply that follows `messages`."""
        opened = list(messages)
        if not opened or opened[-1]["role"] not in RESULT_ROLES:
            opened.append({"role": "user", "content": ""})  # joins a last user message, or else opens a round
        talk = conversation(song | {"messages": opened})
        try:
            return self.encoder.prompt_ids(talk, self.trained)
        except BadRecord as bad:
            raise UserError(f"{self.encoder.model.path} cannot be given this prompt: {bad}.") from None
