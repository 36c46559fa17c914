"""data2vec 2.0 on images: self-supervised pretraining and fine-tuning of a ViT, with fairseq's configs and files."""

from __future__ import annotations

import os
import platform
from typing import TYPE_CHECKING

from data2vec import floor

if TYPE_CHECKING:
    import torch

floor.require("Python", platform.python_version(), floor.PYTHON)


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> torch.nn.Module:
    """The fp32 model of a checkpoint (ours or fairseq's) or of an output folder, in eval mode.

    `model(images)` gives features [B, 1 + L, D], CLS first, or logits [B, classes] if the model is fine-tuned.
    Images are [B, 3, side, side]: normalised floats, or uint8 pixels.
    """
    from common.files import user_path
    from data2vec.saved import Saved

    return Saved.read(user_path(path)).model().to(device)
