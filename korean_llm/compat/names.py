"""The original's tensor names, and the order in which its optimizer numbers them.

Its checkpoints come in three layouts: plain PyTorch, TransformerEngine (`te`), and one with separate q, k and v.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from common.cli.flags import convert
from common.models import hf
from common.models.config import DecoderConfig
from common.models.layout import Layout, decoder_layout
from korean_llm.settings import Model

TE_FFN_EPS = 1e-5  # TransformerEngine's default, which no config key records
LAYER = "layers.{n}."
PLAIN: dict[str, str | list[str]] = {
    "embedding": "embedding.{kind}",
    "attn_norm": LAYER + "attn_norm.{kind}",
    "qkv": LAYER + "attn.qkv_proj.{kind}",
    "out": LAYER + "attn.out_proj.{kind}",
    "ffn_norm": LAYER + "ffn_norm.{kind}",
    "gate_up": [LAYER + "ffn.gate_proj.{kind}", LAYER + "ffn.up_proj.{kind}"],
    "down": LAYER + "ffn.down_proj.{kind}",
    "norm": "norm.{kind}",
}
TE = {
    "ffn_norm": LAYER + "ffn.layer_norm_{kind}",
    "gate_up": LAYER + "ffn.fc1_{kind}",
    "down": LAYER + "ffn.fc2_{kind}",
}
SEPARATE_QKV = {"qkv": [LAYER + f"attn.{part}_proj.{{kind}}" for part in "qkv"]}
TE_MODULES = ("attn.qkv_proj", "attn.out_proj", "ffn")  # each has an `_extra_state`


def is_te(names: Collection[str]) -> bool:
    """Whether these are the tensor names of a TransformerEngine checkpoint."""
    return "layers.0.ffn.fc1_weight" in names


def decoder_config(model: Model, te: bool, hf_config: Mapping[str, Any] | None = None) -> DecoderConfig:
    """`hf_config` is the config.json of a model that came from Hugging Face, which can say more than `model`."""
    if hf_config:
        config = hf.decoder_config(hf_config, "config.json")
        return replace(config, rope_theta=model.rope_theta, attention_dropout=model.dropout)
    assert model.n_kv_heads and model.d_ffn
    return DecoderConfig(
        vocab_size=model.vocab_size,
        hidden_size=model.d_model,
        layers=model.n_layers,
        heads=model.n_heads,
        kv_heads=model.n_kv_heads,
        head_size=model.d_model // model.n_heads,
        intermediate_size=model.d_ffn,
        rope_theta=model.rope_theta,
        ffn_eps=TE_FFN_EPS if te else None,
        qkv_bias=model.bias,
        out_bias=model.bias,
        ffn_bias=model.bias,
        attention_dropout=model.dropout,
    )


def model_of(hf_config: Mapping[str, Any], source: object) -> Model:
    """As much of a config.json as the original's keys can say."""
    config = hf.decoder_config(hf_config, source)
    return Model(
        vocab_size=config.vocab_size,
        d_model=config.hidden_size,
        n_layers=config.layers,
        n_heads=config.heads,
        n_kv_heads=config.kv_heads,
        d_ffn=config.intermediate_size,
        max_seq_len=convert(hf_config.get("max_position_embeddings", 2048), int, f"{source}: max_position_embeddings"),
        rope_theta=config.rope_theta,
        dropout=config.attention_dropout,
        bias=config.qkv_bias,
    )


def needs_hf_folder(model: Model, hf_config: Mapping[str, Any] | None) -> bool:
    """Whether the original's layout cannot express the model, as with an untied head or another epsilon."""
    if not hf_config:
        return False
    plain = decoder_config(model, te=False)
    return replace(decoder_config(model, False, hf_config), init_std=plain.init_std) != plain


def layout(model: Model, te: bool, separate_qkv: bool = False) -> Layout:
    names = dict(PLAIN)
    if te:
        names.update(TE)
    if separate_qkv:
        names.update(SEPARATE_QKV)
    return decoder_layout(decoder_config(model, te), names)


def _decays(name: str, dimensions: int) -> bool:
    """Whether the original gives this tensor weight decay: only the blocks' matrices have it."""
    return dimensions > 1 and "embed" not in name and "head." not in name


def optimizer_groups(names: Layout) -> list[list[str]]:
    """The names with weight decay, then those without. Each list is in module order, a bias after its own weight."""
    shapes = names.shapes
    modules = dict.fromkeys(name.removesuffix("weight").removesuffix("bias") for name in shapes)
    decay = []
    no_decay = []
    for module in modules:
        for name in (module + "weight", module + "bias"):
            if name not in shapes:
                continue
            if _decays(name, len(shapes[name])):
                decay.append(name)
            else:
                no_decay.append(name)
    return [decay, no_decay]


def updated_config(hf_config: Mapping[str, Any], config: DecoderConfig, length: int, dtype: str) -> dict[str, Any]:
    """The model's own config.json, with only what training may change. Shorter windows do not shorten its context."""
    updated = dict(hf_config)
    updated["vocab_size"] = config.vocab_size
    updated["max_position_embeddings"] = max(length, hf_config.get("max_position_embeddings", 0))
    updated["attention_dropout"] = config.attention_dropout
    updated["rope_theta"] = config.rope_theta
    for key in ("rope_parameters", "rope_scaling"):  # transformers 5 reads it from there
        if "rope_theta" in (hf_config.get(key) or {}):
            updated[key] = {**hf_config[key], "rope_theta": config.rope_theta}
    for key in [key for key in ("dtype", "torch_dtype") if key in hf_config] or ["torch_dtype"]:
        updated[key] = dtype
    return updated
