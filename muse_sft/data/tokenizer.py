"""Conversations to token ids and labels."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from common.cli.errors import UserError
from common.data.records import BadRecord, Record
from common.models.chat_template import ESCAPED
from common.models.hf_folder import ModelFolder
from muse_sft.data import columns, tools
from muse_sft.data.conversation import Conversation, Round, read_row
from muse_sft.data.music import CODE, MARKERS
from muse_sft.data.serving import served_model
from muse_sft.data.template import FORMATS, Control, Piece, Template
from muse_sft.settings import json_flag

IGNORED = -100
CHUNK = 2**18  # characters tokenised at a time: the library takes about 240 bytes for each
BOUNDARY = re.compile(r".*\S(?= \S|<AUDIO_)", re.DOTALL)  # the last place in a text that no token spans
ESCAPE_LENGTH = 16  # no escaped special token has more characters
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
        for escaped in ESCAPED.finditer(text, end - ESCAPE_LENGTH, end + ESCAPE_LENGTH):
            end = escaped.start() if escaped.start() < end < escaped.end() else end
        yield text[start:end]
        start = end
    yield text[start:]


def encode_in_turn(encode: Callable[[str], list[int]], texts: Sequence[str], barrier: str) -> list[NDArray[np.int32]]:
    """The ids that each of the `texts` has when they are joined, except that no token spans two of them.

    Where one would, the later text is encoded as it would be behind `barrier`, which merges with nothing.
    """
    parts = []
    before = ""
    for text in texts:
        ids = []
        for chunk in _chunks(text):
            for context in (before, barrier + "\n", barrier, ""):
                prefix, whole = encode(context), encode(context + chunk)
                if whole[: len(prefix)] == prefix:
                    break
            ids += whole[len(prefix) :]
            before = chunk
        parts.append(np.array(ids, np.int32))
    return parts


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
        self.agent_template = agent_template
        self.takes_tools = template.name != "llama3" or agent_template == "hermes"
        self.variant = ""
        self.reads_pairs = False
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
                f"or --template can be auto, {', '.join(name for name in FORMATS if name != template.name)}."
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
        self._control = re.compile("|".join(map(re.escape, self.controls)) or "(?!)")

    def for_variant(self, variant: str) -> Encoder:
        """The encoder for a data set whose rows need this rewrite."""
        encoder = copy.copy(self)
        encoder.variant = variant
        return encoder

    def for_pairs(self) -> Encoder:
        """The encoder for rows that have a chosen and a rejected reply."""
        encoder = copy.copy(self)
        encoder.reads_pairs = True
        return encoder

    @property
    def known_columns(self) -> set[str]:
        return {*columns.KNOWN, *self.renames, *(columns.PAIR if self.reads_pairs else ())}

    @property
    def template_source(self) -> Any:
        """What decides a row's text beside the template's name and options, as JSON."""
        return None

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
            "source": self.template_source,
        }
        template |= {name: value for name, value in options.items() if value}
        rules = [
            self.model.texts.get("tokenizer.json") or self.tokenizer.to_str(),
            template,
            self.escapes,
            self.renames,
        ]
        return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()[:16]

    def values(self, record: Record) -> dict[str, Any]:
        """The record's columns, after the data set's rewrite and --columns."""
        values = columns.rewritten(record.columns(), self.variant)
        kept = {name: value for name, value in values.items() if name not in self.renames}
        return kept | {self.renames[name]: value for name, value in values.items() if name in self.renames}

    def read(
        self, values: Mapping[str, Any], ending: Sequence[Any] = (), replaces_reply: bool = False
    ) -> tuple[Conversation, list[str]]:
        """A row's conversation, and remarks on its columns. The arguments are those of `read_row`."""
        talk, remarks = read_row(values, ending, replaces_reply)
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

    def pieces(self, talk: Conversation) -> Iterable[Piece]:
        """The conversation as text. Raises BadRecord if the template cannot write it."""
        return self.template.pieces(talk)

    def tokenize(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        """The ids of each of a conversation's texts. No token spans two of them."""
        parts = []
        after_control = True
        for text in texts:
            if isinstance(text, Control):
                parts.append(np.array([self.controls[text]], np.int32))
            else:
                parts.append(self._pieces.encode(text, after_control))
            after_control = isinstance(text, Control)
        return parts

    def encode(self, pieces: Iterable[Piece]) -> Row:
        """Tokenises a rendered conversation, and spreads each piece's loss flag over its tokens."""
        runs = _joined(pieces)
        parts = self.tokenize([run.text for run in runs])
        losses: list[bool | float] = []
        for run in runs:
            losses.append(run.loss or (run.closes and losses[-1] > 0))
        is_mask = all(loss in (0, 1) for loss in losses)
        by_part: NDArray[np.bool_ | np.float32] = np.array(losses, "bool" if is_mask else "float32")
        return Row(ids=np.concatenate(parts), loss=by_part.repeat([len(part) for part in parts]))

    @property
    def end_id(self) -> int:
        """The token that ends a reply in training."""
        return self.controls[self.template.format.closing[0]]

    @property
    def end_token(self) -> str:
        return str(self.tokenizer.id_to_token(self.end_id))

    @property
    def stop_ids(self) -> set[int]:
        """The ids that end a reply: the model's own, and the end of a turn."""
        return {*self.model.stop_ids, self.end_id}

    @property
    def reply_start(self) -> str:
        """The text with which each reply begins, and which its prompt already holds."""
        return "<think>\n" if self.template.format.always_thinks else ""

    def prompt_ids(self, talk: Conversation, as_trained: bool) -> list[int]:
        """The ids before the reply that the conversation's last round lacks."""
        template = self.template
        pieces = [*self.pieces(talk), Piece(self.reply_start, template.loss_scale != "all")]
        if not as_trained:  # a Jinja template's text is tokenised in one go
            pieces = [Piece(piece.text, False) for piece in pieces]
        elif template.adds_think and template.masks_think:  # the model saw this block, but never learned to write it
            pieces.append(Piece(columns.EMPTY_THINK, False))
        return self.encode(pieces).ids.tolist()

    def trained_model(self) -> ModelFolder:
        """The model's files as a checkpoint has them: with the stop token that it is taught, and a chat template."""
        return served_model(self.model.with_stop_id(self.end_id), self.template)

    def row(self, talk: Conversation) -> Row:
        return self.encode(self.pieces(talk))

    def count_stray_tokens(self, talk: Conversation, row: Row) -> tuple[int, int]:
        """The numbers of control tokens inside messages, and of audio codes that the tokenizer does not know."""
        controls = sum(len(self._control.findall(text)) for text in talk.texts)
        if not any("<AUDIO_" in text for text in talk.texts):
            return controls, 0
        written_codes = sum(piece.text.count("<AUDIO_") for piece in self.pieces(talk))
        known_codes = int(self.is_code[row.ids].sum())
        return controls, written_codes - known_codes

    def decode(self, ids: Sequence[int], controls: bool = False) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=not controls)


