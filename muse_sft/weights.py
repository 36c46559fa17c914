"""The weights of a model folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from common import hf
from common.decoder import DecoderConfig, LanguageModel
from common.errors import UserError
from muse_sft.flags import DTYPES
from muse_sft.folder import ModelFolder

NEW_ROW_SPREAD = 0.01  # of the old rows' standard deviation: new tokens start about equally unlikely


def decoder_config(model: ModelFolder) -> DecoderConfig:
    return hf.decoder_config(model.config, model.path / "config.json")


def saved_dtype(model: ModelFolder, wish: str | None = None) -> str:
    if (dtype := wish or model.dtype) not in DTYPES:
        raise UserError(f"{model.path / 'config.json'}: the dtype is {dtype}, but must be one of {', '.join(DTYPES)}.")
    return dtype


def _grown(table: Tensor, rows: int, generator: torch.Generator) -> Tensor:
    spread, mean = torch.std_mean(table.float(), 0)
    noise = torch.randn(rows - len(table), table.shape[1], generator=generator)
    return torch.cat([table, (mean + NEW_ROW_SPREAD * spread * noise).to(table.dtype)])


def read_weights(model: ModelFolder, seed: int = 0) -> dict[str, Tensor]:
    """Tokens that were added since the folder was read get rows close to the mean of the old ones."""
    weights = hf.read_weights(model.path, hf.read_config(model.path)[0])
    rows, generator = model.size("vocab_size"), torch.Generator().manual_seed(seed)
    for name in ("embedding.weight", "head.weight"):
        if name in weights and len(weights[name]) < rows:
            weights[name] = _grown(weights[name], rows, generator)
    return weights


def load_model(model: ModelFolder, device: torch.device | str = "cpu") -> LanguageModel:
    return LanguageModel.from_weights(decoder_config(model), read_weights(model), device)


def write_model(folder: Path, model: ModelFolder, weights: Mapping[str, Tensor], dtype: str) -> None:
    """Fills an existing folder with all that transformers needs."""
    hf.write_weights(folder, decoder_config(model), {name: x.to(getattr(torch, dtype)) for name, x in weights.items()})
    model.write_texts(folder, dtype)
