"""Token files: bare little-endian uint16 ids. Ours have a sidecar, X.bin.json, which reveals a truncated copy."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.cli.errors import UserError
from common.io.files import atomic, write_json
from common.io.text import read_json_object

TOKEN = np.dtype("<u2")
FORMAT = 1
BLOCK = 2**24  # tokens scanned at a time


def sidecar(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def described(path: Path) -> dict[str, object]:
    """The sidecar's metadata: the count of `tokens`, and the `tokenizer`'s fingerprint. Empty without a sidecar."""
    if not sidecar(path).exists():
        return {}
    return read_json_object(sidecar(path), limit=2**16)


def open_tokens(path: Path, least: int = 1) -> np.ndarray:
    """The ids as a read-only memmap. The file must hold at least `least` of them."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, not a token file.")
    count, odd = divmod(path.stat().st_size, TOKEN.itemsize)
    if odd:
        raise UserError(f"{path} has an odd number of bytes: it is truncated, or not a file of uint16 ids.")
    written = described(path).get("tokens", count)
    if written != count:
        raise UserError(
            f"{path} has {count:,} tokens, but {sidecar(path).name} says {written}: it is truncated or was changed. "
            "Copy it again, or delete the .json if the change was meant."
        )
    if count < least:
        raise UserError(f"{path} has {count:,} tokens, but at least {least:,} are needed.")
    return np.memmap(path, TOKEN, "r")


def stray_id(path: Path, tokens: np.ndarray, vocabulary: int, share: int = 0, shares: int = 1) -> str:
    """An error message about the first id that is not below the vocabulary size, or "" if there is none.

    Ranks can split the scan: this call reads every `shares`-th block, starting with block number `share`.
    """
    if vocabulary >= 2**16:  # every uint16 is a valid id
        return ""
    for start in range(share * BLOCK, len(tokens), shares * BLOCK):
        block = tokens[start : start + BLOCK]
        if block.max() >= vocabulary:
            index = start + int(np.argmax(block >= vocabulary))
            return (
                f"{path}: token {index:,} has id {tokens[index]}, but the model's vocab_size is {vocabulary}. "
                "The file was made with another tokenizer, or is not a token file."
            )
    return ""


def fingerprint(tokens: np.ndarray) -> str:
    """The length and a hash of 65 evenly spaced samples, so that it is quick for a file of any size."""
    starts = np.linspace(0, max(0, len(tokens) - 4096), 65).astype(np.int64)
    digest = hashlib.sha256(b"".join(tokens[start : start + 4096].tobytes() for start in starts))
    return f"{len(tokens):,} tokens ({digest.hexdigest()[:12]})"


@contextmanager
def writing_tokens(path: Path, tokenizer: object) -> Iterator[BinaryIO]:
    """An open file to write ids to. It is renamed to `path` once complete, and then gets its sidecar."""
    with atomic(path) as temporary:
        with open(temporary, "wb") as file:
            yield file
        sidecar(path).unlink(missing_ok=True)  # a kill must not leave the old one beside the new file
    count = path.stat().st_size // TOKEN.itemsize
    write_json(sidecar(path), {"format": FORMAT, "tokens": count, "tokenizer": tokenizer})
