"""Hugging Face folders of Llama, Qwen2 and Qwen3: the config and the weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import convert
from common.io.files import write_json
from common.io.tensors import first_not_finite, is_copy, load_safetensors, save_safetensors, shards
from common.io.text import read_json_object
from common.models.config import DecoderConfig
from common.models.hf_folder import INDEX, weight_files
from common.models.layout import Layout, decoder_layout

MODEL_TYPES = ("llama", "qwen2", "qwen3")
LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
SHARD_BYTES = 5 * 10**9
ROPE_THETA = 10000.0
LAYER = "model.layers.{n}."
NAMES: dict[str, str | list[str]] = {
    "embedding": "model.embed_tokens.{kind}",
    "attn_norm": LAYER + "input_layernorm.{kind}",
    "qkv": [LAYER + f"self_attn.{part}_proj.{{kind}}" for part in "qkv"],
    "q_norm": LAYER + "self_attn.q_norm.{kind}",
    "k_norm": LAYER + "self_attn.k_norm.{kind}",
    "out": LAYER + "self_attn.o_proj.{kind}",
    "ffn_norm": LAYER + "post_attention_layernorm.{kind}",
    "gate_up": [LAYER + "mlp.gate_proj.{kind}", LAYER + "mlp.up_proj.{kind}"],
    "down": LAYER + "mlp.down_proj.{kind}",
    "norm": "model.norm.{kind}",
    "head": "lm_head.{kind}",
}


def layout(config: DecoderConfig) -> Layout:
    return decoder_layout(config, NAMES)


def _rope_settings(raw: Mapping[str, Any], source: object) -> tuple[str, Mapping[str, Any]]:
    """The key that holds RoPE's settings, and its value. As in transformers, `rope_scaling` wins if there are two."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    rope = raw.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise UserError(f"{source}: {key} is {rope!r}, but only one flat object for all layers is implemented.")
    overridden = raw.get("rope_parameters")
    theta = rope.get("rope_theta", raw.get("rope_theta", ROPE_THETA))
    if isinstance(overridden, dict) and overridden.get("rope_theta", theta) != theta:
        raise UserError(
            f"{source}: rope_parameters has rope_theta {overridden['rope_theta']}, but beside rope_scaling "
            f"transformers takes {theta}. Put all of RoPE's settings under one of the two keys."
        )
    return key, rope


def _refuse_unimplemented(raw: Mapping[str, Any], rope_key: str, rope_type: str, source: object) -> None:
    """Raises for a setting that changes the model's output and that our decoder does not have."""
    rotated_share = (raw.get(rope_key) or {}).get("partial_rotary_factor")
    unimplemented = {
        "hidden_act": raw.get("hidden_act", "silu") not in ("silu", "swish"),
        "is_causal": raw.get("is_causal") not in (None, True),
        "use_sliding_window": raw.get("use_sliding_window"),
        "layer_types": set(raw.get("layer_types") or ()) - {"full_attention"},
        "quantization_config": raw.get("quantization_config"),
        "partial_rotary_factor": raw.get("partial_rotary_factor") not in (None, 1),
        rope_key: rope_type not in ("default", "llama3") or rotated_share not in (None, 1),
    }
    for key, is_set in unimplemented.items():
        if is_set:
            raise UserError(f"{source}: {key} is {raw[key]!r}, which is not implemented.")


