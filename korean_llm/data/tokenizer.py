"""Text to ids and back, with a SentencePiece model or a tokenizer.json. Text such as `</s>` stays text."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import sentencepiece
import tokenizers

from common.cli import log
from common.cli.errors import UserError
from common.io import hub
from common.io.text import read_text
from common.models.hf_folder import ModelFolder, locate

PAD, BOS, EOS, UNK = range(4)
SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>", *(f"<|reserved_{number}|>" for number in range(6)))
SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
USUAL_PLACES = (Path("tokenizer/korean_sp"), Path("tokenizer"))
HIDDEN = "\U0010ffff\0"  # a noncharacter and NUL: a piece that starts with them matches no text
PART = 2**20  # characters of a long document that are encoded at a time
CONTEXT = 256  # characters on each side of a cut, which the tokenizer sees too
Encode = Callable[[str], list[int]]


class Vocabulary(Protocol):
    """A tokenizer. `eos` is negative if it has no end-of-document token."""

    path: Path
    size: int
    own_size: int  # without the tokens that the files beside it add
    eos: int
    bos: int | None  # the token that it puts before every text, as Llama's do

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def pieces(self) -> list[str]: ...


def _with_side_files(folder: Path, tokenizer_json: Path) -> ModelFolder:
    """A tokenizer.json, which may have any name or be missing, with the files that transformers reads beside it."""
    paths = {"tokenizer.json": tokenizer_json, **{name: folder / name for name in SIDE_FILES}}
    return ModelFolder(folder, {name: read_text(path) for name, path in paths.items() if path.is_file()})


class Pieces:
    """A SentencePiece tokenizer.model."""

    def __init__(self, path: Path) -> None:
        try:
            self.model = sentencepiece.SentencePieceProcessor()
            self.model.LoadFromSerializedProto(path.read_bytes())
        except RuntimeError:
            raise UserError(f"{path} is not a SentencePiece model.") from None
        self.path = path
        self.size = self.own_size = self.model.vocab_size()
        self.eos = self.model.eos_id()
        self.bos: int | None = None
        if (path.parent / "tokenizer_config.json").is_file():
            start_token = _with_side_files(path.parent, path.with_name("tokenizer.json")).start_token
            self.bos = self.model.piece_to_id(start_token) if start_token else None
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
    """A Hugging Face tokenizer.json, with the added tokens of the files beside it."""

    def __init__(self, path: Path) -> None:
        folder = _with_side_files(path.parent, path)
        try:
            self.own_size = tokenizers.Tokenizer.from_str(folder.texts["tokenizer.json"]).get_vocab_size()
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path} is not a tokenizer.json: {error}") from None
        self.model = folder.tokenizer()
        end_token = folder.end_token or SPECIAL[EOS]
        self._encoder = _without_special_pieces(self.model.to_str(), end_token)
        self._encoder.encode_special_tokens = True
        eos = self.model.token_to_id(end_token)
        self.path = path
        self.size = self.model.get_vocab_size()
        self.eos = -1 if eos is None else eos
        self.bos: int | None = self.model.token_to_id(folder.start_token) if folder.start_token else None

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


def files_of(vocabulary: Vocabulary) -> dict[str, bytes]:
    """The files from which `open_vocabulary` reads the same tokenizer in another folder."""
    path = vocabulary.path
    beside = list(SIDE_FILES)
    if path.name == "tokenizer.model" or vocabulary.size > vocabulary.own_size:
        beside += ["tokenizer.model", "tokenizer.json"]
    paths = {name: path.with_name(name) for name in beside}
    paths["tokenizer.model" if isinstance(vocabulary, Pieces) else "tokenizer.json"] = path
    return {name: file.read_bytes() for name, file in paths.items() if file.is_file()}


def _find_tokenizer(given: Path | None, near: Sequence[Path]) -> Path:
    if given and given.is_file():
        return given
    if given and hub.is_hub_id(str(given)):
        given = locate(str(given), weights=False)
    places = [given] if given else [*near, *USUAL_PLACES]
    paths = [path for path in map(tokenizer_in, places) if path]
    if not paths:
        raise UserError(f"there is no tokenizer in {', '.join(map(str, places))}. Name one with --tokenizer.")
    if len(paths) > 1 and paths[0].parent in USUAL_PLACES:
        log.note(f"{paths[0]} is used, and not {paths[1]}. --tokenizer chooses.")
    return paths[0]


def read_vocabulary(path: Path) -> Vocabulary:
    """A tokenizer.model gives way to the tokenizer.json of its Hugging Face folder if that adds words to it."""
    if path.suffix.lower() == ".json":
        return TokenizerJson(path)
    pieces = Pieces(path)
    if all(path.with_name(name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        whole = TokenizerJson(path.with_name("tokenizer.json"))
        added = whole.model.get_added_tokens_decoder()
        if any(number >= pieces.size and not token.special for number, token in added.items()):
            whole.own_size = pieces.size  # so the fingerprint is that of the tokenizer.model
            return whole
    return pieces


def _refuse_missing_words(pieces: Pieces) -> None:
    """Raises if the files beside a tokenizer.model add words, which transformers would find and SentencePiece not."""
    folder = _with_side_files(pieces.path.parent, pieces.path.with_name("tokenizer.json"))
    for file, token, token_id in folder.listed_tokens():
        if not token.special and token_id is not None and token_id >= pieces.size:
            raise UserError(
                f"{folder.path / file} adds {token.content} to the vocabulary, which takes a tokenizer.json. "
                f"transformers' save_pretrained writes one. To do without added words, pass --tokenizer {pieces.path}."
            )


def open_vocabulary(given: Path | None, *near: Path) -> Vocabulary:
    """The tokenizer at `given` (a file, folder or hub id); else the first in `near`, or in the original's places."""
    path = _find_tokenizer(given, near)
    vocabulary = read_vocabulary(path)
    if given and given != path and isinstance(vocabulary, Pieces) and not path.with_name("tokenizer.json").exists():
        _refuse_missing_words(vocabulary)
    if vocabulary.eos < 0:
        raise UserError(
            f"{path} has no {SPECIAL[EOS]} token to end a document with. "
            "Another is named by eos_token in a tokenizer_config.json beside it."
        )
    return vocabulary


