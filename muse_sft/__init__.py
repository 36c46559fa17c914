"""Fine-tuning Qwen, Llama, Mistral and SmolLM3 on chats, preferences and songs, in full or by LoRA."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from common.models.reference import Decoder


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Decoder:
    """The plain PyTorch model, in fp32 and eval mode: `model(ids)` maps [B, T] to logits [B, T, V].

    `path` is a checkpoint, a run folder or a hub id. A LoRA checkpoint gives its base, with the adapter merged into it.
    """
    from common.models.fused_decoder import load_decoder
    from common.models.model_folder import open_model
    from common.models.weights import decoder_config, read_weights

    model = open_model(os.fspath(path))
    return load_decoder(decoder_config(model), read_weights(model), device)
