"""Token files: bare little-endian ids, as uint16 or, for a large vocabulary, uint32.

Ours have a sidecar, X.bin.json, which gives their type and end token, and reveals a truncated copy.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from common.cli.errors import UserError
from common.io.files import atomic, remove_partials, write_json
from common.io.outputs import check_output, json_with
from common.io.text import read_json_object

TOKEN = np.dtype("<u2")
WIDE_TOKEN = np.dtype("<u4")
FORMAT = 1
WIDE_FORMAT = 2  # of a uint32 file's sidecar, so that a release which would read it as uint16 refuses it
# A sidecar's keys for the checksums of the tokenizer's file and of its pieces, its end token, and its size.
TOKENIZER_KEYS = ("tokenizer", "pieces", "eos", "vocab_size")
BLOCK = 2**24  # tokens scanned at a time
SAMPLE = 2**16  # bytes by which a file's kind is judged
JUDGED_BYTES = 32  # fewer tell nothing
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
BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")  # control characters, and bytes that are not UTF-8


def sidecar(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def described(path: Path) -> dict[str, Any]:
    """The sidecar's metadata: the count of `tokens`, and the `tokenizer`'s fingerprint. Empty without a sidecar."""
    if not sidecar(path).exists():
        return {}
    return read_json_object(sidecar(path), limit=2**16)


def tokenizer_path(path: Path) -> Path | None:
    """Where the file's tokenizer was when the file was written, if that is recorded."""
    relative = described(path).get("tokenizer_path")
    return Path(os.path.normpath(path.resolve().parent / relative)) if isinstance(relative, str) else None


def pieces_checksum(pieces: Sequence[str]) -> str:
    """A checksum of a tokenizer's pieces by id, less the byte pieces that an export may have appended."""
    kept = list(pieces)
    while kept and BYTE_PIECE.fullmatch(kept[-1]):
        kept.pop()
    return hashlib.sha256(json.dumps(kept).encode()).hexdigest()[:16]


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
    convert = "Write its ids with numpy's `ids.astype('<u2').tofile(...)`, or make it with `prepare`."
    for signature, kind in SIGNATURES.items():
        if sample.startswith(signature):
            return f"{problem}: it is {kind}. {convert}"
    if len(sample) < JUDGED_BYTES:
        return ""
    if not NOT_TEXT.search(sample.decode(errors="replace")[:-1]):  # the last character may be cut
        return f"{problem}: it is text. Make a token file from it with `prepare`."
    if len(sample) % 4 == 0 and _holds_wider_ids(sample):
        declare = f'If it is little-endian uint32, write {{"format": 2, "dtype": "uint32"}} into {sidecar(path).name}.'
        return f"{problem}: its numbers have 32 or 64 bits, as in uint32 or int64. {convert} {declare}"
    return ""


def _is_token_file(path: Path) -> bool:
    """Without a sidecar, as the original's are, only a .bin that looks like one counts."""
    if not path.is_file():
        return False
    if json_with("tokens", "tokenizer")(sidecar(path)) and described(path)["tokenizer"]:
        return True
    size = path.stat().st_size
    is_declared = json_with("format")(sidecar(path))
    return size % 2 == 0 and (is_declared or (path.suffix == ".bin" and size >= JUDGED_BYTES and not wrong_kind(path)))


