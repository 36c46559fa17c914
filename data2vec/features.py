"""Writes the features of a folder's images to an .npz file: features, paths, labels (-1 for no class) and classes."""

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
class Settings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A pretrained or fine-tuned checkpoint, or an output folder.")
    data: Path = option(REQUIRED, "A folder of images, with or without class folders; or of shards; or a shard.")
    out: Path = option(Path("features.npz"), "The .npz file to write.")
    pool: str = option("mean", "The patches' mean, CLS, or all tokens [images, 1 + L, D].", choices=(*POOLS, "none"))
    subset: str | None = option(None, "Only this subfolder, or the shards with this word in their names, such as val.")


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("data2vec.features", __doc__, Settings, Inference).read(argv)
    settings = build(Settings, flags)
    inference = build(Inference, flags)
    if settings.out.suffix != ".npz":
        raise UserError(f"--out {settings.out} must end in .npz.")
    require_torch()
    import numpy as np
    from torch import Tensor

    from data2vec.data.sources import require_subset
    from data2vec.infer.features import Viewer
    from data2vec.models.encoder import pool

    def pooled(tokens: Tensor) -> Tensor:
        return tokens if settings.pool == "none" else pool(tokens, settings.pool)

    roots = require_subset(settings.data, settings.subset) if settings.subset else [settings.data]
    viewer = Viewer(settings.checkpoint, inference)
    with files.atomic(settings.out) as temporary, open(temporary, "wb") as file:
        viewed = viewer.view(viewer.scan(*roots), pooled)
        folder = viewed.folder
        np.savez(
            file,
            features=viewed.values.numpy(),
            paths=[folder.name(index) for index in range(len(folder))],
            labels=folder.labels,
            classes=np.array(folder.classes, str),
            format=FORMAT,
        )
    log.say(f"Wrote features {list(viewed.values.shape)} to {settings.out}; {viewed.unreadable} unreadable.")


if __name__ == "__main__":
    run_command(main)
