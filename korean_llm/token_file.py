"""Token files: bare little-endian uint16 ids. Ours have a sidecar, X.bin.json, by which a cut copy is noticed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.errors import UserError
from common.files import atomic, write_json
from common.text import read_json_object

TOKEN = np.dtype("<u2")
FORMAT = 1
BLOCK = 2**24  # tokens scanned at a time


def sidecar(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def described(path: Path) -> dict[str, object]:
    """The sidecar: `tokens`, and the `tokenizer`'s fingerprint. Empty for the original's files."""
    return read_json_object(sidecar(path), 2**16) if sidecar(path).exists() else {}


def open_tokens(path: Path, least: int = 1) -> np.ndarray:
    """The ids, mapped into memory."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, not a token file.")
    count, odd = divmod(path.stat().st_size, TOKEN.itemsize)
    if odd:
        raise UserError(f"{path} has an odd number of bytes: it is truncated, or not a file of uint16 ids.")
    if (written := described(path).get("tokens", count)) != count:
        raise UserError(
            f"{path} has {count:,} tokens, but {sidecar(path).name} says {written}: it is truncated or was changed. "
            "Copy it again, or delete the .json if the change was meant."
        )
    if count < least:
        raise UserError(f"{path} has {count:,} tokens, but at least {least:,} are needed.")
    return np.memmap(path, TOKEN, "r")


def stray_id(path: Path, tokens: np.ndarray, vocabulary: int, share: int = 0, shares: int = 1) -> str:
    """A message about the first id past the vocabulary in this share of the file, or nothing."""
    for start in range(share * BLOCK, len(tokens) if vocabulary < 2**16 else 0, shares * BLOCK):
        if (block := tokens[start : start + BLOCK]).max() >= vocabulary:
            at = start + int(np.argmax(block >= vocabulary))
            return (
                f"{path}: token {at:,} has id {tokens[at]}, but the model's vocab_size is {vocabulary}. "
                "The file was made with another tokenizer, or is not a token file."
            )
    return ""


def fingerprint(tokens: np.ndarray) -> str:
    """The length and a hash of 65 stretches: quick at any size."""
    starts = np.linspace(0, max(0, len(tokens) - 4096), 65).astype(np.int64)
    digest = hashlib.sha256(b"".join(tokens[start : start + 4096].tobytes() for start in starts))
    return f"{len(tokens):,} tokens ({digest.hexdigest()[:12]})"


@contextmanager
def writing_tokens(path: Path, tokenizer: object) -> Iterator[BinaryIO]:
    """A file to write ids to. It takes its name only when whole."""
    with atomic(path) as aside:
        with open(aside, "wb") as file:
            yield file
        sidecar(path).unlink(missing_ok=True)  # a kill must not leave the old one beside the new file
    write_json(
        sidecar(path), {"format": FORMAT, "tokens": path.stat().st_size // TOKEN.itemsize, "tokenizer": tokenizer}
    )