def text_bytes(tokens: np.ndarray, vocabulary: Vocabulary) -> int:
    """The UTF-8 size of the text of some tokens, less that of the first, which nothing predicts."""
    documents = np.split(tokens, np.flatnonzero(tokens == vocabulary.eos) + 1)

    def utf8_size(ids: np.ndarray) -> int:
        return len(vocabulary.decode(ids[ids < vocabulary.size].tolist()).encode())

    return sum(utf8_size(document) for document in documents) - utf8_size(tokens[:1])


def _is_token_boundary(encode: Encode, text: str, cut: int) -> bool:
    before = encode(text[cut - CONTEXT : cut])
    across = encode(text[cut - CONTEXT : cut + CONTEXT])
    return across[: len(before)] == before


def _part_end(encode: Encode, text: str, start: int) -> int:
    """A place about PART characters after `start` that no token spans: before a space, if one is near."""
    for target in range(start + PART, len(text), PART):
        nearby = range(target, target - CONTEXT, -1)
        for cut in sorted(nearby, key=lambda place: not text[place].isspace()):
            if _is_token_boundary(encode, text, cut):
                return cut
    return len(text)


def encode_in_parts(encode: Encode, text: str) -> Iterator[list[int]]:
    """The ids of `text`, a part at a time, because a tokenizer takes about 80 bytes of memory a character.

    Each part is encoded after the end of the one before, so it does not start like a new text.
    """
    start = 0
    while start < len(text):
        end = _part_end(encode, text, start)
        if start == 0:
            yield encode(text[:end])
        else:
            context_ids = encode(text[start - CONTEXT : start])
            yield encode(text[start - CONTEXT : end])[len(context_ids) :]
        start = end
