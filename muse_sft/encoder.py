"""Conversations to token ids and labels."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from common.errors import UserError
from common.files import user_path
from common.text import read_text
from muse_sft.conversation import Conversation, conversation
from muse_sft.flags import DataFlags, json_flag
from muse_sft.folder import ModelFolder
from muse_sft.music import CODE, MARKERS
from muse_sft.records import Record
from muse_sft.template import FORMATS, MODEL_TYPES, Control, Piece, Template

IGNORED = -100
NEW_TOKEN_MULTIPLE = 128  # swift rounds a grown vocabulary up to this


class Row(NamedTuple):
    ids: NDArray[np.int32]
    loss: NDArray[np.bool_]

    def cut(self, length: int, strategy: str) -> Row:
        kept = slice(-length, None) if strategy == "left" else slice(length)
        return Row(self.ids[kept], self.loss[kept])

    @property
    def labels(self) -> NDArray[np.int32]:
        """In line with the ids, as swift has them. Nothing predicts the first token."""
        labels = np.where(self.loss, self.ids, np.int32(IGNORED))
        labels[0] = IGNORED
        return labels


class Encoder:
    """A model's tokenizer with a template. Control tokens are its special tokens, except the music's."""

    def __init__(
        self, model: ModelFolder, template: Template, control_tokens: str = "text", columns: str | None = None
    ) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the work is spread over forked processes instead
        self.model, self.template, self.renames = model, template, json_flag("columns", columns)
        if not all(isinstance(name, str) for name in self.renames.values()):
            raise UserError(f"--columns is {columns}, but must map each old name to a new name.")
        self.tokenizer = tokenizer = model.tokenizer()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        added = tokenizer.get_added_tokens_decoder()
        music = {at: token for at, token in added.items() if CODE.fullmatch(token.content) or token.content in MARKERS}
        if any(token.special for token in music.values()):
            self.tokenizer = tokenizer = _with_ordinary(tokenizer, set(music))
        self.controls = {token.content: at for at, token in added.items() if token.special and at not in music}
        if missing := [token for token in template.format.controls if token not in self.controls]:
            raise UserError(
                f"the template {template.name} needs the special token {missing[0]}, which {model.path} lacks. "
                f"--template can be {', '.join(FORMATS)}."
            )
        self.known = np.fromiter(tokenizer.get_vocab().values(), np.int64)
        if (needed := int(self.known.max()) + 1) > (size := model.size("vocab_size")):
            raise UserError(f"{model.path}: the tokenizer has {needed:,} tokens, but vocab_size is only {size:,}.")
        self.is_code = np.zeros(size, bool)
        self.is_code[[at for at, token in music.items() if token.content not in MARKERS]] = True
        tokenizer.encode_special_tokens = self.escapes = control_tokens == "text"
        self._control = re.compile("|".join(map(re.escape, self.controls)))

    def fingerprint(self) -> str:
        """Of all that decides a row's ids and labels."""
        rules = [self.model.texts["tokenizer.json"], dataclasses.asdict(self.template), self.escapes, self.renames]
        return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()[:16]

    def conversation(self, record: Record) -> Conversation:
        columns = record.columns()
        renamed = {self.renames[name]: value for name, value in columns.items() if name in self.renames}
        return conversation({name: value for name, value in columns.items() if name not in self.renames} | renamed)

    def encode(self, pieces: Iterable[Piece]) -> Row:
        """Neighbouring texts that agree on loss are tokenised together, as in swift."""
        runs: list[Piece] = []
        for piece in filter(lambda piece: piece.text, pieces):
            if runs and runs[-1][1:] == piece[1:] and Control not in (type(runs[-1].text), type(piece.text)):
                piece = piece._replace(text=runs.pop().text + piece.text)
            runs.append(piece)
        texts = [run.text for run in runs if not isinstance(run.text, Control)]
        encoded = iter(self.tokenizer.encode_batch_fast(texts, add_special_tokens=False))
        parts = [[self.controls[run.text]] if isinstance(run.text, Control) else next(encoded).ids for run in runs]
        losses: list[bool] = []
        for run in runs:
            losses.append(run.loss or (run.closes and losses[-1]))
        ids = np.concatenate([np.array(part, np.int32) for part in parts])
        return Row(ids, np.repeat(losses, [len(part) for part in parts]))

    def row(self, talk: Conversation) -> Row:
        return self.encode(self.template.pieces(talk))

    def oddities(self, talk: Conversation, row: Row) -> tuple[int, int]:
        """How many control tokens the messages hold, and how many audio codes that the tokenizer does not know."""
        texts = [talk.system or "", *(text or "" for one in talk.rounds for text in (one.query, one.reply))]
        codes = sum(piece.text.count("<AUDIO_") for piece in self.template.pieces(talk))
        return sum(len(self._control.findall(text)) for text in texts), codes - int(self.is_code[row.ids].sum())

    def decode(self, ids: Sequence[int], controls: bool = False) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=not controls)


def _with_ordinary(tokenizer: Tokenizer, ids: set[int]) -> Tokenizer:
    """A copy in which these added tokens are not special."""
    description = json.loads(tokenizer.to_str())
    for token in description["added_tokens"]:
        token["special"] &= token["id"] not in ids
    return Tokenizer.from_str(json.dumps(description))


def default_template(model: ModelFolder) -> str:
    if (recorded := str(model.recorded.get("template"))) in FORMATS:
        return recorded
    family = model.config.get("model_type")
    if family == "qwen2":  # Qwen2.5 has the same config, but another system text
        chat = model.texts.get("tokenizer_config.json", "") + model.texts.get("chat_template.jinja", "")
        return "qwen2_5" if FORMATS["qwen2_5"].system in chat else "qwen"
    if family == "llama":
        return "llama3" if "<|start_header_id|>" in model.texts.get("tokenizer.json", "") else "chatml"
    return "qwen3"


def _in_file(word: str) -> str:
    return read_text(user_path(word)) if word.endswith(".txt") else word


def open_encoder(flags: DataFlags) -> tuple[Encoder, DataFlags]:
    """The encoder that the flags describe, and the flags with nothing left to the model."""
    model = ModelFolder.open(flags.model)
    if tokens := [token for word in flags.new_special_tokens for token in _in_file(word).split()]:
        model = model.with_tokens(tokens, NEW_TOKEN_MULTIPLE)
    name = flags.template or (MODEL_TYPES[flags.model_type] if flags.model_type else default_template(model))
    system = flags.system and _in_file(flags.system)
    length = flags.max_length or model.size("max_position_embeddings")
    template = Template(name, system, flags.loss_scale, flags.add_non_thinking_prefix)
    encoder = Encoder(model, template, flags.control_tokens, flags.columns)
    return encoder, dataclasses.replace(flags, template=name, system=system, max_length=length)
