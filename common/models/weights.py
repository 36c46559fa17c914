"""The weights of a model folder: reading them with new tokens' rows and an adapter, and writing them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.models import hf, lora, peft
from common.models.config import DecoderConfig
from common.models.hf_folder import DTYPES, ModelFolder

NEW_ROW_SPREAD = 0.01  # of the old rows' standard deviation: new tokens start about equally unlikely
BLOCK_ORDER = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"),
    *("gate_proj", "up_proj", "down_proj", "input_layernorm", "post_attention_layernorm"),
)


def in_transformers_order(names: Iterable[str]) -> list[str]:
    """Tensor names, a model's or an adapter's, in the order of the model's `parameters()`."""

    def sort_key(name: str) -> tuple[float, int, bool, str]:
        """(layer, module, weight before bias, A before B)."""
        words = name.split(".")
        is_bias = words[-1] == "bias"
        if "layers" in words:
            module = next(word for word in words if word in BLOCK_ORDER)
            return int(words[words.index("layers") + 1]), BLOCK_ORDER.index(module), is_bias, name
        if "embed_tokens" in words:
            return -1, 0, is_bias, name
        return math.inf, 1 if "lm_head" in words else 0, is_bias, name  # the final norm, then the head

    return sorted(names, key=sort_key)


def decoder_config(model: ModelFolder) -> DecoderConfig:
    return hf.decoder_config(model.config, model.path / "config.json")


def saved_dtype(model: ModelFolder, requested: str | None = None) -> str:
    """The dtype to save weights in: the `requested` one, or else the model's own."""
    dtype = requested or model.dtype
    if dtype not in DTYPES:
        raise UserError(f"{model.path / 'config.json'}: the dtype is {dtype}, but must be one of {', '.join(DTYPES)}.")
    return dtype


def _resized(table: Tensor, rows: int, rng: torch.Generator) -> Tensor:
    if rows <= len(table):  # an adapter may leave out the padding rows, which belong to no token
        return table[:rows]
    std, mean = torch.std_mean(table.float(), dim=0)
    noise = torch.randn(rows - len(table), table.shape[1], generator=rng)
    new_rows = mean + NEW_ROW_SPREAD * std * noise
    return torch.cat([table, new_rows.to(table.dtype)])


def read_base_weights(model: ModelFolder, config: DecoderConfig, seed: int = 0) -> dict[str, Tensor]:
    """The weights without an adapter, in the shapes of `config`. New tokens get rows close to the old ones' mean."""
    config_on_disk, _ = hf.read_config(model.path)
    weights = hf.read_weights(model.path, config_on_disk)
    vocab_size = config.vocab_size
    rng = torch.Generator().manual_seed(seed)
    for name in ("embedding.weight", "head.weight"):
        if name in weights:
            weights[name] = _resized(weights[name], vocab_size, rng)
    if not config.tied:
        weights.setdefault("head.weight", weights["embedding.weight"])
    return weights


def read_weights(model: ModelFolder, seed: int = 0, merged_dtype: str = "float32") -> dict[str, Tensor]:
    """The model's weights. If it has an adapter, that is merged into them, as `merged_dtype`."""
    config = decoder_config(model)
    weights = read_base_weights(model, config, seed)
    if not model.adapter:
        return weights
    spec, trained = peft.read_adapter(model.adapter, config)
    return lora.merged(config, spec, weights, trained, getattr(torch, merged_dtype))


def write_model(folder: Path, model: ModelFolder, weights: Mapping[str, Tensor], dtype: str) -> None:
    """Fills an existing folder with all that transformers needs."""
    cast = {name: tensor.to(getattr(torch, dtype)) for name, tensor in weights.items()}
    hf.write_weights(folder, decoder_config(model), cast)
    model.write_texts(folder, dtype)
