"""Prints top-1 and top-5 accuracy as JSON: of k-NN and a linear probe on frozen features, or of a fine-tuned head."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from data2vec.floor import require_torch
from data2vec.settings import POOLS, Inference


@dataclass(frozen=True)
class Settings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A pretrained or fine-tuned checkpoint, or an output folder.")
    data: Path = option(REQUIRED, "The folder that holds train/CLASS/ and val/CLASS/.")
    methods: tuple[str, ...] = option(
        (), "Unset: head for a fine-tuned model, else knn and linear.", choices=("knn", "linear", "head")
    )
    train_subset: str = option("train", "The subfolder that the probes learn from.")
    valid_subset: str = option("val", "The subfolder that is scored.")
    train_images: int | None = option(None, "Learn from at most this many, chosen at random.", least=1)
    pool: str = option("mean", "The probes' features: the patches' mean, or CLS.", choices=POOLS)
    neighbours: int = option(20, "Votes in k-NN.", least=1)
    untrained: bool = option(False, "Probe the same network with fresh weights, as a baseline.")
    seed: int = option(1, "Seeds those weights, and the choice of images.", least=0, most=2**32)


def evaluate(settings: Settings, inference: Inference) -> dict[str, Any]:
    require_torch()
    import torch
    import torch.nn.functional as F

    from data2vec.data.sources import scan
    from data2vec.infer import probes
    from data2vec.infer.features import Viewer
    from data2vec.models.classifier import Classifier
    from data2vec.models.encoder import NO_DROPOUT, Encoder, pool

    viewer = Viewer(settings.checkpoint, inference)
    model, device = viewer.model, viewer.device
    tuned = isinstance(model, Classifier) and not settings.untrained
    methods = settings.methods or (("head",) if tuned else ("knn", "linear"))
    if "head" in methods and not tuned:
        raise UserError(
            f"--methods head needs a fine-tuned model, but {settings.checkpoint} is not, or is --untrained."
        )
    if settings.untrained:
        torch.manual_seed(settings.seed)
        viewer.encoder = Encoder(viewer.saved.net, NO_DROPOUT, viewer.plan).to(device).eval()
    val, train_path = scan(settings.data / settings.valid_subset), settings.data / settings.train_subset
    result: dict[str, Any] = {
        "checkpoint": str(viewer.saved.path),
        "updates": viewer.saved.updates * (not settings.untrained),
    }

    def tops(scores: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
        return {f"top{top}": round(probes.accuracy(scores, labels, top), 3) for top in (1, 5)}

    if "head" in methods and isinstance(model, Classifier):
        # fairseq's files do not name their classes: those are the sorted folders of train, or else of val.
        classes = viewer.saved.ours("classes") or (scan(train_path) if train_path.is_dir() else val).classes
        if len(classes) != model.head.out_features:
            raise UserError(f"{settings.data} has {len(classes)} classes, but the model has {model.head.out_features}.")
        viewed = viewer.view(val.labelled(classes), model.classify)
        labels = torch.from_numpy(viewed.folder.labels)
        result["head"] = {**tops(viewed.values, labels), "loss": F.cross_entropy(viewed.values, labels).item()}
    if {"knn", "linear"} & set(methods):
        train = scan(train_path).labelled()
        train = train.sample(settings.train_images, settings.seed) if settings.train_images else train
        learnt, viewed = (
            viewer.view(folder, lambda x: pool(x, settings.pool)) for folder in (train, val.labelled(train.classes))
        )
        bank, asked = (
            probes.Labelled(one.values.to(device), torch.from_numpy(one.folder.labels).to(device))
            for one in (learnt, viewed)
        )
        count = len(train.classes)
        if "knn" in methods:
            result["knn"] = tops(probes.knn_votes(bank, asked.features, count, settings.neighbours), asked.labels)
        if "linear" in methods:
            result["linear"] = tops(probes.linear_logits(bank, asked.features, count), asked.labels)
        result |= {"train_images": len(learnt.folder), "train_unreadable": learnt.unreadable}
    return result | {"val_images": len(viewed.folder), "val_unreadable": viewed.unreadable}


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("data2vec.evaluate", __doc__, Settings, Inference).read(argv)
    print(json.dumps(evaluate(build(Settings, flags), build(Inference, flags)), indent=2, ensure_ascii=False))


if __name__ == "__main__":
    run_command(main)
