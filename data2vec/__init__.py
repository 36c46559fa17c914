"""data2vec 2.0 on images: self-supervised pretraining and fine-tuning of a ViT."""

from __future__ import annotations

import os
import platform
from typing import TYPE_CHECKING

from data2vec import floor

if TYPE_CHECKING:
    import torch

floor.require("Python", platform.python_version(), floor.PYTHON)


def load(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", teacher: bool = False, layer: int | None = None
) -> torch.nn.Module:
    """The plain fp32 model of a checkpoint (ours or fairseq's) or of an output folder, in eval mode.

    `model(images)` gives features [B, 1 + L, D], CLS first, or logits [B, classes] if the model is fine-tuned.
    Images are [B, 3, height, width], of any size that the patch divides: normalised floats, or uint8 pixels.
    `teacher` takes the teacher in place of the student. `layer` gives the features after that many blocks.
    """
    from common.io.files import user_path
    from data2vec.compat.checkpoint_read import CheckpointFile
    from quintet_kernels import Plan

    return CheckpointFile.read(user_path(path)).model(Plan(plain=True), teacher=teacher, layer=layer).to(device)
