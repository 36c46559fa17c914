"""Qwen2's byte-level BPE, with CosyVoice's special tokens."""

from __future__ import annotations

from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from common.errors import UserError
from common.text import read_json_object, read_lines, read_text

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|endofprompt|>", "[breath]", "<strong>", "</strong>"),
    *("[noise]", "[laughter]", "[cough]", "[clucking]", "[accent]", "[quick_breath]", "<laughter>", "</laughter>"),
    *("[hissing]", "[sigh]", "[vocalized-noise]", "[lipsmack]", "[mn]"),
)


def _from_parts(folder: Path) -> Tokenizer:
    lines = (line.split() for _, line in read_lines(folder / "merges.txt") if not line.startswith("#version"))
    merges = [(first, second) for first, second in filter(None, lines)]
    tokenizer = Tokenizer(models.BPE(read_json_object(folder / "vocab.json"), merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return tokenizer


def read_tokenizer(folder: Path) -> Tokenizer:
    whole, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    try:
        tokenizer = Tokenizer.from_str(read_text(whole)) if whole.exists() else _from_parts(folder)
        added = read_json_object(settings).get("added_tokens_decoder", {}) if settings.exists() else {}
        for number in sorted(added, key=int):
            rules = {key: added[number].get(key, False) for key in ("lstrip", "rstrip", "normalized", "special")}
            tokenizer.add_tokens([AddedToken(content := added[number]["content"], **rules)])
            if (given := tokenizer.token_to_id(content)) != int(number):
                raise UserError(f"{settings}: {content} has id {number}, but the vocabulary makes it {given}.")
    except UserError:
        raise
    except Exception as error:  # the library raises plain Exception
        raise UserError(f"{folder}: the tokenizer's files cannot be read: {error}.") from None
    tokenizer.add_special_tokens([token for token in SPECIAL if tokenizer.token_to_id(token) is None])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def one_line(text: str) -> str:
    """A transcript's lines, stripped and joined by a space."""
    return " ".join(filter(None, map(str.strip, text.splitlines())))
