"""A tokenizer's fingerprint. Sidecars and checkpoints record it, and commands compare it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.data.token_file import described, pieces_checksum
from korean_llm.data.tokenizer import Vocabulary


@dataclass(frozen=True)
class Fingerprint:
    """A tokenizer's checksums, each None if unknown, and what it was found in."""

    source: object
    file: str | None = None  # of the tokenizer's file
    pieces: str | None = None  # of its pieces by id: the same for a tokenizer.model, its tokenizer.json and its export

    @classmethod
    def of_tokenizer(cls, vocabulary: Vocabulary) -> Fingerprint:
        digest = pieces_checksum(vocabulary.pieces()[: vocabulary.own_size])
        file_digest = hashlib.sha256(vocabulary.path.read_bytes()).hexdigest()[:16]
        return cls(vocabulary.path, file=file_digest, pieces=digest)

    @classmethod
    def of_record(cls, record: Mapping[str, Any], source: object) -> Fingerprint:
        return cls(source, file=record.get("tokenizer"), pieces=record.get("pieces"))

    @classmethod
    def of_token_file(cls, path: Path) -> Fingerprint:
        return cls.of_record(described(path), path)

    @property
    def record(self) -> dict[str, str]:
        """The keys for a sidecar or a run's extra state."""
        checksums = {"tokenizer": self.file, "pieces": self.pieces}
        return {key: checksum for key, checksum in checksums.items() if checksum}


def require_same(first: Fingerprint, second: Fingerprint, warn: Callable[[str], None]) -> None:
    """Refuses different pieces. An older sidecar has only the file's checksum, whose difference proves less."""
    if first.pieces and second.pieces:
        if first.pieces != second.pieces:
            raise UserError(
                f"{first.source} and {second.source} belong to different tokenizers, so their ids mean different "
                "text. Use the one tokenizer that the model's training data was prepared with."
            )
    elif first.file and second.file and first.file != second.file:
        warn(
            f"{first.source} and {second.source} belong to different tokenizer files. Unless those are two forms of "
            "one tokenizer, the result is nonsense."
        )