def decoder_config(raw: Mapping[str, Any], source: object) -> DecoderConfig:
    """From the contents of a config.json, with RoPE under `rope_scaling` or the newer `rope_parameters`."""

    def get(key: str, kind: type, default: Any = None, within: Mapping[str, Any] = raw) -> Any:
        value = within.get(key)
        if value is None:
            value = default
        value = convert(value, kind, f"{source}: {key}")
        if kind is int and value < 1:
            raise UserError(f"{source}: {key} is {value}, but must be at least 1.")
        return value

    family = raw.get("model_type")
    if family not in MODEL_TYPES:
        raise UserError(f"{source}: model_type is {family!r}; only {', '.join(MODEL_TYPES)} are implemented.")
    rope_key, rope = _rope_settings(raw, source)
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    _refuse_unimplemented(raw, rope_key, rope_type, source)

    hidden_size = get("hidden_size", int)
    heads = get("num_attention_heads", int)
    kv_heads = get("num_key_value_heads", int, default=heads)
    bias = get("attention_bias", bool, default=False)
    if heads % kv_heads:
        raise UserError(f"{source}: num_key_value_heads is {kv_heads}, which does not divide the {heads} heads.")
    return DecoderConfig(
        vocab_size=get("vocab_size", int),
        hidden_size=hidden_size,
        layers=get("num_hidden_layers", int),
        heads=heads,
        kv_heads=kv_heads,
        head_size=get("head_dim", int, default=128 if family == "qwen3" else hidden_size // heads),
        intermediate_size=get("intermediate_size", int),
        rope_theta=get("rope_theta", float, default=raw.get("rope_theta", ROPE_THETA), within=rope),
        rope_scaling=tuple(get(key, float, within=rope) for key in LLAMA3_KEYS) if rope_type == "llama3" else None,
        eps=get("rms_norm_eps", float, default=1e-6),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias and family != "qwen2",
        ffn_bias=family == "llama" and get("mlp_bias", bool, default=False),
        qk_norm=family == "qwen3",
        tied=get("tie_word_embeddings", bool, default=False),
        attention_dropout=get("attention_dropout", float, default=0.0),
        init_std=get("initializer_range", float, default=0.02),
    )


def config_json(config: DecoderConfig) -> dict[str, Any]:
    """The inverse of `decoder_config`, in the keys that transformers 4 and 5 both read. They have one epsilon."""
    family = "llama"
    if config.qk_norm:
        family = "qwen3"
    elif config.qkv_bias and not config.out_bias:
        family = "qwen2"
    raw: dict[str, Any] = {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": config.eps,
        "rope_theta": config.rope_theta,
        "attention_bias": config.out_bias,
        "mlp_bias": config.ffn_bias,
        "tie_word_embeddings": config.tied,
        "attention_dropout": config.attention_dropout,
        "initializer_range": config.init_std,
    }
    if config.rope_scaling:
        *factors, first_length = config.rope_scaling
        raw["rope_scaling"] = {"rope_type": "llama3", **dict(zip(LLAMA3_KEYS, [*factors, int(first_length)]))}
    return raw


def read_config(folder: Path) -> tuple[DecoderConfig, dict[str, Any]]:
    """The decoder's config, and config.json as it is."""
    path = folder / "config.json"
    raw = read_json_object(path, limit=2**24)
    return decoder_config(raw, path), raw


def read_weights(folder: Path, config: DecoderConfig) -> dict[str, Tensor]:
    """The weights under our names, in the dtype that they were saved in."""
    theirs: dict[str, Tensor] = {}
    for path in weight_files(folder):
        for name, tensor in load_safetensors(path).items():
            if name in theirs and not torch.equal(theirs[name], tensor):
                raise UserError(f"{folder}: two shards hold {name}, with different values. One is {path.name}.")
            if not name.endswith("rotary_emb.inv_freq"):  # a buffer that old checkpoints carry
                theirs[name] = tensor
    if config.tied and "lm_head.weight" in theirs:
        head = theirs.pop("lm_head.weight")
        embedding = theirs.setdefault("model.embed_tokens.weight", head)
        if not is_copy(head, embedding):
            raise UserError(
                f"{folder}: config.json has tie_word_embeddings true, but lm_head.weight differs from the embedding. "
                "Set it to false to use both, or delete lm_head.weight from the weights."
            )
    return layout(config).to_ours(theirs, folder)


def write_weights(folder: Path, config: DecoderConfig, weights: Mapping[str, Tensor], *, whole: bool = False) -> None:
    """Our weights as model.safetensors, or as shards with their index. A tied head is not repeated.

    `whole` is for readers that know neither shards nor tying: one file of any size, which has the head too.
    """
    theirs = layout(config).to_theirs(weights)
    broken = first_not_finite(theirs)
    if broken:
        raise UserError(f"{broken} is not finite as {theirs[broken].dtype}, so the model is not written.")
    if whole and config.tied:
        theirs["lm_head.weight"] = theirs["model.embed_tokens.weight"].clone()
    parts = [theirs] if whole else shards(theirs, SHARD_BYTES)
    if len(parts) == 1:
        save_safetensors(folder / "model.safetensors", parts[0])
        return
    weight_map = {}
    for number, part in enumerate(parts, 1):
        file_name = f"model-{number:05}-of-{len(parts):05}.safetensors"
        save_safetensors(folder / file_name, part)
        for name in part:
            weight_map[name] = file_name
    total_size = sum(tensor.nbytes for tensor in weights.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
