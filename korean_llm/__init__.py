"""Pretraining a Korean Llama-style model in FP8."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from common.decoder import LanguageModel


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> LanguageModel:
    """An fp32 model in eval mode: `model(ids)` maps [B, T] to logits [B, T, V].

    `path` is a checkpoint of ours or the original's, a run's folder (its newest checkpoint), or a Llama folder.
    """
    from common.decoder import LanguageModel
    from common.files import user_path
    from korean_llm.checkpoint import read_model

    config, weights, _ = read_model(user_path(path))
    return LanguageModel.from_weights(config, weights, device)
