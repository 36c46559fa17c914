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
from common.io.text import read_text

PAD, BOS, EOS, UNK = range(4)
SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")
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


def _without_special_pieces(text: str) -> tokenizers.Tokenizer:
    """The tokenizer.json with its special tokens renamed, as its model would find `</s>` among its ordinary pieces."""
    spec = json.loads(text)
    model = spec["model"]
    special = {SPECIAL[EOS]}
    if isinstance(model["vocab"], list):  # Unigram
        special.update(SPECIAL)
        for entry in model["vocab"]:
            if entry[0] in special:
                entry[0] = HIDDEN + entry[0]
    elif SPECIAL[EOS] in model["vocab"] and SPECIAL[EOS] != model.get("unk_token"):
        model["vocab"][HIDDEN + SPECIAL[EOS]] = model["vocab"].pop(SPECIAL[EOS])
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())]
        if pairs:
            model["merges"] = [pair for pair in pairs if SPECIAL[EOS] not in (*pair, "".join(pair))]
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
        self._encoder = _without_special_pieces(text)
        for tokenizer in (self.model, self._encoder):
            tokenizer.encode_special_tokens = True
            tokenizer.no_truncation()
            tokenizer.no_padding()
        eos = self.model.token_to_id(SPECIAL[EOS])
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
    """The tokenizer at `given`, a file or folder; else the first in the folders `near`, or in the original's places."""
    path = _find_tokenizer(given, near)
    vocabulary = read_vocabulary(path)
    if vocabulary.eos < 0:
        raise UserError(f"{path} has no {SPECIAL[EOS]} token to end a document with.")
    return vocabulary


def fingerprint(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(vocabulary.path.read_bytes()).hexdigest()[:16]
