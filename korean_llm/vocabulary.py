"""Text to ids and back, with a SentencePiece model or a tokenizer.json. Text such as `</s>` stays text."""

from __future__ import annotations

import hashlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers

from common.errors import UserError
from common.text import read_text

PAD, BOS, EOS, UNK = range(4)
SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")
USUAL_PLACES = (Path("tokenizer/korean_sp"), Path("tokenizer"))


class Vocabulary(Protocol):
    path: Path
    size: int
    eos: int

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class Pieces:
    def __init__(self, path: Path) -> None:
        try:
            self.model = sentencepiece.SentencePieceProcessor()
            self.model.LoadFromSerializedProto(path.read_bytes())
        except RuntimeError:
            raise UserError(f"{path} is not a SentencePiece model.") from None
        self.path, self.size, self.eos = path, self.model.vocab_size(), self.model.eos_id()
        # Ours leave normalising to us, as SentencePiece has no NFC rule. The original's apply their own NFKC.
        self.needs_nfc = (
            not self.proto().normalizer_spec.precompiled_charsmap and self.proto().trainer_spec.byte_fallback
        )

    def proto(self) -> Any:
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self.model.serialized_model_proto())  # type: ignore[attr-defined]

    def encode(self, text: str) -> list[int]:
        return self.model.encode(unicodedata.normalize("NFC", text) if self.needs_nfc else text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids))


class TokenizerJson:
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
        self.path, self.size, self.eos = path, self.model.get_vocab_size(), -1 if eos is None else eos

    def encode(self, text: str) -> list[int]:
        # A Unigram model finds `</s>` among its ordinary pieces too, so that text is encoded in two halves.
        parts = text.replace("</s>", "<\0/s>").split("\0")
        return [id for part in parts for id in self.model.encode(part, add_special_tokens=False).ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids))


def open_vocabulary(given: Path | None, *near: Path) -> Vocabulary:
    """The tokenizer at `given`, a file or folder; else the first in the folders `near`, or in the original's places."""
    places = [given] if given else [*near, *USUAL_PLACES]
    files = [one for place in places for one in (place, place / "tokenizer.model", place / "tokenizer.json")]
    if not (path := next((file for file in files if file.is_file()), None)):
        raise UserError(f"there is no tokenizer in {', '.join(map(str, places))}. Name one with --tokenizer.")
    vocabulary = TokenizerJson(path) if path.suffix.lower() == ".json" else Pieces(path)
    if vocabulary.eos < 0:
        raise UserError(f"{path} has no {SPECIAL[EOS]} token to end a document with.")
    return vocabulary


def fingerprint(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(vocabulary.path.read_bytes()).hexdigest()[:16]
