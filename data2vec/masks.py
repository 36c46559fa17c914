"""Draws an image as the teacher sees it, and beside it what the student sees under each of its masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common import files, log
from common.config import REQUIRED, option, parse
from common.errors import UserError, run_command
from data2vec.config import compose, read_recipe
from data2vec.floor import require_torch
from data2vec.overrides import jobs_of
from data2vec.settings import PRETRAINING, Masking, Network, Views

TILE, GAP, GREY = 224, 6, 128


@dataclass(frozen=True)
class Settings:
    """Flags."""

    image: Path = option(REQUIRED, "An image file.")
    out: Path = option(Path("masks.png"), "The .png file to write.")
    config: str = option("base_images_only_task", "A pretraining preset, or a YAML file.", aliases=("--config-name",))
    set: tuple[str, ...] = option((), "Overrides of the config, as in training: model.clone_batch=4.")
    count: int | None = option(None, "How many masks; unset, clone_batch.", least=1, most=255)
    seed: int = option(1, "Seeds the masks.", least=0)


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "data2vec.masks", __doc__, argv)
    config = compose(read_recipe(None, settings.config)[0], jobs_of(settings.set, False)[0])
    if config.kind != PRETRAINING:
        raise UserError(f"--config {settings.config} fine-tunes, and so has no masks.")
    if settings.out.suffix.lower() != ".png" or settings.out.resolve() == settings.image.resolve():
        raise UserError(f"--out {settings.out} must end in .png, and differ from --image.")
    require_torch()
    import numpy as np
    from PIL import Image

    from data2vec.augment import centre_crop
    from data2vec.masking import draw_cells, hidden_mask
    from data2vec.reader import Reader, Unreadable

    net, masking = config[Network], replace(config[Masking], clones=settings.count or min(config[Masking].clones, 255))
    try:
        view = np.asarray(centre_crop(Reader().read(settings.image), net.size, config[Views].val_crop))
    except Unreadable as error:
        raise UserError(f"{settings.image}: {error}.") from None
    visible = masking.visible(net.patches)
    hidden = hidden_mask(draw_cells(masking, net.side, [settings.seed]), visible).view(-1, net.side, net.side).numpy()
    tiles = [
        view,
        *(np.where(mask.repeat(net.patch, 0).repeat(net.patch, 1)[..., None], GREY, view) for mask in hidden),
    ]
    columns, pitch = math.ceil(math.sqrt(2 * len(tiles))) if len(tiles) > 6 else len(tiles), TILE + GAP
    sheet = Image.new("RGB", (columns * pitch + GAP, math.ceil(len(tiles) / columns) * pitch + GAP), "white")
    for place, tile in enumerate(tiles):
        shown = Image.fromarray(tile.astype(np.uint8)).resize((TILE, TILE), Image.Resampling.NEAREST)
        sheet.paste(shown, (GAP + place % columns * pitch, GAP + place // columns * pitch))
    with files.atomic(settings.out) as aside:
        sheet.save(aside, "PNG")
    log.say(f"Wrote {settings.out}: the image, then {len(hidden)} masks that show {visible} of {net.patches} patches.")


if __name__ == "__main__":
    run_command(main)
