"""A Hugging Face model folder without its weights: its config, tokenizer and chat template. It imports no torch.

    model = ModelFolder.open("Qwen/Qwen3-0.6B")  # a folder or a hub id; `weights=False` fetches only the tokenizer
    tokenizer = model.tokenizer()                # with all its added tokens, as transformers has it
    model.start_token, model.end_token, model.stop_ids, model.config, model.chat_template
    model = model.with_tokens(["<new>"]).with_json("config.json", max_position_embeddings=8192)
    model.write_texts(folder, "bfloat16")        # or `write_tokenizer`, or `tokenizer_files()` for their bytes
    model.with_adapter(path)                     # a LoRA checkpoint, which must have been trained on these weights

A folder may lack any file, so one with only a tokenizer opens too. `hf.py` reads and writes the weights.
"""

from __future__ import annotations

import hashlib
import json
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import convert
from common.io.files import user_path
from common.io.hub import download_model, is_hub_id
from common.io.text import parse_json, read_json_object, read_text

TEXT_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"),
)
# The rest of a tokenizer, which other runtimes read. These files are carried over unread.
TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges*", "chat_template*", "*.model", "*.tiktoken")
NAMED_TEMPLATES = "additional_chat_templates/*"
DTYPES = ("bfloat16", "float16", "float32")  # in which weights are saved
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_BASE = "base_model.json"  # ours: the checksum of the weights that the adapter was trained on
TABLES = ("embed_tokens", "lm_head")
TOKEN_OPTIONS = ("lstrip", "normalized", "rstrip", "single_word", "special")
TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}  # transformers'
SAMPLED_BYTES = 2**20
BLOCK_BYTES = 2**24


