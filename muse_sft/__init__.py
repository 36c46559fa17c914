"""Full fine-tuning of Qwen3, Qwen2 and Llama on text and audio tokens, as Muse does with `swift sft`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from common.decoder import LanguageModel


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> LanguageModel:
    """The fp32 model of a checkpoint, a run folder or a hub id, in eval mode. It maps ids [B, T] to [B, T, V]."""
    from muse_sft.folder import ModelFolder
    from muse_sft.weights import load_model

    return load_model(ModelFolder.open(os.fspath(path)), device)
