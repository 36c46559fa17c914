"""A conditional MIDI transformer: a folder of MIDI files in, playable songs out.

Commands:
api       Writes one song
evaluate  Prints a checkpoint's validation loss, or the quality scores of MIDI files, as JSON
generate  Writes many songs that pass a quality filter
prepare   Tokenises a folder ahead of training, and prints what it holds as JSON. Give it the trainer's size or config
trainer   Trains the MIDI transformer

The rest:
carry_over  What a resumed run carries over about its data: where the blend stands, and which labels were trained
job         Builds the Job for the core's loop: the settings in force, the data, the model and the optimiser
report      The trainer's log lines, and a Weights & Biases tracker for a program with a loop of its own
settings    The trainer's flags
training    The schedule of logging, validating, saving and stopping early
data/       From the user's files to batches
formats/    MODEL-W's checkpoints
infer/      Sampling songs from a trained model, and scoring them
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
