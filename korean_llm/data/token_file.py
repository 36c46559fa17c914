"""Token files: bare little-endian ids, as uint16 or, for a large vocabulary, uint32.

Ours have a sidecar, X.bin.json, which gives their type and end token, and reveals a truncated copy.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.cli.errors import UserError
from common.io.files import atomic, remove_partials, write_json
from common.io.text import read_json_object

TOKEN = np.dtype("<u2")
WIDE_TOKEN = np.dtype("<u4")
FORMAT = 1
WIDE_FORMAT = 2  # of a uint32 file's sidecar, so that a release which would read it as uint16 refuses it
BLOCK = 2**24  # tokens scanned at a time
SAMPLE = 2**16  # bytes by which a file's kind is judged
SIGNATURES = {
    b"\x93NUMPY": "a .npy file",
    b"PK\x03\x04": "a zip archive, such as .npz or .pt",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow, or negative numbers",
    b"MMIDIDX": "Megatron's index",
    b"\x89HDF": "HDF5",
    b"\x1f\x8b\x08": "compressed by gzip",
    b"\xfd7zXZ": "compressed by xz",
    b"\x28\xb5\x2f\xfd": "compressed by zstd",
    b"BZh91AY": "compressed by bzip2",
}
NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")  # control characters, and bytes that are not UTF-8


def sidecar(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def described(path: Path) -> dict[str, object]:
    """The sidecar's metadata: the count of `tokens`, and the `tokenizer`'s fingerprint. Empty without a sidecar."""
    if not sidecar(path).exists():
        return {}
    return read_json_object(sidecar(path), limit=2**16)


def token_type(vocab_size: int) -> np.dtype:
    return TOKEN if vocab_size <= 2**16 else WIDE_TOKEN


def _described_type(path: Path) -> np.dtype:
    metadata = described(path)
    if metadata.get("format", FORMAT) not in (FORMAT, WIDE_FORMAT):
        raise UserError(f"{sidecar(path)} has format {metadata['format']}, but only 1 and 2 are read. Upgrade.")
    for dtype in (TOKEN, WIDE_TOKEN):
        if metadata.get("dtype", TOKEN.name) == dtype.name:
            return dtype
    raise UserError(f"{sidecar(path)} has the dtype {metadata['dtype']}, but only uint16 and uint32 are read.")


def _holds_wider_ids(sample: bytes) -> bool:
    """Read as uint16, every second half of 32- or 64-bit ids is 0, or for a large vocabulary nearly so."""
    halves = np.frombuffer(sample, TOKEN).reshape(-1, 2)
    for low, high in (halves.T, halves.T[::-1]):  # little-endian and big-endian
        if low.any() and not high.any():
            return True
        if high.max() < 8 and np.mean(low >= 256) > 0.25:
            return True
    return False


def wrong_kind(path: Path) -> str:
    """An error message if the file's start shows that it is not bare uint16 ids, else ""."""
    with open(path, "rb") as file:
        sample = file.read(SAMPLE)
    problem = f"{path} is not a file of bare uint16 ids"
    convert = "Write its ids with numpy's `ids.astype('<u2').tofile(...)`, or make it with korean_llm.prepare."
    for signature, kind in SIGNATURES.items():
        if sample.startswith(signature):
            return f"{problem}: it is {kind}. {convert}"
    if len(sample) < 32:  # too few to judge
        return ""
    if not NOT_TEXT.search(sample.decode(errors="replace")[:-1]):  # the last character may be cut
        return f"{problem}: it is text. Make a token file from it with korean_llm.prepare."
    if len(sample) % 4 == 0 and _holds_wider_ids(sample):
        declare = f'If it is little-endian uint32, write {{"format": 2, "dtype": "uint32"}} into {sidecar(path).name}.'
        return f"{problem}: its numbers have 32 or 64 bits, as in uint32 or int64. {convert} {declare}"
    return ""


def open_tokens(path: Path, least: int = 1, *, check_kind: bool = True) -> np.ndarray:
    """The ids as a read-only memmap. The file must hold at least `least` of them."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, not a token file.")
    dtype = _described_type(path)
    if check_kind and dtype == TOKEN and not described(path).get("tokenizer"):  # else `prepare` wrote it
        error = wrong_kind(path)
        if error:
            raise UserError(error)
    count, odd = divmod(path.stat().st_size, dtype.itemsize)
    if odd:
        raise UserError(f"{path} has an odd number of bytes: it is truncated, or not a file of {dtype.name} ids.")
    written = described(path).get("tokens", count)
    if written != count:
        raise UserError(
            f"{path} has {count:,} tokens, but {sidecar(path).name} says {written}: it is truncated or was changed. "
            "Copy it again, or delete the .json if the change was meant."
        )
    if count < least:
        raise UserError(f"{path} has {count:,} tokens, but at least {least:,} are needed.")
    return np.memmap(path, dtype, "r")


def stray_id(path: Path, tokens: np.ndarray, vocabulary: int, share: int = 0, shares: int = 1) -> str:
    """An error message about the first id that is not below the vocabulary size, or "" if there is none.

    Ranks can split the scan: this call reads every `shares`-th block, starting with block number `share`.
    """
    if vocabulary > np.iinfo(tokens.dtype).max:  # every value is a valid id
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


def write_sidecar(path: Path, tokenizer: object, pieces: str | None, dtype: np.dtype, eos: object) -> None:
    """`tokenizer` and `pieces` are the checksums of the tokenizer's file and of its pieces. `eos` ends a document."""
    metadata = {
        "format": FORMAT if dtype == TOKEN else WIDE_FORMAT,
        "tokens": path.stat().st_size // dtype.itemsize,
        "tokenizer": tokenizer,
        "pieces": pieces,
        "dtype": dtype.name,
        "eos": eos,
    }
    write_json(sidecar(path), metadata)


@contextmanager
def writing_tokens(
    path: Path, tokenizer: object, pieces: str | None = None, dtype: np.dtype = TOKEN, eos: object = None
) -> Iterator[BinaryIO]:
    """An open file to write ids to. It is renamed to `path` once complete, and then gets its sidecar."""
    remove_partials(path)
    with atomic(path) as temporary:
        with open(temporary, "wb") as file:
            yield file
        sidecar(path).unlink(missing_ok=True)  # a kill must not leave the old one beside the new file
    write_sidecar(path, tokenizer, pieces, dtype, eos)