def check_token_output(path: Path, flag: str, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Raises unless a token file and its sidecar may be written at `path`."""
    check_output(path, flag, _is_token_file, overwrite=overwrite, inputs=inputs)
    check_output(sidecar(path), flag, json_with("format"), overwrite=True, inputs=inputs)


def block_checksum(ids: np.ndarray) -> int:
    return zlib.crc32(ids.data)


class TokenFile:
    """A token file's ids, read by slices.

    It is opened for each read, and not mapped: a run may have more files than a process may keep open, and a mapped
    file that is cut kills its reader without a word.
    """

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.path = path
        self.dtype = dtype
        self._opened = path.stat()
        self.blocks = -(-len(self) // BLOCK)
        self.block_checksums: list[int] = []  # once it has been scanned
        self._verified_at: dict[int, int] = {}  # the file's modification time when a block was last found unchanged

    def __len__(self) -> int:
        return self._opened.st_size // self.dtype.itemsize

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        with open(self.path, "rb") as file:
            ids = self._read(file, start, stop)
            now = os.fstat(file.fileno())
            if now.st_size != self._opened.st_size or not self._is_unchanged(file, now.st_mtime_ns, start, stop):
                raise UserError(f"{self.path} was cut or changed while it was in use. Restore it, and start again.")
        return ids

    def _read(self, file: BinaryIO, start: int, stop: int) -> np.ndarray:
        file.seek(start * self.dtype.itemsize)
        content = file.read(max(0, stop - start) * self.dtype.itemsize)
        return np.frombuffer(content, self.dtype, count=len(content) // self.dtype.itemsize)

    def _is_unchanged(self, file: BinaryIO, modified: int, start: int, stop: int) -> bool:
        """A new modification time alone proves nothing, since people touch files to keep them on a scratch disk."""
        for block in range(start // BLOCK, -(-stop // BLOCK)):
            if self.block_checksums and modified != self._verified_at.get(block, self._opened.st_mtime_ns):
                ids = self._read(file, block * BLOCK, (block + 1) * BLOCK)
                if block_checksum(ids) != self.block_checksums[block]:
                    return False
                self._verified_at[block] = modified
        return True

    def block(self, number: int) -> np.ndarray:
        return self[number * BLOCK : (number + 1) * BLOCK]

    @property
    def checksum(self) -> str:
        """A checksum of every token, once the file has been scanned."""
        return hashlib.sha256(repr(self.block_checksums).encode()).hexdigest()[:16]


def open_tokens(path: Path, least: int = 1, *, check_kind: bool = True) -> TokenFile:
    """A checked token file. It must hold at least `least` ids."""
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
    return TokenFile(path, dtype)


def stray_id(path: Path, ids: np.ndarray, vocab_size: int, offset: int = 0) -> str:
    """An error message about the first id that is not below `vocab_size`, or "". `ids` start at `offset` in `path`."""
    if int(ids.max()) < vocab_size:
        return ""
    index = int(np.argmax(ids >= vocab_size))
    return f"{path}: token {offset + index:,} has id {ids[index]}, but the model's vocab_size is {vocab_size}."


def fingerprint(tokens: TokenFile) -> str:
    """The length and a hash of 65 evenly spaced samples, by which a run's records name the file."""
    starts = np.linspace(0, max(0, len(tokens) - 4096), 65).astype(np.int64)
    digest = hashlib.sha256(b"".join(tokens[start : start + 4096].tobytes() for start in starts))
    return f"{len(tokens):,} tokens ({digest.hexdigest()[:12]})"


def write_sidecar(path: Path, dtype: np.dtype, tokenizer: Mapping[str, object]) -> None:
    """`tokenizer` has the values of those TOKENIZER_KEYS that are known, and perhaps the `path` of its file."""
    metadata = {
        "format": FORMAT if dtype == TOKEN else WIDE_FORMAT,
        "tokens": path.stat().st_size // dtype.itemsize,
        "dtype": dtype.name,
        **{key: tokenizer.get(key) for key in TOKENIZER_KEYS},
    }
    if isinstance(source := tokenizer.get("path"), Path):  # relative, so that the two can move together
        metadata["tokenizer_path"] = os.path.relpath(source.parent.resolve() / source.name, path.resolve().parent)
    write_json(sidecar(path), metadata)


@contextmanager
def writing_tokens(path: Path, dtype: np.dtype, tokenizer: Mapping[str, object]) -> Iterator[BinaryIO]:
    """An open file to write ids to. It is renamed to `path` once complete, and then gets its sidecar."""
    remove_partials(path)
    with atomic(path) as temporary:
        with open(temporary, "wb") as file:
            yield file
        sidecar(path).unlink(missing_ok=True)  # a kill must not leave the old one beside the new file
    write_sidecar(path, dtype, tokenizer)
