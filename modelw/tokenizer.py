"""Which encoding a name, a checkpoint or a `tokenizer/` folder means."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.config import convert
from common.errors import UserError, nearest
from common.files import write_json
from common.text import read_json_object
from modelw.encoding import Encoding
from modelw.multitrack import Multitrack
from modelw.original import BINS, CUTS, SWITCHES, Original

ENCODINGS: dict[str, type[Multitrack | Original]] = {kind.name: kind for kind in (Multitrack, Original)}
MAX_JSON = 2**20


def from_config(config: Mapping[str, Any], source: object) -> Encoding:
    """A config that names no encoding is MODEL-W's."""
    if (name := str(config.get("encoding", Original.name))) not in ENCODINGS:
        raise UserError(f"{source} has the encoding {name}, which this Quintet does not know. Upgrade to use it.")
    if name != Original.name:
        return ENCODINGS[name]()
    for key, value in config.items():
        if key not in (known := [*BINS, *CUTS, *SWITCHES, "encoding"]):
            raise UserError(f"{source}: unknown key {key}.{nearest(key, known)}")
        if key in BINS and value != BINS[key]:
            raise UserError(f"{source}: {key} is {value!r}, but only {BINS[key]} is implemented.")
    return Original([key for key in SWITCHES if not convert(config.get(key, True), bool, f"{source}: {key}")])


def read_tokenizer(folder: Path) -> Encoding:
    config, vocabulary = folder / "tokenizer_config.json", folder / "vocab.json"
    encoding = from_config(read_json_object(config, MAX_JSON), config)
    found, wanted = read_json_object(vocabulary, MAX_JSON), encoding.vocabulary
    for token in wanted | found:
        if found.get(token) != wanted.get(token):
            ids = f"{found.get(token, 'missing')!r}, but {config.name} makes it {wanted.get(token, 'absent')}"
            raise UserError(f"{vocabulary}: {token} is {ids}.")
    return encoding


def write_tokenizer(encoding: Encoding, folder: Path) -> None:
    write_json(folder / "vocab.json", encoding.vocabulary)
    write_json(folder / "tokenizer_config.json", encoding.config)
