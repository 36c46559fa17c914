"""From the flags to an encoder: the model with its new tokens, and the choice of its chat template."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import convert
from common.io.files import user_path
from common.io.text import read_text
from common.models.hf_folder import ModelFolder
from common.models.model_folder import NEW_TOKEN_MULTIPLE, open_model, recorded_args
from muse_sft.compat.korean_run import as_hf_folder
from muse_sft.data import columns
from muse_sft.data.auto_template import AutoEncoder
from muse_sft.data.serving import is_qwen_chat, is_served, start_token
from muse_sft.data.template import AUTO, FORMATS, MODEL_TYPES, PLAIN, Template
from muse_sft.data.tokenizer import Encoder, TextEncoder
from muse_sft.settings import DataFlags, json_flag

EMPTY_THINK_SOURCE = re.compile(r"<think>(\s|\\+n)*</think>")  # in a Jinja template


def _family_template(model: ModelFolder) -> str:
    family = model.config.get("model_type")
    if family == "qwen2":  # Qwen2.5 has the same config, but another system text
        chat = model.texts.get("tokenizer_config.json", "") + model.texts.get("chat_template.jinja", "")
        return "qwen2_5" if FORMATS["qwen2_5"].system in chat else "qwen"
    if family != "qwen3":
        return "llama3" if "<|start_header_id|>" in model.texts.get("tokenizer.json", "") else "chatml"
    # Qwen3's models that think, that do not, and that can do both share one config.
    chat = model.chat_template
    if FORMATS["qwen3"].opening[0] not in chat or "enable_thinking" in chat or EMPTY_THINK_SOURCE.search(chat):
        return "qwen3"
    if "<think>" in chat.rpartition("add_generation_prompt")[2]:
        return "qwen3_thinking"
    # Instruct-2507's first template writes reasoning that it is given, but has no switch for the model's own.
    return "qwen3" if "</think>" in chat and "reasoning_content" not in chat else "qwen3_nothinking"


def default_template(model: ModelFolder) -> str:
    """The template that the model was trained with, if that is recorded; else its family's, if it is served that.

    A model that is served any other text is trained on that, by its own Jinja template.
    """
    recorded = str(recorded_args(model).get("template"))
    if recorded in (*FORMATS, AUTO):
        return recorded
    name = _family_template(model)
    return name if not model.chat_template or is_qwen_chat(model) or is_served(model, name) else AUTO


def new_encoder(model: ModelFolder, template: Template, *options: Any) -> Encoder:
    """The encoder of the kind that the template needs. `options` are the further arguments of `Encoder`."""
    kinds: dict[str, type[Encoder]] = {AUTO: AutoEncoder, PLAIN: TextEncoder}
    return kinds.get(template.name, Encoder)(model, template, *options)


def text_encoder(model: ModelFolder, flags: DataFlags) -> Encoder:
    """The encoder of plain documents."""
    return new_encoder(
        model, Template(PLAIN, start_token=start_token(model, PLAIN)), flags.control_tokens, flags.columns
    )


def _text_or_file(word: str, flag: str, encoding: str) -> str:
    """The text of a .txt or .md file, or else the word itself."""
    path = user_path(word)
    is_file = os.path.isfile(path)
    if path.suffix.lower() == ".txt" or (path.suffix.lower() == ".md" and (is_file or " " not in word)):
        return read_text(path, encoding=encoding)
    if path.suffix and is_file:
        raise UserError(f"--{flag}: {path} is a file, but only .txt and .md files are read. Rename it.")
    return word


def _with_context(model: ModelFolder, flags: DataFlags) -> ModelFolder:
    """The model under --rope_scaling and --max_model_len. As in swift, the factor and the length follow each other."""
    if not flags.rope_scaling:
        return model
    is_json = flags.rope_scaling.lstrip().startswith("{")
    rope: dict[str, Any] = json_flag("rope_scaling", flags.rope_scaling) if is_json else {"type": flags.rope_scaling}
    rope["rope_type"] = rope.pop("type", rope.get("rope_type"))
    if rope["rope_type"] not in ("yarn", "linear"):
        raise UserError(f"--rope_scaling {flags.rope_scaling} is not implemented. Use yarn or linear.")
    if "factor" not in rope and not flags.max_model_len:
        raise UserError("--rope_scaling needs --max_model_len, or a factor in its JSON.")
    key = (
        "rope_scaling"
        if model.config.get("rope_scaling") or "rope_parameters" not in model.config
        else "rope_parameters"
    )
    own = model.config.get(key) or {}
    if not isinstance(own, dict) or own.get("rope_type", own.get("type", "default")) != "default":
        raise UserError(f"--rope_scaling: {model.path} has {key} already. Change that in its config.json.")

    original = rope.get("original_max_position_embeddings") or model.size("max_position_embeddings")
    original = convert(original, int, "--rope_scaling: original_max_position_embeddings")
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = original
    factor = rope.get("factor", math.ceil((flags.max_model_len or 1) / original))
    rope["factor"] = convert(factor, float, "--rope_scaling: factor")
    context = flags.max_model_len or int(original * rope["factor"])
    return model.with_json("config.json", **{key: own | rope}, max_position_embeddings=context)


def _template_name(model: ModelFolder, flags: DataFlags, instead_of_auto: str | None) -> str:
    if not flags.use_chat_template:
        return PLAIN
    if flags.template or flags.chat_template:
        return flags.template or AUTO
    if flags.model_type:
        return MODEL_TYPES[flags.model_type]
    name = default_template(model)
    return instead_of_auto if instead_of_auto and name == AUTO else name


def _missing_controls(model: ModelFolder, name: str, new_tokens: Sequence[str]) -> list[str]:
    """A base model gets the special tokens of the template that it is to learn."""
    known = {token.content for token in model.tokenizer().get_added_tokens_decoder().values()}
    missing = [token for token in FORMATS[name].controls if token not in (*known, *new_tokens)]
    if missing:
        log.note(f"{model.path} has no chat template, and gets the special tokens of {name}: {' '.join(missing)}")
    return missing


def open_encoder(flags: DataFlags, instead_of_auto: str | None = None) -> tuple[Encoder, DataFlags]:
    """The encoder that the flags describe, and the flags with the defaults that depend on the model filled in.

    `instead_of_auto` is the template of a run that goes on, which may be older than that default.
    """
    model = _with_context(open_model(as_hf_folder(flags.model), *flags.adapters), flags)
    if flags.chat_template:
        model = model.with_chat_template(read_text(flags.chat_template))
    name = _template_name(model, flags, instead_of_auto)

    new_tokens = []
    for word in flags.new_special_tokens:
        new_tokens += _text_or_file(word, "new_special_tokens", flags.text_encoding).split()
    if name in FORMATS and not model.chat_template:
        new_tokens += _missing_controls(model, name, new_tokens)
    if new_tokens:
        in_template = [token for token in new_tokens if token in model.chat_template]
        special = FORMATS[name].controls if name in FORMATS else in_template
        model = model.with_tokens(new_tokens, NEW_TOKEN_MULTIPLE, special)

    system = None if flags.system is None else _text_or_file(flags.system, "system", flags.text_encoding)
    length = flags.max_length or model.size("max_position_embeddings")
    template = Template(
        name, system, flags.loss_scale, flags.add_non_thinking_prefix, flags.chat_layout, start_token(model, name)
    )
    names = {columns.NAME: flags.model_name, columns.AUTHOR: flags.model_author}
    placeholders = {placeholder: values for placeholder, values in names.items() if values}
    encoder = new_encoder(model, template, flags.control_tokens, flags.columns, placeholders, flags.agent_template)
    if isinstance(encoder, AutoEncoder):
        encoder.require_replies()
    return encoder, dataclasses.replace(
        flags, template=None if name == PLAIN else name, system=system, max_length=length
    )
