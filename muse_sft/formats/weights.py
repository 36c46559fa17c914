"""The weights of a model folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.models import hf
from common.models.decoder import DecoderConfig, LanguageModel
from muse_sft.formats.hf_folder import ModelFolder
from muse_sft.settings import DTYPES

NEW_ROW_SPREAD = 0.01  # of the old rows' standard deviation: new tokens start about equally unlikely


def decoder_config(model: ModelFolder) -> DecoderConfig:
    return hf.decoder_config(model.config, model.path / "config.json")


def saved_dtype(model: ModelFolder, wish: str | None = None) -> str:
    """The dtype to save weights in: `wish`, the requested one, or else the model's own."""
    dtype = wish or model.dtype
    if dtype not in DTYPES:
        raise UserError(f"{model.path / 'config.json'}: the dtype is {dtype}, but must be one of {', '.join(DTYPES)}.")
    return dtype


def _resize_embedding(table: Tensor, rows: int, rng: torch.Generator) -> Tensor:
    std, mean = torch.std_mean(table.float(), dim=0)
    noise = torch.randn(rows - len(table), table.shape[1], generator=rng)
    new_rows = mean + NEW_ROW_SPREAD * std * noise
    return torch.cat([table, new_rows.to(table.dtype)])


def read_weights(model: ModelFolder, seed: int = 0) -> dict[str, Tensor]:
    """Tokens that were added since the folder was read get rows close to the mean of the old ones."""
    config_on_disk, _ = hf.read_config(model.path)
    weights = hf.read_weights(model.path, config_on_disk)
    vocab_size = model.size("vocab_size")
    rng = torch.Generator().manual_seed(seed)
    for name in ("embedding.weight", "head.weight"):
        if name in weights and len(weights[name]) < vocab_size:
            weights[name] = _resize_embedding(weights[name], vocab_size, rng)
    return weights


def load_model(model: ModelFolder, device: torch.device | str = "cpu") -> LanguageModel:
    return LanguageModel.from_weights(decoder_config(model), read_weights(model), device)


def write_model(folder: Path, model: ModelFolder, weights: Mapping[str, Tensor], dtype: str) -> None:
    """Fills an existing folder with all that transformers needs."""
    cast = {name: tensor.to(getattr(torch, dtype)) for name, tensor in weights.items()}
    hf.write_weights(folder, decoder_config(model), cast)
    model.write_texts(folder, dtype)
