"""A conditional MIDI transformer: a folder of MIDI files in, playable songs out."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from common.models.reference import Decoder


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Decoder:
    """The plain fp32 model in eval mode, from a `.pt` file or its folder. It maps ids [B, T] to logits [B, T, V]."""
    from common.io.files import user_path
    from common.models.fused_decoder import load_decoder
    from modelw.compat.checkpoint import Checkpoint

    saved = Checkpoint(user_path(path))
    return load_decoder(saved.config, saved.weights(), device)
