"""What a model from Hugging Face brings along beside its weights. All of it goes into checkpoints and exports."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.io.text import read_json_object
from common.models.config import DecoderConfig
from korean_llm.data.tokenizer import TOKENIZER_FILES

CARRIED = ("generation_config.json", *TOKENIZER_FILES)


def carried_files(folder: Path, length: int) -> dict[str, bytes]:
    """A folder's tokenizer and generation settings, for a model with a context of `length`."""
    paths = [path for pattern in CARRIED for path in folder.glob(pattern) if path.is_file()]
    files = {path.name: path.read_bytes() for path in paths}
    if "tokenizer_config.json" in files:
        settings = read_json_object(folder / "tokenizer_config.json")
        if (settings.get("model_max_length") or length) < length:
            settings["model_max_length"] = length
            files["tokenizer_config.json"] = json.dumps(settings, indent=2, ensure_ascii=False).encode()
    return files


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def updated_config(hf_config: Mapping[str, Any], config: DecoderConfig, length: int, dtype: str) -> dict[str, Any]:
    """The model's own config.json, with only what training may change. Shorter windows do not shorten its context."""
    updated = dict(hf_config)
    updated["vocab_size"] = config.vocab_size
    updated["max_position_embeddings"] = max(length, hf_config.get("max_position_embeddings", 0))
    updated["attention_dropout"] = config.attention_dropout
    updated["rope_theta"] = config.rope_theta
    for key in ("rope_parameters", "rope_scaling"):  # transformers 5 reads it from there
        if "rope_theta" in (hf_config.get(key) or {}):
            updated[key] = {**hf_config[key], "rope_theta": config.rope_theta}
    for key in [key for key in ("dtype", "torch_dtype") if key in hf_config] or ["torch_dtype"]:
        updated[key] = dtype
    return updated
