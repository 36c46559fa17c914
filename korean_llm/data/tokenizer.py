"""Text to ids and back, with a SentencePiece model or a tokenizer.json. Text such as `</s>` stays text."""

from __future__ import annotations

import hashlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers

from common.cli.errors import UserError
from common.io.text import read_text

PAD, BOS, EOS, UNK = range(4)
SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")
USUAL_PLACES = (Path("tokenizer/korean_sp"), Path("tokenizer"))


class Vocabulary(Protocol):
    """A tokenizer. `eos` is negative if it has no end-of-document token."""

    path: Path
    size: int
    eos: int

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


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


class TokenizerJson:
    """A Hugging Face tokenizer.json."""

    def __init__(self, path: Path) -> None:
        text = read_text(path)
        try:
            self.model = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path} is not a tokenizer.json: {error}") from None
        self.model.encode_special_tokens = True
        self.model.no_truncation()
        self.model.no_padding()
        eos = self.model.token_to_id(SPECIAL[EOS])
        self.path = path
        self.size = self.model.get_vocab_size()
        self.eos = -1 if eos is None else eos

    def encode(self, text: str) -> list[int]:
        # A Unigram model finds `</s>` among its ordinary pieces too, so that text is encoded in two halves.
        parts = text.replace("</s>", "<\0/s>").split("\0")
        ids = []
        for part in parts:
            ids += self.model.encode(part, add_special_tokens=False).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids))


def _find_tokenizer(places: Sequence[Path]) -> Path:
    for place in places:
        for path in (place, place / "tokenizer.model", place / "tokenizer.json"):
            if path.is_file():
                return path
    raise UserError(f"there is no tokenizer in {', '.join(map(str, places))}. Name one with --tokenizer.")


def open_vocabulary(given: Path | None, *near: Path) -> Vocabulary:
    """The tokenizer at `given`, a file or folder; else the first in the folders `near`, or in the original's places."""
    places = [given] if given else [*near, *USUAL_PLACES]
    path = _find_tokenizer(places)
    vocabulary = TokenizerJson(path) if path.suffix.lower() == ".json" else Pieces(path)
    if vocabulary.eos < 0:
        raise UserError(f"{path} has no {SPECIAL[EOS]} token to end a document with.")
    return vocabulary


def fingerprint(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(vocabulary.path.read_bytes()).hexdigest()[:16]
