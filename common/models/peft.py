"""LoRA adapters as the PEFT library saves them: a folder with adapter_config.json and adapter_model.safetensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import convert
from common.io.files import write_json
from common.io.tensors import first_not_finite, load_safetensors, save_safetensors
from common.io.text import read_json_object
from common.models import hf
from common.models.config import DecoderConfig
from common.models.hf_folder import ADAPTER_BASE, ADAPTER_CONFIG, ADAPTER_WEIGHTS
from common.models.layout import Layout
from common.models.lora import EMBEDDING, HEAD, Lora, adapter_name, check, places, short_name, token_rows_name

PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
# Options that change what an adapter computes. Any other that is set only said where adapters go, or how they began.
UNIMPLEMENTED = (
    *("use_dora", "lora_bias", "fan_in_fan_out", "rank_pattern", "alpha_pattern", "layer_replication"),
    *("target_parameters", "use_qalora", "alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config"),
)
CHANGES_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq|lora.ga|astra", re.IGNORECASE)  # values of init_lora_weights


def layout(config: DecoderConfig, lora: Lora) -> Layout:
    """All that trains, under our names and PEFT's."""
    where = places(config)
    pieces: dict[str, Mapping[str, tuple[int, ...]]] = {}
    for module in lora.targets:
        outputs, inputs = where[module].shape
        adapter = adapter_name(module, where[module])
        pieces[f"{adapter}.a"] = {f"{PREFIX}{module}.lora_A.weight": (lora.rank, inputs)}
        pieces[f"{adapter}.b"] = {f"{PREFIX}{module}.lora_B.weight": (outputs, lora.rank)}
    saved = {where[module].ours for module in lora.saved}
    for name, parts in hf.layout(config).pieces.items():
        if name.rpartition(".")[0] in saved:
            pieces[name] = {PREFIX + part: shape for part, shape in parts.items()}
    for table in lora.token_tables(config):
        pieces[token_rows_name(where[table])] = {PREFIX + table + TOKEN_ROWS: (len(lora.tokens), config.hidden_size)}
    return Layout(pieces)


def _shortest_names(config: DecoderConfig, modules: tuple[str, ...]) -> list[str]:
    """`q_proj` where every layer's is meant, which more runtimes understand; else the whole names."""
    others = [module for module in places(config) if module not in modules]
    names = []
    for module in modules:
        is_ambiguous = any(other.endswith(short_name(module)) for other in others)
        names.append(module if is_ambiguous else short_name(module))
    return list(dict.fromkeys(names))


def write_adapter(
    folder: Path, config: DecoderConfig, lora: Lora, weights: Mapping[str, Tensor], base: str, base_checksum: str = ""
) -> None:
    """Fills an existing folder. `base` is the path or hub id of the model that the adapter belongs to.

    `base_checksum` is that model's `hf_folder.weights_checksum`, by which `hf_folder.require_base` refuses any other.
    """
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "bias": "none",
        "target_modules": _shortest_names(config, lora.targets),
        "modules_to_save": _shortest_names(config, lora.saved) or None,
    }
    theirs = layout(config, lora).to_theirs(weights)
    # Older releases of PEFT lack these two keys, so they are written only where they are needed.
    if lora.token_tables(config):
        tables = lora.token_tables(config)
        settings["trainable_token_indices"] = {short_name(table): list(lora.tokens) for table in tables}
    if config.tied and EMBEDDING in lora.saved:
        settings["ensure_weight_tying"] = True
        theirs[f"{PREFIX}{HEAD}.weight"] = theirs[f"{PREFIX}{EMBEDDING}.weight"].clone()
    write_json(folder / ADAPTER_CONFIG, settings)
    if base_checksum:  # in a file of its own, because PEFT warns of keys that it does not know
        write_json(folder / ADAPTER_BASE, {"checksum": base_checksum})
    save_safetensors(folder / ADAPTER_WEIGHTS, theirs)


