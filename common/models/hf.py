"""Hugging Face folders of Llama, Mistral, SmolLM3, Qwen2 and Qwen3: the config and the weights."""

from __future__ import annotations

import math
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
from common.models.config import MAX_SIZES, DecoderConfig, Yarn
from common.models.hf_folder import INDEX, weight_files
from common.models.layout import Layout, decoder_layout

MODEL_TYPES = {"llama": "Llama", "mistral": "Mistral", "smollm3": "SmolLM3", "qwen2": "Qwen2", "qwen3": "Qwen3"}
# transformers' values for keys that a config.json leaves out, where they are not Llama's.
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    "smollm3": {"num_key_value_heads": 4, "tie_word_embeddings": True, "max_position_embeddings": 32768},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768},
}
ROPE_TYPES = ("default", "llama3", "linear", "yarn")
LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
SHARD_BYTES = 5 * 10**9
ROPE_THETA = 10000.0
SMOLLM3_ROPE_THETA = 2e6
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


def _outer_theta(raw: Mapping[str, Any]) -> Any:
    return raw.get("rope_theta", SMOLLM3_ROPE_THETA if raw["model_type"] == "smollm3" else ROPE_THETA)


def _rope_settings(raw: Mapping[str, Any], source: object) -> tuple[str, Mapping[str, Any]]:
    """The key that holds RoPE's settings, and its value. As in transformers, `rope_scaling` wins if there are two."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    rope = raw.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise UserError(f"{source}: {key} is {rope!r}, but only one flat object for all layers is implemented.")
    overridden = raw.get("rope_parameters")
    theta = rope.get("rope_theta", _outer_theta(raw))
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
        rope_key: rope_type not in ROPE_TYPES or rotated_share not in (None, 1),
    }
    for key, is_set in unimplemented.items():
        if is_set:
            raise UserError(f"{source}: {key} is {raw[key]!r}, which is not implemented.")


def require_within_window(raw: Mapping[str, Any], length: int, what: str, source: object) -> None:
    """Mistral's sliding window is not implemented. Over a `length` that fits into it, it is plain attention."""
    if raw.get("model_type") != "mistral":
        return
    window = raw.get("sliding_window", FAMILY_DEFAULTS["mistral"]["sliding_window"])
    if window is not None and length > convert(window, int, f"{source}: sliding_window"):
        raise UserError(
            f"{source}: sliding_window is {window}, which is not implemented. "
            f"It has no effect if {what} is at most {window}, but that is {length}."
        )


def _positive(rope: Mapping[str, Any], key: str, default: Any, source: object) -> float:
    value = convert(default if rope.get(key) is None else rope[key], float, f"{source}: RoPE's {key}")
    if value <= 0:
        raise UserError(f"{source}: RoPE's {key} is {value:g}, but must be above 0.")
    return value


