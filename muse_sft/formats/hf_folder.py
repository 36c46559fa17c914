"""A Hugging Face model folder, except for its weights: finding it, adding tokens to it, writing it again."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from common.cli.errors import UserError
from common.cli.flags import convert
from common.formats.checkpoint_list import numbered_paths
from common.io.files import user_path
from common.io.text import parse_json, read_json_object, read_text

TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
SAMPLED_BYTES = 2**20


def _numbered_folders(folder: Path, pattern: str) -> dict[Path, int]:
    return {path: number for path, number in numbered_paths(folder, pattern).items() if path.is_dir()}


def checkpoints_in(folder: Path) -> dict[Path, int]:
    """A run's checkpoints with their steps, oldest first."""
    return _numbered_folders(folder, r"checkpoint-(\d+)")


def versions_in(folder: Path) -> dict[Path, int]:
    """An output folder's runs with their numbers, oldest first."""
    return _numbered_folders(folder, r"v(\d+).*")


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UserError(f"the model {name} is not a folder. If it is a hub id: pip install huggingface_hub.") from None
    try:
        return Path(snapshot_download(name, allow_patterns=[*TEXT_FILES, "model*.safetensors*"]))
    except Exception as error:  # the client's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"the model {name} is not a folder, and the hub did not give it: {cause}") from None


def find_model(name: str) -> Path:
    """The folder of a path or hub id. A run folder, or an output folder of runs, stands for its newest checkpoint."""
    path = user_path(name)
    looks_like_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    if not path.exists() and looks_like_hub_id and not path.parent.exists():
        return _download(name)
    if not path.is_dir():
        raise UserError(f"the model {name} is not a folder.")
    saved: list[Path] = []
    for run in (*versions_in(path), path):
        saved.extend(checkpoints_in(run))
    if (path / "config.json").exists():
        return path
    if not saved:
        raise UserError(f"{path} has no config.json, and no checkpoint-N folder.")
    return saved[-1]


def _dump(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


@dataclass(frozen=True)
class ModelFolder:
    """The text files are held in memory, so that a checkpoint can be written even if the source has gone."""

    path: Path
    texts: Mapping[str, str]

    @staticmethod
    def open(name: str) -> ModelFolder:
        path = find_model(name)
        texts = {file: read_text(path / file) for file in TEXT_FILES if (path / file).exists()}
        return ModelFolder(path, texts)

    def _object(self, file: str) -> dict[str, Any]:
        value = parse_json(self.texts.get(file, "{}"), self.path / file)
        if not isinstance(value, dict):
            raise UserError(f"{self.path / file}: expected a JSON object, found {type(value).__name__}.")
        return value

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._object("config.json")

    def size(self, key: str) -> int:
        """An integer of config.json."""
        return convert(self.config.get(key), int, f"{self.path / 'config.json'}: {key}")

    @property
    def dtype(self) -> str:
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "bfloat16")

    @property
    def stop_ids(self) -> list[int]:
        ids = self._object("generation_config.json").get("eos_token_id", self.config.get("eos_token_id"))
        if ids is None:
            return []
        return list(convert(ids, tuple[int, ...], f"{self.path}: eos_token_id"))

    @cached_property
    def recorded(self) -> dict[str, Any]:
        """The flags that a checkpoint was trained with, by swift or by us."""
        path = self.path / "args.json"
        return read_json_object(path) if path.exists() else {}

    def tokenizer(self) -> Tokenizer:
        if "tokenizer.json" not in self.texts:
            raise UserError(f"{self.path} has no tokenizer.json. transformers' save_pretrained writes one.")
        try:
            return Tokenizer.from_str(self.texts["tokenizer.json"])
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"{self.path / 'tokenizer.json'} is not a tokenizer: {error}.") from None

    def fingerprint(self) -> str:
        """A checksum of the weights. Both ends of each file are enough, as training changes every tensor."""
        digest = hashlib.sha256()
        for path in sorted(self.path.glob("model*.safetensors")):
            with open(path, "rb") as file:
                digest.update(file.read(SAMPLED_BYTES))
                file.seek(max(0, path.stat().st_size - SAMPLED_BYTES))
                digest.update(file.read())
        return digest.hexdigest()[:16]

    def with_tokens(self, tokens: Sequence[str], multiple: int = 1) -> ModelFolder:
        """Appends ordinary added tokens, which decoding keeps. The vocabulary grows to a `multiple`, if it must."""
        tokenizer = self.tokenizer()
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        new_tokens = [token for token in dict.fromkeys(tokens) if token not in known]
        if not new_tokens:
            return self
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in new_tokens])
        vocabulary = tokenizer.get_vocab()
        ids = {token: vocabulary[token] for token in new_tokens}

        vocab_size = self.size("vocab_size")
        needed = max(ids.values()) + 1
        if needed > vocab_size:
            vocab_size = math.ceil(needed / multiple) * multiple

        # Update every file that lists the tokens or their number.
        config = self.config | {"vocab_size": vocab_size}
        texts = {"config.json": _dump(config), "tokenizer.json": tokenizer.to_str(pretty=True)}
        if "added_tokens.json" in self.texts:
            texts["added_tokens.json"] = _dump(self._object("added_tokens.json") | ids)
        settings = self._object("tokenizer_config.json")
        if "added_tokens_decoder" in settings:
            plain = dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word", "special"), False)
            for token, token_id in ids.items():
                settings["added_tokens_decoder"][str(token_id)] = {"content": token, **plain}
            texts["tokenizer_config.json"] = _dump(settings)
        return replace(self, texts={**self.texts, **texts})

    def write_texts(self, folder: Path, dtype: str) -> None:
        """Writes every file but the weights. config.json names `dtype`, under the keys that it had."""
        dtype_keys = [key for key in ("dtype", "torch_dtype") if key in self.config]
        config = self.config | dict.fromkeys(dtype_keys or ["torch_dtype"], dtype)
        texts = {**self.texts, "config.json": _dump(config)}
        for file, text in texts.items():
            (folder / file).write_text(text, encoding="utf-8")
