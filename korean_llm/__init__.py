"""Pretraining a Korean Llama-style model in FP8.

Commands:
evaluate   Prints, as JSON, a model's loss and perplexity on a token file, and its bits per byte if given the tokenizer
export     Writes a checkpoint as a Llama folder, for transformers, vLLM and llama.cpp's converter
generate   Continues a prompt
merge      Joins token files end to end
prepare    Turns a corpus into token files for training and validation
pretrain   Pretrains a Korean language model on token files, alone or under torchrun or srun
tokenizer  Trains a SentencePiece tokenizer that keeps newlines, indents, jamo and emoji

The rest:
job       What the loop is handed: the model, the token windows, and the optimiser with its lr schedule
report    The original's log lines, and the same metrics for the trackers
schedule  A run's length, its learning rate at each step, and its milestones
settings  The flags and YAML of `pretrain`
training  The pretraining run: its schedule of logging, validation and checkpoints
data/     From the user's files to batches
formats/  The original's checkpoints, configs and run folders
infer/    Inference with a trained model
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from common.old_names import keep_old_names

if TYPE_CHECKING:
    import torch

    from common.models.decoder import LanguageModel

# The modules of the first release, and where they are now.
OLD_NAMES = {
    "checkpoint": "formats.checkpoint",
    "corpus": "data.sources",
    "hf_tokenizer": "formats.hf_tokenizer",
    "inference": "infer.decoding",
    "layouts": "formats.names",
    "token_file": "data.token_file",
    "vocabulary": "data.tokenizer",
    "windows": "data.feed",
}
keep_old_names(__name__, OLD_NAMES)


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> LanguageModel:
    """An fp32 model in eval mode: `model(ids)` maps [B, T] to logits [B, T, V].

    `path` is a checkpoint of ours or the original's, a run's folder (its newest checkpoint), or a Llama folder.
    """
    from common.io.files import user_path
    from common.models.decoder import LanguageModel
    from korean_llm.formats.checkpoint import read_model

    config, weights, _ = read_model(user_path(path))
    return LanguageModel.from_weights(config, weights, device)