def _yarn(raw: Mapping[str, Any], rope: Mapping[str, Any], context: int, source: object) -> Yarn:
    """YaRN's settings, with transformers' defaults."""
    if _positive(rope, "rope_theta", _outer_theta(raw), source) <= 1:
        raise UserError(f"{source}: YaRN needs a rope_theta above 1.")
    key = "original_max_position_embeddings"
    original_length = int(_positive(raw, key, rope.get(key, context), source)) or 1
    factor = _positive(rope, "factor", context / original_length if "factor" in rope else None, source)

    def magnitude(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    attention_factor = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale, mscale_all_dim = (_positive(rope, name, None, source) for name in ("mscale", "mscale_all_dim"))
        attention_factor = magnitude(mscale) / magnitude(mscale_all_dim)
    return Yarn(
        factor,
        original_length,
        attention_factor=_positive(rope, "attention_factor", attention_factor, source),
        beta_fast=_positive(rope, "beta_fast", 32, source),
        beta_slow=_positive(rope, "beta_slow", 1, source),
        truncate=convert(rope.get("truncate", True), bool, f"{source}: RoPE's truncate"),
    )


def _layers_without_rope(raw: Mapping[str, Any], layers: int, interval: int, source: object) -> tuple[int, ...] | None:
    """SmolLM3's. Despite its name, `no_rope_layers` has a 1 for each layer with RoPE."""
    if raw.get("no_rope_layers") is None:
        return tuple(range(interval - 1, min(layers, MAX_SIZES["layers"]), interval)) or None
    has_rope = convert(raw["no_rope_layers"], tuple[bool, ...], f"{source}: no_rope_layers")
    if len(has_rope) < layers:
        raise UserError(f"{source}: no_rope_layers has {len(has_rope)} entries, but there are {layers} layers.")
    return tuple(layer for layer in range(layers) if not has_rope[layer]) or None


def decoder_config(raw: Mapping[str, Any], source: object) -> DecoderConfig:
    """From the contents of a config.json, with RoPE under `rope_scaling` or the newer `rope_parameters`."""

    def get(key: str, kind: type, default: Any = None, within: Mapping[str, Any] | None = None) -> Any:
        value = (raw if within is None else within).get(key)
        if value is None:
            value = default
        value = convert(value, kind, f"{source}: {key}")
        if kind is int and value < 1:
            raise UserError(f"{source}: {key} is {value}, but must be at least 1.")
        return value

    family = raw.get("model_type")
    if not isinstance(family, str) or family not in MODEL_TYPES:
        raise UserError(f"{source}: model_type is {family!r}; only {', '.join(MODEL_TYPES)} are implemented.")
    raw = {**FAMILY_DEFAULTS.get(family, {}), **raw}
    rope_key, rope = _rope_settings(raw, source)
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    _refuse_unimplemented(raw, rope_key, rope_type, source)

    context = get("max_position_embeddings", int, default=2048)
    require_within_window(raw, context, "max_position_embeddings", source)

    layers = get("num_hidden_layers", int)
    layers_without_rope = None
    if family == "smollm3":
        layers_without_rope = _layers_without_rope(raw, layers, get("no_rope_layer_interval", int, default=4), source)
    hidden_size = get("hidden_size", int)
    heads = get("num_attention_heads", int)
    kv_heads = get("num_key_value_heads", int, default=heads)
    bias = family != "mistral" and get("attention_bias", bool, default=False)
    if heads % kv_heads:
        raise UserError(f"{source}: num_key_value_heads is {kv_heads}, which does not divide the {heads} heads.")
    return DecoderConfig(
        vocab_size=get("vocab_size", int),
        hidden_size=hidden_size,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=get("head_dim", int, default=128 if family == "qwen3" else hidden_size // heads),
        intermediate_size=get("intermediate_size", int),
        rope_theta=get("rope_theta", float, default=_outer_theta(raw), within=rope),
        rope_scaling=tuple(get(key, float, within=rope) for key in LLAMA3_KEYS) if rope_type == "llama3" else None,
        rope_linear_factor=_positive(rope, "factor", None, source) if rope_type == "linear" else None,
        yarn=_yarn(raw, rope, context, source) if rope_type == "yarn" else None,
        layers_without_rope=layers_without_rope,
        eps=get("rms_norm_eps", float, default=1e-6),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias and family != "qwen2",
        ffn_bias=family in ("llama", "smollm3") and get("mlp_bias", bool, default=False),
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
    elif config.layers_without_rope:
        family = "smollm3"
    raw: dict[str, Any] = {
        "architectures": [f"{MODEL_TYPES[family]}ForCausalLM"],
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
    if config.rope_linear_factor:
        raw["rope_scaling"] = {"rope_type": "linear", "factor": config.rope_linear_factor}
    if config.yarn:
        raw["rope_scaling"] = {"rope_type": "yarn", **config.yarn._asdict()}
    if family == "smollm3":
        raw["no_rope_layers"] = [int(config.has_rope(layer)) for layer in range(config.layers)]
        raw["pad_token_id"] = None  # transformers' default is an id of SmolLM3's own vocabulary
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
