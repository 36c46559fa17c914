"""Pretraining a Korean Llama-style model in FP8."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from common.models.reference import Decoder


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Decoder:
    """The plain PyTorch model, in fp32 and eval mode: `model(ids)` maps [B, T] to logits [B, T, V].

    `path` is a checkpoint of ours or the original's, a run's folder (its newest checkpoint), or a Llama folder.
    """
    from common.io.files import user_path
    from common.models.fused_decoder import load_decoder
    from korean_llm.compat.checkpoint import read_model

    config, weights, _ = read_model(user_path(path))
    return load_decoder(config, weights, device)
