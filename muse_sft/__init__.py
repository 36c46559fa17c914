"""Fine-tuning of Qwen3, Qwen2 and Llama on text and audio tokens, in full or by LoRA, as `swift sft` does it.

Commands:
add_tokens  Builds a music model from a stock one
codes       Writes each generated song's audio codes as a [1, 1, T] tensor in a .pt file, for the codec's decoder
evaluate    Prints a model's loss and token accuracy on data files, as JSON
generate    Generates songs section by section, with the flags of Muse's batch_multi_generate.py, or chats
inspect     Shows the rows of a data file as training sees them
merge       Folds a LoRA adapter into its base, and writes a plain Hugging Face model
train       Fine-tunes a Qwen3, Qwen2 or Llama model, with the flags of `swift sft`

The rest:
idle_flags  The flags of `swift sft` that are accepted with a notice
job         Builds the Job from swift's flags: data, model, optimiser, lr schedule, precision and engine
refusals    Checks a whole command at once, and names what is not implemented
report      swift's log lines, in `logging.jsonl`, on the console and in the trackers, and a plot of each metric
settings    The flags of `swift sft`, with its defaults
training    One rank of a training run: swift's schedule of logging, validating and saving
tuning      Which weights a run trains: all of them, all but the frozen ones, or LoRA's
data/       From the user's files to batches
formats/    The original's checkpoints, configs and run folders
infer/      Generation with a trained model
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
    "batches": "data.feed",
    "checkpoints": "formats.checkpoint",
    "conversation": "data.conversation",
    "corpus": "data.cache",
    "dataset": "data.selection",
    "decoding": "infer.decoding",
    "encoder": "data.tokenizer",
    "flags": "settings",
    "folder": "formats.hf_folder",
    "music": "data.music",
    "recipe": "job",
    "records": "data.sources",
    "songs": "infer.prompts",
    "template": "data.template",
    "trainer": "training",
    "versions": "formats.run_folder",
    "weights": "formats.weights",
}
keep_old_names(__name__, OLD_NAMES)


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> LanguageModel:
    """The fp32 model of a checkpoint, a run folder or a hub id, in eval mode. It maps ids [B, T] to [B, T, V].

    A LoRA checkpoint gives its base, with the adapter merged into it.
    """
    from muse_sft.formats.hf_folder import ModelFolder
    from muse_sft.formats.weights import load_model

    return load_model(ModelFolder.open(os.fspath(path)), device)
