"""Text and a reference voice to speech tokens: Qwen2 with a learnable speaker encoder.

Commands:
evaluate  Prints a model's loss and token accuracy on a data set as JSON, and with --wer its word error rate
export    Writes an llm.pt of tensors alone, which the original's strict loaders take
generate  Turns text and a reference clip into speech tokens, which it prints as a JSON list, and with Mimi into sound
prepare   Checks a corpus, prints its hours, speakers and problems as JSON, and writes train.list and cv.list
train     Trains the text-to-speech-token model, alone or under torchrun

The rest:
job       Builds the Job: the data, the model with the weights that it starts from, and the optimiser
report    The original's TRAIN and CV log lines, and the trackers that the flags ask for
settings  The command lines of training, and of the commands that open a trained model
training  The training run: its schedule of logging, validation and checkpoints
tuning    LoRA for the speech model, as for adding a voice
data/     From the user's files to batches
models/   The speech embeddings, speech head and speaker encoder around the shared decoder; codecs and Whisper
formats/  The original's checkpoints, configs and run folders
infer/    Loading a trained model, and generating with it
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from common.old_names import keep_old_names

if TYPE_CHECKING:
    import torch

    from speech_llm.models.model import SpeechModel

    PathLike = str | os.PathLike[str]

# The modules of the first release, and where they are now.
OLD_NAMES = {
    "audio": "data.audio",
    "checkpoints": "formats.checkpoint",
    "corpus": "data.selection",
    "decoding": "infer.decoding",
    "feed": "data.feed",
    "flags": "settings",
    "hyperyaml": "formats.hyperyaml",
    "index": "data.cache",
    "model": "models.model",
    "recipe": "formats.config",
    "s3": "data.s3tokenizer",
    "saved": "infer.loading",
    "sequences": "data.sequences",
    "sources": "data.sources",
    "speaker": "models.speaker",
    "tokenizer": "data.tokenizer",
    "tracking": "report",
    "weights": "formats.names",
}
keep_old_names(__name__, OLD_NAMES)


def load(
    path: PathLike, device: str | torch.device = "cpu", qwen: PathLike | None = None, config: PathLike | None = None
) -> SpeechModel:
    """An fp32 model in eval mode, from a checkpoint of ours or the original's, or a run's folder (its best).

    The original's files do not describe themselves: name the `qwen` folder and the `config`, unless they lie beside.
    """
    from common.io.files import user_path
    from speech_llm.infer.loading import open_model

    model, _ = open_model(
        user_path(path),
        qwen=user_path(qwen) if qwen else None,
        config=str(config) if config else None,
    )
    return model.to(device)
