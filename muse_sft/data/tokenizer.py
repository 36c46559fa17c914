"""Conversations to token ids and labels."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from common.cli.errors import UserError
from common.data.records import BadRecord, Record
from common.io.files import user_path
from common.io.text import read_text
from common.models.hf_folder import ModelFolder
from common.models.model_folder import NEW_TOKEN_MULTIPLE, open_model, recorded_args
from muse_sft.data import columns, tools
from muse_sft.data.conversation import Conversation, Round, read_row
from muse_sft.data.music import CODE, MARKERS
from muse_sft.data.template import FORMATS, MODEL_TYPES, Control, Piece, Template, jinja_template
from muse_sft.settings import DataFlags, json_flag

IGNORED = -100
EMPTY_THINK_SOURCE = re.compile(r"<think>(\s|\\+n)*</think>")  # in a Jinja template
CHUNK = 2**18  # characters tokenised at a time: the library takes about 240 bytes for each
BOUNDARY = re.compile(r".*\S(?= \S|<AUDIO_)", re.DOTALL)  # the last place in a text that no token spans
STAND_IN = "\U0010fffd"  # for the control token before a piece; a code point for private use


class Row(NamedTuple):
    """A tokenised conversation with its loss mask, or with each token's weight if some are neither 0 nor 1."""

    ids: NDArray[np.int32]
    loss: NDArray[np.bool_ | np.float32]

    @property
    def weighted(self) -> bool:
        return self.loss.dtype != np.bool_

    def cut(self, length: int, strategy: str) -> Row:
        """Truncates to `length` tokens. The strategy `left` drops the start, and any other the end."""
        kept = slice(-length, None) if strategy == "left" else slice(length)
        return Row(self.ids[kept], self.loss[kept])

    @property
    def labels(self) -> NDArray[np.int32]:
        """The labels, unshifted as in swift: label i is token i, or IGNORED. Nothing predicts the first token."""
        labels = np.where(self.loss, self.ids, np.int32(IGNORED))
        labels[0] = IGNORED
        return labels


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > CHUNK:
        boundary = BOUNDARY.match(text, start, start + CHUNK)
        end = boundary.end() if boundary else start + CHUNK
        yield text[start:end]
        start = end
    yield text[start:]


