"""Opening a run's folder, its identity, and what a resumed run keeps from its start."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.resume.search import Record, Resume
from common.resume.state import State
from common.train.run import Launch, Run, open_run
from data2vec.compat import checkpoint
from data2vec.compat.checkpoint_read import CheckpointFile
from data2vec.compat.config import LOG_FILE, Config, Outputs
from data2vec.compat.hydra import flatten, nest
from data2vec.data.opening import ImageSets
from data2vec.data.resampling import RESIZES_BYTES
from data2vec.data.sources import Shards
from data2vec.settings import IMAGE, RESAMPLING_KEY, Classifying, Data, Masking, Network, Objective, Output, Views

SIZES = ("size", "patch", "hidden_size", "heads", "prenet_depth", "depth", "intermediate_size")
EARLIER_KEYS = {
    "model._name": "model",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "the number of images": "image_count",
    "the digest of the images' names": "image_names_digest",
    "the start": "first_weights",
    "model.linear_classifier": "linear_classifier",
    "the sweep's job": "sweep_job",
}


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    return {EARLIER_KEYS.get(key, key): value for key, value in values.items()}


def upgrade(record: Record) -> None:
    """Gives the resume state of an earlier release today's keys."""
    run = record["run"]
    extra_state = record["notes"]
    run["identity"] = {"first_weights": None, "linear_classifier": False, **_renamed(run["identity"])}
    run["settings"].setdefault("task.image_bits", 16)  # the first release took all 16 bits to be in use
    run["settings"].setdefault("task.fairseq_images", None)  # None marks a run of before that key
    run["settings"].setdefault(RESAMPLING_KEY, "pillow")
    if "network" in extra_state:
        extra_state["network"] = _renamed(extra_state["network"])


def _read_progress(path: Path) -> State:
    saved = CheckpointFile.read(path)
    return State({}, step=saved.updates, extra_state={"cls_rows": saved.ours("cls_rows")})


@contextmanager
def open_output(config: Config, outputs: Outputs, launch: Launch) -> Iterator[Run]:
    """Locks the job's output folder, and finds what it starts from."""
    output = config[Output]
    how = Resume(checkpoint.folder_of(outputs.checkpoints), _read_progress, outputs.restore_file(output), upgrade)
    with open_run(launch, outputs.folder, how, outputs.folder / LOG_FILE, config.notices) as run:
        sweep_label = f" ({outputs.sweep})" if outputs.sweep else ""
        run.log.info(f"Output folder: {outputs.folder}{sweep_label}")
        resets = output.reset_optimizer or output.reset_dataloader or output.reset_meters
        if resets and run.resumed.state:
            run.log.info("checkpoint.reset_* act on a .pt file that a run starts from, not on its own resume state.")
        yield run


def adopt_corrected_reading(run: Run, config: Config, images: ImageSets) -> None:
    """A run that an earlier release began goes on under today's reading of its data, with one line."""
    resumed = run.resumed
    if not resumed.continues or resumed.settings.get("task.fairseq_images", False) is not None:
        return
    run.log.info(
        "An earlier release began this run. From here on, held-out images are left out, 16-bit images have one depth, "
        "and EXIF rotation and transparency are applied unless task.fairseq_images=true."
    )
    settings = {**resumed.settings, "task.fairseq_images": config[Data].fairseq_images}
    identity = dict(resumed.identity)
    same_folder = settings["task.data"] == config.values["task.data"]
    if same_folder and isinstance(images.listed, Shards) and len(images.listed) < identity["image_count"]:
        # It also took the shards of other splits, subsets or formats.
        identity.update(image_count=len(images.listed), image_names_digest=images.listed.digest)
    run.resumed = replace(resumed, record={**resumed.record, "settings": settings, "identity": identity})


def identity(
    config: Config, outputs: Outputs, net: Network, images: ImageSets, head: Classifying | None = None
) -> dict[str, Any]:
    """The values that must not change when a run is resumed."""
    first_weights = None
    if head:
        first_weights = "random weights" if head.scratch else "pretrained weights"
    return {
        "model": config.kind,
        **{name: getattr(net, name) for name in SIZES},
        "image_count": len(images.listed),
        "image_names_digest": images.listed.digest,
        "first_weights": first_weights,
        "linear_classifier": head is not None and head.frozen,
        "sweep_job": outputs.sweep,
    }


def views(run: Run, config: Config) -> Views:
    """The crops' settings. A run keeps the resampling that it began with, so that it resumes exactly."""
    earlier = run.resumed.settings.get(RESAMPLING_KEY) if run.resumed.continues else None
    default = "pillow" if config[Data].fairseq_images else "fast"
    resampling = config[Views].resampling or earlier or default
    if resampling != "pillow" and RESIZES_BYTES and not importlib.util.find_spec("simplejpeg"):
        raise UserError(f"{RESAMPLING_KEY}={resampling} needs `pip install simplejpeg`. Or set it to pillow.")
    return replace(config[Views], resampling=resampling)


def cls_rows(run: Run, config: Config) -> int:
    """The CLS loss's factor: as configured, else as in the run that is resumed, else a micro-batch's rows."""
    rows = config[Data].batch_size * config[Masking].clones
    return config[Objective].cls_rows or run.resumed.extra_state.get("cls_rows") or rows


def pretrained_architecture(run: Run, config: Config) -> tuple[Network, dict[str, Any]]:
    """The encoder to fine-tune, and the `cfg` of its pretraining. A resumed run no longer needs the pretrained file."""
    extra_state = run.resumed.extra_state
    if "network" in extra_state:
        return Network(**extra_state["network"]), extra_state["pretraining_cfg"]
    path = run.resumed.checkpoint or config[Output].start_from or config[Classifying].pretrained
    if path is None:
        raise UserError("model.model_path is not set. Add model.model_path=FILE, the pretrained checkpoint.")
    saved = CheckpointFile.read(path)
    return saved.net, saved.pretraining_cfg


def pretrained_model_args(pretraining_cfg: dict[str, Any], net: Network, head: Classifying) -> dict[str, Any]:
    """The entry of `cfg` from which fairseq builds a fine-tuned model's encoder. It must state this run's sizes."""
    changed = {
        IMAGE + "input_size": net.size,
        "task.input_size": net.size,
        "model.norm_eps": net.eps,
        "model.num_heads": net.heads,
        "model.drop_path_rate": head.drop_path,
    }
    return {**nest({**flatten(pretraining_cfg, ""), **changed}), "criterion": None, "lr_scheduler": None}
