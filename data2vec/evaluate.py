"""Prints top-1 and top-5 accuracy as JSON.

It scores k-NN and a linear probe on frozen features, or the head of a fine-tuned model.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from data2vec.floor import require_torch
from data2vec.settings import POOLS, Inference

if TYPE_CHECKING:
    from torch import Tensor

    from data2vec.data.folder import Folder
    from data2vec.infer.features import Extracted, FeatureExtractor


@dataclass(frozen=True)
class EvaluateSettings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A pretrained or fine-tuned checkpoint, or an output folder.", value="PATH")
    data: Path = option(REQUIRED, "The folder that holds train/CLASS/ and val/CLASS/, or their shards.", value="DIR")
    methods: tuple[str, ...] = option(
        (), "Default: head for a fine-tuned model, else knn and linear.", choices=("knn", "linear", "head")
    )
    train_subset: str = option("train", "The subfolder that the probes learn from.")
    valid_subset: str = option("val", "The subfolder that is scored.")
    train_images: int | None = option(None, "Learn from at most this many, chosen at random.", least=1)
    pool: str = option("mean", "The probes' features: the patches' mean, or CLS.", choices=POOLS)
    neighbours: int = option(20, "Votes in k-NN.", least=1)
    untrained: bool = option(False, "Probe the same network with fresh weights, as a baseline.")
    seed: int = option(1, "Seeds those weights, and the choice of images.", least=0, most=2**32)


def _accuracies(scores: Tensor, labels: Tensor) -> dict[str, float]:
    from data2vec.infer import probes

    return {f"top{k}": round(probes.accuracy(scores, labels, k), 3) for k in (1, 5)}


def _score_head(
    extractor: FeatureExtractor, val: Folder, settings: EvaluateSettings
) -> tuple[dict[str, Any], Extracted]:
    """The scores of a fine-tuned model's own head, and its logits for the validation images."""
    import torch
    import torch.nn.functional as F

    from data2vec.data.sources import find_subset
    from data2vec.models.classifier import Classifier

    model = extractor.model
    assert isinstance(model, Classifier)
    classes = extractor.saved.ours("classes")
    if not classes:
        # fairseq's files do not name their classes: those are the sorted folders of train, or else of val.
        train_paths = []
        with contextlib.suppress(UserError):  # shards that have no such split
            train_paths = find_subset(settings.data, settings.train_subset)
        classes = extractor.scan(*train_paths).classes if train_paths else val.classes
    if len(classes) != model.head.out_features:
        raise UserError(f"{settings.data} has {len(classes)} classes, but the model has {model.head.out_features}.")
    extracted = extractor.extract(val.labelled(classes), extractor.reader_for(val), model.classify)
    labels = torch.from_numpy(extracted.folder.labels)
    scores = _accuracies(extracted.values, labels)
    scores["loss"] = F.cross_entropy(extracted.values, labels).item()
    return {"head": scores}, extracted


def _score_probes(
    extractor: FeatureExtractor, val: Folder, settings: EvaluateSettings, methods: Sequence[str]
) -> tuple[dict[str, Any], Extracted]:
    """The scores of the probes on frozen features, and the features of the validation images."""
    import torch

    from data2vec.data.checks import not_in_validation
    from data2vec.data.sources import require_subset
    from data2vec.infer import probes
    from data2vec.models.reference import pool

    def pooled(tokens: Tensor) -> Tensor:
        return pool(tokens, settings.pool)

    def on_device(extracted: Extracted) -> probes.Labelled:
        labels = torch.from_numpy(extracted.folder.labels)
        return probes.Labelled(extracted.values.to(extractor.device), labels.to(extractor.device))

    train = extractor.scan(*require_subset(settings.data, settings.train_subset)).labelled()
    flags = ("--train_subset", "--valid_subset")
    train = train.select(not_in_validation(train, val, flags, log.note, keep=True))
    if settings.train_images:
        train = train.sample(settings.train_images, settings.seed)
    val = val.labelled(train.classes)
    reader = extractor.reader_for(train, val)
    train_extracted = extractor.extract(train, reader, pooled)
    val_extracted = extractor.extract(val, reader, pooled)
    bank = on_device(train_extracted)
    queries = on_device(val_extracted)

    class_count = len(train.classes)
    result: dict[str, Any] = {}
    if "knn" in methods:
        votes = probes.knn_votes(bank, queries.features, class_count, settings.neighbours)
        result["knn"] = _accuracies(votes, queries.labels)
        del votes  # [images, classes] on the device
    if "linear" in methods:
        logits = probes.linear_logits(bank, queries.features, class_count)
        result["linear"] = _accuracies(logits, queries.labels)
    result["train_images"] = len(train_extracted.folder)
    result["train_unreadable"] = train_extracted.unreadable
    return result, val_extracted


def evaluate(settings: EvaluateSettings, inference: Inference) -> dict[str, Any]:
    require_torch()
    import torch

    from data2vec.data.sources import require_subset
    from data2vec.infer.features import FeatureExtractor
    from data2vec.models.classifier import Classifier
    from data2vec.models.encoder import FusedEncoder
    from data2vec.models.reference import NO_DROPOUT

    # Open the model, and choose the methods that suit it.
    extractor = FeatureExtractor(settings.checkpoint, inference)
    tuned = isinstance(extractor.model, Classifier) and not settings.untrained
    default_methods = ("head",) if tuned else ("knn", "linear")
    methods = settings.methods or default_methods
    if "head" in methods and not tuned:
        raise UserError(
            f"--methods head needs a fine-tuned model without --untrained or --layer, unlike {settings.checkpoint}."
        )
    if settings.untrained:
        torch.manual_seed(settings.seed)
        encoder = FusedEncoder(extractor.saved.net, NO_DROPOUT, extractor.plan)
        extractor.encoder = encoder.keep_blocks(inference.layer).to(extractor.device).eval()

    # Score the validation images.
    val = extractor.scan(*require_subset(settings.data, settings.valid_subset))
    result: dict[str, Any] = {
        "checkpoint": str(extractor.saved.path),
        "updates": 0 if settings.untrained else extractor.saved.updates,
    }
    if "head" in methods:
        scores, extracted = _score_head(extractor, val, settings)
        result.update(scores)
    if "knn" in methods or "linear" in methods:
        scores, extracted = _score_probes(extractor, val, settings, methods)
        result.update(scores)
    result["val_images"] = len(extracted.folder)
    result["val_unreadable"] = extracted.unreadable
    return result


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("data2vec.evaluate", __doc__, EvaluateSettings, Inference).read(argv)
    result = evaluate(build(EvaluateSettings, flags), build(Inference, flags))
    print(json.dumps(result, indent=2, ensure_ascii=False))


if __name__ == "__main__":
    run_command(main)