def _marks_the_start(tokenizer: Tokenizer) -> bool:
    """Whether it puts a space before a text, as SentencePiece does. Byte-level tokenizers usually do not."""
    text = tokenizer.normalizer.normalize_str("a") if tokenizer.normalizer else "a"
    if tokenizer.pre_tokenizer:
        text = "".join(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    return text != "a"


class PieceTokenizer:
    """A tokenizer for the pieces of a conversation, which gives each the ids that it has inside the whole text.

    No piece starts the text. So where the tokenizer marks a text's start, a piece is encoded behind a stand-in.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.marks_the_start = _marks_the_start(tokenizer)
        if self.marks_the_start:
            self.with_stand_in = Tokenizer.from_str(tokenizer.to_str())
            self.with_stand_in.add_tokens([AddedToken(STAND_IN, normalized=False)])
            self.with_stand_in.encode_special_tokens = tokenizer.encode_special_tokens

    def encode(self, text: str, after_control: bool) -> NDArray[np.int32]:
        parts = []
        for chunk in _chunks(text):
            parts.append(np.array(self._encode(chunk, after_control), np.int32))
            after_control = False
        return np.concatenate(parts)

    def _encode(self, text: str, after_control: bool) -> list[int]:
        if self.marks_the_start and STAND_IN not in text:
            # A piece that follows no control token follows a newline, unless that would merge with it.
            for before in [STAND_IN] if after_control else [STAND_IN + "\n", STAND_IN]:
                prefix, whole = self.with_stand_in.encode_batch_fast([before, before + text], add_special_tokens=False)
                if whole.ids[: len(prefix.ids)] == prefix.ids:
                    return whole.ids[len(prefix.ids) :]
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


class Encoder:
    """A model's tokenizer with a template. Control tokens are its special tokens, except the music's."""

    def __init__(
        self,
        model: ModelFolder,
        template: Template,
        control_tokens: str = "text",
        renames: str | None = None,
        placeholders: Mapping[str, Sequence[str]] | None = None,
        agent_template: str | None = None,
    ) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the work is spread over forked processes instead
        self.model = model
        self.template = template
        self.placeholders = dict(placeholders or {})
        self.takes_tools = template.name != "llama3" or agent_template == "hermes"
        self.variant = ""
        self.renames = json_flag("columns", renames)
        if not all(isinstance(name, str) for name in self.renames.values()):
            raise UserError(f"--columns is {renames}, but must map each old name to a new name.")

        # Music tokens must be ordinary added tokens, so that they are still found where special ones are escaped.
        tokenizer = model.tokenizer()
        music = {}
        self.controls: dict[str, int] = {}
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            if CODE.fullmatch(token.content) or token.content in MARKERS:
                music[token_id] = token
            elif token.special:
                self.controls[token.content] = token_id
        if any(token.special for token in music.values()):
            tokenizer = _with_ordinary(tokenizer, set(music))
        self.tokenizer = tokenizer

        # The tokenizer must fit both the template and the model.
        missing = [token for token in template.format.controls if token not in self.controls]
        if missing:
            raise UserError(
                f"the template {template.name} needs the special token {missing[0]}, which {model.path} lacks. "
                f"--new_special_tokens {shlex.join(dict.fromkeys(missing))} adds what it needs, "
                f"or --template can be {', '.join(FORMATS)}."
            )
        self.known = np.fromiter(tokenizer.get_vocab().values(), np.int64)
        needed = int(self.known.max()) + 1
        size = model.size("vocab_size")
        if needed > size:
            raise UserError(f"{model.path}: the tokenizer has {needed:,} tokens, but vocab_size is only {size:,}.")

        code_ids = [token_id for token_id, token in music.items() if token.content not in MARKERS]
        self.is_code = np.zeros(size, bool)
        self.is_code[code_ids] = True
        self.escapes = control_tokens == "text"  # a control token inside a message is tokenised as plain text
        tokenizer.encode_special_tokens = self.escapes
        self._pieces = PieceTokenizer(tokenizer)
        self._control = re.compile("|".join(map(re.escape, self.controls)))

    def for_variant(self, variant: str) -> Encoder:
        """The encoder for a data set whose rows need this rewrite."""
        encoder = copy.copy(self)
        encoder.variant = variant
        return encoder

    @property
    def known_columns(self) -> set[str]:
        return {*columns.KNOWN, *self.renames}

    def fingerprint(self) -> str:
        """A hash of everything that decides a row's ids and labels, which runs store."""
        template = dataclasses.asdict(self.template)
        # An option that is off stays out, so that a new option leaves the stored checksums as they are.
        options = {
            "layout": template.pop("layout") != "swift",
            "start_token": template.pop("start_token"),
            "hermes": self.takes_tools and self.template.name == "llama3",
            "placeholders": self.placeholders,
            "variant": self.variant,
        }
        template |= {name: value for name, value in options.items() if value}
        rules = [
            self.model.texts.get("tokenizer.json") or self.tokenizer.to_str(),
            template,
            self.escapes,
            self.renames,
        ]
        return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()[:16]

    def read(self, record: Record) -> tuple[Conversation, list[str]]:
        """The record's conversation, and remarks on its columns."""
        values = columns.rewritten(record.columns(), self.variant)
        kept = {name: value for name, value in values.items() if name not in self.renames}
        renamed = {self.renames[name]: value for name, value in values.items() if name in self.renames}
        talk, remarks = read_row(kept | renamed)
        if not self.takes_tools and (talk.tools or any(tools.CALL_START in (turn.reply or "") for turn in talk.rounds)):
            raise BadRecord("Llama 3's format for tools is not implemented", "--agent_template hermes uses Qwen's")
        if self.placeholders:
            talk = self._with_names(talk, values.get("tag"))
        if any(name in (turn.reply or "") for turn in talk.rounds for name in (columns.NAME, columns.AUTHOR)):
            remarks.append("with {{NAME}} or {{AUTHOR}} left in a reply; --model_name and --model_author fill those")
        return talk, remarks

    def _with_names(self, talk: Conversation, tag: object) -> Conversation:
        def filled(text: str) -> str:
            return columns.fill_placeholders(text, self.placeholders, tag)

        rounds = [Round(filled(query), reply and filled(reply), loss) for query, reply, loss in talk.rounds]
        return Conversation(talk.system and filled(talk.system), rounds, talk.tools)

    def encode(self, pieces: Iterable[Piece]) -> Row:
        """Tokenises a rendered conversation, and spreads each piece's loss flag over its tokens."""
        parts = []
        losses: list[bool | float] = []
        after_control = True
        for run in _joined(pieces):
            if isinstance(run.text, Control):
                parts.append(np.array([self.controls[run.text]], np.int32))
            else:
                parts.append(self._pieces.encode(run.text, after_control))
            after_control = isinstance(run.text, Control)
            losses.append(run.loss or (run.closes and losses[-1] > 0))
        is_mask = all(loss in (0, 1) for loss in losses)
        by_part: NDArray[np.bool_ | np.float32] = np.array(losses, "bool" if is_mask else "float32")
        return Row(ids=np.concatenate(parts), loss=by_part.repeat([len(part) for part in parts]))

    @property
    def stop_ids(self) -> set[int]:
        """The ids that end a reply: the model's own, and the end of a turn."""
        return {*self.model.stop_ids, self.controls[self.template.format.closing[0]]}

    def trained_model(self) -> ModelFolder:
        """The model's files as a checkpoint has them: with the stop token that it is taught, and a chat template."""
        chat_format = self.template.format
        model = self.model.with_stop_id(self.controls[chat_format.closing[0]])
        if chat_format.opening[0] in model.chat_template:
            return model
        return model.with_chat_template(jinja_template(self.template))

    def row(self, talk: Conversation) -> Row:
        return self.encode(self.template.pieces(talk))

    def count_stray_tokens(self, talk: Conversation, row: Row) -> tuple[int, int]:
        """The numbers of control tokens inside messages, and of audio codes that the tokenizer does not know."""
        texts = [talk.system or ""]
        for query, reply, _ in talk.rounds:
            texts += [query, reply or ""]
        controls = sum(len(self._control.findall(text)) for text in texts)
        written_codes = sum(piece.text.count("<AUDIO_") for piece in self.template.pieces(talk))
        known_codes = int(self.is_code[row.ids].sum())
        return controls, written_codes - known_codes

    def decode(self, ids: Sequence[int], controls: bool = False) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=not controls)


