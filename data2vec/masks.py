"""Draws an image beside what the student sees of it under each mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files
from common.io.outputs import check_output, is_png, next_free
from data2vec.compat.config import compose, read_config
from data2vec.compat.hydra import jobs_of
from data2vec.floor import require_torch
from data2vec.settings import PRETRAINING, Data, Masking, Network, Views

if TYPE_CHECKING:
    import numpy as np

TILE = 224  # pixels
GAP = 6
GREY = 128
DEFAULT_OUT = Path("masks.png")
SOFTWARE = "quintet data2vec masks"  # a text chunk of the PNG, which tells it from the user's pictures


@dataclass(frozen=True)
class MaskSettings:
    """Flags."""

    image: Path = option(REQUIRED, "An image file.")
    out: Path | None = option(None, "The .png file to write. Default: masks.png.")
    config: str = option("base_images_only_task", "A pretraining preset, or a YAML file.", aliases=("--config-name",))
    set: tuple[str, ...] = option(
        (), "Overrides of the config, as in training: model.clone_batch=4.", value="KEY=VALUE"
    )
    count: int | None = option(None, "How many masks. Default: clone_batch.", least=1, most=255)
    seed: int = option(1, "Seeds the masks.", least=0)


def _is_sheet(path: Path) -> bool:
    if not is_png(path):
        return False
    with open(path, "rb") as file:
        return SOFTWARE.encode() in file.read(256)


def _write_sheet(tiles: Sequence[np.ndarray], path: Path) -> None:
    """Saves the pictures as one PNG: in a row, or if there are over six, in a grid about twice as wide as high."""
    from PIL import Image, PngImagePlugin

    columns = len(tiles) if len(tiles) <= 6 else math.ceil(math.sqrt(2 * len(tiles)))
    rows = math.ceil(len(tiles) / columns)
    stride = TILE + GAP
    sheet = Image.new("RGB", (columns * stride + GAP, rows * stride + GAP), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        picture = Image.fromarray(tile.astype("uint8")).resize((TILE, TILE), Image.Resampling.NEAREST)
        sheet.paste(picture, (GAP + column * stride, GAP + row * stride))
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SOFTWARE)
    with files.atomic(path) as temporary:
        sheet.save(temporary, "PNG", pnginfo=text)


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(MaskSettings, "data2vec.masks", __doc__, argv)
    file_keys = read_config(None, settings.config)[0]
    overrides = jobs_of(settings.set, multirun=False)[0]
    config = compose(file_keys, overrides)
    if config.kind != PRETRAINING:
        raise UserError(f"--config {settings.config} fine-tunes, and so has no masks.")
    out = settings.out or DEFAULT_OUT
    if settings.out is None and out.exists() and not _is_sheet(out):
        out = next_free(out)
    if out.suffix.lower() != ".png":
        raise UserError(f"--out {out} must end in .png.")
    check_output(out, "--out", _is_sheet, overwrite=True, inputs=[settings.image])
    require_torch()
    import numpy as np

    from data2vec.data.augment import centre_crop
    from data2vec.data.images import Reader, Unreadable, bits_needed
    from data2vec.data.masking import draw_cells, hidden_mask

    net = config[Network]
    count = settings.count or min(config[Masking].clones, 255)
    masking = replace(config[Masking], clones=count)
    try:
        bits = config[Data].image_bits or bits_needed(settings.image)
        image = Reader(bits=bits, as_fairseq=config[Data].fairseq_images).read(settings.image)
        view = np.asarray(centre_crop(image, net.size, config[Views].val_crop))
    except Unreadable as error:
        raise UserError(f"{settings.image}: {error}.") from None

    visible = masking.visible(net.patches)
    cells = draw_cells(masking, net.side, [settings.seed])
    masks = hidden_mask(cells, visible).view(-1, net.side, net.side).numpy()
    tiles = [view]
    for mask in masks:
        pixel_mask = mask.repeat(net.patch, axis=0).repeat(net.patch, axis=1)
        tiles.append(np.where(pixel_mask[..., None], GREY, view))
    _write_sheet(tiles, out)
    log.say(f"Wrote {out}: the image, then {len(masks)} masks that show {visible} of {net.patches} patches.")


if __name__ == "__main__":
    run_command(main)
