"""A conditional MIDI transformer: a folder of MIDI files in, playable songs out.

Commands:
api       Writes one song
evaluate  Prints JSON
generate  Writes many songs that pass a quality filter
prepare   Tokenises a folder ahead of training, and prints what it holds as JSON. Give it the trainer's size or config
trainer   Trains the MIDI transformer

The rest:
report    Weights & Biases for a program with a loop of its own
settings  The trainer's flags
training  The run: data and model handed to the core's loop, with MODEL-W's logging, validation and checkpoints
data/     From the user's files to batches
formats/  The original's checkpoints, configs and run folders
infer/    A trained model at work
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
    "composer": "infer.decoding",
    "corpus": "data.cache",
    "encoding": "data.encoding",
    "feed": "data.feed",
    "grammar": "infer.grammar",
    "labels": "data.labels",
    "midi_read": "data.midi_read",
    "midi_write": "data.midi_write",
    "multitrack": "data.encoding_multitrack",
    "original": "data.encoding_original",
    "piano_roll": "infer.piano_roll",
    "prompts": "infer.prompts",
    "quality": "infer.quality",
    "session": "data.session",
    "song": "data.song",
    "tokenizer": "data.tokenizer",
    "tracking": "report",
}
keep_old_names(__name__, OLD_NAMES)


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> LanguageModel:
    """An fp32 model in eval mode that maps ids [B, T] to logits [B, T, V], from a `.pt` file or its folder."""
    from common.io.files import user_path
    from modelw.formats.checkpoint import Checkpoint

    return Checkpoint(user_path(path)).model(device)