def end_token_id(model: ModelFolder, tokenizer: Tokenizer) -> int:
    """The id that ends a text: the tokenizer's `eos_token`, or else the first at which generation stops."""
    named = tokenizer.token_to_id(model.end_token) if model.end_token else None
    for token_id in (named, *model.stop_ids):
        if token_id is not None and 0 <= token_id < 2**32 and tokenizer.id_to_token(token_id):
            return token_id
    raise UserError(f"{model.path} has no token that ends a text. Set eos_token in its tokenizer_config.json.")


class TextEncoder(Encoder):
    """No chat template, as in `swift pt`: the start token if the model has one, the text, and the end token."""

    @cached_property
    def end_id(self) -> int:
        return end_token_id(self.model, self.tokenizer)

    @property
    def template_source(self) -> Any:
        return self.end_id

    def pieces(self, talk: Conversation) -> Iterable[Piece]:
        if len(talk.rounds) > 1 or talk.system or talk.tools:
            raise BadRecord("several rounds, a system text or tools, which plain text cannot hold")
        query, reply, loss = talk.rounds[0]
        if not query and not reply:
            raise BadRecord("no text")
        pieces = [Piece(start, loss=False) for start in self.template.format.start]
        pieces.append(Piece(query, loss=self.template.loss_scale == "all"))
        if reply is not None:
            pieces += self.template.weighted(reply, loss, last=True)
            pieces.append(Piece(Control(self.end_token), loss=loss is not False))
        return pieces

    def tokenize(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        def encode(text: str) -> list[int]:
            return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

        words = iter(encode_in_turn(encode, [text for text in texts if not isinstance(text, Control)], barrier=""))
        token_id = self.tokenizer.token_to_id
        return [np.array([token_id(text)], np.int32) if isinstance(text, Control) else next(words) for text in texts]

    def trained_model(self) -> ModelFolder:
        return self.model.with_stop_id(self.end_id)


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
