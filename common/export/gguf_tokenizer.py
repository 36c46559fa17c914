"""A tokenizer.json as the metadata of a GGUF file. llama.cpp has a fixed set of tokenizers, and takes no other."""

from __future__ import annotations

import json
from typing import Any

from gguf import GGUFWriter, TokenType

from common.cli.errors import UserError
from common.data.token_file import BYTE_PIECE
from common.models.chat_template import template_sources
from common.models.hf_folder import QWEN2_SPLIT, ModelFolder

GPT2_SPLIT = "ByteLevel's own"
DIGITS = "each digit"
# llama.cpp's names for the ways to split a text before byte-level BPE.
PRE_TOKENIZERS = {
    (GPT2_SPLIT,): "gpt-2",
    (DIGITS, GPT2_SPLIT): "smollm",
    (QWEN2_SPLIT,): "qwen2",
    (QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
}
UNMERGED_SCORE = -1e9


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer as a flat list."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage.get("normalizers") or stage.get("pretokenizers") or [] for step in _steps(inner)]


def _merges(spec: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]


def _pre_tokenizer_name(steps: list[dict[str, Any]]) -> str | None:
    splits = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            splits += [GPT2_SPLIT] if step.get("use_regex", True) else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            splits.append(DIGITS)
        else:
            splits.append(step.get("pattern", {}).get("Regex", step["type"]))
    return PRE_TOKENIZERS.get(tuple(splits))


def _scores(spec: dict[str, Any]) -> dict[str, float]:
    """llama.cpp joins the two neighbours whose piece has the highest score, so an earlier merge gets a higher one."""
    if spec["model"]["type"] == "Unigram":
        return dict(spec["model"]["vocab"])
    scores: dict[str, float] = {}
    for rank, (first, second) in enumerate(_merges(spec)):
        scores.setdefault(first + second, -rank)
    return scores


class GgufTokenizer:
    """Either byte-level BPE, as Qwen and Llama 3 have, or SentencePiece with byte pieces."""

    def __init__(self, model: ModelFolder) -> None:
        self.model = model
        self.tokenizer = model.tokenizer()
        self.spec = json.loads(self.tokenizer.to_str())
        kind = self.spec["model"]["type"]
        self.is_unigram = kind == "Unigram"
        self.pre_steps = _steps(self.spec["pre_tokenizer"])
        self.is_byte_level = kind == "BPE" and any(step["type"] == "ByteLevel" for step in self.pre_steps)
        if self.is_byte_level and not _pre_tokenizer_name(self.pre_steps):
            raise UserError(f"--gguf: the pre-tokenizer of {model.path} is not that of Qwen, Llama 3, SmolLM or GPT-2.")
        if not self.is_byte_level and not self.spec["model"].get("byte_fallback"):
            raise UserError(
                f"--gguf: the tokenizer of {model.path} has no byte fallback, so llama.cpp could not read a newline. "
                "Export its pretrained model with the tokenizer.model, which adds the byte pieces."
            )

    def _token_type(self, token_id: int, token: str | None, added: dict[int, Any]) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if not self.is_byte_level and token in (self.spec["model"].get("unk_token"), "<unk>"):
            return TokenType.UNKNOWN
        if token_id in added:  # llama.cpp finds both kinds in a text, and prints only the second
            return TokenType.CONTROL if added[token_id].special else TokenType.USER_DEFINED
        return TokenType.BYTE if not self.is_byte_level and BYTE_PIECE.fullmatch(token) else TokenType.NORMAL

    def _adds_space(self) -> bool:
        steps = [*_steps(self.spec["normalizer"]), *self.pre_steps]
        return any(step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always") for step in steps)

    def write(self, writer: GGUFWriter) -> None:
        tokens = [self.tokenizer.id_to_token(token_id) for token_id in range(self.model.size("vocab_size"))]
        added = self.tokenizer.get_added_tokens_decoder()
        writer.add_token_list([f"[PAD{number}]" if token is None else token for number, token in enumerate(tokens)])
        writer.add_token_types([self._token_type(token_id, token, added) for token_id, token in enumerate(tokens)])
        if self.is_byte_level:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(str(_pre_tokenizer_name(self.pre_steps)))
            writer.add_token_merges([" ".join(merge) for merge in _merges(self.spec)])
        else:
            scores = _scores(self.spec)
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_token_scores([float(scores.get(token or "", UNMERGED_SCORE)) for token in tokens])
            writer.add_add_space_prefix(self._adds_space())
        self._write_special_tokens(writer)

    def _write_special_tokens(self, writer: GGUFWriter) -> None:
        model = self.model
        ids = model.role_ids(self.tokenizer)
        if model.start_token:
            ids["bos_token"] = self.tokenizer.encode("a").ids[0]
        stop_ids = list(dict.fromkeys([*model.stop_ids, *([ids["eos_token"]] if "eos_token" in ids else [])]))
        if not stop_ids:
            raise UserError(f"--gguf: {model.path} names no eos_token, so generation would never end.")
        # llama.cpp stops at up to three tokens, which it calls the end of the sequence, of a turn and of a message.
        for add, token_id in zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stop_ids):
            add(token_id)
        writer.add_bos_token_id(ids.get("bos_token", stop_ids[-1]))
        if "unk_token" in ids:
            writer.add_unk_token_id(ids["unk_token"])
        if "pad_token" in ids:
            writer.add_pad_token_id(ids["pad_token"])
        writer.add_add_bos_token(bool(model.start_token))
        writer.add_add_eos_token(False)
        templates = template_sources(model)
        if templates:
            writer.add_chat_template([{"name": name, "template": source} for name, source in templates.items()])
