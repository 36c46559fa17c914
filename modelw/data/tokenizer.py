"""Reads and writes a `tokenizer/` folder, and builds the encoding that a tokenizer config describes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.cli.errors import UserError, nearest
from common.cli.flags import convert
from common.io.files import write_json
from common.io.text import read_json_object
from modelw.data.encoding import Encoding
from modelw.data.encoding_infill import Infill
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import BINS, CUTS, SWITCHES, Original

ENCODINGS: dict[str, type[Multitrack | Original]] = {kind.name: kind for kind in (Multitrack, Infill, Original)}
MAX_JSON = 2**20


def from_config(config: Mapping[str, Any], source: object) -> Encoding:
    """A config that names no encoding is MODEL-W's."""
    name = str(config.get("encoding", Original.name))
    if name not in ENCODINGS:
        raise UserError(f"{source} has the encoding {name}, which this Quintet does not know. Upgrade to use it.")
    if name != Original.name:
        return ENCODINGS[name]()
    known = [*BINS, *CUTS, *SWITCHES, "encoding"]
    for key, value in config.items():
        if key not in known:
            raise UserError(f"{source}: unknown key {key}.{nearest(key, known)}")
        if key in BINS and value != BINS[key]:
            raise UserError(f"{source}: {key} is {value!r}, but only {BINS[key]} is implemented.")
    off = [key for key in SWITCHES if not convert(config.get(key, True), bool, f"{source}: {key}")]
    return Original(off)


def with_reading(encoding: Encoding, midi_reading: str) -> Encoding:
    """The encoding under a value of --midi_reading. The original always reads as MODEL-W does."""
    if isinstance(encoding, Multitrack):
        return type(encoding)(as_played=midi_reading == "played")
    return encoding


def read_tokenizer(folder: Path) -> Encoding:
    """The encoding of tokenizer_config.json. vocab.json must be exactly that encoding's vocabulary."""
    config_path = folder / "tokenizer_config.json"
    vocab_path = folder / "vocab.json"
    encoding = from_config(read_json_object(config_path, MAX_JSON), config_path)
    found = read_json_object(vocab_path, MAX_JSON)
    expected = encoding.vocabulary
    for token in expected | found:
        if found.get(token) != expected.get(token):
            found_id = found.get(token, "missing")
            expected_id = expected.get(token, "absent")
            raise UserError(f"{vocab_path}: {token} is {found_id!r}, but {config_path.name} makes it {expected_id}.")
    return encoding


def write_tokenizer(encoding: Encoding, folder: Path) -> None:
    write_json(folder / "vocab.json", encoding.vocabulary)
    write_json(folder / "tokenizer_config.json", encoding.config)
