"""Hugging Face folders of Llama, Qwen2 and Qwen3: the config and the weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.config import convert
from common.decoder import DecoderConfig
from common.errors import UserError
from common.files import write_json
from common.layout import Layout, decoder_layout
from common.tensors import load_safetensors, save_safetensors, shards
from common.text import read_json_object

MODEL_TYPES = ("llama", "qwen2", "qwen3")
SHARD_BYTES = 5 * 10**9
INDEX = "model.safetensors.index.json"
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


def decoder_config(raw: Mapping[str, Any], source: object) -> DecoderConfig:
    """From a config.json in the old or the new spelling. What would change the result and is not built is refused."""

    def get(key: str, kind: type, default: Any = None, within: Mapping[str, Any] = raw) -> Any:
        value = convert(default if within.get(key) is None else within[key], kind, f"{source}: {key}")
        if kind is int and value < 1:
            raise UserError(f"{source}: {key} is {value}, but must be at least 1.")
        return value

    family, rope = raw.get("model_type"), raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    if family not in MODEL_TYPES:
        raise UserError(f"{source}: model_type is {family!r}; only {', '.join(MODEL_TYPES)} are implemented.")
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    refused = {
        "hidden_act": raw.get("hidden_act", "silu") != "silu",
        "use_sliding_window": raw.get("use_sliding_window"),
        "layer_types": set(raw.get("layer_types") or ()) - {"full_attention"},
        "quantization_config": raw.get("quantization_config"),
        "rope_parameters" if raw.get("rope_parameters") else "rope_scaling": rope_type not in ("default", "llama3"),
    }
    for key in filter(refused.get, refused):
        raise UserError(f"{source}: {key} is {raw[key]!r}, which is not implemented.")
    width, heads = get("hidden_size", int), get("num_attention_heads", int)
    kv_heads, bias = get("num_key_value_heads", int, heads), get("attention_bias", bool, False)
    if heads % kv_heads:
        raise UserError(f"{source}: num_key_value_heads is {kv_heads}, which does not divide the {heads} heads.")
    stretch = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return DecoderConfig(
        vocab_size=get("vocab_size", int),
        width=width,
        layers=get("num_hidden_layers", int),
        heads=heads,
        kv_heads=kv_heads,
        head_size=get("head_dim", int, 128 if family == "qwen3" else width // heads),
        hidden=get("intermediate_size", int),
        rope_theta=get("rope_theta", float, raw.get("rope_theta", 10000.0), rope),
        rope_scaling=tuple(get(key, float, None, rope) for key in stretch) if rope_type == "llama3" else None,
        eps=get("rms_norm_eps", float, 1e-6),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias and family != "qwen2",
        ffn_bias=family == "llama" and get("mlp_bias", bool, False),
        qk_norm=family == "qwen3",
        tied=get("tie_word_embeddings", bool, False),
        attention_dropout=get("attention_dropout", float, 0.0),
        init_std=get("initializer_range", float, 0.02),
    )


def read_config(folder: Path) -> tuple[DecoderConfig, dict[str, Any]]:
    """The decoder's config, and config.json as it is."""
    raw = read_json_object(folder / "config.json", 2**24)
    return decoder_config(raw, folder / "config.json"), raw


def read_weights(folder: Path, config: DecoderConfig) -> dict[str, Tensor]:
    """The weights under our names, in the type that they were saved in."""
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        if not (folder / INDEX).exists():
            raise UserError(f"{folder} has neither model.safetensors nor {INDEX}.")
        names = sorted(set(map(str, read_json_object(folder / INDEX).get("weight_map", {}).values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise UserError(f"{folder / INDEX} names {outside[0]}, which is not a file of that folder.")
    theirs = {key: x for name in names for key, x in load_safetensors(folder / name).items()}
    theirs = {key: x for key, x in theirs.items() if not key.endswith("rotary_emb.inv_freq")}
    if config.tied and "lm_head.weight" in theirs:
        theirs.setdefault("model.embed_tokens.weight", theirs.pop("lm_head.weight"))
    return layout(config).to_ours(theirs, folder)


def write_weights(folder: Path, config: DecoderConfig, weights: Mapping[str, Tensor]) -> None:
    """Our weights as model.safetensors, or as shards with their index. A tied head is not repeated."""
    parts = shards(layout(config).to_theirs(weights), SHARD_BYTES)
    if len(parts) == 1:
        return save_safetensors(folder / "model.safetensors", parts[0])
    places: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        save_safetensors(path := folder / f"model-{number:05}-of-{len(parts):05}.safetensors", part)
        places |= dict.fromkeys(part, path.name)
    size = sum(x.nbytes for x in weights.values())
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
