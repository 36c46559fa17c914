"""Qwen2's byte-level BPE, with CosyVoice's special tokens."""

from __future__ import annotations

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, pre_tokenizers

from common.cli.errors import UserError
from common.models.hf_folder import ModelFolder, qwen2_bpe

SPECIAL = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|endofprompt|>",
    "[breath]",
    "<strong>",
    "</strong>",
    "[noise]",
    "[laughter]",
    "[cough]",
    "[clucking]",
    "[accent]",
    "[quick_breath]",
    "<laughter>",
    "</laughter>",
    "[hissing]",
    "[sigh]",
    "[vocalized-noise]",
    "[lipsmack]",
    "[mn]",
)


def byte_tokenizer() -> Tokenizer:
    """One token for each byte, for a model that starts without Qwen."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = qwen2_bpe({letter: number for number, letter in enumerate(alphabet)}, merges=[])
    tokenizer.add_special_tokens(list(SPECIAL))
    return tokenizer


def read_tokenizer(folder: Path) -> Tokenizer:
    if not folder.is_dir():  # it must not be taken for a hub id
        raise UserError(f"the Qwen folder {folder} does not exist.")
    tokenizer = ModelFolder.open(folder, weights=False).tokenizer()
    tokenizer.add_special_tokens([token for token in SPECIAL if tokenizer.token_to_id(token) is None])
    return tokenizer


def keeps_ids(tokenizer: Tokenizer, trained: Tokenizer) -> bool:
    """Checks that a tokenizer has the merges, tokens and ids that a model was `trained` with. It may add tokens."""
    merges = [json.loads(one.to_str())["model"].get("merges") for one in (tokenizer, trained)]
    return trained.get_vocab().items() <= tokenizer.get_vocab().items() and merges[0] == merges[1]


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    """The text of these ids, without special tokens such as [laughter]."""
    special = tokenizer.get_added_tokens_decoder()
    pieces = [str(tokenizer.id_to_token(token)) for token in ids if token not in special]
    return decoders.ByteLevel().decode(pieces)


def one_line(text: str) -> str:
    """A transcript's lines, stripped and joined by a space."""
    lines = [line.strip() for line in text.splitlines()]
    return " ".join(line for line in lines if line)
