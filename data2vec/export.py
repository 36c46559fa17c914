"""Exports the model as a torch.export program, as ONNX or for timm.

Each export is opened again, and checked against `data2vec.load`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import Halt, run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files
from common.io.outputs import check_output, json_with, overwrite_option
from data2vec.floor import require_torch
from data2vec.settings import layer_option, size_option, teacher_option

if TYPE_CHECKING:
    from torch import Tensor

    from data2vec.compat.checkpoint_read import CheckpointFile
    from data2vec.infer.exports import Model, Size

FORMAT = 1
FILES = ("export.json", "model.pt2", "model.onnx", "model.onnx.data", "timm.safetensors", "timm.json", "timm_model.py")
CHECKED_BATCHES = (1, 3)
TOLERANCE = 1e-4  # times the largest output, if that is over 1


@dataclass(frozen=True)
class ExportSettings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A pretrained or fine-tuned checkpoint, or an output folder.", value="PATH")
    out: Path = option(REQUIRED, "The folder to write.", value="DIR")
    formats: tuple[str, ...] = option(("torch",), "What to write.", choices=("torch", "onnx", "timm"))
    size: tuple[int, ...] = size_option()
    teacher: bool = teacher_option()
    layer: int | None = layer_option()
    overwrite: bool = overwrite_option("an earlier export")


def _is_export(folder: Path) -> bool:
    """Whether a folder holds an export and nothing else."""
    return json_with("differences")(folder / "export.json") and all(path.name in FILES for path in folder.iterdir())


def _checked_difference(name: str, exported: Callable[[Tensor], Tensor], model: Model, size: Size) -> float:
    """The largest difference of an export from the model that `load` gives, on random images."""
    import torch

    rng = torch.Generator().manual_seed(0)
    largest = 0.0
    for count in CHECKED_BATCHES:
        images = torch.randn(count, 3, *size, generator=rng)
        with torch.no_grad():
            wanted = model(images)
            difference = (exported(images) - wanted).abs().max().item()
        if not difference <= TOLERANCE * max(1.0, wanted.abs().max().item()):  # a NaN fails too
            raise Halt(f"the {name} export differs from data2vec.load by {difference:.2g}, so nothing was written.")
        largest = max(largest, difference)
    return largest


def _description(saved: CheckpointFile, model: Model, size: Size, settings: ExportSettings) -> dict[str, Any]:
    """The contents of export.json: how to prepare images, and how to read the output."""
    from data2vec.data.augment import default_crop_share
    from data2vec.infer.exports import encoder_of
    from data2vec.models.classifier import Classifier
    from data2vec.models.reference import MEAN, STD

    classifies = isinstance(model, Classifier)
    return {
        "format": FORMAT,
        "checkpoint": saved.path.name,
        "updates": saved.updates,
        "teacher": settings.teacher,
        "blocks": len(encoder_of(model).blocks),
        "input_size": [3, *size],
        "mean": MEAN,
        "std": STD,
        "interpolation": "bicubic",
        "crop_pct": saved.views.val_crop or default_crop_share(min(size)),
        "output": "logits" if classifies else "features",
        "classes": saved.ours("classes") if classifies else None,
    }


def export(settings: ExportSettings) -> dict[str, float]:
    """Returns each format's largest difference from `load`. The folder appears only once all have passed."""
    check_output(settings.out, "--out", _is_export, overwrite=settings.overwrite, inputs=[settings.checkpoint])
    require_torch()
    from data2vec.compat.checkpoint_read import CheckpointFile
    from data2vec.infer import exports
    from quintet_kernels import Plan

    for name in settings.formats:
        exports.require_tools(name)
    saved = CheckpointFile.read(settings.checkpoint)
    size = saved.net.image_size(settings.size)
    model: Any = saved.model(Plan(plain=True), teacher=settings.teacher, layer=settings.layer)

    differences = {}
    with files.atomic(settings.out.resolve(), folder=True) as folder:
        for name in dict.fromkeys(settings.formats):
            kind = exports.FORMATS[name]
            kind.write(model, size, folder / kind.file)
            differences[name] = _checked_difference(name, kind.open(folder / kind.file), model, size)
        description = _description(saved, model, size, settings)
        files.write_json(folder / "export.json", {**description, "differences": differences})
    for name, difference in differences.items():
        log.say(f"Wrote {settings.out / exports.FORMATS[name].file}: within {difference:.1e} of data2vec.load.")
    return differences


def main(argv: Sequence[str] | None = None) -> None:
    export(parse(ExportSettings, "data2vec.export", __doc__, argv))


if __name__ == "__main__":
    run_command(main)