def _refuse_unimplemented(settings: Mapping[str, Any], path: Path) -> None:
    refused = [key for key in UNIMPLEMENTED if settings.get(key)]
    if settings.get("peft_type") != "LORA":
        refused.append("peft_type")
    if settings.get("bias", "none") != "none":
        refused.append("bias")
    if CHANGES_THE_BASE.fullmatch(str(settings.get("init_lora_weights"))):
        refused.append("init_lora_weights")
    if refused:
        found = ", ".join(f"{key} {settings.get(key)!r}" for key in refused)
        raise UserError(f"{path}: {found} is not implemented. PEFT's merge_and_unload makes a plain model of it.")


def _token_ids(settings: Mapping[str, Any], path: Path) -> tuple[int, ...]:
    given = settings.get("trainable_token_indices") or []
    by_table = list(given.values()) if isinstance(given, dict) else [given]
    if any(ids != by_table[0] for ids in by_table):
        raise UserError(f"{path}: trainable_token_indices that differ between embedding and head are not implemented.")
    return convert(by_table[0], tuple[int, ...], f"{path}: trainable_token_indices")


def _tidied(tensors: Mapping[str, Tensor], config: DecoderConfig, tokens: tuple[int, ...]) -> dict[str, Tensor]:
    """The tensors under plain names. Where the vocabulary was resized, PEFT also saves whole tables."""
    tidy = {}
    for name, tensor in tensors.items():
        if ".original_module." not in name and ".modules_to_save." not in name:
            tidy[name.replace(".token_adapter.base_layer.", ".")] = tensor
    if config.tied:
        for kind in (".weight", TOKEN_ROWS):
            if PREFIX + HEAD + kind in tidy:
                tidy.setdefault(PREFIX + EMBEDDING + kind, tidy.pop(PREFIX + HEAD + kind))
    for table in (EMBEDDING, HEAD):
        whole = tidy.get(f"{PREFIX}{table}.weight")
        rows = tidy.get(PREFIX + table + TOKEN_ROWS)
        if whole is not None and rows is not None and rows.shape == (len(tokens), config.hidden_size):
            whole[list(tokens)] = tidy.pop(PREFIX + table + TOKEN_ROWS).to(whole.dtype)
    return tidy


def read_adapter(folder: Path, config: DecoderConfig) -> tuple[Lora, dict[str, Tensor]]:
    """The adapter's settings, and its tensors under our names. The tensors say which modules it covers."""
    path = folder / ADAPTER_CONFIG
    settings = read_json_object(path)
    _refuse_unimplemented(settings, path)
    tokens = _token_ids(settings, path)
    check(config, Lora(targets=(), tokens=tokens), path)
    theirs = _tidied(load_safetensors(folder / ADAPTER_WEIGHTS), config, tokens)
    modules = places(config)
    lora = Lora(
        targets=tuple(module for module in modules if f"{PREFIX}{module}.lora_A.weight" in theirs),
        rank=convert(settings.get("r", 8), int, f"{path}: r"),
        alpha=convert(settings.get("lora_alpha", 8), float, f"{path}: lora_alpha"),
        dropout=convert(settings.get("lora_dropout", 0.0), float, f"{path}: lora_dropout"),
        rslora=convert(settings.get("use_rslora", False), bool, f"{path}: use_rslora"),
        saved=tuple(module for module in modules if f"{PREFIX}{module}.weight" in theirs),
        tokens=tokens,
    )
    if not lora.targets or lora.rank < 1 or not 0 <= lora.dropout < 1:
        raise UserError(f"{folder} holds no adapter for this model's layers, or r or lora_dropout is out of range.")
    check(config, lora, folder)
    broken = first_not_finite(theirs)
    if broken:
        raise UserError(f"{folder / ADAPTER_WEIGHTS}: {broken} is not finite.")
    return lora, layout(config, lora).to_ours(theirs, folder / ADAPTER_WEIGHTS)