def _can_join(first: Piece, second: Piece) -> bool:
    if isinstance(first.text, Control) or isinstance(second.text, Control):
        return False
    return first.loss == second.loss and first.closes == second.closes


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Drops empty pieces, and joins neighbouring texts that agree on loss: swift tokenises those together."""
    runs: list[Piece] = []
    for piece in pieces:
        if not piece.text:
            continue
        if runs and _can_join(runs[-1], piece):
            runs[-1] = piece._replace(text=runs[-1].text + piece.text)
        else:
            runs.append(piece)
    return runs


def _with_ordinary(tokenizer: Tokenizer, ids: set[int]) -> Tokenizer:
    """A copy in which these added tokens are not special."""
    description = json.loads(tokenizer.to_str())
    for token in description["added_tokens"]:
        if token["id"] in ids:
            token["special"] = False
    return Tokenizer.from_str(json.dumps(description))


def default_template(model: ModelFolder) -> str:
    """The chat template that the model was trained with, if that is recorded; else the one of its family."""
    recorded = str(recorded_args(model).get("template"))
    if recorded in FORMATS:
        return recorded
    family = model.config.get("model_type")
    if family == "qwen2":  # Qwen2.5 has the same config, but another system text
        chat = model.texts.get("tokenizer_config.json", "") + model.texts.get("chat_template.jinja", "")
        return "qwen2_5" if FORMATS["qwen2_5"].system in chat else "qwen"
    if family == "llama":
        return "llama3" if "<|start_header_id|>" in model.texts.get("tokenizer.json", "") else "chatml"
    # Qwen3's models that think, that do not, and that can do both share one config.
    chat = model.chat_template
    if FORMATS["qwen3"].opening[0] not in chat or "enable_thinking" in chat or EMPTY_THINK_SOURCE.search(chat):
        return "qwen3"
    if "<think>" in chat.rpartition("add_generation_prompt")[2]:
        return "qwen3_thinking"
    # Instruct-2507's first template writes reasoning that it is given, but has no switch for the model's own.
    return "qwen3" if "</think>" in chat and "reasoning_content" not in chat else "qwen3_nothinking"


def start_token(model: ModelFolder, name: str) -> str | None:
    """The token before a ChatML conversation: the tokenizer's start token, unless the model's template omits it."""
    token = None if FORMATS[name].start else model.start_token
    chat = model.chat_template
    omits_it = token and FORMATS[name].opening[0] in chat and "bos_token" not in chat and token not in chat
    return None if omits_it else token


def _text_or_file(word: str, flag: str, encoding: str) -> str:
    """The text of a .txt or .md file, or else the word itself."""
    path = user_path(word)
    is_file = os.path.isfile(path)
    if path.suffix.lower() == ".txt" or (path.suffix.lower() == ".md" and (is_file or " " not in word)):
        return read_text(path, encoding=encoding)
    if path.suffix and is_file:
        raise UserError(f"--{flag}: {path} is a file, but only .txt and .md files are read. Rename it.")
    return word


def open_encoder(flags: DataFlags) -> tuple[Encoder, DataFlags]:
    """The encoder that the flags describe, and the flags with the defaults that depend on the model filled in."""
    model = open_model(flags.model, *flags.adapters)
    if flags.template:
        name = flags.template
    elif flags.model_type:
        name = MODEL_TYPES[flags.model_type]
    else:
        name = default_template(model)

    new_tokens = []
    for word in flags.new_special_tokens:
        new_tokens += _text_or_file(word, "new_special_tokens", flags.text_encoding).split()
    if new_tokens:
        model = model.with_tokens(new_tokens, NEW_TOKEN_MULTIPLE, special=FORMATS[name].controls)

    system = None if flags.system is None else _text_or_file(flags.system, "system", flags.text_encoding)
    length = flags.max_length or model.size("max_position_embeddings")
    template = Template(
        name, system, flags.loss_scale, flags.add_non_thinking_prefix, flags.chat_layout, start_token(model, name)
    )
    names = {columns.NAME: flags.model_name, columns.AUTHOR: flags.model_author}
    placeholders = {placeholder: values for placeholder, values in names.items() if values}
    encoder = Encoder(model, template, flags.control_tokens, flags.columns, placeholders, flags.agent_template)
    return encoder, dataclasses.replace(flags, template=name, system=system, max_length=length)
