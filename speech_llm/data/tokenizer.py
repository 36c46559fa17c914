"""Qwen2's byte-level BPE, with CosyVoice's special tokens."""

from __future__ import annotations

import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from common.cli.errors import UserError
from common.io.text import read_json_object, read_lines, read_text

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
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


def _from_vocab_and_merges(folder: Path) -> Tokenizer:
    """For a folder that has no tokenizer.json."""
    merges = []
    for _, line in read_lines(folder / "merges.txt"):
        if line.strip() and not line.startswith("#version"):
            first, second = line.split()
            merges.append((first, second))
    return _byte_level_bpe(read_json_object(folder / "vocab.json"), merges)


def byte_tokenizer() -> Tokenizer:
    """One token for each byte, for a model that starts without Qwen."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = _byte_level_bpe({letter: number for number, letter in enumerate(alphabet)}, merges=[])
    tokenizer.add_special_tokens(list(SPECIAL))
    return tokenizer


def _byte_level_bpe(vocab: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def _add_configured_tokens(tokenizer: Tokenizer, config_path: Path) -> None:
    """Adds the tokens that tokenizer_config.json lists. Each must get the id that it has there."""
    added = read_json_object(config_path).get("added_tokens_decoder", {})
    for listed_id in sorted(added, key=int):
        entry = added[listed_id]
        options = {key: entry.get(key, False) for key in ("lstrip", "rstrip", "normalized", "special")}
        content = entry["content"]
        tokenizer.add_tokens([AddedToken(content, **options)])
        actual_id = tokenizer.token_to_id(content)
        if actual_id != int(listed_id):
            raise UserError(f"{config_path}: {content} has id {listed_id}, but the vocabulary makes it {actual_id}.")


def _add_listed_tokens(tokenizer: Tokenizer, path: Path) -> None:
    """Adds the tokens of added_tokens.json that are still missing. Each must get the id that it has there."""
    for content, listed_id in sorted(read_json_object(path).items(), key=lambda item: item[1]):
        if tokenizer.token_to_id(content) is None:
            tokenizer.add_tokens([content])
        actual_id = tokenizer.token_to_id(content)
        if actual_id != listed_id:
            raise UserError(f"{path}: {content} has id {listed_id}, but the vocabulary makes it {actual_id}.")


def read_tokenizer(folder: Path, added_tokens: bool = True) -> Tokenizer:
    """An earlier release read it without `added_tokens`, the file added_tokens.json."""
    json_path = folder / "tokenizer.json"
    config_path = folder / "tokenizer_config.json"
    try:
        tokenizer = Tokenizer.from_str(read_text(json_path)) if json_path.exists() else _from_vocab_and_merges(folder)
        if config_path.exists():
            _add_configured_tokens(tokenizer, config_path)
        if added_tokens and (folder / "added_tokens.json").exists():
            _add_listed_tokens(tokenizer, folder / "added_tokens.json")
    except UserError:
        raise
    except Exception as error:  # the library raises plain Exception
        raise UserError(f"{folder}: the tokenizer's files cannot be read: {error}.") from None
    tokenizer.add_special_tokens([token for token in SPECIAL if tokenizer.token_to_id(token) is None])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def same_tokenizer(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether both have the same tokens, ids and merges."""
    merges = [json.loads(tokenizer.to_str())["model"].get("merges") for tokenizer in (first, second)]
    return first.get_vocab() == second.get_vocab() and merges[0] == merges[1]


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
