"""A conditional MIDI transformer: a folder of MIDI files in, playable songs out."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from common.decoder import LanguageModel


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> LanguageModel:
    """An fp32 model in eval mode that maps ids [B, T] to logits [B, T, V], from a `.pt` file or its folder."""
    from common.files import user_path
    from modelw.checkpoint import Checkpoint

    return Checkpoint(user_path(path)).model(device)
