"""A Hugging Face model folder, except for its weights: finding it, adding tokens to it, writing it again."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import convert
from common.formats.checkpoint_list import numbered_paths
from common.io.files import user_path
from common.io.hub import download_model, is_hub_id
from common.io.text import parse_json, read_json_object, read_text
from muse_sft.formats import adapter_folder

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
# The rest of a tokenizer, which other runtimes read. These files are carried over unread.
TOKENIZER_FILES = (
    "tokenizer*",
    "vocab*",
    "merges*",
    "chat_template*",
    "*.model",
    "*.tiktoken",
    "additional_chat_templates/*",
)
TOKEN_OPTIONS = ("lstrip", "normalized", "rstrip", "single_word", "special")
SAMPLED_BYTES = 2**20
NEW_TOKEN_MULTIPLE = 128  # swift rounds a grown vocabulary up to this


def _numbered_folders(folder: Path, pattern: str) -> dict[Path, int]:
    return {path: number for path, number in numbered_paths(folder, pattern).items() if path.is_dir()}


def checkpoints_in(folder: Path) -> dict[Path, int]:
    """A run's checkpoints with their steps, oldest first."""
    return _numbered_folders(folder, r"checkpoint-(\d+)")


def versions_in(folder: Path) -> dict[Path, int]:
    """An output folder's runs with their numbers, oldest first."""
    return _numbered_folders(folder, r"v(\d+).*")


def _best_or_newest(newest: Path) -> Path:
    """A run's newest checkpoint, or its best if it was trained with --load_best_model_at_end."""
    args = newest / "args.json"
    state = newest / "trainer_state.json"
    if not (args.exists() and state.exists() and read_json_object(args).get("load_best_model_at_end")):
        return newest
    best_step = read_json_object(state).get("best_global_step")
    return next((path for path, step in checkpoints_in(newest.parent).items() if step == best_step), newest)


def find_model(name: str) -> Path:
    """The folder of a path or hub id. A run folder, or an output folder of runs, stands for its newest checkpoint."""
    path = user_path(name)
    if not path.exists() and is_hub_id(name):
        adapter_files = [adapter_folder.CONFIG, adapter_folder.WEIGHTS]
        return download_model(name, [*TEXT_FILES, *TOKENIZER_FILES, "model*.safetensors*", *adapter_files])
    if not path.is_dir():
        raise UserError(f"the model {name} is not a folder.")
    saved: list[Path] = []
    for run in (*versions_in(path), path):
        saved.extend(checkpoints_in(run))
    if (path / "config.json").exists() or adapter_folder.is_adapter(path):
        return path
    if not saved:
        raise UserError(f"{path} has no config.json, and no checkpoint-N folder.")
    return _best_or_newest(saved[-1])


def _find_base(adapter: Path) -> tuple[str, Path]:
    """The name and the folder of the model that an adapter was trained on."""
    causes = []
    for name in adapter_folder.base_names(adapter):
        try:
            return name, find_model(name)
        except UserError as error:
            causes.append(str(error))
    cause = causes[0] if causes else "it names none."
    raise UserError(f"{adapter} is an adapter whose base is not found: {cause} Pass --model BASE --adapters {adapter}.")


def _read_files(path: Path) -> tuple[dict[str, str], dict[str, bytes]]:
    texts = {file: read_text(path / file) for file in TEXT_FILES if (path / file).exists()}
    others = {}
    for pattern in TOKENIZER_FILES:
        for file in path.glob(pattern):
            if file.is_file() and file.name not in TEXT_FILES:
                others[str(file.relative_to(path))] = file.read_bytes()
    return texts, others


