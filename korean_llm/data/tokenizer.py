"""Text to ids and back, with a SentencePiece model or a tokenizer.json. Text such as `</s>` stays text."""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers

from common.cli import log
from common.cli.errors import UserError
from common.io import hub
from common.io.text import read_json_object, read_text

PAD, BOS, EOS, UNK = range(4)
SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>", *(f"<|reserved_{number}|>" for number in range(6)))
# A Hugging Face tokenizer's files.
TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges*", "chat_template*")
USUAL_PLACES = (Path("tokenizer/korean_sp"), Path("tokenizer"))
HIDDEN = "\U0010ffff\0"  # a noncharacter and NUL: a piece that starts with them matches no text


class Vocabulary(Protocol):
    """A tokenizer. `eos` is negative if it has no end-of-document token."""

    path: Path
    size: int
    eos: int

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def pieces(self) -> list[str]: ...


class Pieces:
    """A SentencePiece tokenizer.model."""

    def __init__(self, path: Path) -> None:
        try:
            self.model = sentencepiece.SentencePieceProcessor()
            self.model.LoadFromSerializedProto(path.read_bytes())
        except RuntimeError:
            raise UserError(f"{path} is not a SentencePiece model.") from None
        self.path = path
        self.size = self.model.vocab_size()
        self.eos = self.model.eos_id()
        # Ours leave normalising to us, as SentencePiece has no NFC rule. The original's apply their own NFKC.
        proto = self.proto()
        self.needs_nfc = not proto.normalizer_spec.precompiled_charsmap and proto.trainer_spec.byte_fallback

    def proto(self) -> Any:
        """A new copy of the model as a protobuf message."""
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self.model.serialized_model_proto())  # type: ignore[attr-defined]

    def encode(self, text: str) -> list[int]:
        if self.needs_nfc:
            text = unicodedata.normalize("NFC", text)
        return self.model.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids))

    def pieces(self) -> list[str]:
        return self.model.id_to_piece(list(range(self.size)))


def _end_token(folder: Path) -> str:
    """The end token that the files beside a tokenizer.json name, else `</s>`."""
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        token = read_json_object(path).get("eos_token") if path.is_file() else None
        if token:
            return str(token.get("content") if isinstance(token, dict) else token)
    return SPECIAL[EOS]


def _without_special_pieces(text: str, end_token: str) -> tokenizers.Tokenizer:
    """The tokenizer.json with its special tokens renamed, as its model would find `</s>` among its ordinary pieces."""
    spec = json.loads(text)
    model = spec["model"]
    special = {end_token}
    if isinstance(model["vocab"], list):  # Unigram
        special.update(SPECIAL)
        for entry in model["vocab"]:
            if entry[0] in special:
                entry[0] = HIDDEN + entry[0]
    elif end_token in model["vocab"] and end_token != model.get("unk_token"):
        model["vocab"][HIDDEN + end_token] = model["vocab"].pop(end_token)
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())]
        if pairs:
            model["merges"] = [pair for pair in pairs if end_token not in (*pair, "".join(pair))]
    for token in spec.get("added_tokens") or ():
        if token["content"] in special:
            token["content"] = HIDDEN + token["content"]
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


class TokenizerJson:
    """A Hugging Face tokenizer.json."""

    def __init__(self, path: Path) -> None:
        text = read_text(path)
        try:
            self.model = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path} is not a tokenizer.json: {error}") from None
        end_token = _end_token(path.parent)
        self._encoder = _without_special_pieces(text, end_token)
        for tokenizer in (self.model, self._encoder):
            tokenizer.encode_special_tokens = True
            tokenizer.no_truncation()
            tokenizer.no_padding()
        eos = self.model.token_to_id(end_token)
        self.path = path
        self.size = self.model.get_vocab_size()
        self.eos = -1 if eos is None else eos

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids))

    def pieces(self) -> list[str]:
        return [self.model.id_to_token(number) or "" for number in range(self.size)]


def tokenizer_in(place: Path) -> Path | None:
    """The tokenizer file of a folder, if it has one."""
    for path in (place / "tokenizer.model", place / "tokenizer.json"):
        if path.is_file():
            return path
    return None


def _find_tokenizer(given: Path | None, near: Sequence[Path]) -> Path:
    if given and given.is_file():
        return given
    if given and hub.is_hub_id(str(given)):
        given = hub.download_model(str(given), TOKENIZER_FILES)
    places = [given] if given else [*near, *USUAL_PLACES]
    paths = [path for path in map(tokenizer_in, places) if path]
    if not paths:
        raise UserError(f"there is no tokenizer in {', '.join(map(str, places))}. Name one with --tokenizer.")
    if len(paths) > 1 and paths[0].parent in USUAL_PLACES:
        log.note(f"{paths[0]} is used, and not {paths[1]}. --tokenizer chooses.")
    return paths[0]


def read_vocabulary(path: Path) -> Vocabulary:
    return TokenizerJson(path) if path.suffix.lower() == ".json" else Pieces(path)


def open_vocabulary(given: Path | None, *near: Path) -> Vocabulary:
    """The tokenizer at `given` (a file, folder or hub id); else the first in `near`, or in the original's places."""
    path = _find_tokenizer(given, near)
    vocabulary = read_vocabulary(path)
    if vocabulary.eos < 0:
        raise UserError(
            f"{path} has no {_end_token(path.parent)} token to end a document with. "
            "Another is named by eos_token in a tokenizer_config.json beside it."
        )
    return vocabulary


def fingerprint(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(vocabulary.path.read_bytes()).hexdigest()[:16]
