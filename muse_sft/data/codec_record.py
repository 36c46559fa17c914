"""The record of which codec a song's codes belong to. `prepare` puts it in each row, and training in the model.

A model keeps it in tokenizer_config.json, since it says what the audio tokens mean, and since that file goes with an
adapter too. A model without one is taken for Muse's own.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import build, option
from common.data.records import JSON, TABLES, BadRecord, read_records
from common.io.text import suffix
from common.models.codec import MIMI_BOOK_SIZE, CodecSpec
from common.models.hf_folder import ModelFolder
from muse_sft.data.music import CODEBOOK_SIZE

KEY = "audio_codec"
FILE = "tokenizer_config.json"


@dataclass(frozen=True)
class CodecRecord:
    """The defaults are those of Muse's own data and weights."""

    name: str = option("mucodec", "The codec.", choices=("mimi", "mucodec"))
    books: int = option(1, "The codes in a frame.", least=1, most=32)
    model: str | None = option(None, "Mimi's hub id or folder.")
    checksum: str = option("", "Of the codec's weights.")
    phonemes: bool = option(True, "Whether a request has the lyrics' phonemes.")

    @property
    def spec(self) -> CodecSpec:
        return CodecSpec(self.name, self.books, self.model, self.checksum)

    @property
    def codebook_size(self) -> int:
        """The number of audio tokens, of all books together."""
        return self.books * MIMI_BOOK_SIZE if self.spec.is_mimi else CODEBOOK_SIZE

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"codes_per_second": self.spec.tokens_per_second}

    @staticmethod
    def from_json(value: Any, source: object) -> CodecRecord:
        if not isinstance(value, dict):
            raise UserError(f"{source}: {KEY} must be a JSON object, as muse_sft.prepare writes it.")
        try:
            return build(CodecRecord, None, value)
        except UserError as error:
            raise UserError(f"{source}: {KEY}: {error}") from None

    def require_same_codec(self, other: CodecRecord, source: object, other_source: object) -> None:
        if replace(self.spec, model=None) != replace(other.spec, model=None):
            raise UserError(
                f"{source} has the codes of {self.spec.label} ({self.checksum}), but {other_source} those of "
                f"{other.spec.label} ({other.checksum}). Prepare the songs with the same --codec, --codebooks and "
                "--codec_model."
            )


def record_of_model(model: ModelFolder) -> CodecRecord | None:
    value = model.json(FILE).get(KEY)
    return None if value is None else CodecRecord.from_json(value, model.path / FILE)


def record_of_file(path: Path, encoding: str) -> CodecRecord | None:
    """The record in a data file's first row."""
    if suffix(path) not in (*JSON, *TABLES):
        return None
    with closing(read_records(path, encoding=encoding)) as rows:  # type: ignore[type-var]
        first = next(rows, None)
    try:
        value = first.columns().get(KEY) if first else None
    except BadRecord:
        return None
    return None if value is None else CodecRecord.from_json(value, path)


def with_codec_of_data(model: ModelFolder, paths: Iterable[Path], encoding: str) -> ModelFolder:
    """The model with the record of the songs that it trains on. They and the model must have one codec."""
    record = record_of_model(model)
    source = model.path
    for path in paths:
        found = record_of_file(path, encoding)
        if not found:
            continue
        if record:
            found.require_same_codec(record, path, source)
        elif model.tokenizer().token_to_id(f"<AUDIO_{found.codebook_size - 1}>") is None:
            raise UserError(
                f"{path} has the codes of {found.spec.label}, but {model.path} lacks tokens for them. "
                f"Add them with muse_sft.add_tokens --codebook_size {found.codebook_size}."
            )
        record = found
        source = path
    return model.with_json(FILE, **{KEY: record.as_json()}) if record else model