def locate(name: str, weights: bool = True) -> Path:
    """The folder of a path or hub id, fetched if need be."""
    path = user_path(name)
    if not path.exists() and is_hub_id(name):
        weight_files = ["model*.safetensors*", ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_BASE] if weights else []
        return download_model(name, [*TEXT_FILES, *TOKENIZER_FILES, NAMED_TEMPLATES, *weight_files])
    if not path.is_dir():
        raise UserError(f"the model {name} is not a folder.")
    return path


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def weight_files(folder: Path) -> list[Path]:
    """model.safetensors, or else the shards that the index lists."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise UserError(f"{folder} has neither model.safetensors nor {INDEX}.")
    weight_map = read_json_object(folder / INDEX).get("weight_map", {})
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).name != name:
            raise UserError(f"{folder / INDEX} names {name}, which is not a file of that folder.")
    return [folder / name for name in names]


def _tensor_places(path: Path) -> dict[str, tuple[list[int], range]]:
    """Each tensor's shape and bytes in a safetensors file. The library gives no bytes without torch."""
    if not path.exists():
        raise UserError(f"{path} is missing. Only safetensors files are read; save_pretrained writes them.")
    with open(path, "rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(header_size, 10**8)))
            header.pop("__metadata__", None)
            return {
                name: (list(entry["shape"]), range(*(8 + header_size + offset for offset in entry["data_offsets"])))
                for name, entry in header.items()
            }
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{path} is damaged, or not a safetensors file.") from None


def weights_checksum(folder: Path) -> str:
    """A checksum of every byte of a model's tensors, however they are spread over files. It reads them all."""
    tensors = {}
    for path in weight_files(folder):
        with open(path, "rb") as file:
            for name, (shape, place) in _tensor_places(path).items():
                file.seek(place.start)
                checksum = 0
                for start in range(place.start, min(place.stop, path.stat().st_size), BLOCK_BYTES):
                    checksum = zlib.crc32(file.read(min(BLOCK_BYTES, place.stop - start)), checksum)
                tensors[name] = (shape, checksum)
    return hashlib.sha256(json.dumps(tensors, sort_keys=True).encode()).hexdigest()[:16]


def require_base(adapter: Path, base: Path) -> None:
    """Raises if the adapter records other weights than those in `base`. PEFT's own adapters record none."""
    record = adapter / ADAPTER_BASE
    if record.exists() and read_json_object(record).get("checksum") != weights_checksum(base):
        raise UserError(
            f"{adapter} was trained on other weights than those in {base}. Name the model that it was trained on. "
            f"To put it on other weights on purpose, delete {record}."
        )


def _adapted_config(adapter: Path, vocab_size: int) -> dict[str, Any]:
    """The keys of config.json that an adapter changes: the vocabulary's size, and an untied head."""
    path = adapter / ADAPTER_CONFIG
    settings = read_json_object(path)
    tokens = settings.get("trainable_token_indices") or []
    if isinstance(tokens, dict):
        tokens = next(iter(tokens.values()))
    ids = convert(tokens, tuple[int, ...], f"{path}: trainable_token_indices")
    table_rows = [  # of the embedding and the head, where the adapter holds them whole
        shape[0]
        for name, (shape, _) in _tensor_places(adapter / ADAPTER_WEIGHTS).items()
        if shape and name.endswith(".weight") and ".lora_" not in name and set(name.split(".")) & set(TABLES)
    ]
    changes: dict[str, Any] = {"vocab_size": max(max(table_rows, default=vocab_size), max(ids, default=0) + 1)}

    saved = convert(settings.get("modules_to_save") or [], tuple[str, ...], f"{path}: modules_to_save")
    if any(name.endswith(TABLES) for name in saved) and not settings.get("ensure_weight_tying"):
        changes["tie_word_embeddings"] = False
    return changes


def qwen2_bpe(vocab: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    """Qwen2's byte-level BPE, as transformers builds it from vocab.json and merges.txt."""
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(QWEN2_SPLIT), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _dump(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def _content(token: Any) -> str:
    """A token's text. The files give it alone, or in an object with its options."""
    return str(token.get("content") if isinstance(token, dict) else token)


@dataclass(frozen=True)
class ModelFolder:
    """A model's files but its weights, held in memory, so that a checkpoint can be written if the source has gone."""

    path: Path
    texts: Mapping[str, str]
    others: Mapping[str, bytes] = field(default_factory=dict)  # the rest of the tokenizer's files
    adapter: Path | None = None  # a LoRA checkpoint; `path` is then its base, and the texts describe both together
    hub_id: str | None = None  # of `path`

    @staticmethod
    def open(name: str | Path, weights: bool = True) -> ModelFolder:
        path = locate(str(name), weights)
        texts = {file: read_text(path / file) for file in TEXT_FILES if (path / file).exists()}
        others = {}
        for pattern in (*TOKENIZER_FILES, NAMED_TEMPLATES):
            for file in path.glob(pattern):
                if file.is_file() and file.name not in TEXT_FILES:
                    others[str(file.relative_to(path))] = file.read_bytes()
        return ModelFolder(path, texts, others, hub_id=None if user_path(name).exists() else str(name))

    def with_adapter(self, adapter: Path) -> ModelFolder:
        """The model under a LoRA checkpoint. A tokenizer that was saved with the adapter wins over the base's."""
        require_base(adapter, self.path)
        own = ModelFolder.open(adapter)
        config = self.config | _adapted_config(adapter, self.size("vocab_size"))
        texts = {**self.texts, **own.texts, "config.json": _dump(config)}
        return replace(self, texts=texts, others={**self.others, **own.others}, adapter=adapter)

    def json(self, file: str) -> dict[str, Any]:
        """A new copy of the object in one of the JSON files; empty if the file is missing."""
        value = parse_json(self.texts.get(file, "{}"), self.path / file)
        if not isinstance(value, dict):
            raise UserError(f"{self.path / file}: expected a JSON object, found {type(value).__name__}.")
        return value

    def with_json(self, file: str, /, **changes: Any) -> ModelFolder:
        """A copy in which these keys of a JSON file are set."""
        return replace(self, texts={**self.texts, file: _dump(self.json(file) | changes)})

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    def size(self, key: str) -> int:
        """An integer of config.json."""
        return convert(self.config.get(key), int, f"{self.path / 'config.json'}: {key}")

    @property
    def dtype(self) -> str:
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "bfloat16")

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which generation ends."""
        ids = self.json("generation_config.json").get("eos_token_id", self.config.get("eos_token_id"))
        return [] if ids is None else list(convert(ids, tuple[int, ...], f"{self.path}: eos_token_id"))

    @property
    def sampling(self) -> dict[str, Any]:
        """How transformers samples by generation_config.json: temperature, top_k, top_p and repetition_penalty."""
        settings = {key: value for key, value in self.json("generation_config.json").items() if value is not None}
        chosen = {}
        for key, default in SAMPLING_DEFAULTS.items():
            place = f"{self.path / 'generation_config.json'}: {key}"
            chosen[key] = convert(settings.get(key, default), type(default), place)
            if chosen[key] < 0 or (key == "repetition_penalty" and not chosen[key]):
                raise UserError(f"{place} is {chosen[key]}, and must be positive.")
        return chosen if settings.get("do_sample") else chosen | {"temperature": 0.0}

    @property
    def chat_template(self) -> str:
        """The Jinja text, or that of all named templates; "" if there is none."""
        return self.texts.get("chat_template.jinja") or str(
            self.json("tokenizer_config.json").get("chat_template") or ""
        )

    def token_roles(self) -> dict[str, str]:
        """The special tokens by their roles, such as `eos_token`."""
        settings = self.json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # only then does transformers read the older file
            settings |= self.json("special_tokens_map.json")
        return {role: _content(settings[role]) for role in TOKEN_ROLES if settings.get(role)}

    def role_ids(self, tokenizer: Tokenizer) -> dict[str, int]:
        """The ids of `token_roles` in the folder's `tokenizer()`."""
        ids = {role: tokenizer.token_to_id(token) for role, token in self.token_roles().items()}
        return {role: token_id for role, token_id in ids.items() if token_id is not None}

    @property
    def end_token(self) -> str | None:
        """The tokenizer's `eos_token`, if it names one."""
        older = self.json("special_tokens_map.json").get("eos_token")
        return self.token_roles().get("eos_token") or (_content(older) if older else None)

    @cached_property
    def start_token(self) -> str | None:
        """The token that the tokenizer puts before every text, as Llama's do. Qwen's put none."""
        if "tokenizer.json" not in self.texts:
            settings = self.json("tokenizer_config.json")
            is_llama = str(settings.get("tokenizer_class")).startswith("Llama")
            return self.token_roles().get("bos_token", "<s>") if settings.get("add_bos_token", is_llama) else None
        encoding = self.tokenizer().encode("a")
        return encoding.tokens[0] if encoding.special_tokens_mask[:1] == [1] and len(encoding) > 1 else None

    def _bare_tokenizer(self) -> Tokenizer:
        family = str(self.json("tokenizer_config.json").get("tokenizer_class") or self.config.get("model_type", "qwen"))
        is_qwen_bpe = "vocab.json" in self.texts and "merges.txt" in self.texts and family.lower().startswith("qwen")
        if "tokenizer.json" not in self.texts and not is_qwen_bpe:
            raise UserError(f"{self.path} has no tokenizer.json. transformers' save_pretrained writes one.")
        try:
            if "tokenizer.json" in self.texts:
                return Tokenizer.from_str(self.texts["tokenizer.json"])
            lines = [line for line in self.texts["merges.txt"].split("\n") if line and not line.startswith("#version")]
            return qwen2_bpe(self.json("vocab.json"), [(first, second) for first, second in map(str.split, lines)])
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"{self.path}: the tokenizer's files cannot be read: {error}.") from None

    def tokenizer(self) -> Tokenizer:
        """A new tokenizer, with the added tokens that only the other files list. It neither truncates nor pads."""
        tokenizer = self._bare_tokenizer()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        stale = []
        by_role = [
            ("tokenizer_config.json", AddedToken(text, special=True), None) for text in self.token_roles().values()
        ]
        for file, token, listed_id in [*self.listed_tokens(), *by_role]:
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
                    f"{self.path / file} gives {token.content} the id {listed_id}, but with the vocabulary it is "
                    f"{token_id}. Save the tokenizer again, with transformers' save_pretrained."
                )
        if stale:
            log.note(
                f"{self.path}: {len(set(stale))} added tokens of tokenizer_config.json or added_tokens.json, such as "
                f"{stale[0]}, have ids that tokenizer.json gives to others. tokenizer.json is followed."
            )
        return tokenizer

    def listed_tokens(self) -> list[tuple[str, AddedToken, int | None]]:
        """The added tokens of the files beside tokenizer.json, each with its file and its id, if it is given one."""
        settings = self.json("tokenizer_config.json")
        specials = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
        listed: list[tuple[str, AddedToken, Any]] = []
        try:
            specials = [_content(one) for one in (specials.values() if isinstance(specials, dict) else specials)]
            for token_id, entry in (settings.get("added_tokens_decoder") or {}).items():
                options = {name: entry[name] for name in TOKEN_OPTIONS if name in entry}
                listed.append(("tokenizer_config.json", AddedToken(entry["content"], **options), int(token_id)))
            for content, token_id in self.json("added_tokens.json").items():
                listed.append(("added_tokens.json", AddedToken(content, special=content in specials), int(token_id)))
            if any(not 0 <= item[2] < 2**32 for item in listed):
                raise ValueError("an id is out of range")
            listed.sort(key=lambda item: item[2])
            listed += [("tokenizer_config.json", AddedToken(content, special=True), None) for content in specials]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"{self.path}: tokenizer_config.json or added_tokens.json is damaged ({cause}).") from None
        return listed

    def with_stop_id(self, token_id: int) -> ModelFolder:
        """A copy whose generation stops at this token too."""
        if token_id in self.stop_ids:
            return self
        return self.with_json("generation_config.json", eos_token_id=[token_id, *self.stop_ids])

    def with_chat_template(self, jinja: str) -> ModelFolder:
        """A copy with this template in both places in which runtimes look for one."""
        model = self.with_json("tokenizer_config.json", chat_template=jinja)
        return replace(model, texts={**model.texts, "chat_template.jinja": jinja})

    def with_tokens(self, tokens: Sequence[str], multiple: int = 1, special: Collection[str] = ()) -> ModelFolder:
        """A copy with more tokens, which decoding keeps unless `special`. A full vocabulary grows to a `multiple`."""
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
        model = replace(self, texts={**self.texts, "tokenizer.json": tokenizer.to_str(pretty=True)})
        model = model.with_json("config.json", vocab_size=vocab_size)
        if "added_tokens.json" in self.texts or "tokenizer.model" in self.others:
            # Beside a tokenizer.model, llama.cpp's converter looks for added tokens there, and not in tokenizer.json.
            model = model.with_json("added_tokens.json", **ids)
        listed = self.json("tokenizer_config.json").get("added_tokens_decoder")
        if listed is not None:
            plain = dict.fromkeys(TOKEN_OPTIONS, False)
            for token, token_id in ids.items():
                listed[str(token_id)] = {"content": token, **plain, "special": token in special}
            model = model.with_json("tokenizer_config.json", added_tokens_decoder=listed)
        return model

    def fingerprint(self) -> str:
        """A quick checksum of the weights' files, from both ends of each. `weights_checksum` reads all of them."""
        digest = hashlib.sha256()
        adapter_files = [self.adapter / ADAPTER_WEIGHTS] if self.adapter else []
        for path in [*sorted(self.path.glob("model*.safetensors")), *adapter_files]:
            with open(path, "rb") as file:
                digest.update(file.read(SAMPLED_BYTES))
                file.seek(max(0, path.stat().st_size - SAMPLED_BYTES))
                digest.update(file.read())
        return digest.hexdigest()[:16]

    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer's files by their relative paths, with the chat template and the stop tokens."""
        return {**{file: text.encode() for file, text in self.texts.items() if file != "config.json"}, **self.others}

    def write_tokenizer(self, folder: Path) -> None:
        for file, content in self.tokenizer_files().items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content)

    def write_texts(self, folder: Path, dtype: str) -> None:
        """Writes every file but the weights. config.json names `dtype`, under the keys that it had."""
        dtype_keys = [key for key in ("dtype", "torch_dtype") if key in self.config]
        config = self.config | dict.fromkeys(dtype_keys or ["torch_dtype"], dtype)
        (folder / "config.json").write_text(_dump(config), encoding="utf-8")
        self.write_tokenizer(folder)
