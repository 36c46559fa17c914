"""Writes the features of a folder's images to an .npz file.

Its arrays are features, paths, labels (-1 for no class) and classes, and the checkpoint with its updates.
"""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.io import files
from common.io.outputs import check_output, next_free, overwrite_option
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
    out: Path | None = option(None, "The .npz file to write. Default: features.npz, or the next free number.")
    pool: str = option("mean", "The patches' mean, CLS, or all tokens [images, 1 + L, D].", choices=(*POOLS, "none"))
    subset: str | None = option(None, "Only this subfolder, or the shards with this word in their names, such as val.")
    overwrite: bool = overwrite_option("the features")


def _is_features(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return {"features.npy", "paths.npy", "format.npy"} <= set(archive.namelist())


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("data2vec.features", __doc__, FeatureSettings, Inference).read(argv)
    settings = build(FeatureSettings, flags)
    inference = build(Inference, flags)
    out = settings.out or next_free(Path("features.npz"))
    if out.suffix != ".npz":
        raise UserError(f"--out {out} must end in .npz.")
    check_output(out, "--out", _is_features, overwrite=settings.overwrite, inputs=[settings.checkpoint, settings.data])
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
    listed = extractor.scan(*roots)
    with files.atomic(out) as temporary, open(temporary, "wb") as file:
        extracted = extractor.extract(listed, extractor.reader_for(listed), pooled)
        folder = extracted.folder
        np.savez(
            file,
            features=extracted.values.numpy(),
            paths=[folder.name(index) for index in range(len(folder))],
            labels=folder.labels,
            classes=np.array(folder.classes, str),
            checkpoint=str(extractor.saved.path),
            updates=extractor.saved.updates,
            format=FORMAT,
        )
    log.say(f"Wrote features {list(extracted.values.shape)} to {out}; {extracted.unreadable} unreadable.")


if __name__ == "__main__":
    run_command(main)