def _dump(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


@dataclass(frozen=True)
class ModelFolder:
    """The text files are held in memory, so that a checkpoint can be written even if the source has gone."""

    path: Path
    texts: Mapping[str, str]
    others: Mapping[str, bytes] = field(default_factory=dict)  # the rest of the tokenizer's files
    adapter: Path | None = None  # a LoRA checkpoint; `path` is then its base, and the texts describe both together
    hub_id: str | None = None  # of `path`

    @staticmethod
    def open(name: str, adapter: str | None = None) -> ModelFolder:
        """`name` may be a LoRA checkpoint itself, whose own base is then taken."""
        path = find_model(name)
        adapter_path = find_model(adapter) if adapter else None
        if adapter_path and not adapter_folder.is_adapter(adapter_path):
            raise UserError(f"{adapter_path} has no {adapter_folder.CONFIG}, so it is no adapter. Pass it as --model.")
        if adapter_folder.is_adapter(path) and adapter_path in (None, path):
            adapter_path = path
            if not (path / "config.json").exists() or not any(path.glob("model*.safetensors")):
                name, path = _find_base(path)
        if not (path / "config.json").exists() and adapter_folder.is_adapter(path):
            raise UserError(f"{path} is an adapter, and cannot be the base of another. muse_sft.merge makes it one.")
        texts, others = _read_files(path)
        model = ModelFolder(path, texts, others, hub_id=None if user_path(name).exists() else name)
        return model._with_adapter(adapter_path) if adapter_path else model

    def _with_adapter(self, adapter: Path) -> ModelFolder:
        """A tokenizer that was saved with the adapter wins over the base's."""
        texts, others = _read_files(adapter)
        config = self.config | adapter_folder.config_changes(adapter, self.size("vocab_size"))
        texts = {**self.texts, **texts, "config.json": _dump(config)}
        model = replace(self, texts=texts, others={**self.others, **others}, adapter=adapter)
        if (adapter / "tokenizer.json").exists():
            return model
        # swift saves none, but records the tokens that it added.
        added = model.recorded.get("new_special_tokens") or []
        tokens = convert(added, tuple[str, ...], f"{adapter / 'args.json'}: new_special_tokens")
        return model.with_tokens(tokens, NEW_TOKEN_MULTIPLE) if tokens else model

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
        path = (self.adapter or self.path) / "args.json"
        return read_json_object(path) if path.exists() else {}

    @property
    def chat_template(self) -> str:
        """Its Jinja text, or that of all its named ones; "" if it has none."""
        in_config = self._object("tokenizer_config.json").get("chat_template") or ""
        return self.texts.get("chat_template.jinja") or str(in_config)

    def tokenizer(self) -> Tokenizer:
        """tokenizer.json, with the added tokens that only the other files list, as transformers has it."""
        if "tokenizer.json" not in self.texts:
            raise UserError(f"{self.path} has no tokenizer.json. transformers' save_pretrained writes one.")
        try:
            tokenizer = Tokenizer.from_str(self.texts["tokenizer.json"])
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"{self.path / 'tokenizer.json'} is not a tokenizer: {error}.") from None
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        stale = []
        for file, token, listed_id in self._listed_tokens():
            holder = None if listed_id is None else tokenizer.id_to_token(listed_id)
            if holder not in (None, token.content) or token.content in stale:  # as after renaming a spare token
                stale.append(token.content)
                continue
            if token.content not in added:
                add = tokenizer.add_special_tokens if token.special else tokenizer.add_tokens
                add([token])
                added.add(token.content)
            token_id = tokenizer.token_to_id(token.content)
            if listed_id not in (None, token_id):
                raise UserError(
                    f"{self.path / file} gives {token.content} the id {listed_id}, but with tokenizer.json it is "
                    f"{token_id}. Save the tokenizer again, with transformers' save_pretrained."
                )
        if stale:
            log.note(
                f"{self.path}: {len(set(stale))} added tokens of tokenizer_config.json or added_tokens.json, such as "
                f"{stale[0]}, have ids that tokenizer.json gives to others. tokenizer.json is followed."
            )
        return tokenizer

    def _listed_tokens(self) -> list[tuple[str, AddedToken, int | None]]:
        """The added tokens of the files beside tokenizer.json, each with its file and its id, if it is given one."""
        settings = self._object("tokenizer_config.json")
        specials = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
        listed: list[tuple[str, AddedToken, Any]] = []
        try:
            specials = list(specials.values() if isinstance(specials, dict) else specials)
            specials = [one["content"] if isinstance(one, dict) else one for one in specials]
            for token_id, entry in (settings.get("added_tokens_decoder") or {}).items():
                options = {name: entry[name] for name in TOKEN_OPTIONS if name in entry}
                listed.append(("tokenizer_config.json", AddedToken(entry["content"], **options), int(token_id)))
            for content, token_id in self._object("added_tokens.json").items():
                listed.append(("added_tokens.json", AddedToken(content, special=content in specials), int(token_id)))
            if any(not 0 <= item[2] < 2**32 for item in listed):
                raise ValueError("an id is out of range")
            listed.sort(key=lambda item: item[2])
            listed += [("tokenizer_config.json", AddedToken(content, special=True), None) for content in specials]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"{self.path}: tokenizer_config.json or added_tokens.json is damaged ({cause}).") from None
        return listed

    def listed_tokens_text(self) -> str:
        """What `tokenizer` takes from the files beside tokenizer.json, for a cache key."""
        return repr([(token.content, token.special, token_id) for _, token, token_id in self._listed_tokens()])

    def with_stop_id(self, token_id: int) -> ModelFolder:
        """Makes generation stop at this token too."""
        if token_id in self.stop_ids:
            return self
        generation = self._object("generation_config.json") | {"eos_token_id": [token_id, *self.stop_ids]}
        return replace(self, texts={**self.texts, "generation_config.json": _dump(generation)})

    def with_chat_template(self, jinja: str) -> ModelFolder:
        """It goes into both places in which runtimes look for one."""
        settings = self._object("tokenizer_config.json") | {"chat_template": jinja}
        texts = {**self.texts, "tokenizer_config.json": _dump(settings), "chat_template.jinja": jinja}
        return replace(self, texts=texts)

    def fingerprint(self) -> str:
        """A checksum of the weights. Both ends of each file are enough, as training changes every tensor."""
        digest = hashlib.sha256()
        adapter_files = [self.adapter / adapter_folder.WEIGHTS] if self.adapter else []
        for path in [*sorted(self.path.glob("model*.safetensors")), *adapter_files]:
            with open(path, "rb") as file:
                digest.update(file.read(SAMPLED_BYTES))
                file.seek(max(0, path.stat().st_size - SAMPLED_BYTES))
                digest.update(file.read())
        return digest.hexdigest()[:16]

    def with_tokens(self, tokens: Sequence[str], multiple: int = 1, special: Collection[str] = ()) -> ModelFolder:
        """Appends tokens, which decoding keeps unless `special`. The vocabulary grows to a `multiple`, if it must."""
        tokenizer = self.tokenizer()
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        new_tokens = [token for token in dict.fromkeys(tokens) if token not in known]
        if not new_tokens:
            return self
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=token in special) for token in new_tokens])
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
            plain = dict.fromkeys(TOKEN_OPTIONS, False)
            for token, token_id in ids.items():
                settings["added_tokens_decoder"][str(token_id)] = {
                    "content": token,
                    **plain,
                    "special": token in special,
                }
            texts["tokenizer_config.json"] = _dump(settings)
        return replace(self, texts={**self.texts, **texts})

    def write_texts(self, folder: Path, dtype: str) -> None:
        """Writes every file but the weights. config.json names `dtype`, under the keys that it had."""
        dtype_keys = [key for key in ("dtype", "torch_dtype") if key in self.config]
        config = self.config | dict.fromkeys(dtype_keys or ["torch_dtype"], dtype)
        (folder / "config.json").write_text(_dump(config), encoding="utf-8")
        self.write_tokenizer(folder)

    def write_tokenizer(self, folder: Path) -> None:
        """Writes the tokenizer's files, with the chat template and the stop tokens."""
        for file, text in self.texts.items():
            if file != "config.json":
                (folder / file).write_text(text, encoding="utf-8")
        for file, content in self.others.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content)
