"""data2vec 2.0 on images: self-supervised pretraining and fine-tuning of a ViT, with fairseq's configs and files.

Commands:
convert   Writes NAME.safetensors beside a checkpoint NAME.pt
evaluate  Prints top-1 and top-5 accuracy as JSON
export    Writes a model as a torch.export program, as ONNX or for timm
features  Writes the features of a folder's images to an .npz file
masks     Draws an image as the teacher sees it, and beside it what the student sees under each of its masks
train     Pretrains or fine-tunes data2vec 2.0 on images, from fairseq's command line and YAML files

The rest:
floor            The minimum versions of Python and torch
job              Builds the Job for the core's loop: the data order, the lr schedule and Adam, as both tasks share them
job_finetuning   The fine-tuning task: labelled images, and a classifier on the pretrained encoder
job_pretraining  The pretraining task: its images, its model, the teacher's updates and the k-NN probe
report           fairseq's log lines, and the same numbers for the trackers
settings         The keys that this trainer reads, under fairseq's names and with fairseq's defaults
training         The schedule of logging, validating and saving, and of the teacher's updates
data/            From the user's files to batches
models/          The ViT encoder, and the pretraining and classification models around it
formats/         The original's checkpoints, configs and run folders
infer/           Feature extraction, and the probes that score features
"""

from __future__ import annotations

import os
import platform
from typing import TYPE_CHECKING

from common.old_names import keep_old_names
from data2vec import floor

if TYPE_CHECKING:
    import torch

floor.require("Python", platform.python_version(), floor.PYTHON)

# The modules of the first release, and where they are now.
OLD_NAMES = {
    "augment": "data.augment",
    "checkpoints": "formats.checkpoint",
    "classifier": "models.classifier",
    "config": "formats.config",
    "encoder": "models.encoder",
    "feeds": "data.feed",
    "finetuning": "job_finetuning",
    "folder": "data.sources",
    "inference": "infer.features",
    "masking": "data.masking",
    "names": "formats.names",
    "outputs": "formats.run_folder",
    "overrides": "formats.hydra",
    "pretrainer": "models.pretrainer",
    "pretraining": "job_pretraining",
    "probes": "infer.probes",
    "reader": "data.cache",
    "saved": "formats.checkpoint_read",
    "storage": "formats.pt_file",
    "task": "job",
}
keep_old_names(__name__, OLD_NAMES)


def load(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", teacher: bool = False, layer: int | None = None
) -> torch.nn.Module:
    """The fp32 model of a checkpoint (ours or fairseq's) or of an output folder, in eval mode.

    `model(images)` gives features [B, 1 + L, D], CLS first, or logits [B, classes] if the model is fine-tuned.
    Images are [B, 3, height, width], of any size that the patch divides: normalised floats, or uint8 pixels.
    `teacher` takes the teacher in place of the student. `layer` gives the features after that many blocks.
    """
    from common.io.files import user_path
    from data2vec.formats.checkpoint_read import Saved

    return Saved.read(user_path(path)).model(teacher=teacher, layer=layer).to(device)
