"""Writes the features of a folder's images to an .npz file.

Its arrays are features, paths, labels (-1 for no class) and classes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.io import files
from data2vec.floor import require_torch
from data2vec.settings import POOLS, Inference

FORMAT = 1


@dataclass(frozen=True)
class FeatureSettings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A pretrained or fine-tuned checkpoint, or an output folder.", value="PATH")
    data: Path = option(
        REQUIRED, "A folder of images, with or without class folders; or of shards; or a shard.", value="PATH"
    )
    out: Path = option(Path("features.npz"), "The .npz file to write.")
    pool: str = option("mean", "The patches' mean, CLS, or all tokens [images, 1 + L, D].", choices=(*POOLS, "none"))
    subset: str | None = option(None, "Only this subfolder, or the shards with this word in their names, such as val.")


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("data2vec.features", __doc__, FeatureSettings, Inference).read(argv)
    settings = build(FeatureSettings, flags)
    inference = build(Inference, flags)
    if settings.out.suffix != ".npz":
        raise UserError(f"--out {settings.out} must end in .npz.")
    require_torch()
    import numpy as np
    from torch import Tensor

    from data2vec.data.sources import require_subset
    from data2vec.infer.features import FeatureExtractor
    from data2vec.models.reference import pool

    def pooled(tokens: Tensor) -> Tensor:
        return tokens if settings.pool == "none" else pool(tokens, settings.pool)

    roots = require_subset(settings.data, settings.subset) if settings.subset else [settings.data]
    extractor = FeatureExtractor(settings.checkpoint, inference)
    with files.atomic(settings.out) as temporary, open(temporary, "wb") as file:
        extracted = extractor.extract(extractor.scan(*roots), pooled)
        folder = extracted.folder
        np.savez(
            file,
            features=extracted.values.numpy(),
            paths=[folder.name(index) for index in range(len(folder))],
            labels=folder.labels,
            classes=np.array(folder.classes, str),
            format=FORMAT,
        )
    log.say(f"Wrote features {list(extracted.values.shape)} to {settings.out}; {extracted.unreadable} unreadable.")


if __name__ == "__main__":
    run_command(main)
