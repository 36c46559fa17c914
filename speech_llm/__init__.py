"""Text and a reference voice to speech tokens: Qwen2 with a learnable speaker encoder."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from speech_llm.models.model import SpeechModel

    PathLike = str | os.PathLike[str]


def load(
    path: PathLike, device: str | torch.device = "cpu", qwen: PathLike | None = None, config: PathLike | None = None
) -> SpeechModel:
    """The plain fp32 model in eval mode, from a checkpoint of ours or the original's, or a run's folder (its best).

    The original's files do not describe themselves: name the `qwen` folder and the `config`, unless they lie beside.
    """
    from common.io.files import user_path
    from speech_llm.infer.loading import model_with, read_model

    weights, setup = read_model(
        user_path(path),
        qwen=user_path(qwen) if qwen else None,
        config=str(config) if config else None,
    )
    return model_with(weights, setup).to(device)
