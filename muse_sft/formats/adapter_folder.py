"""What a LoRA checkpoint says about the model that it belongs to, read without torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors

from common.cli.errors import UserError
from common.cli.flags import convert
from common.io.text import read_json_object

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
TABLES = ("embed_tokens", "lm_head")


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).exists()


def base_names(folder: Path) -> list[str]:
    """The base's path or hub id, as PEFT and then as swift recorded it."""
    names = [read_json_object(folder / CONFIG).get("base_model_name_or_path")]
    if (folder / "args.json").exists():
        names.append(read_json_object(folder / "args.json").get("model"))
    return [name for name in names if name and isinstance(name, str)]


def _table_rows(folder: Path) -> list[int]:
    """The lengths of the embedding and the head, where the adapter holds them whole."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, "numpy") as file:
            names = [name for name in list(file.keys()) if name.endswith(".weight") and ".lora_" not in name]
            return [file.get_slice(name).get_shape()[0] for name in names if set(name.split(".")) & set(TABLES)]
    except (safetensors.SafetensorError, OSError, IndexError) as error:
        raise UserError(f"{folder / WEIGHTS}: missing, damaged or not a safetensors file ({error}).") from None


def config_changes(folder: Path, vocab_size: int) -> dict[str, Any]:
    """How the adapted model's config.json differs from its base's: a grown vocabulary, and an untied head."""
    settings = read_json_object(folder / CONFIG)
    tokens = settings.get("trainable_token_indices") or []
    if isinstance(tokens, dict):
        tokens = next(iter(tokens.values()))
    ids = convert(tokens, tuple[int, ...], f"{folder / CONFIG}: trainable_token_indices")
    changes: dict[str, Any] = {"vocab_size": max(vocab_size, max(ids, default=0) + 1, *_table_rows(folder))}

    saved = convert(settings.get("modules_to_save") or [], tuple[str, ...], f"{folder / CONFIG}: modules_to_save")
    if any(name.endswith(TABLES) for name in saved) and not settings.get("ensure_weight_tying"):
        changes["tie_word_embeddings"] = False
    return changes
